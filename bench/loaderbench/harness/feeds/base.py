"""What the runner asks of an engine."""

from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from loaderbench.harness.case import Case
from loaderbench.loading.dataset import GenericDataset
from loaderbench.loading.plan import Order
from loaderbench.tally import Array, Crew


@dataclass(frozen=True)
class Job:
    """One rank's part of a case."""

    case: Case
    rank: int
    world_size: int
    dataset: GenericDataset
    all_rows: Array  # over all ranks
    order: Order

    @cached_property
    def rows(self) -> Array:
        """The samples of this rank; no other rank has any of them."""
        return self.order.share(self.all_rows, self.rank, self.world_size)

    def _shuffled(self, epoch: int) -> Array:
        return self.order.shuffled(self.rows, self.case.seed, epoch, self.rank) if self.case.shuffle else self.rows

    def batches(self, epoch: int, lanes: int = 1) -> list[Array]:
        """The rows of each batch. Cases with the same rows and seed get the same order."""
        seed = hash((self.case.seed, epoch)) if self.case.shuffle else None
        return self.order.batches(self._shuffled(epoch), self.case.batch_size, lanes, seed)

    def padding_saved(self, epoch: int) -> float | None:
        lengths = self.order.lengths
        return lengths.saving(self._shuffled(epoch), self.case.batch_size) if lengths and len(self.rows) else None

    def buffer_seed(self, epoch: int, lane: int) -> int | None:
        """For a stream's shuffle buffer."""
        return hash((self.case.seed, epoch, self.rank, lane)) if self.case.shuffle and self.order.buffered else None


class Feed(ABC):
    """A source of epochs. For each, the runner calls ``start``, times ``batches``, then calls ``stop``."""

    round = 1  # batches that are made side by side
    lead = 1  # batches that hold the start-up
    tail = 0  # batches at the end that may have been made before the clock started
    crew = Crew(0, 0, "")
    reads_own_rows = True
    files: list[str] | None = None  # what it reads, if not the dataset's files

    def __init__(self, job: Job) -> None:
        self.job = job
        self.assigned: int | None = len(job.rows)
        self.first: deque[Any] = deque()  # batches that ``start`` has received

    def prepare(self) -> None:
        """Do what is needed once, and may fail."""
        return None

    @abstractmethod
    def start(self, epoch: int) -> float:
        """Start the workers, and return the seconds to the first batch. Nothing past the lead may be made."""

    @abstractmethod
    def batches(self) -> Iterator[Any]: ...

    def wind_down(self) -> bool:
        """Have ``batches`` end after those that are under way; False if this feed cannot."""
        return False

    def workers(self) -> list[int]:
        """The ids of its processes."""
        return []

    def stop(self) -> None:
        """End the epoch, so that no work spills into the next measurement."""
        return None

    def release(self) -> None:
        """Have the workers unmap the dataset's files, which the page cache cannot drop otherwise."""
        self.close()

    def close(self) -> None:
        """End the workers, whatever state they are in. ``start`` may follow."""
        self.first.clear()

    def _hand_over_first(self) -> Iterator[Any]:
        while self.first:
            yield self.first.popleft()

    def _first_round(self, let_go: Callable[[], object]) -> Iterator[Any]:
        """Hand over the first round, and let the held workers go as the clock starts.

        With a step time they go before it, since in training they load while its steps run.
        """
        if self.job.case.step_time:
            let_go()
        yield from self._hand_over_first()
        if not self.job.case.step_time:
            let_go()

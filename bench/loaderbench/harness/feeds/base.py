"""What the runner asks of a feed."""

import time
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Iterator
from itertools import islice
from typing import Any, NamedTuple

from loaderbench.catalog.base import Catalog
from loaderbench.harness.case import Case
from loaderbench.harness.measure.limits import WorkerSetup, open_now

LEAST_ROUNDS = 3  # for a steady figure: one to start up in, and two to time
SPAWN_SECONDS = 120  # on top of --timeout: each spawned worker imports torch anew


class Job(NamedTuple):
    """One rank's part of a case."""

    case: Case
    rank: int
    world_size: int
    beat: Callable[[], object] = lambda: None  # tells the watchdog that long work is going on


class Preview(NamedTuple):
    """A look at a feed before any worker starts."""

    samples: list[Any]  # a few as they will be collated, where that can be known
    open_files: int  # in this process, with the dataset's handles open
    batch_size: int = 1  # of the batch that those samples are in


class Feed(ABC):
    """A source of epochs. For each, the runner calls ``start``, times ``batches``, then calls ``stop``."""

    round = 1  # batches that are made side by side
    lead = 1  # batches that hold the start-up
    tail = 0  # batches at the end that may have been made before the clock started
    setup = WorkerSetup(0, 0, None)
    has_own_files = False  # no other rank reads the files that ``files`` gives

    def __init__(self, job: Job, catalog: Catalog | None) -> None:
        """``catalog`` is the dataset that it reads, if that is known."""
        self.job, self.catalog = job, catalog
        self.first: deque[Any] = deque()  # batches that ``start`` has received

    @abstractmethod
    def files(self, epoch: int) -> list[str]:
        """The files that are to be made warm or cold for an epoch."""

    def assigned(self, epoch: int) -> int | None:
        """The samples of this rank in a whole epoch, where that is known."""
        return None

    def prepare(self) -> None:
        """Do what is needed once, and may fail."""
        return None

    def preview(self) -> Preview:
        return Preview([], open_now())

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

    def padding_saved(self, epoch: int) -> float | None:
        """The share by which bucketing shrinks an epoch's padded batches, if it buckets."""
        return None

    def stop(self) -> None:
        """End the epoch, so that no work spills into the next measurement."""
        return None

    def release(self) -> None:
        """Have the workers unmap the dataset's files, which the page cache cannot drop otherwise."""
        self.close()

    def close(self) -> None:
        """End the workers, whatever state they are in. ``start`` may follow."""
        self.first.clear()

    def _receive_lead(self, batches: Iterator[Any], began: float) -> float:
        """Keep the batches of the lead, and return the seconds from ``began`` to the first of them."""
        self.first.extend(islice(batches, 1))
        seconds = time.perf_counter() - began
        self.first.extend(islice(batches, self.lead - 1))
        return seconds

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

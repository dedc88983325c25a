"""What the runner asks of an engine."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from loaderbench.case import Case
from loaderbench.data.dataset import GenericDataset
from loaderbench.data.order import Order
from loaderbench.payload import Array


@dataclass(frozen=True)
class Job:
    """One rank's part of a case."""

    case: Case
    rank: int
    world_size: int
    dataset: GenericDataset
    rows: Array  # the samples of this rank; no other rank has any of them
    order: Order

    def batches(self, epoch: int, lanes: int = 1) -> list[Array]:
        """The rows of each batch. Cases with the same rows and seed get the same order."""
        rows = self.order.shuffled(self.rows, self.case.seed, epoch, self.rank) if self.case.shuffle else self.rows
        return self.order.batches(rows, self.case.batch_size, lanes)

    def buffer_seed(self, epoch: int, lane: int) -> int | None:
        """For a stream's shuffle buffer."""
        return hash((self.case.seed, epoch, self.rank, lane)) if self.case.shuffle else None


class Feed(ABC):
    """A source of epochs. For each, the runner calls ``start``, times ``batches``, then calls ``stop``."""

    round = 1  # batches that are made side by side
    lead = 1  # batches that hold the start-up

    @abstractmethod
    def start(self, epoch: int) -> float:
        """Start the workers, and return the seconds to the first batch. Nothing past the lead may be made."""

    def workers(self) -> list[int]:
        """The ids of its processes."""
        return []

    @abstractmethod
    def batches(self) -> Iterator[Any]: ...

    @abstractmethod
    def stop(self) -> None:
        """End the epoch, so that no work spills into the next measurement."""

    @abstractmethod
    def close(self) -> None:
        """End the workers, whatever state they are in. ``start`` may follow."""

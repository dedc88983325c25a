"""What the runner asks of an engine."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from loaderbench.case import Case
from loaderbench.data.dataset import GenericDataset
from loaderbench.payload import Array


@dataclass(frozen=True)
class Job:
    """One rank's part of a case."""

    case: Case
    rank: int
    world_size: int
    dataset: GenericDataset
    rows: Array  # the samples of this rank; no other rank has any of them
    pin_memory: bool

    def batches(self, epoch: int) -> list[Array]:
        """The rows of each batch. Cases with the same rows and seed get the same order."""
        rows, size = self.rows, self.case.batch_size
        if self.case.shuffle:
            rows = np.random.default_rng([self.case.seed, epoch, self.rank]).permutation(rows)
        return [rows[start : start + size] for start in range(0, len(rows), size)]


class Feed(ABC):
    """A source of epochs. For each, the runner calls ``start``, times ``batches``, then calls ``stop``."""

    round = 1  # batches that are made side by side
    lead = 1  # batches that hold the start-up

    @abstractmethod
    def start(self, epoch: int) -> None:
        """Start the workers. They may make the first round, but nothing beyond it."""

    @abstractmethod
    def batches(self) -> Iterator[Any]: ...

    @abstractmethod
    def stop(self) -> None:
        """End the epoch, so that no work spills into the next measurement."""

    @abstractmethod
    def close(self) -> None:
        """End the workers, whatever state they are in. ``start`` may follow."""

"""The batches of a user's own dataset, map-style or iterable, made as a DataLoader makes them."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Any, NamedTuple

from torch.utils.data import default_collate

from loaderbench.columns import Array
from loaderbench.errors import DataError
from loaderbench.loading.order.seeds import EpochSeeds, random_state_kept
from loaderbench.loading.stages.collate import Collation, autocollate
from loaderbench.loading.stages.spares import one_spare
from loaderbench.loading.transport.packing import Allocate
from loaderbench.loading.transport.source import BatchSource, Gap
from loaderbench.observer import Observer, current


class IndexTask(NamedTuple):
    """One worker's part of a pass. Each request then gives a step, and the indices of its batch."""

    seeds: EpochSeeds
    rank: int
    spares: Array | None


def _can_be_padded(samples: Any) -> bool:
    with contextlib.suppress(DataError):
        return autocollate(samples) is not None
    return False


@dataclass(eq=False)
class _UserBatches(BatchSource):
    dataset: Any
    collation: Collation
    workers: int
    observer: Observer
    length: int  # workers are not kept across a change of it
    is_batched: bool  # or else each sample is delivered alone, as with ``batch_size=None``

    def __eq__(self, other: Any) -> bool:
        names = ("collation", "length", "is_batched")
        return self.dataset is other.dataset and all(getattr(self, name) == getattr(other, name) for name in names)

    def _collated(self, samples: Any, allocate: Allocate) -> Any:
        try:
            return self.observer.run("collate", self.collation.batch, samples, allocate)
        except (RuntimeError, TypeError) as error:
            if self.collation.function is default_collate and _can_be_padded(samples):
                raise type(error)(f"{error}. To pad samples that differ, give collate_fn=autocollate.") from error
            raise


@dataclass(eq=False)
class IndexedBatches(_UserBatches):
    """The batches of a map-style dataset. The global generators are seeded once for each."""

    skips_none: bool  # a sample that is None was unreadable, as in a GenericDataset

    def begin(self, task: IndexTask) -> None:
        self._task = task

    def make(self, request: tuple[int, Any], allocate: Allocate, is_cancelled: Callable[[], object]) -> Any:
        if self.workers:
            return self._make(*request, allocate, is_cancelled)
        with random_state_kept():
            return self._make(*request, allocate, is_cancelled)

    def _make(self, step: int, indices: Any, allocate: Allocate, is_cancelled: Callable[[], object]) -> Any:
        dataset = self.dataset
        if not self.keeps_seeds:
            first = indices[0] if type(indices) is list and indices else None
            self._task.seeds.apply_to_batch(self._task.rank, step, first if type(first) is int else 0)
        if not self.is_batched:
            current.tally.samples = 1
            return self._collated(dataset[indices[0]], allocate)
        if getattr(dataset, "__getitems__", None):
            samples, current.tally.samples = dataset.__getitems__(indices), len(indices)
        else:
            samples = [dataset[index] for index in indices if not is_cancelled()]
            current.tally.samples = len(samples)
        if is_cancelled():
            return Gap.SKIPPED
        if self.skips_none:
            samples = [sample for sample in samples if sample is not None]
            current.tally.samples = len(samples)
            samples = samples or one_spare(self._task.spares, step, self._load_alone)
            if not samples and self.collation.function:
                return Gap.SKIPPED
        return self._collated(samples, allocate)

    def _load_alone(self, index: int) -> list[Any]:
        return [] if (sample := self.dataset[index]) is None else [sample]


@dataclass(eq=False)
class IteratedBatches(_UserBatches):
    """The batches of an IterableDataset. Each worker goes through its own copy and is seeded once, as torch's are."""

    def begin(self, task: tuple[int, bool]) -> None:
        self._batch_size, self._drop_last = task
        self._samples: Iterator[Any] = iter(self.dataset)

    def make(self, request: None, allocate: Allocate, is_cancelled: Callable[[], object]) -> Any:
        samples = []
        for sample in islice(self._samples, self._batch_size):
            if is_cancelled():
                return Gap.END
            samples.append(sample)
        if len(samples) < self._batch_size:
            self._samples = iter(())  # some iterators would start over
            if not samples or self._drop_last:
                return Gap.END
        current.tally.samples = len(samples)
        return self._collated(samples if self.is_batched else samples[0], allocate)

    def rest(self, release: bool) -> None:
        self._samples = iter(())

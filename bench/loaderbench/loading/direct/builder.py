"""What a worker does: follow its task for the epoch, and make a batch in each slot that it is offered."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from loaderbench.columns import Array
from loaderbench.errors import DataError
from loaderbench.loading.batches import Batches
from loaderbench.loading.direct.assemble import SlotCollator
from loaderbench.loading.direct.lane import Lane, Readers
from loaderbench.loading.direct.slot import Slot
from loaderbench.loading.seeds import SampleSeeds, random_state_kept
from loaderbench.loading.source import Source
from loaderbench.tally import Tally


class Task(NamedTuple):
    """One worker's part of an epoch. One with no batches only ends the epoch before."""

    batches: dict[int, Batches]  # by lane
    seeds: SampleSeeds = SampleSeeds(0, 0, 0)
    spares: Array | None = None  # draws to fill a batch with whose own samples were all skipped
    release: bool = False  # first unmap the dataset's files, and forget its cached shards


BatchRequest = tuple[int, int]  # make the next batch of this lane, in this slot


class FilledSlot(NamedTuple):
    description: bytes  # for Slot.open; empty if there is no batch, since a collate_fn would have had no samples
    used: int
    tally: Tally


class Collation(NamedTuple):
    pad_value: float | Mapping[str, float] = 0
    left: bool = False
    function: Callable[[list[Any]], Any] | None = None  # the user's, in place of autocollate


class BatchBuilder:
    def __init__(self, dataset: Any, source: Source, collation: Collation, workers: int) -> None:
        self.dataset, self._source, self._collation = dataset, source, collation
        self._readers = Readers(max(workers, 1))
        self._keep_random_state = contextlib.nullcontext if workers else random_state_kept
        self._lanes: dict[int, Lane] = {}
        self._remaining: dict[int, Iterator[Array]] = {}

    def begin(self, task: Task) -> None:
        for lane in self._lanes.values():
            lane.stop(task.release)
        self._task, self._pipelines = task, self._source.pipelines
        self._remaining = {number: iter(batches) for number, batches in task.batches.items()}
        self._runs_users_code = bool(self._collation.function) or any(each.transform for each in self._pipelines)
        if self._pipelines:
            for number, batches in task.batches.items():
                lane = self._lanes.setdefault(number, Lane(self._source, self._readers))
                lane.start(batches, task.seeds)
            self._may_gather = not (
                self._collation.left or self._pipelines[0].catalog.audio or self._pipelines[0].with_rates
            )
            kinds = [[(name, codec.kind) for name, codec in each.catalog.codecs.items()] for each in self._pipelines]
            self._are_alike = (
                all(each == kinds[0] for each in kinds) and len({p.with_rates for p in self._pipelines}) == 1
            )

    def build(self, lane: int, slot: Slot) -> FilledSlot:
        draws, tally = next(self._remaining[lane]), Tally()
        if self._pipelines and self._are_alike and not self._runs_users_code:
            if self._may_gather:
                collator = SlotCollator((), tally, *self._collation[:2])
                if description := self._lanes[lane].gather(len(draws), partial(collator.fill_gathered, slot)):
                    return FilledSlot(description, slot.used, tally)
            # Each value goes from the bytes that were read straight into the slot.
            if samples := self._lanes[lane].load(draws, tally, finish=False):
                collator = SlotCollator(samples, tally, *self._collation[:2], self._pipelines[0].catalog.codecs)
                description = collator.fill(slot)
                self._lanes[lane].batch_was_copied()
                return FilledSlot(description, slot.used, tally)
            with self._keep_random_state():
                return self._collated(self._spare(draws, tally), draws, tally, slot)
        with self._keep_random_state():
            samples = self._lanes[lane].load(draws, tally) if self._pipelines else self._ask_dataset(draws, tally)
            return self._collated(samples or self._spare(draws, tally), draws, tally, slot)

    def _collated(self, samples: list[Any], draws: Array, tally: Tally, slot: Slot) -> FilledSlot:
        pad_value, left, function = self._collation
        if function and not samples:
            return FilledSlot(b"", 0, tally)
        if function:
            self._task.seeds.apply_to_batch(draws.item(0))
        description = SlotCollator(samples, tally, pad_value, left).fill(slot, function)
        return FilledSlot(description, slot.used, tally)

    def _ask_dataset(self, draws: Array, tally: Tally) -> list[Any]:
        samples = []
        for draw in draws.tolist():
            self._task.seeds.apply(draw)
            if (sample := self.dataset[draw % self._source.samples]) is not None:
                samples.append(sample)
        tally.samples += len(samples)
        return samples

    def _spare(self, draws: Array, tally: Tally) -> list[Any]:
        """One good sample for a batch that has none, if the task has spares. It is counted as repeated."""
        if (spares := self._task.spares) is None:
            return []
        for draw in np.roll(spares, -draws.item(0)):
            one = np.array([draw])
            if self._pipelines:
                lane = Lane(self._source, Readers(1))
                lane.start(Batches.cut(one, np.zeros(1, int)), self._task.seeds)
                try:
                    samples = lane.load(one, Tally())
                finally:
                    lane.stop(release=True)
            else:
                samples = self._ask_dataset(one, Tally())
            if samples:
                tally.repeated += 1
                return samples
        cause = tally.unreadable[0] if tally.unreadable else "The dataset gives None."
        raise DataError(f"A batch has no readable sample, and none of {len(spares)} others can fill it. {cause}")

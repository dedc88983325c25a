"""What a worker does: follow its task for the epoch, and make batches in each slot that it is offered."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from loaderbench.columns import Array
from loaderbench.errors import DataError
from loaderbench.loading.order.batches import Batches
from loaderbench.loading.order.seeds import SampleSeeds, random_state_kept
from loaderbench.loading.source import Source
from loaderbench.loading.stages.assemble import SlotCollator
from loaderbench.loading.stages.lane import Lane, Readers
from loaderbench.loading.stages.pipeline import Pipeline
from loaderbench.loading.transport.slot import Slot
from loaderbench.observer import Tally, current, observing


class Task(NamedTuple):
    """One worker's part of an epoch. One with no batches only ends the epoch before."""

    batches: dict[int, Batches]  # by lane
    seeds: SampleSeeds = SampleSeeds(0, 0, 0)
    spares: Array | None = None  # draws to fill a batch with whose own samples were all skipped
    release: bool = False  # first unmap the dataset's files, and forget its cached shards


BatchRequest = tuple[list[int], int]  # make the next batch of each of these lanes, all in this slot


class Made(NamedTuple):
    """A batch in a slot."""

    description: bytes  # for Slot.open; empty if there is no batch, since a collate_fn would have had no samples
    tally: Tally
    is_quick: bool = False  # it took less time to make than it takes to pass on


class FilledSlot(NamedTuple):
    batches: list[Made]
    used: int


class Collation(NamedTuple):
    pad_value: float | Mapping[str, float] = 0
    left: bool = False
    function: Callable[[list[Any]], Any] | None = None  # the user's, in place of autocollate


def _fields(pipeline: Pipeline) -> tuple[Any, ...]:
    return pipeline.with_rates, *((name, codec.kind) for name, codec in pipeline.catalog.codecs.items())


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
        self._is_single_pass = self._may_gather = False
        if self._pipelines:
            for number, batches in task.batches.items():
                lane = self._lanes.setdefault(number, Lane(self._source, self._readers))
                lane.start(batches, task.seeds)
            first = self._pipelines[0]
            runs_users_code = self._collation.function or any(each.transform for each in self._pipelines)
            self._is_single_pass = not runs_users_code and len(set(map(_fields, self._pipelines))) == 1
            self._has_audio = bool(first.catalog.audio)
            self._may_gather = self._is_single_pass and not (self._collation.left or first.with_rates)

    def fill(self, lanes: list[int], slot: Slot) -> FilledSlot:
        slot.empty()
        batches = [self.build(lane, slot) for lane in lanes]
        return FilledSlot(batches, slot.used)

    def build(self, lane: int, slot: Slot) -> Made:
        draws = next(self._remaining[lane])
        pad_value, left, _ = self._collation
        if self._may_gather:
            collator = SlotCollator((), pad_value, left, self._pipelines[0].catalog.codecs)
            with observing() as tally:
                if description := self._lanes[lane].gather(len(draws), collator, slot):
                    return Made(description, tally, is_quick=not self._has_audio)
        with observing() as tally:
            return Made(self._load_and_collate(lane, draws, slot), tally)

    def _load_and_collate(self, lane: int, draws: Array, slot: Slot) -> bytes:
        pad_value, left, function = self._collation
        # In a single pass, each value goes from the bytes that were read straight into the slot.
        if self._is_single_pass and (samples := self._lanes[lane].load(draws, finish=False)):
            description = SlotCollator(samples, pad_value, left, self._pipelines[0].catalog.codecs).fill(slot)
            self._lanes[lane].batch_was_copied()
            return description
        with self._keep_random_state():
            samples = [] if self._is_single_pass else self._samples(lane, draws)
            samples = samples or self._spare(draws)
            if function and not samples:
                return b""
            if function:
                self._task.seeds.apply_to_batch(draws.item(0))
            return SlotCollator(samples, pad_value, left).fill(slot, function)

    def _samples(self, lane: int, draws: Array) -> list[Any]:
        return self._lanes[lane].load(draws) if self._pipelines else self._ask_dataset(draws)

    def _ask_dataset(self, draws: Array) -> list[Any]:
        samples = []
        for draw in draws.tolist():
            self._task.seeds.apply(draw)
            if (sample := self.dataset[draw % self._source.samples]) is not None:
                samples.append(sample)
        current.tally.samples += len(samples)
        return samples

    def _spare(self, draws: Array) -> list[Any]:
        """One good sample for a batch that has none, if the task has spares. It is counted as repeated."""
        if (spares := self._task.spares) is None:
            return []
        for draw in np.roll(spares, -draws.item(0)):
            one = np.array([draw])
            with observing():  # a spare's counts are not the batch's
                if self._pipelines:
                    lane = Lane(self._source, Readers(1))
                    lane.start(Batches.cut(one, np.zeros(1, int)), self._task.seeds)
                    try:
                        samples = lane.load(one)
                    finally:
                        lane.stop(release=True)
                else:
                    samples = self._ask_dataset(one)
            if samples:
                current.tally.repeated += 1
                return samples
        cause = current.tally.unreadable[0] if current.tally.unreadable else "The dataset gives None."
        raise DataError(f"A batch has no readable sample, and none of {len(spares)} others can fill it. {cause}")

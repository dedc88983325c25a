"""What a worker does: follow its task for the epoch, and make a batch in each slot that it is offered."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from loaderbench.catalog.reader import Reader
from loaderbench.columns import Array
from loaderbench.loading.dataset import pipeline_of
from loaderbench.loading.direct.assemble import SlotCollator
from loaderbench.loading.direct.readahead import ReadAhead
from loaderbench.loading.direct.slot import Slot
from loaderbench.loading.pipeline import Pipeline
from loaderbench.loading.plan import Batches
from loaderbench.loading.seeds import SampleSeeds, random_state_kept
from loaderbench.tally import Tally


class Task(NamedTuple):
    """One worker's part of an epoch. One with no batches only ends the epoch before."""

    batches: dict[int, Batches]  # by lane
    seeds: SampleSeeds | None = None
    release: bool = False  # first unmap the dataset's files, and forget its cached shards


BatchRequest = tuple[int, int]  # make the next batch of this lane, in this slot


class FilledSlot(NamedTuple):
    description: bytes  # for Slot.open
    used: int
    tally: Tally


class BatchBuilder:
    def __init__(self, dataset: Any, pad_value: float | Mapping[str, float], left: bool, workers: int) -> None:
        self._dataset, self._pad_value, self._left, self._workers = dataset, pad_value, left, max(workers, 1)
        self._reader: Reader | None = None  # keeps its maps and shards from epoch to epoch
        self._readers: dict[int, ReadAhead] = {}  # its sibling for each lane
        self._remaining: dict[int, Iterator[Array]] = {}

    def begin(self, task: Task) -> None:
        for reader in self._readers.values():
            if task.release:
                reader.close()
            else:
                reader.stop()
        self._pipeline, self._seeds = pipeline_of(self._dataset), task.seeds
        self._remaining = {lane: iter(batches) for lane, batches in task.batches.items()}
        if self._pipeline:
            for lane, batches in task.batches.items():
                if lane not in self._readers:
                    self._reader = self._reader or self._pipeline.reader(self._workers)
                    self._readers[lane] = ReadAhead(self._reader.sibling(), self._pipeline.catalog)
                self._readers[lane].start(batches)

    def build(self, lane: int, slot: Slot) -> FilledSlot:
        rows, pipeline = next(self._remaining[lane]).tolist(), self._pipeline
        if pipeline and not pipeline.transform:
            return self._build_in_one_pass(pipeline, self._readers[lane], rows, slot)
        tally = Tally()
        with random_state_kept():
            if pipeline:
                samples = pipeline.load(self._readers[lane], rows, tally, self._seeds)
            else:
                samples = self._ask_dataset(rows, tally)
        return FilledSlot(SlotCollator(samples, tally, self._pad_value, self._left).fill(slot), slot.used, tally)

    def _build_in_one_pass(self, pipeline: Pipeline, reader: ReadAhead, rows: list[int], slot: Slot) -> FilledSlot:
        """Each value goes from the bytes that were read straight into the slot."""
        tally = Tally()
        samples = pipeline.load(reader, rows, tally, finish=False)
        description = SlotCollator(samples, tally, self._pad_value, self._left, pipeline.catalog.codecs).fill(slot)
        reader.batch_was_copied(len(rows))
        return FilledSlot(description, slot.used, tally)

    def _ask_dataset(self, rows: list[int], tally: Tally) -> list[Any]:
        samples = []
        for row in rows:
            if self._seeds:
                self._seeds.apply(row)
            if (sample := self._dataset[row]) is not None:
                samples.append(sample)
        tally.samples += len(samples)
        return samples

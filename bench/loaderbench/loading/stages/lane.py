"""The samples of one lane's batches, from whichever of a source's datasets each is in."""

from itertools import pairwise
from typing import Any

import numpy as np

from loaderbench.catalog.reader import Reader
from loaderbench.columns import Array
from loaderbench.errors import DataError
from loaderbench.loading.order.batches import Batches
from loaderbench.loading.order.seeds import SampleSeeds
from loaderbench.loading.source import Source
from loaderbench.loading.stages.assemble import Declined, SlotCollator
from loaderbench.loading.stages.pipeline import Pipeline
from loaderbench.loading.stages.readahead import ReadAhead
from loaderbench.loading.transport.slot import Slot
from loaderbench.observer import current


class Readers:
    """A worker's reader for each dataset. It keeps its maps and shards from epoch to epoch, and lanes share them."""

    def __init__(self, workers: int) -> None:
        self._workers = workers
        self._readers: dict[int, Reader] = {}

    def sibling(self, leaf: int, pipeline: Pipeline) -> Reader:
        if leaf not in self._readers:
            self._readers[leaf] = pipeline.reader(self._workers)
        return self._readers[leaf].sibling()


class Lane:
    def __init__(self, source: Source, readers: Readers) -> None:
        self._source, self._shared = source, readers
        self._readers: dict[int, ReadAhead] = {}  # by leaf

    def start(self, batches: Batches, seeds: SampleSeeds) -> None:
        self._pipelines, self._seeds, self._done = self._source.pipelines, seeds, 0
        self._leaves, self._rows = self._source.locate(batches.rows)
        for leaf, pipeline in enumerate(self._pipelines):
            if not (is_its := self._leaves == leaf).any():
                continue
            if leaf not in self._readers:
                self._readers[leaf] = ReadAhead(self._shared.sibling(leaf, pipeline), pipeline.catalog)
            rows = self._rows if len(self._pipelines) == 1 else self._rows[is_its]
            places = seeds.crop_places(batches.rows[is_its]) if pipeline.crop else None
            self._readers[leaf].start(rows, int(is_its[: len(batches[0])].sum()), places)

    def load(self, draws: Array, finish: bool = True) -> list[Any]:
        """``draws`` are those of its next batch. See ``Pipeline.load``."""
        batch = slice(self._done, self._done + len(draws))
        self._done, rows = batch.stop, self._rows[batch].tolist()
        self._last_size = len(rows)
        if len(self._pipelines) == 1:
            return self._load(0, rows, draws, finish)
        leaves, samples = self._leaves[batch], []
        for start, end in pairwise([0, *(np.flatnonzero(np.diff(leaves)) + 1).tolist(), len(rows)]):
            samples += self._load(leaves.item(start), rows[start:end], draws[start:end], finish)
        return samples

    def gather(self, count: int, collator: SlotCollator, slot: Slot) -> bytes | None:
        """Write its next batch in one piece. If that cannot be done, ``load`` is to be called instead."""
        if len(self._pipelines) > 1:
            return None
        rows, used = self._rows[self._done : self._done + count], slot.used
        try:
            description = self._gather_stored(rows, collator, slot)
        except (Declined, DataError, OSError):
            slot.used = used
            return None
        self._done += count
        self._readers[0].skip(count)
        return description

    def _gather_stored(self, rows: Array, collator: SlotCollator, slot: Slot) -> bytes:
        if (fields := self._readers[0].gather(rows)) is None:
            raise Declined
        description = collator.fill_gathered(slot, self._pipelines[0].catalog.keys._items(rows.tolist()), fields)
        tally = current.tally
        tally.bytes_read = tally.bytes_used = tally.payload_bytes
        tally.longest = next(iter(fields.values())).largest[-1]
        self._readers[0].batch_was_copied(len(rows))
        return description

    def _load(self, leaf: int, rows: list[int], draws: Array, finish: bool) -> list[Any]:
        def seed(at: int) -> None:
            self._seeds.apply(draws.item(at))

        return self._pipelines[leaf].load(self._readers[leaf], rows, seed, finish)

    def batch_was_copied(self) -> None:
        for reader in self._readers.values():
            reader.batch_was_copied(self._last_size)

    def stop(self, release: bool) -> None:
        for reader in self._readers.values():
            if release:
                reader.close()
            else:
                reader.stop()

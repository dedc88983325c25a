"""The samples of one lane's batches, from whichever of a source's datasets each is in."""

from collections.abc import Callable
from itertools import pairwise
from typing import Any

import numpy as np

from loaderbench.catalog.reader import Reader
from loaderbench.columns import Array
from loaderbench.errors import DataError
from loaderbench.loading.batches import Batches
from loaderbench.loading.direct import wav_batch
from loaderbench.loading.direct.assemble import Declined, SlotCollator
from loaderbench.loading.direct.readahead import SAMPLES_BEFORE_RETRY, ReadAhead
from loaderbench.loading.direct.slot import Slot
from loaderbench.loading.pipeline import Pipeline
from loaderbench.loading.seeds import SampleSeeds
from loaderbench.loading.source import Source
from loaderbench.tally import Tally

Gather = Callable[[Array, SlotCollator, Slot], bytes]  # a way of writing some rows in one piece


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
        self._may_have_wavs = wav_batch.suits(self._pipelines[0])
        self._declines_until, self._last_batch_waits = dict[Gather, int](), 0
        self._leaves, self._rows = self._source.locate(batches.rows)
        for leaf, pipeline in enumerate(self._pipelines):
            if not (is_its := self._leaves == leaf).any():
                continue
            if leaf not in self._readers:
                self._readers[leaf] = ReadAhead(self._shared.sibling(leaf, pipeline), pipeline.catalog)
            rows = self._rows if len(self._pipelines) == 1 else self._rows[is_its]
            places = seeds.crop_places(batches.rows[is_its]) if pipeline.crop else None
            self._readers[leaf].start(rows, int(is_its[: len(batches[0])].sum()), places)

    def load(self, draws: Array, tally: Tally, finish: bool = True) -> list[Any]:
        """``draws`` are those of its next batch. See ``Pipeline.load``."""
        batch = slice(self._done, self._done + len(draws))
        self._done, rows = batch.stop, self._rows[batch].tolist()
        self._last_size = len(rows)
        if len(self._pipelines) == 1:
            return self._load(0, rows, draws, tally, finish)
        leaves, samples = self._leaves[batch], []
        for start, end in pairwise([0, *(np.flatnonzero(np.diff(leaves)) + 1).tolist(), len(rows)]):
            samples += self._load(leaves.item(start), rows[start:end], draws[start:end], tally, finish)
        return samples

    def gather(self, count: int, collator: SlotCollator, slot: Slot) -> bytes | None:
        """Write its next batch in one piece. If that cannot be done, ``load`` is to be called instead."""
        if (gather := self._way_to_gather()) is None or self._done < self._declines_until.get(gather, 0):
            return None
        rows, used = self._rows[self._done : self._done + count], slot.used
        try:
            description = gather(rows, collator, slot)
        except (Declined, DataError, OSError):
            slot.used = used
            if self._may_have_wavs:  # the files were read in vain, and the next are likely to be of the same sort
                self._declines_until[gather], self._last_batch_waits = self._done + SAMPLES_BEFORE_RETRY, 0
            return None
        self._done += count
        self._readers[0].skip(count)
        return description

    def _way_to_gather(self) -> Gather | None:
        if len(self._pipelines) > 1:
            return None
        if not self._may_have_wavs:
            return self._gather_stored
        if self._readers[0].reads_plainly:
            return self._gather_cached_wavs
        return self._gather_announced_wavs if self._readers[0].announcing_keeps_up else None

    def _gather_cached_wavs(self, rows: Array, collator: SlotCollator, slot: Slot) -> bytes:
        batch = wav_batch.WavBatch(self._pipelines[0], collator.tally, self._last_batch_waits)
        description = self._write_wavs(batch, rows.tolist(), collator, slot)
        self._last_batch_waits = batch.waits
        return description

    def _gather_announced_wavs(self, rows: Array, collator: SlotCollator, slot: Slot) -> bytes:
        if not self._readers[0].announce_past(len(rows)):
            raise Declined
        batch = wav_batch.AnnouncedWavBatch(self._pipelines[0], collator.tally, len(rows))
        return self._write_wavs(batch, rows.tolist(), collator, slot)

    def _write_wavs(self, batch: wav_batch.WavBatch, rows: list[int], collator: SlotCollator, slot: Slot) -> bytes:
        keys = self._pipelines[0].catalog.keys._items(rows)
        return collator.fill_gathered(slot, keys, batch.fields(rows, keys))

    def _gather_stored(self, rows: Array, collator: SlotCollator, slot: Slot) -> bytes:
        if (fields := self._readers[0].gather(rows)) is None:
            raise Declined
        description = collator.fill_gathered(slot, self._pipelines[0].catalog.keys._items(rows.tolist()), fields)
        tally = collator.tally
        tally.bytes_read = tally.bytes_used = tally.payload_bytes
        tally.longest = next(iter(fields.values())).largest[-1]
        self._readers[0].batch_was_copied(len(rows))
        return description

    def _load(self, leaf: int, rows: list[int], draws: Array, tally: Tally, finish: bool) -> list[Any]:
        def seed(at: int) -> None:
            self._seeds.apply(draws.item(at))

        return self._pipelines[leaf].load(self._readers[leaf], rows, tally, seed, finish)

    def batch_was_copied(self) -> None:
        for reader in self._readers.values():
            reader.batch_was_copied(self._last_size)

    def stop(self, release: bool) -> None:
        for reader in self._readers.values():
            if release:
                reader.close()
            else:
                reader.stop()

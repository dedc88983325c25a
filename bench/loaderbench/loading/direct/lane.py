"""The samples of one lane's batches, from whichever of a source's datasets each is in."""

from collections.abc import Callable
from itertools import pairwise
from typing import Any

import numpy as np

from loaderbench.catalog.reader import Gathered, Reader
from loaderbench.columns import Array
from loaderbench.loading.batches import Batches
from loaderbench.loading.direct.readahead import ReadAhead
from loaderbench.loading.pipeline import Pipeline
from loaderbench.loading.seeds import SampleSeeds
from loaderbench.loading.source import Source
from loaderbench.tally import Tally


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

    def gather(self, count: int, write: Callable[[list[str], dict[str, Gathered]], bytes | None]) -> bytes | None:
        """Give its next batch to ``write`` in one piece. If that cannot be done, ``load`` is to be called instead."""
        rows = self._rows[self._done : self._done + count]
        if len(self._pipelines) > 1 or (fields := self._readers[0].gather(rows)) is None:
            return None
        if written := write(self._pipelines[0].catalog.keys._items(rows.tolist()), fields):
            self._done += count
            self._readers[0].skip(count)
            self._readers[0].batch_was_copied(count)
        return written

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

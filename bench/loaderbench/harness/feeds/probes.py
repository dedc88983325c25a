"""Engines that answer a question instead of feeding a model: they replay batches, or time each stage."""

import copy
import dataclasses
import time
from collections.abc import Iterable, Iterator
from functools import partial
from itertools import cycle, islice
from typing import Any, cast

import numpy as np
import torch

from loaderbench.catalog.base import Fields, RandomAccess, Stream
from loaderbench.catalog.files import FileSource
from loaderbench.codecs.audio import library as audio
from loaderbench.codecs.base import decode, parse
from loaderbench.errors import DataError, StorageError
from loaderbench.harness.feeds.base import Feed, Job
from loaderbench.harness.feeds.torch_loader import TorchFeed
from loaderbench.io.local import read_whole
from loaderbench.loading.collate import collate
from loaderbench.loading.dataset import GenericDataset, Reader
from loaderbench.tally import Array, Delivery, Encoded, Sound, Tally

_REPLAYED_BATCHES = 8


def _load_some(job: Job) -> list[Any]:
    rows = job.rows[: _REPLAYED_BATCHES * job.case.batch_size]
    return job.dataset.reader(rows, None)(rows.tolist(), Tally())


class ReplayFeed(Feed):
    """Batches that are in memory already: the ceiling, with no loading at all."""

    def prepare(self) -> None:
        samples, size = _load_some(self.job), self.job.case.batch_size
        self._ready = [collate(samples[start : start + size], Tally()) for start in range(0, len(samples), size)]

    def start(self, epoch: int) -> float:
        return 0.0

    def batches(self) -> Iterator[Delivery]:
        for rows, batch in zip(self.job.batches(0), cycle(self._ready), strict=False):
            yield Delivery(batch, Tally(len(rows)))


class _Replayed(GenericDataset):
    samples: list[Any]

    def reader(self, rows: Array, seed: int | None) -> Reader:
        endless = cycle(self.samples)

        def load(rows: Iterable[int], tally: Tally) -> list[Any]:
            samples = list(islice(endless, len(list(rows))))
            tally.samples += len(samples)
            return samples

        return load


class HopFeed(TorchFeed):
    """Workers whose samples are in memory already: all that is left is to collate them and hand them over."""

    def prepare(self) -> None:
        replayed = copy.copy(self.job.dataset)
        replayed.__class__ = _Replayed
        cast(_Replayed, replayed).samples = _load_some(self.job)
        self.job = dataclasses.replace(self.job, dataset=replayed)


class _Stopwatch:
    def __init__(self, tally: Tally) -> None:
        self._tally, self._last = tally, time.perf_counter()

    def lap(self, stage: str, annotation: str = "") -> None:
        now, name = time.perf_counter(), f"{stage}/{annotation}"
        self._tally.stages[name] = self._tally.stages.get(name, 0.0) + now - self._last
        self._last = now


class StagedFeed(Feed):
    """The work of a DataLoader without workers, with a stopwatch between the stages."""

    def _fetch(self, row: int, tally: Tally, watch: _Stopwatch) -> tuple[str, Fields]:
        source, limit = self.job.dataset.index.source, self.job.case.max_sample_bytes
        if isinstance(source, Stream):
            row, fields = next(self._stream)
        elif not isinstance(source, FileSource):
            fields = cast(RandomAccess, source).read(row, source.keys[row], limit, tally)
        else:
            fields = {}
            for name, path in source.paths(row, source.keys[row]).items():
                fields[name] = Encoded(read_whole(path, limit, tally, partial(watch.lap, "open", name)), path)
                tally.bytes_read += len(fields[name].content)
                watch.lap("read", name)
        key = source.keys[row]
        if not isinstance(source, FileSource):
            watch.lap("read")
        return key, fields

    def _sample(self, row: int, tally: Tally, watch: _Stopwatch) -> Any:
        dataset = self.job.dataset
        key, fields = self._fetch(row, tally, watch)
        sample: dict[str, Any] = {"key": key}
        for name, kind in dataset.index.source.kinds.items():
            value = fields.get(name, "" if kind == "text" else torch.empty(0))
            if isinstance(value, Encoded):
                value = parse(value, dataset.options, tally)
            if isinstance(value, Sound) and dataset.options.sample_rate not in (None, value.rate):
                watch.lap("decode", name)
                value = audio.conform(value, dataset.options)
                watch.lap("resample", name)
            sample[name] = decode(value, dataset.options, tally)
            watch.lap("decode", name)
        if dataset.transform:
            sample = dataset.transform(sample)
            watch.lap("transform")
        return sample

    def _batch(self, rows: Array) -> Delivery:
        tally = Tally()
        watch, samples = _Stopwatch(tally), []
        for row in rows.tolist():
            try:
                samples.append(self._sample(row, tally, watch))
            except DataError as error:
                if self.job.case.on_error == "fail" or isinstance(error, StorageError):
                    raise
                tally.unreadable.append(error.cause)
        tally.samples = tally.staged_samples = len(samples)
        batch = collate(samples, tally)
        del samples
        watch.lap("collate")
        return Delivery(batch, tally)

    def start(self, epoch: int) -> float:
        source, began = self.job.dataset.index.source, time.perf_counter()
        batches = self.job.batches(epoch)
        source.open()
        if isinstance(source, Stream) and batches:
            self._stream = source.stream(np.concatenate(batches), None, Tally())
        self._rest = map(self._batch, batches)
        for batch, tally in islice(self._rest, 1):
            if not source.shared_files:  # start-up, unless it fetched a shard for the batches after it
                tally.stages, tally.staged_samples = {}, 0
            self.first.append(Delivery(batch, tally))
        return time.perf_counter() - began

    def batches(self) -> Iterator[Delivery]:
        yield from self._hand_over_first()
        yield from self._rest

"""GenericDataset: annotation folders as a map-style PyTorch dataset."""

import operator
import os
import time
import traceback
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any, Self, cast

import numpy as np
import torch
from torch.utils.data import Dataset, IterableDataset, get_worker_info

from loaderbench.catalog.base import Fields, RandomAccess, Stream
from loaderbench.catalog.index_file import saved_index
from loaderbench.catalog.join import Index, build_index, concerns
from loaderbench.catalog.sharing import built_by_rank_zero
from loaderbench.codecs.base import decode
from loaderbench.codecs.options import Options
from loaderbench.columns import StringArray
from loaderbench.errors import DataError, StorageError, WorkerError, printable
from loaderbench.loading.plan import BatchSampler, Order, this_rank
from loaderbench.tally import DEFAULT_SAMPLE_LIMIT, Array, Tally

Sample = dict[str, Any]
Reader = Callable[[Iterable[int], Tally], list[Any]]


def _transformed(sample: Sample, transform: Callable[[Sample], Any]) -> Any:
    key = printable(sample["key"])
    try:
        delivered = transform(sample)
    except Exception as error:
        place = traceback.extract_tb(error.__traceback__)[-1]
        error.add_note(f"(in the transform, on '{key}', at {place.filename}:{place.lineno})")
        raise
    if delivered is None:
        raise DataError(f"The transform returned None for '{key}'. Return the sample.")
    return delivered


class GenericDataset(Dataset[Any]):
    """Samples joined by key across annotation folders: ``{"key": "s1/a", "wavs": Tensor, ...}``.

    Args:
        root: The folder that holds the annotation folders, or a store from ``loaderbench convert``.
        annotations: ``NAME[=GLOB][:SUFFIX]`` for each field, as for ``-a``.
        decoder: ``"fast"`` or ``"stock"``; their values are equal.
        sample_rate: Resample audio to this rate; None keeps each file's own.
        channels: ``"mono"`` averages to ``[T]``; ``"keep"`` gives ``[C, T]``.
        transform: Called on each sample; returns the sample to deliver.
        missing: For a sample that lacks an annotation: ``"drop"``, ``"fail"``, or ``"keep"``, which
            delivers an empty tensor or string in that field.
        on_error: For an unreadable file: ``"fail"`` raises DataError; ``"skip"`` warns and gives None,
            which ``autocollate`` leaves out.
        max_sample_bytes: Refuse a file that decodes to more than this.
        index: A file that keeps the listing of the folders for next time, as ``--index`` does.
        share_index: Under torch.distributed, let rank 0 list the folders for all. Every rank must then
            construct the dataset at the same point.
    """

    def __init__(
        self,
        root: str | os.PathLike[str],
        annotations: Sequence[str] | str = (),
        *,
        missing: str = "drop",
        decoder: str = "fast",
        sample_rate: int | None = None,
        channels: str = "mono",
        transform: Callable[[Sample], Any] | None = None,
        on_error: str = "fail",
        max_sample_bytes: int = DEFAULT_SAMPLE_LIMIT,
        index: str | os.PathLike[str] | None = None,
        share_index: bool = False,
    ) -> None:
        options = Options(decoder, sample_rate, channels, max_sample_bytes)
        if on_error not in ("fail", "skip"):
            raise ValueError(f"on_error must be 'fail' or 'skip', not {on_error!r}")
        if transform is not None and not callable(transform):
            raise TypeError(f"transform must be a function from sample to sample, not {transform!r}")
        build = partial(build_index, root, annotations, missing)
        if index is not None:
            build = partial(saved_index, Path(index), root, annotations, missing, warn=warnings.warn)
        self._open(built_by_rank_zero(build) if share_index else build(), options, transform, on_error)
        for concern in concerns(self.index.found, missing):
            warnings.warn(concern, stacklevel=2)

    @classmethod
    def _over(cls, index: Index, options: Options, transform: Any = None, on_error: str = "fail") -> Self:
        """A dataset over an index that exists already, perhaps built by another rank."""
        dataset = cls.__new__(cls)
        dataset._open(index, options, transform, on_error)
        return dataset

    def _open(self, index: Index, options: Options, transform: Any, on_error: str) -> None:
        if isinstance(index.source, Stream):
            if type(self) not in (GenericDataset, StreamedDataset):
                raise TypeError(
                    f"A {index.source.backend} store is a stream, which a subclass cannot index. Use transform=."
                )
            self.__class__ = StreamedDataset  # only the index can tell, and it is not there when __new__ runs
            self._rank, self._world_size = this_rank()
        self.index, self.options, self.transform, self.on_error = index, options, transform, on_error
        self._kinds = index.source.kinds
        self._rates: set[str] = set()
        self._decode = decode  # the direct engine puts off the last copy

    @property
    def keys(self) -> StringArray:
        return self.index.source.keys

    def __len__(self) -> int:
        return len(self.keys)

    def __getitem__(self, index: int) -> Any:
        tally = Tally()
        samples = self.load([range(len(self))[operator.index(index)]], tally)
        self._warn(tally)
        return samples[0] if samples else None

    def batch_sampler(self, batch_size: int, num_workers: int = 0, seed: int = 0, bucket: bool = False) -> BatchSampler:
        """A shuffle for ``DataLoader(batch_sampler=...)`` that reads each shard of a store once."""
        return BatchSampler(Order.of(self.index.source, bucket=bucket), len(self), batch_size, num_workers, seed)

    def _warn(self, tally: Tally) -> None:
        for problem in tally.unreadable:
            warnings.warn(problem, stacklevel=3)
        if "repaired" in tally.files:
            warnings.warn("A WAV header has a wrong data size; the frames present were loaded.", stacklevel=3)
        rates = {name for name in tally.files if name.endswith(" Hz")}
        if not rates <= self._rates and not self.options.sample_rate:
            self._rates |= rates
            if len(self._rates) > len(rates):
                warnings.warn(f"Mixed sample rates ({', '.join(sorted(self._rates))}); set sample_rate=.", stacklevel=3)

    def reader(self, rows: Array, seed: int | None) -> Reader:
        """A ``load`` for one worker, which will ask for ``rows`` in that order."""
        self.index.source.open()
        return self.load

    def load(self, rows: Iterable[int], tally: Tally) -> list[Any]:
        """The samples in ``rows``, less any that were skipped. What they took is added to ``tally``."""
        source, limit = cast(RandomAccess, self.index.source), self.options.max_sample_bytes

        def read(row: int) -> tuple[str, Fields]:
            key = source.keys[row]
            return key, source.read(row, key, limit, tally)

        return self._samples(rows, read, tally)

    def _samples(self, rows: Iterable[int], read: Callable[[int], tuple[str, Fields]], tally: Tally) -> list[Any]:
        samples = []
        for row in rows:
            heard, began = tally.audio_seconds, time.perf_counter()
            try:
                key, fields = read(row)
                tally.read_seconds += time.perf_counter() - began
                sample: Sample = {"key": key}
                for name, kind in self._kinds.items():
                    if name in fields:
                        sample[name] = self._decode(fields[name], self.options, tally, key)
                    else:
                        sample[name] = "" if kind == "text" else torch.empty(0)
            except DataError as error:
                if self.on_error == "fail" or isinstance(error, StorageError):
                    raise
                tally.audio_seconds = heard
                tally.unreadable.append(error.cause)
                continue
            samples.append(_transformed(sample, self.transform) if self.transform else sample)
        tally.samples += len(samples)
        return samples


class StreamedDataset(GenericDataset, IterableDataset[Any]):
    """What GenericDataset gives for a store that is read in sequence.

    Iterating yields each sample once over all ranks and workers: in key order, or shuffled after ``set_epoch``.
    """

    _shuffle: tuple[int, int] | None = None

    def set_epoch(self, epoch: int, seed: int = 0) -> None:
        """Call it before each epoch. Persistent workers keep the order that they started with."""
        self._shuffle = (seed, epoch)

    def __len__(self) -> int:
        """This rank's samples."""
        return len(range(self._rank, len(self.keys), self._world_size))

    def __getitem__(self, index: int) -> Any:
        raise TypeError(f"A {self.index.source.backend} store is a stream: iterate over it, or use another backend.")

    def __iter__(self) -> Iterator[Any]:
        order, rows, seed = Order.of(self.index.source), np.arange(len(self.keys)), None
        if self._shuffle:
            rows = order.shuffled(rows, *self._shuffle)
        rows = order.share(rows, self._rank, self._world_size)
        if worker := get_worker_info():
            rows = order.share(rows, worker.id, worker.num_workers)
        if self._shuffle:
            seed = hash((*self._shuffle, *rows[:1].tolist()))
        load = self.reader(rows, seed)
        for row in rows.tolist():
            tally = Tally()
            yield from load([row], tally)
            self._warn(tally)

    def reader(self, rows: Array, seed: int | None) -> Reader:
        """Its ``load`` gives the next samples of the stream, as many as it is asked for."""
        source, fetched = cast(Stream, self.index.source), Tally()
        source.open()
        stream = source.stream(rows, seed, fetched)

        def read(_: int) -> tuple[str, Fields]:
            try:
                row, fields = next(stream)
            except DataError as error:  # the rest of the stream is lost with it, so it cannot be skipped
                raise WorkerError(str(error)) from None
            return source.keys[row], fields

        def load(rows: Iterable[int], tally: Tally) -> list[Any]:
            try:
                samples = self._samples(rows, read, tally)
            except WorkerError as error:
                raise DataError(str(error)) from None
            tally.add(fetched)
            fetched.bytes_read = fetched.bytes_used = fetched.retries = 0  # the stream keeps this same object
            fetched.request_seconds = []
            return samples

        return load

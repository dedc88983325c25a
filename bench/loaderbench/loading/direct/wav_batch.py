"""A batch of loose WAV files in one piece: each is written into the slot while it is still in the CPU's cache.

This is only for files that need no thought. Whatever is unusual, wrong or slow to read is left to the pipeline,
which then reads the whole batch again.
"""

import os
import time
from functools import partial
from typing import Any

import numpy as np

from loaderbench.catalog.folders import FolderCatalog
from loaderbench.catalog.reader import Gathered
from loaderbench.codecs.audio import wav
from loaderbench.codecs.audio.sound import FLOAT_BYTES
from loaderbench.codecs.base import Encoded, last_suffix
from loaderbench.columns import Array
from loaderbench.io.files import read_sample
from loaderbench.loading.direct.assemble import Declined, load_kernel
from loaderbench.loading.direct.readahead import WORTH_A_THREAD, waits
from loaderbench.loading.pipeline import Pipeline
from loaderbench.tally import Tally

_PCM16, _FLOAT32 = np.dtype("<i2"), np.dtype("f4")
_MOST_WAITS = 1  # in two batches running; storage that makes it wait more is better read ahead
_SLOW_SHARE = 0.75  # of an announced batch's samples
_RIFF_SIZE_END = 8  # the bytes from 4 to here hold the file's size, which no decoder goes by


def suits(pipeline: Pipeline) -> bool:
    """Whether it is worth trying: the files themselves are not looked at."""
    catalog, options = pipeline.catalog, pipeline.options
    if not isinstance(catalog, FolderCatalog) or not catalog.is_local or not catalog.audio or pipeline.crop:
        return False
    if options.decoder != "fast" or options.channels != "mono" or options.codecs:
        return False
    return all(codec.kind != "image" for codec in catalog.codecs.values()) and load_kernel() is not None


class WavBatch:
    """The reading of one batch. If it raises Declined or a file's error, the tally is to be thrown away."""

    def __init__(self, pipeline: Pipeline, tally: Tally, last_batch_waits: int) -> None:
        self._catalog, self._options, self._tally = pipeline.catalog, pipeline.options, tally
        self._waits_before, self._waits_allowed = waits(), _MOST_WAITS - last_batch_waits
        self.waits = 0

    def fields(self, rows: list[int], keys: list[str]) -> dict[str, Gathered | list[Any]]:
        """Sounds are still in their files, and other values are as ``Pipeline.load`` gives them unfinished."""
        samples = list(map(self._catalog.paths, rows, keys))
        if any(len(paths) < len(self._catalog.codecs) for paths in samples):
            raise Declined
        fields: dict[str, Gathered | list[Any]] = {}
        for name, codec in self._catalog.codecs.items():
            paths = [sample[name] for sample in samples]
            if codec.kind == "audio":
                fields[name] = self._sounds(name, paths)
            else:
                files = (Encoded(self._read(path), path) for path in paths)
                fields[name] = [codec.load(file, self._options, self._tally, finish=False) for file in files]
        return fields

    def _read(self, path: str) -> bytes:
        began = time.perf_counter()
        content = read_sample(path, self._options.max_sample_bytes, self._tally)
        self._after_reading(began, len(content))
        return content

    def _after_reading(self, began: float, size: int) -> None:
        seconds = time.perf_counter() - began
        if self._is_too_slow(seconds):
            raise Declined
        self._tally.read_seconds += seconds
        self._tally.bytes_read += size
        self._tally.bytes_used += size

    def _is_too_slow(self, seconds: float) -> bool:
        self.waits = waits() - self._waits_before
        return self.waits > self._waits_allowed

    def _size(self, path: str) -> int:
        began = time.perf_counter()
        size = os.stat(path).st_size
        self._after_reading(began, 0)
        return size

    def _sounds(self, name: str, paths: list[str]) -> Gathered:
        """All must have the first file's header, so that their sizes tell how long the batch is."""
        if last_suffix(paths[0]) != ".wav":
            raise Declined
        first = self._read(paths[0])
        if (data := wav.find_data(first)) is None or (found := wav.plain_format(data.format)) is None:
            raise Declined
        dtype, channels, rate = found
        if dtype != _PCM16 or channels != 1 or self._options.sample_rate not in (None, rate):
            raise Declined
        sizes = [len(first), *map(self._size, paths[1:])]
        lengths = [(size - data.start) // _PCM16.itemsize for size in sizes]
        longest, tally = max(lengths), self._tally
        if min(lengths) < 1 or longest * FLOAT_BYTES > self._options.max_sample_bytes:
            raise Declined
        tally.files.fast += len(paths)
        tally.files.rates[rate] = tally.files.rates.get(rate, 0) + len(paths)
        tally.delivered_rates.add((name, rate))
        tally.audio_seconds += sum(lengths) / rate
        if name == self._catalog.timed_field:
            tally.longest = longest / rate
        pad_into = partial(self._pad_into, first, data, paths, lengths)
        return Gathered(_FLOAT32, np.array(lengths)[:, None], (longest,), sum(lengths), pad_into)

    def _pad_into(
        self, first: bytes, data: wav.DataChunk, paths: list[str], lengths: list[int], batch: Array, fill: float
    ) -> bool:
        header, scale_and_pad = first[_RIFF_SIZE_END : data.size_offset], load_kernel().scale_and_pad
        for row, length in enumerate(lengths):
            content = self._read(paths[row]) if row else first
            if not content.startswith(b"RIFF") or not content.startswith(header, _RIFF_SIZE_END):
                return False
            stated = int.from_bytes(content[data.size_offset : data.start], "little")
            if not stated == len(content) - data.start == length * _PCM16.itemsize:
                return False
            scale_and_pad(np.frombuffer(content, _PCM16, length, data.start), batch[row])
            if fill:
                batch[row, length:] = fill
        return True


class AnnouncedWavBatch(WavBatch):
    """One whose files the kernel is already fetching. Short waits are usual, but many long ones call for threads."""

    def __init__(self, pipeline: Pipeline, tally: Tally, samples: int) -> None:
        super().__init__(pipeline, tally, 0)
        self._slow_reads_left = samples * _SLOW_SHARE

    def _is_too_slow(self, seconds: float) -> bool:
        if seconds > WORTH_A_THREAD:
            self._slow_reads_left -= 1
        return self._slow_reads_left < 0

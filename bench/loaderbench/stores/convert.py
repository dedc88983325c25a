"""Repacking annotation folders into a store, and checking the result."""

import contextlib
import hashlib
import io
import json
import os
import shutil
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any, TypeVar

import msgspec
import numpy as np
import soundfile

from loaderbench.catalog.base import Fields
from loaderbench.catalog.files import FileSource
from loaderbench.codecs.audio import library as audio
from loaderbench.codecs.base import parse
from loaderbench.codecs.options import Options
from loaderbench.errors import DataError, StorageError, UsageError, WriteError, describe, printable
from loaderbench.io import remote
from loaderbench.io.local import stamps, write_atomically
from loaderbench.stores import implementation, lookup, staging
from loaderbench.stores import manifest as manifests
from loaderbench.stores.base import StoreWriter
from loaderbench.stores.manifest import Manifest
from loaderbench.stores.tensors import size_of
from loaderbench.tally import DEFAULT_SHARD_BYTES, Array, Encoded, Sound, Tally

T = TypeVar("T")
Tick = Callable[[int], object]

_PROBED_SAMPLES = 32
_OVERHEAD_A_SAMPLE = 2048  # headers, and the part of a disk block that is left empty


def in_parallel(work: Callable[[int], T], rows: Iterable[Any], jobs: int) -> Iterator[T]:
    """The outcomes in order, with only a few waiting. Threads do: reading and decoding release the GIL."""
    with ThreadPoolExecutor(jobs) as pool:
        waiting: deque[Future[T]] = deque()
        for row in rows:
            waiting.append(pool.submit(work, int(row)))
            if len(waiting) > 2 * jobs:
                yield waiting.popleft().result()
        while waiting:
            yield waiting.popleft().result()


def narrowed(sound: Sound) -> Sound:
    """As int16, where that loses nothing."""
    if sound.samples.dtype == np.int16 or not np.all(np.abs(sound.samples) <= 1):
        return sound
    scaled = sound.samples * np.float32(32768)
    whole = scaled.clip(max=32767).astype(np.int16)
    return Sound(whole, sound.rate) if np.array_equal(whole, scaled) else sound


@dataclass(frozen=True)
class Conversion:
    source: FileSource
    rows: Array  # sorted
    backend: str
    options: Options = Options()  # noqa: RUF009 (frozen)
    on_error: str = "fail"
    shard_bytes: int = DEFAULT_SHARD_BYTES

    def fingerprint(self, tick: Tick = lambda samples: None) -> str:
        """It changes with the settings, and with any source file's name, size or time."""
        settings = (self.backend, self.source.kinds, self.on_error, self.shard_bytes, self.options.max_sample_bytes)
        resampling = self.options.sample_rate and (self.options.sample_rate, self.options.channels)
        digest = hashlib.sha256(ascii((manifests.FORMAT_VERSION, settings, resampling)).encode())
        for start in range(0, len(self.rows), 256):
            paths = self.source.files(rows := self.rows[start : start + 256])
            digest.update(ascii((self.source.keys.take(rows).tolist(), paths, stamps(paths))).encode())
            tick(len(rows))
        return digest.hexdigest()

    def _stored_form(self, file: Encoded) -> Any:
        """Every file is decoded, even one that is stored as it is, so that a bad one is found now."""
        value = parse(file, self.options, Tally())
        resampled = isinstance(value, Sound) and self.options.sample_rate not in (None, value.rate)
        if resampled:
            value = audio.conform(value, self.options)
        if lookup(self.backend).decoded:
            return narrowed(value) if isinstance(value, Sound) else value
        if not resampled:
            return file
        content = io.BytesIO()
        soundfile.write(content, value.samples.T, value.rate, "FLOAT", format="WAV")
        return Encoded(content.getvalue(), ".wav")

    def _load(self, row: int) -> tuple[str, Fields | DataError, list[int]]:
        """The key, the sample in its stored form, and the size of each source file."""
        key = self.source.keys[row]
        try:
            files = self.source.read(row, key, self.options.max_sample_bytes, Tally())
            sizes = [len(files[name].content) if name in files else -1 for name in self.source.kinds]
            return key, {name: self._stored_form(file) for name, file in files.items()}, sizes
        except DataError as error:
            return key, error, []

    def estimated_bytes(self) -> int:
        probed = self.rows[np.linspace(0, len(self.rows) - 1, min(len(self.rows), _PROBED_SAMPLES)).astype(int)]
        sizes = [size_of(fields) for _, fields, _ in map(self._load, probed.tolist()) if isinstance(fields, dict)]
        return int((sum(sizes) / max(len(sizes), 1) + _OVERHEAD_A_SAMPLE) * len(self.rows))

    def _write(self, folder: Path, fingerprint: str, jobs: int, tick: Tick, gone: dict[Path, int]) -> Manifest:
        backend = implementation(self.backend)
        began, kinds = time.perf_counter(), self.source.kinds
        samples, unreadable = 0, []
        writer: StoreWriter = backend.Writer(folder, kinds, self.shard_bytes)
        with (
            contextlib.closing(writer),
            (folder / manifests.KEYS).open("wb") as keys,
            (folder / manifests.SIZES).open("wb") as all_sizes,
        ):
            for key, fields, sizes in in_parallel(self._load, self.rows, jobs):
                tick(1)
                if isinstance(fields, DataError):
                    if self.on_error == "fail" or isinstance(fields, StorageError):
                        raise fields
                    unreadable.append(fields.cause)
                    continue
                writer.add(key, fields)
                keys.write(key.encode("utf-8", "surrogatepass") + b"\0")
                all_sizes.write(np.array(sizes, "<i8").tobytes())
                samples += 1
            if not samples:
                raise DataError(f"No sample could be read. {unreadable[0]}")
            layout = writer.finish()
        count, total, sizes_at_top = 1, 0, {}
        for path, size in chain(gone.items(), ((path, path.stat().st_size) for path in staging.files_below(folder))):
            count, total = count + 1, total + size
            if path.parent == folder:
                sizes_at_top[path.name] = size
        staging.flush(folder, count)
        return Manifest(
            backend=self.backend,
            samples=samples,
            annotations=kinds,
            layout=layout,
            sizes=dict(sorted(sizes_at_top.items())),
            file_count=count,
            bytes=total,
            fingerprint=fingerprint,
            seconds=time.perf_counter() - began,
            sample_rate=self.options.sample_rate,
            unreadable=unreadable,
        )

    def write(self, folder: Path, fingerprint: str, estimate: int, jobs: int, tick: Tick) -> Manifest:
        """Write the store into ``folder``, which the caller has claimed."""
        staging.require_empty(folder)
        if (free := shutil.disk_usage(folder).free) < 1.05 * estimate:
            raise WriteError(
                f"The {self.backend} store needs about {estimate / 1e6:,.1f} MB, and {printable(folder)} has "
                f"{free / 1e6:,.1f} MB free. Make room, or choose another folder."
            )
        (folder / manifests.STAGING).mkdir()
        manifest = self.stage(folder / manifests.STAGING, fingerprint, jobs, tick, {})
        staging.publish(folder)
        return manifest

    def stage(self, folder: Path, fingerprint: str, jobs: int, tick: Tick, gone: dict[Path, int]) -> Manifest:
        """Write the store's files and then its manifest. ``gone`` has the sizes of any that ``tick`` takes away."""
        try:
            manifest = self._write(folder, fingerprint, jobs, tick, gone)
            write_atomically(folder / manifests.NAME, json.dumps(msgspec.to_builtins(manifest)).encode())
        except (DataError, UsageError):
            raise
        except Exception as error:  # each library has its own way of reporting a full disk
            raise WriteError(
                f"Cannot write the store in {printable(folder.parent)} ({printable(describe(error))[:200]}). "
                "If the disk is full, make room or choose another folder, and convert again."
            ) from error
        return manifest


def refuse_inside(folder: str | Path, root: str, option: str) -> None:
    inner, outer = (path if remote.is_url(path) else os.path.realpath(path) for path in (str(folder), root))
    if f"{inner}/".startswith(outer.rstrip("/") + "/"):
        raise UsageError(f"{printable(folder)} is inside the dataset, which is never written to. Change {option}.")

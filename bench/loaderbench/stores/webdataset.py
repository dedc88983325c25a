"""Tar shards of the original bytes, streamed by the webdataset library.

The byte offset of each sample is kept beside the shards. A reader can then start in the middle of one,
so the samples split exactly over any number of ranks and workers, and none reads another's bytes.
"""

import random
import re
import tarfile
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any, BinaryIO, cast
from urllib.parse import quote

import numpy as np
import webdataset
from webdataset.tariterators import group_by_keys, tar_file_expander

from loaderbench.catalog.base import Fields, Stream
from loaderbench.columns.ragged import offsets_of
from loaderbench.errors import StorageError, describe
from loaderbench.io.local import read_bytes
from loaderbench.stores.base import Store, StoreWriter
from loaderbench.stores.manifest import Manifest, damaged
from loaderbench.tally import Array, Kind, Tally, last_suffix

_OFFSETS = "offsets.int64"
_REQUEST_BYTES = 8 * 2**20
_BUFFER_SAMPLES, _BUFFER_BYTES = 1000, 256 * 2**20  # of the shuffle buffer, whichever is less


def _member_key(key: str) -> str:
    """The library ends a key at its first dot, and skips names that start with two underscores."""
    return re.sub("^_", "%5F", quote(key, errors="surrogatepass").replace(".", "%2E"))


def _member_field(name: str, number: int) -> str:
    return name if re.fullmatch("[a-z][a-z0-9_-]*", name) else f"{number}-field"


class Writer(StoreWriter):
    def __init__(self, folder: Path, kinds: dict[str, Kind], shard_bytes: int) -> None:
        super().__init__(folder, kinds, shard_bytes)
        self._members = {name: _member_field(name, number) for number, name in enumerate(kinds)}
        self._shards: list[dict[str, Any]] = []
        self._offsets = (folder / _OFFSETS).open("wb")
        self._file: BinaryIO | None = None
        self._tar: Any = None

    def add(self, key: str, fields: Fields) -> None:
        if self._tar is None or self._tar.tarstream.offset >= self.shard_bytes:
            self._end_shard()
            self._shards.append({"file": f"shard-{len(self._shards):06d}.tar", "samples": 0})
            self._file = (self.folder / self._shards[-1]["file"]).open("wb")
            self._tar = webdataset.TarWriter(self._file, encoder=False, mtime=0, format="GNU_FORMAT")
        self._offsets.write(self._tar.tarstream.offset.to_bytes(8, "little"))
        members = {self._members[name] + last_suffix(file.name): file.content for name, file in fields.items()}
        self._tar.write({"__key__": _member_key(key), **members})
        self._shards[-1]["samples"] += 1

    def _end_shard(self) -> None:
        if self._file:
            with self._file:
                self._tar.close()
        self._file = None

    def finish(self) -> dict[str, Any]:
        return {"shards": self._shards, "members": self._members}

    def close(self) -> None:
        with self._offsets:
            self._end_shard()


class Reader(Store, Stream):
    def __init__(self, root: str, manifest: Manifest, names: list[str]) -> None:
        super().__init__(root, manifest, names)
        self._shards = [shard["file"] for shard in manifest.layout["shards"]]
        self._names = {manifest.layout["members"][name]: name for name in names}
        self.blocks = self._starts = offsets_of(np.array([shard["samples"] for shard in manifest.layout["shards"]]))

    def _shard_of(self, stored: Array) -> Array:
        return np.asarray(np.searchsorted(self._starts, stored, "right") - 1)

    def files(self, rows: Array) -> list[str]:
        return [self.path(self._shards[number]) for number in np.unique(self._shard_of(self.stored(rows)))]

    def connect(self) -> Array:
        return np.frombuffer(read_bytes(self.path(_OFFSETS)), "<i8")

    def _run(self, rows: Array, tally: Tally) -> Iterator[tuple[int, Fields]]:
        """Rows that follow each other in one shard."""
        first = self.stored(rows[0])
        name = self._shards[self._shard_of(first)]
        try:
            expected = 2 * len(rows) * self.manifest.bytes // self.manifest.samples
            with self.file(name, tally, min(expected + 2**14, _REQUEST_BYTES)) as file:
                position = file.seek(self.open()[first])
                samples = islice(group_by_keys(tar_file_expander([{"url": name, "stream": file}])), len(rows))
                for row, sample in zip(rows.tolist(), samples, strict=True):
                    key = self.keys[row]
                    if sample["__key__"] != _member_key(key):
                        raise ValueError(f"{sample['__key__']} stands where {key} should")
                    fetched = cast(Any, file).raw.tell()  # what the buffer holds has been read too
                    tally.bytes_read, position = tally.bytes_read + fetched - position, fetched
                    members = ((*member.partition("."), content) for member, content in sample.items())
                    fields = {
                        self._names[field]: self.encoded(content, key, self._names[field], dot + suffix)
                        for field, dot, suffix, content in members
                        if field in self._names
                    }
                    tally.bytes_used += sum(len(field.content) for field in fields.values())
                    yield row, fields
        except StorageError as error:  # the library has appended to its arguments
            raise StorageError(str(error.args[0]).partition(" @ <")[0]) from None
        except (OSError, ValueError, tarfile.TarError) as error:
            raise damaged(self.root, f"{name}: {describe(error)[:200]}") from None

    def stream(self, rows: Array, seed: int | None, tally: Tally) -> Iterator[tuple[int, Fields]]:
        stored = self.stored(rows)
        breaks = np.flatnonzero((np.diff(stored) != 1) | (np.diff(self._shard_of(stored)) != 0)) + 1
        samples = (sample for run in np.split(rows, breaks) if len(run) for sample in self._run(run, tally))
        if seed is None:
            return samples
        # A buffer that is large beside the rows would do all the reading before the first batch.
        fitting = _BUFFER_BYTES * self.manifest.samples // self.manifest.bytes
        size = max(2, min(_BUFFER_SAMPLES, fitting, len(rows) // 8))
        shuffled: Iterator[tuple[int, Fields]] = webdataset.shuffle(size, initial=size, rng=random.Random(seed))(
            samples
        )
        return shuffled

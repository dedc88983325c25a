"""Tar shards of the original bytes, streamed by the webdataset library.

The byte offset of each sample is kept beside the shards. A reader can then start in the middle of one,
so the samples split exactly over any number of ranks and workers, and none reads another's bytes.
"""

import re
import tarfile
from collections import Counter
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any, BinaryIO
from urllib.parse import quote

import numpy as np
import webdataset
from webdataset.tariterators import group_by_keys, tar_file_expander

from loaderbench.catalog.reader import Fields, ReadOptions
from loaderbench.codecs.base import Codec, last_suffix
from loaderbench.columns import Array
from loaderbench.errors import StorageError, describe_briefly
from loaderbench.observer import current
from loaderbench.stores.base import StoreReader, StoreWriter
from loaderbench.stores.catalog import StoreCatalog
from loaderbench.stores.manifest import damaged, read_checked

_OFFSETS = "offsets.int64"
_LEAST_REQUEST_BYTES, _MOST_REQUEST_BYTES = 2**14, 8 * 2**20  # tarfile reads 10 kB at a time
_LONG_GAP = 8  # samples that are not wanted; fewer are read and dropped, which costs less than a new request
_ROWS_SORTED_AT_ONCE = 2**16  # so that a long epoch starts at once


def _member_key(key: str) -> str:
    """The library ends a key at its first dot, and skips names that start with two underscores."""
    return re.sub("^_", "%5F", quote(key, errors="surrogatepass").replace(".", "%2E"))


def _member_field(name: str, number: int) -> str:
    return name if re.fullmatch("[a-z][a-z0-9_-]*", name) else f"{number}-field"


class Writer(StoreWriter):
    def __init__(self, folder: Path, codecs: dict[str, Codec], shard_bytes: int) -> None:
        super().__init__(folder, codecs, shard_bytes)
        self._members = {name: _member_field(name, number) for number, name in enumerate(codecs)}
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


class Reader(StoreReader):
    """Reads the rows that it expects in the order of their shards, and holds each until it is asked for.

    The plan orders a stream as a shuffle buffer would, so the samples held are that buffer.
    """

    def __init__(self, catalog: StoreCatalog, options: ReadOptions) -> None:
        super().__init__(catalog, options)
        self._names = {self.layout["members"][name]: name for name in self.numbers}
        self._forget()

    def _forget(self) -> None:
        self._stream: Iterator[tuple[int, Fields]] = iter(())
        self._early: dict[int, list[Fields]] = {}  # a sample may be expected more than once

    def connect(self) -> Array:
        return np.frombuffer(read_checked(self.catalog.root, self.catalog.manifest, _OFFSETS), "<i8")

    def expect(self, rows: Array) -> None:
        super().expect(rows)
        self._forget()
        self._stream = (sample for run in self._runs(rows) for sample in self._read_run(run))

    def fetch(self, stored: int, key: str) -> Fields:
        while stored not in self._early:
            at, fields = next(self._stream)
            self._early.setdefault(at, []).append(fields)
        fields = self._early[stored].pop()
        if not self._early[stored]:
            del self._early[stored]
        return fields

    def close(self) -> None:
        super().close()
        self._forget()

    def _runs(self, rows: Array) -> Iterator[Array]:
        """Sorted rows that lie close together in one shard. Shards come in the order in which they are first needed."""
        for start in range(0, len(rows), _ROWS_SORTED_AT_ONCE):
            part = rows[start : start + _ROWS_SORTED_AT_ONCE]
            shards = self.catalog.shard_of(self.catalog.stored(part))
            for shard in dict.fromkeys(shards.tolist()):
                wanted = np.sort(part[shards == shard])
                yield from np.split(wanted, np.flatnonzero(np.diff(self.catalog.stored(wanted)) > _LONG_GAP) + 1)

    def _open(self, name: str, samples: int) -> Any:
        """A shard, to read about so many samples from."""
        manifest = self.catalog.manifest
        likely_bytes = 2 * samples * manifest.bytes // manifest.samples  # twice the mean, so that one request does
        source = self.input(name, min(likely_bytes + _LEAST_REQUEST_BYTES, _MOST_REQUEST_BYTES))
        return open(source, "rb") if isinstance(source, str) else source

    def _read_run(self, rows: Array) -> Iterator[tuple[int, Fields]]:
        wanted = dict(zip(self.catalog.stored(rows).tolist(), rows.tolist(), strict=True))
        times = Counter(self.catalog.stored(rows).tolist())
        places = range(min(wanted), max(wanted) + 1)
        name = self.layout["shards"][self.catalog.shard_of(places[0])]["file"]
        try:
            with self._open(name, len(places)) as file:
                counted = file.seek(self.handles()[places[0]])
                samples = islice(group_by_keys(tar_file_expander([{"url": name, "stream": file}])), len(places))
                for stored, members in zip(places, samples, strict=True):
                    if stored in wanted:
                        fetched = file.raw.tell()  # what the file's buffer holds has been read too
                        current.tally.bytes_read += fetched - counted
                        counted = fetched
                        for _ in range(times[stored]):
                            yield stored, self._fields(members, self.catalog.keys[wanted[stored]])
        except StorageError as error:  # the library has appended to its arguments
            raise StorageError(str(error.args[0]).partition(" @ <")[0]) from None
        except (OSError, ValueError, tarfile.TarError) as error:  # the rest of the stream is lost with it
            raise StorageError(*damaged(self.catalog.root, f"{name}: {describe_briefly(error)}").args) from None

    def _fields(self, members: dict[str, Any], key: str) -> Fields:
        if members["__key__"] != _member_key(key):
            raise ValueError(f"{members['__key__']} stands where {key} should")
        fields = {}
        for member, content in members.items():
            field, dot, suffix = member.partition(".")
            if field in self._names:
                fields[self._names[field]] = self.encoded(content, key, self._names[field], dot + suffix)
                current.tally.bytes_used += len(content)
        return fields

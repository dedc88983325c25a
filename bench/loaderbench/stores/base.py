"""What all converted datasets share: the manifest, the keys, and handles that stay in one process."""

import io
import os
from abc import ABC, abstractmethod
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from loaderbench.catalog.base import Fields, RandomAccess, Source
from loaderbench.columns import StringArray
from loaderbench.errors import DataError, describe, unreadable
from loaderbench.io import remote
from loaderbench.io.local import read_bytes, sizes_in
from loaderbench.stores import manifest as manifests
from loaderbench.stores.manifest import Manifest, damaged
from loaderbench.tally import Array, Encoded, Kind, Tally


class StoreWriter(ABC):
    """Writes samples in order into an empty folder, in bounded memory."""

    def __init__(self, folder: Path, kinds: dict[str, Kind], shard_bytes: int) -> None:
        self.folder, self.kinds, self.shard_bytes = folder, kinds, shard_bytes

    @abstractmethod
    def add(self, key: str, fields: Fields) -> None: ...

    @abstractmethod
    def finish(self) -> dict[str, Any]:
        """Write what is left, and return the ``layout`` that the reader will find in the manifest."""

    def close(self) -> None:
        """Close all handles. It is called after ``finish``, and after a failure."""
        return None


class Store(Source):
    def __init__(self, root: str, manifest: Manifest, names: list[str]) -> None:
        self.root, self.manifest, self.backend = root, manifest, manifest.backend
        self.kinds = {name: manifest.annotations[name] for name in names}
        self.numbers = {name: list(manifest.annotations).index(name) for name in names}
        self._handles: tuple[int, Any] | None = None
        self._kept: Array | None = None
        present = sizes_in(root)
        for name, size in manifest.sizes.items():
            if (found := present.get(name)) != size:
                raise damaged(
                    root, f"{name} is missing" if found is None else f"{name} has {found:,} of {size:,} bytes"
                )
        text = np.frombuffer(read_bytes(self.path(manifests.KEYS)), np.uint8)
        ends = np.flatnonzero(text == 0)
        if len(ends) != manifest.samples:
            raise damaged(root, f"it has {len(ends):,} keys for {manifest.samples:,} samples")
        self.keys = StringArray.from_buffers(text[text != 0], np.append(0, ends - np.arange(len(ends))))

    def _source_sizes(self) -> Array:
        return np.frombuffer(read_bytes(self.path(manifests.SIZES)), "<i8").reshape(self.manifest.samples, -1)

    def presence(self) -> dict[str, Array]:
        """For each annotation, which samples have it."""
        table = self._source_sizes()
        return {name: table[:, number] >= 0 for name, number in self.numbers.items()}

    def sizes(self, rows: Array) -> Array:
        return np.asarray(self._source_sizes()[self.stored(rows), self.numbers[self.leading]].clip(0))

    def keep(self, rows: Array) -> None:
        """Show only the sorted ``rows`` from now on."""
        self._kept, self.keys = rows, self.keys.take(rows)
        self.blocks = None if self.blocks is None else np.searchsorted(rows, self.blocks)

    def stored(self, rows: Any) -> Any:
        """The place in the store of a row, or of an array of rows."""
        return rows if self._kept is None else self._kept[rows]

    def path(self, name: str) -> str:
        return f"{self.root}/{name}"

    def file(self, name: str, tally: Tally, buffer_bytes: int = 2**16) -> BinaryIO:
        """One of the store's files, open for reading. Requests to a server are added to ``tally``."""
        if not remote.is_url(self.root):
            return open(self.path(name), "rb")
        return io.BufferedReader(remote.RangeReader(self.path(name), self.manifest.sizes[name], tally), buffer_bytes)

    def encoded(self, content: bytes, key: str, name: str, suffix: str) -> Encoded:
        return Encoded(content, f"{self.root}: {name}/{key}{suffix}")

    def connect(self) -> Any:
        """Open whatever reading needs; ``open`` keeps it for this process."""
        return None

    def open(self) -> Any:
        if self._handles is None or self._handles[0] != os.getpid():
            self.close()  # those inherited through a fork
            self._handles = os.getpid(), self.connect()
        return self._handles[1]

    def close(self) -> None:
        self._handles = None

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_handles": None}


class IndexedStore(Store, RandomAccess):
    @abstractmethod
    def fetch(self, row: int, key: str, tally: Tally) -> Fields:
        """Read the sample at ``row`` of the store."""

    def read(self, row: int, key: str, limit: int, tally: Tally) -> Fields:
        try:
            return self.fetch(int(self.stored(row)), key, tally)
        except DataError:
            raise
        except Exception as error:
            raise unreadable(f"{key} from {self.root}", f"the store is damaged ({describe(error)[:200]})") from error

"""What every backend's Writer and Reader build on."""

import os
from abc import ABC, abstractmethod
from pathlib import Path
from typing import Any

import numpy as np

from loaderbench.catalog.reader import Fields, Mapped, Reader, ReadOptions
from loaderbench.codecs.base import Codec
from loaderbench.columns import Array
from loaderbench.errors import DataError, describe_briefly, lacks_descriptors, printable, unreadable
from loaderbench.observer import current
from loaderbench.stores.catalog import StoreCatalog
from loaderbench.stores.checksums import value_checksum
from loaderbench.stores.manifest import CHECKSUMS, damaged, read_checked


class StoreWriter(ABC):
    """Writes samples in order into an empty folder, in bounded memory."""

    def __init__(self, folder: Path, codecs: dict[str, Codec], shard_bytes: int) -> None:
        self.folder, self.codecs, self.shard_bytes = folder, codecs, shard_bytes

    @abstractmethod
    def add(self, key: str, fields: Fields) -> None: ...

    @abstractmethod
    def finish(self) -> dict[str, Any]:
        """Write what is left, and return the ``layout`` that the reader will find in the manifest.

        A store in shards lists them there as ``shards``, each with its ``file`` and its number of ``samples``.
        """

    def close(self) -> None:
        """Close all handles. It is called after ``finish``, and after a failure."""
        return None


class _Handles:
    """What a reader has open. It does not outlive a fork or a pickle."""

    pid: int | None = None
    opened: Any = None
    checksums: Array  # where samples are checked

    def __reduce__(self) -> tuple[Any, ...]:
        return _Handles, ()


class StoreReader(Reader):
    def __init__(self, catalog: StoreCatalog, options: ReadOptions) -> None:
        self.catalog, self.options, self.layout = catalog, options, catalog.manifest.layout
        # The place among the store's annotations of each one that was asked for.
        self.numbers = {name: list(catalog.manifest.annotations).index(name) for name in catalog.annotations}
        self._handles, self.has_checksums = _Handles(), catalog.manifest.has_checksums
        if options.check_samples and not self.has_checksums:
            raise DataError(
                f"The store {printable(catalog.root)} has no checksums to check its samples by. "
                "Convert it to a new store, which will have them."
            )

    @abstractmethod
    def fetch(self, stored: int, key: str) -> Fields:
        """Read the sample at this place in the store."""

    def file_names(self, stored: Array) -> list[str]:
        """The files that these samples are in, for a store that has no shards. By default, all that it has."""
        return list(self.catalog.manifest.sizes)

    def connect(self) -> Any:
        """Open whatever reading needs; ``handles`` keeps it for this process."""
        return None

    def handles(self) -> Any:
        handles = self._handles
        if handles.pid != os.getpid():
            handles.opened = None  # handles inherited through a fork go first
            try:
                handles.opened = self.connect()
                if self.options.check_samples:
                    content = read_checked(self.catalog.root, self.catalog.manifest, CHECKSUMS)
                    handles.checksums = np.frombuffer(content, "<u4").reshape(self.catalog.manifest.samples, -1)
            except Exception as error:
                if isinstance(error, DataError) or lacks_descriptors(error):
                    raise
                raise damaged(self.catalog.root, describe_briefly(error)) from error
            handles.pid = os.getpid()
        return handles.opened

    def expect(self, rows: Array) -> None:
        self.handles()

    def read(self, row: int, key: str) -> Fields:
        try:
            stored = int(self.catalog.stored(row))
            fields = self.fetch(stored, key)
            if self.options.check_samples:
                self._check(stored, fields)
            return fields
        except Exception as error:
            if isinstance(error, DataError) or lacks_descriptors(error):
                raise
            cause = f"the store is damaged ({describe_briefly(error)}), and needs converting again"
            raise unreadable(f"{key} from {self.catalog.root}", cause) from error

    def read_for_window(self, row: int, key: str) -> Fields:
        if not self.catalog.audio or not (views := self.read_batch([row])):
            return self.read(row, key)
        sound = views[0][self.catalog.leading]
        current.tally.bytes_read -= sound.nbytes
        current.tally.bytes_used -= sound.nbytes
        return views[0] | {self.catalog.leading: Mapped(sound)}

    def _check(self, stored: int, fields: Fields) -> None:
        self.handles()
        for name, number in self.numbers.items():
            if (value_checksum(fields[name]) if name in fields else 0) != self._handles.checksums[stored, number]:
                raise ValueError(f"{name} does not match its checksum")

    def close(self) -> None:
        self._handles.opened = self._handles.pid = None

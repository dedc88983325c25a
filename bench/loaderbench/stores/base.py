"""What every backend's Writer and Reader build on."""

import os
from abc import ABC, abstractmethod
from pathlib import Path
from typing import Any, BinaryIO

from loaderbench.catalog.reader import Fields, Reader, ReadLimits
from loaderbench.codecs.base import Codec, Encoded
from loaderbench.columns import Array
from loaderbench.errors import DataError, describe_briefly, unreadable
from loaderbench.io.files import library_input
from loaderbench.stores.catalog import StoreCatalog
from loaderbench.tally import Tally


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

    def __reduce__(self) -> tuple[Any, ...]:
        return _Handles, ()


class StoreReader(Reader):
    def __init__(self, catalog: StoreCatalog, limits: ReadLimits) -> None:
        self.catalog, self.limits, self.layout = catalog, limits, catalog.manifest.layout
        # The place among the store's annotations of each one that was asked for.
        self.numbers = {name: list(catalog.manifest.annotations).index(name) for name in catalog.annotations}
        self._handles = _Handles()

    @abstractmethod
    def fetch(self, stored: int, key: str, tally: Tally) -> Fields:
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
            handles.opened = None  # those inherited through a fork go first
            handles.opened, handles.pid = self.connect(), os.getpid()
        return handles.opened

    def sibling(self) -> Reader:
        reader = type(self)(self.catalog, self.limits)
        reader._handles = self._handles
        return reader

    def expect(self, rows: Array) -> None:
        self.handles()

    def read(self, row: int, key: str, tally: Tally) -> Fields:
        try:
            return self.fetch(int(self.catalog.stored(row)), key, tally)
        except DataError:
            raise
        except Exception as error:
            cause = f"the store is damaged ({describe_briefly(error)})"
            raise unreadable(f"{key} from {self.catalog.root}", cause) from error

    def close(self) -> None:
        self._handles.opened = self._handles.pid = None

    def input(self, name: str, tally: Tally, request_bytes: int) -> str | BinaryIO:
        """One of the store's files, as ``library_input`` gives it."""
        return library_input(self.catalog.path(name), self.catalog.manifest.sizes[name], tally, request_bytes)

    def encoded(self, content: bytes, key: str, annotation: str, suffix: str) -> Encoded:
        return Encoded(content, f"{self.catalog.root}: {annotation}/{key}{suffix}")

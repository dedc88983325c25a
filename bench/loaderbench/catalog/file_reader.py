"""The reader for any catalog that has a file for each field."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

from loaderbench.catalog.base import Catalog
from loaderbench.catalog.reader import Fields, Location, Reader, close_all
from loaderbench.codecs.audio.segment import Segment
from loaderbench.codecs.base import Encoded
from loaderbench.io.files import read_sample
from loaderbench.observer import current


class Unread(NamedTuple):
    """A sound that is still in its file."""

    path: str
    whole: Callable[[], Any]  # gives what ``read`` would have
    segment: Segment = Segment()
    stated_seconds: float = math.nan  # by a manifest that would cut a longer file short


class FileReader(Reader):
    concurrent = locates = True

    def __init__(self, catalog: Catalog, limit: int) -> None:
        self._catalog, self._limit = catalog, limit
        self._on_disk = catalog.is_on_disk

    def locate(self, row: int, key: str) -> list[Location]:
        return [Location(name, path) for name, path in self._catalog.paths(row, key).items()]

    def read(self, row: int, key: str) -> Fields:
        return self.read_opened(row, key, {})

    def read_opened(self, row: int, key: str, opened: dict[str, int]) -> Fields:
        return self._read(self._catalog.paths(row, key), opened)

    def read_for_window(self, row: int, key: str) -> Fields:
        paths, name = self._catalog.paths(row, key), self._catalog.leading
        if not self._catalog.audio or name not in paths:
            return self._read(paths, {})
        path = paths.pop(name)
        unread = Unread(path, lambda: self._read({name: path}, {})[name])
        return self._read(paths, {}) | {name: unread}

    def _read(self, paths: dict[str, str], descriptors: dict[str, int]) -> Fields:
        fields, tally, timer = {}, current.tally, current.timer
        try:
            for name, path in paths.items():
                if timer:
                    timer.enter(name)
                content = read_sample(path, self._limit, descriptors.pop(name, None))
                fields[name] = Encoded(content, path, self._on_disk)
                tally.bytes_read += len(content)
                tally.bytes_used += len(content)
                if timer:
                    timer.lap("read")
        except BaseException:
            close_all(descriptors)
            raise
        return fields

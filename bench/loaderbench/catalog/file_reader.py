"""The reader for any catalog that has a file for each field."""

import math
import os
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from loaderbench.catalog.base import Catalog
from loaderbench.catalog.reader import Announced, Fields, Reader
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


def _close(descriptors: dict[str, int]) -> None:
    while descriptors:
        os.close(descriptors.popitem()[1])


class FileReader(Reader):
    concurrent = True

    def __init__(self, catalog: Catalog, limit: int) -> None:
        self._catalog, self._limit = catalog, limit
        self.announces = catalog.is_local
        self.on_disk = catalog.is_on_disk

    def read(self, row: int, key: str) -> Fields:
        return self._read(self._catalog.paths(row, key), {})

    def read_for_window(self, row: int, key: str) -> Fields:
        paths, name = self._catalog.paths(row, key), self._catalog.leading
        if not self._catalog.audio or name not in paths:
            return self._read(paths, {})
        path = paths.pop(name)
        unread = Unread(path, lambda: self._read({name: path}, {})[name])
        return self._read(paths, {}) | {name: unread}

    def announce(self, row: int, key: str) -> Announced | None:
        """The files stay open, so that reading them need not find them again."""
        paths, descriptors = self._catalog.paths(row, key), {}
        try:
            for name, path in paths.items():
                descriptors[name] = os.open(path, os.O_RDONLY)
                os.posix_fadvise(descriptors[name], 0, 0, os.POSIX_FADV_WILLNEED)
        except OSError:
            _close(descriptors)
            return None  # reading it will say what is wrong
        return Announced(partial(self._read, paths, descriptors), partial(_close, descriptors))

    def _read(self, paths: dict[str, str], descriptors: dict[str, int]) -> Fields:
        fields, tally, timer = {}, current.tally, current.timer
        try:
            for name, path in paths.items():
                if timer:
                    timer.enter(name)
                content = read_sample(path, self._limit, descriptors.pop(name, None))
                fields[name] = Encoded(content, path, self.on_disk)
                tally.bytes_read += len(content)
                tally.bytes_used += len(content)
                if timer:
                    timer.lap("read")
        except BaseException:
            _close(descriptors)
            raise
        return fields

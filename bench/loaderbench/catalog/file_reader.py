"""The reader for any catalog that has a file for each field."""

import os
from functools import partial

from loaderbench.catalog.base import Catalog
from loaderbench.catalog.reader import Announced, Fields, Reader
from loaderbench.codecs.base import Encoded
from loaderbench.io.files import is_on_local_disk, read_sample
from loaderbench.tally import Tally


def _close(descriptors: dict[str, int]) -> None:
    while descriptors:
        os.close(descriptors.popitem()[1])


class FileReader(Reader):
    concurrent = True

    def __init__(self, catalog: Catalog, limit: int) -> None:
        self._catalog, self._limit = catalog, limit
        self.announces, self._on_disk = (
            catalog.is_local,
            is_on_local_disk(next(iter(catalog.files(catalog.spread(1))), "/")),
        )

    def read(self, row: int, key: str, tally: Tally) -> Fields:
        return self._read(self._catalog.paths(row, key), {}, tally)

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

    def _read(self, paths: dict[str, str], descriptors: dict[str, int], tally: Tally) -> Fields:
        fields = {}
        try:
            for name, path in paths.items():
                tally.enter(name)
                content = read_sample(path, self._limit, tally, descriptors.pop(name, None))
                fields[name] = Encoded(content, path, self._on_disk)
                tally.bytes_read += len(content)
                tally.bytes_used += len(content)
                tally.lap("read")
        except BaseException:
            _close(descriptors)
            raise
        return fields

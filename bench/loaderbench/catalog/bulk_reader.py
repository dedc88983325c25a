"""Reading samples that are fetched many at a time, and held in the block cache until they are delivered."""

import copy
from abc import abstractmethod
from collections.abc import Sequence
from typing import Any

from loaderbench.catalog.block_cache import BlockCache, Expected, Held
from loaderbench.catalog.reader import Reader, ReadOptions
from loaderbench.columns import Array


class BulkReader(Reader):
    """``units`` has the first row of each run of samples that is fetched in one go, and then the end."""

    def __init__(self, units: Array, options: ReadOptions) -> None:
        self.options, self.cache = options, BlockCache(units, options)
        self._expected: Expected | None = None

    @abstractmethod
    def fetch(self, rows: Array) -> Sequence[Held]:
        """Fetch these sorted rows of one unit."""

    def fetched(self, row: int) -> Any:
        """What ``fetch`` gave for a row. It may stay in the cache, so a transform must not be able to change it."""
        return self.cache.take(row, self._expected, self.fetch)

    def expect(self, rows: Array) -> None:
        self._expected = self.cache.expect(rows)

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_expected": None}

    def sibling(self) -> Reader:
        return copy.copy(self)

    def close(self) -> None:
        self._expected = None
        self.cache.clear()

"""Stores whose samples are fetched in bulk, and held in the block cache until they are delivered."""

from abc import abstractmethod
from collections.abc import Sequence
from typing import Any

from loaderbench.catalog.block_cache import BlockCache, Expected, Held
from loaderbench.catalog.reader import Fields
from loaderbench.columns import Array
from loaderbench.stores.base import StoreReader


class BlockReader(StoreReader):
    _expected: Expected | None = None

    @abstractmethod
    def load(self, shard: dict[str, Any], first: int, stored: Array) -> Sequence[Held]:
        """Fetch some samples of one of the layout's ``shards``, whose own first sample is at ``first`` in the store."""

    @abstractmethod
    def unpack(self, held: Any, key: str) -> Fields:
        """A sample's fields from what ``load`` gave for it, which a transform must not be able to change."""

    def connect(self) -> BlockCache:
        return BlockCache(self.catalog.unit_starts, self.options)

    def expect(self, rows: Array) -> None:
        self._expected = self.handles().expect(self.catalog.stored(rows))

    def _load_unit(self, unit: int, stored: Array) -> Sequence[Held]:
        number = int(self.catalog.shard_of(stored[0]))
        return self.load(self.layout["shards"][number], self.catalog.shard_starts.item(number), stored)

    def fetch(self, stored: int, key: str) -> Fields:
        return self.unpack(self.handles().take(stored, self._expected, self._load_unit), key)

    def close(self) -> None:
        super().close()
        self._expected = None

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_expected": None}

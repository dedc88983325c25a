"""Stores that are read a block of samples at a time, through a cache of recent blocks."""

from abc import abstractmethod
from typing import Any

from loaderbench.catalog.block_cache import BlockCache
from loaderbench.observer import current
from loaderbench.stores.base import StoreReader


class BlockReader(StoreReader):
    """Each of its layout's ``shards`` is a block, and also has its size in ``bytes``."""

    # The block being read is held here too, since siblings may push it out of the cache that they share.
    _number: int | None = None
    _block: Any = None

    @abstractmethod
    def load_block(self, shard: dict[str, Any]) -> Any:
        """Read one shard, and count its bytes as read."""

    def connect(self) -> BlockCache:
        return BlockCache(self.options.cache_bytes, workers=self.options.workers)

    def block_of(self, stored: int) -> tuple[Any, int]:
        """The block that holds a sample, and the sample's place in it."""
        number = int(self.catalog.shard_of(stored))
        if number == self._number:
            current.tally.cache_hits += 1
        else:
            shard, self._number, self._block = self.layout["shards"][number], None, None  # so that it can be freed
            self._block = self.handles().get(number, shard["bytes"], lambda: self.load_block(shard))
            self._number = number
        return self._block, stored - self.catalog.shard_starts.item(number)

    def close(self) -> None:
        super().close()
        self._number = self._block = None

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_number": None, "_block": None}

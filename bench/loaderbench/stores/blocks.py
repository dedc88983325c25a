"""Stores that are read a block of samples at a time, through a cache of recent blocks."""

import os
from abc import abstractmethod
from collections import OrderedDict
from collections.abc import Callable
from typing import Any

from torch.utils.data import get_worker_info

from loaderbench.stores.base import StoreReader
from loaderbench.system import machine
from loaderbench.tally import Tally


class BlockCache:
    """Least recently used, bounded in bytes. The block being read is kept whatever its size."""

    def __init__(
        self, most_bytes: int, available: Callable[[], int] = lambda: machine.memory().available, workers: int = 1
    ) -> None:
        self._most_bytes, self._available, self._workers = most_bytes, available, workers
        self._blocks: OrderedDict[int, tuple[Any, int]] = OrderedDict()
        self.nbytes = 0

    def _budget(self) -> float:
        """All loading processes of the machine together keep to half of the memory that is not in use."""
        worker = get_worker_info()
        readers = int(os.environ.get("LOCAL_WORLD_SIZE", 1)) * (worker.num_workers if worker else self._workers)
        return min(self._most_bytes, (self._available() / readers + self.nbytes) / 2)

    def get(self, number: int, size: int, load: Callable[[], Any], tally: Tally) -> Any:
        if number in self._blocks:
            tally.cache_hits += 1
            self._blocks.move_to_end(number)
            return self._blocks[number][0]
        tally.cache_misses += 1
        budget = self._budget()
        while self._blocks and self.nbytes + size > budget:
            self.nbytes -= self._blocks.pop(next(iter(self._blocks)))[1]  # the oldest
        self._blocks[number] = load(), size
        self.nbytes += size
        return self._blocks[number][0]


class BlockReader(StoreReader):
    """Each of its layout's ``shards`` is a block, and also has its size in ``bytes``."""

    # The block being read is held here too, since siblings may push it out of the cache that they share.
    _number: int | None = None
    _block: Any = None

    @abstractmethod
    def load_block(self, shard: dict[str, Any], tally: Tally) -> Any:
        """It adds the bytes that it reads to ``tally``."""

    def connect(self) -> BlockCache:
        return BlockCache(self.options.cache_bytes, workers=self.options.workers)

    def block_of(self, stored: int, tally: Tally) -> tuple[Any, int]:
        """The block that holds a sample, and the sample's place in it."""
        number = int(self.catalog.shard_of(stored))
        if number == self._number:
            tally.cache_hits += 1
        else:
            shard, self._number, self._block = self.layout["shards"][number], None, None  # so that it can be freed
            self._block = self.handles().get(number, shard["bytes"], lambda: self.load_block(shard, tally), tally)
            self._number = number
        return self._block, stored - self.catalog.shard_starts.item(number)

    def close(self) -> None:
        super().close()
        self._number = self._block = None

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_number": None, "_block": None}

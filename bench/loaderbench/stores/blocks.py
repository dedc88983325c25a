"""Stores that are read a block of samples at a time, through a cache of recent blocks."""

import os
from abc import abstractmethod
from collections import OrderedDict
from collections.abc import Callable
from typing import Any

import numpy as np
from torch.utils.data import get_worker_info

from loaderbench.columns.ragged import offsets_of
from loaderbench.stores.base import IndexedStore
from loaderbench.stores.manifest import Manifest
from loaderbench.system import machine
from loaderbench.tally import DEFAULT_CACHE_BYTES, Array, Tally


class BlockCache:
    """Least recently used, bounded in bytes. The block being read is kept whatever its size."""

    def __init__(
        self, most_bytes: int, available: Callable[[], int] = lambda: machine.memory().available, readers: int = 1
    ) -> None:
        self._most_bytes, self._available, self._readers = most_bytes, available, readers
        self._blocks: OrderedDict[int, tuple[Any, int]] = OrderedDict()
        self.nbytes = 0

    def _budget(self) -> float:
        """All loading processes of the machine together keep to half of the memory that is not in use."""
        worker = get_worker_info()
        readers = int(os.environ.get("LOCAL_WORLD_SIZE", 1)) * (worker.num_workers if worker else self._readers)
        return min(self._most_bytes, (self._available() / readers + self.nbytes) / 2)

    def get(self, number: int, size: int, load: Callable[[], Any], tally: Tally) -> Any:
        if number in self._blocks:
            tally.cache_hits += 1
            self._blocks.move_to_end(number)
            return self._blocks[number][0]
        tally.cache_misses += 1
        budget = self._budget()
        while self._blocks and self.nbytes + size > budget:
            self.nbytes -= self._blocks.popitem(last=False)[1][1]
        self._blocks[number] = load(), size
        self.nbytes += size
        tally.bytes_read += size
        return self._blocks[number][0]


class BlockStore(IndexedStore):
    """Its layout has ``shards``: for each block, its ``file``, its number of ``samples`` and its ``bytes``."""

    cache_bytes = DEFAULT_CACHE_BYTES
    readers = 1  # the workers of this rank, where they are not a DataLoader's

    def __init__(self, root: str, manifest: Manifest, names: list[str]) -> None:
        super().__init__(root, manifest, names)
        self.shards: list[dict[str, Any]] = manifest.layout["shards"]
        self.blocks = self._starts = offsets_of(np.array([shard["samples"] for shard in self.shards]))

    @abstractmethod
    def load_block(self, shard: dict[str, Any], tally: Tally) -> Any: ...

    def files(self, rows: Array) -> list[str]:
        numbers = np.unique(np.searchsorted(self._starts, self.stored(rows), "right") - 1)
        return list(dict.fromkeys(self.path(self.shards[number]["file"]) for number in numbers))

    def connect(self) -> BlockCache:
        return BlockCache(self.cache_bytes, readers=max(self.readers, 1))

    def block_of(self, row: int, tally: Tally) -> tuple[Any, int]:
        """The block that holds ``row``, and the row's place in it."""
        number = int(self._starts.searchsorted(row, "right")) - 1
        shard = self.shards[number]
        block = self.open().get(number, shard["bytes"], lambda: self.load_block(shard, tally), tally)
        return block, row - self._starts.item(number)

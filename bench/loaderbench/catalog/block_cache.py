"""The shards or row groups that a worker has read lately."""

from collections import OrderedDict
from collections.abc import Callable
from typing import Any

from torch.utils.data import get_worker_info

from loaderbench.observer import current
from loaderbench.system import machine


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
        readers = len(machine.local_cpu_sets()) * (worker.num_workers if worker else self._workers)
        return min(self._most_bytes, (self._available() / readers + self.nbytes) / 2)

    def get(self, number: int, size: int, load: Callable[[], Any]) -> Any:
        if number in self._blocks:
            current.tally.cache_hits += 1
            self._blocks.move_to_end(number)
            return self._blocks[number][0]
        current.tally.cache_misses += 1
        budget = self._budget()
        while self._blocks and self.nbytes + size > budget:
            self.nbytes -= self._blocks.pop(next(iter(self._blocks)))[1]  # the oldest
        self._blocks[number] = load(), size
        self.nbytes += size
        return self._blocks[number][0]

    def clear(self) -> None:
        self._blocks.clear()
        self.nbytes = 0

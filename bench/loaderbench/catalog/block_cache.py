"""The samples that a process has fetched in bulk and not yet delivered. One bound holds for all its datasets together.

A reader that knows its next rows keeps only those of a block, and lets go of each as it is delivered. A reader that
does not know them keeps whole blocks. Where memory runs short, the whole blocks go first, the least recently used of
them before the others. Then go the samples that are due last, which are fetched again in their time.
"""

import itertools
import os
import threading
import weakref
from collections import OrderedDict, deque
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np
from torch.utils.data import get_worker_info

from loaderbench.catalog.reader import ReadOptions
from loaderbench.columns import Array
from loaderbench.observer import current
from loaderbench.system import machine

# However small the cache, it has room for the blocks that one lane of a shuffle draws on at once, or nearly every
# sample would cost a block. A lane has five large blocks, or up to so many small ones within so many bytes.
_LARGE_BLOCKS, _SMALL_BLOCKS, _SMALL_BYTES = 5, 16, 128 * 2**20
_OBJECT_BYTES = 300  # what Python takes to hold a sample, beside its contents

Held = tuple[Any, int]  # a value and its bytes
Load = Callable[[Array], Sequence[Held]]  # fetches these sorted rows of one block

_caches: weakref.WeakSet["BlockCache"] = weakref.WeakSet()
_clock = itertools.count(1)
_lock = threading.RLock()  # loaders without workers may run in several threads
os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)


class _Kept(NamedTuple):
    number: int  # of a sample, its place among the expected rows; of anything else, the clock at its last use
    value: Any
    size: int


class Expected:
    """The rows that one reader will ask for, in their order, and those of their samples that have been fetched."""

    def __init__(self, rows: Array) -> None:
        self.rows, self.position, self.nbytes, self.sample_bytes = rows, 0, 0, 0
        self._by_row = np.argsort(rows, kind="stable")
        self._sorted = rows[self._by_row]
        self.held: dict[int, deque[_Kept]] = {}  # by block, in the order in which they are due

    def places_within(self, start: int, end: int) -> Array:
        """The places of the rows from ``start`` to ``end`` that are still to come."""
        first, last = self._sorted.searchsorted(np.array([start, end], self._sorted.dtype))
        places = self._by_row[first:last]
        return np.sort(places[places >= self.position])

    def pop(self, block: int, last: bool = False) -> Any:
        queue = self.held[block]
        entry = queue.pop() if last else queue.popleft()
        self.nbytes -= entry.size
        if not queue:
            del self.held[block]
        return entry.value

    def wait(self, block: int) -> int:
        """About how many bytes are delivered before the last held sample of a block."""
        return (self.held[block][-1].number - self.position) * self.sample_bytes


class BlockCache:
    """One catalog's part of the cache. ``starts`` has the first row of each block, and then the end."""

    def __init__(self, starts: Array, options: ReadOptions) -> None:
        self._starts, self._options, self._block_bytes = starts, options, 0
        self._expected: weakref.WeakSet[Expected] = weakref.WeakSet()
        self._recent: OrderedDict[Hashable, _Kept] = OrderedDict()
        self._recent_bytes = 0
        with _lock:
            _caches.add(self)

    def __reduce__(self) -> tuple[Any, ...]:
        return BlockCache, (self._starts, self._options)

    def expect(self, rows: Array) -> Expected:
        """Samples are held for ``rows`` as long as the caller keeps the result."""
        expected = Expected(rows)
        with _lock:
            self._expected.add(expected)
        return expected

    def take(self, row: int, expected: Expected | None, load: Load) -> Any:
        """The value that ``load`` gives for a row."""
        block = int(self._starts.searchsorted(row, "right")) - 1
        if not expected or expected.position == len(expected.rows) or expected.rows.item(expected.position) != row:
            return self._take_unexpected(row, block, load)
        try:
            with _lock:
                if block in expected.held:
                    current.tally.cache_hits += 1
                    return expected.pop(block)
            return self._fetch(block, expected, load)
        finally:
            expected.position += 1

    def _take_unexpected(self, row: int, block: int, load: Load) -> Any:
        start, end = self._starts[block : block + 2].tolist()

        def whole() -> Held:
            samples = self._loaded(np.arange(start, end), load)
            return samples, sum(size for _, size in samples)

        current.tally.cache_hits += block in self._recent
        return self.recent(block, whole)[row - start][0]

    def _loaded(self, rows: Array, load: Load) -> list[Held]:
        current.tally.cache_misses += 1
        samples = [(value, size + _OBJECT_BYTES) for value, size in load(rows)]
        self._block_bytes = max(self._block_bytes, sum(size for _, size in samples))
        return samples

    def _fetch(self, block: int, asking: Expected, load: Load) -> Any:
        """Fetch a block's samples for all readers that expect some, and give the one that ``asking`` is at."""
        start, end = self._starts[block : block + 2].tolist()
        with _lock:
            wanted = [(each, each.places_within(start, end)) for each in self._expected if block not in each.held]
        rows = np.unique(np.concatenate([each.rows[places] for each, places in wanted]))
        samples = dict(zip(rows.tolist(), self._loaded(rows, load), strict=True))
        with _lock:
            for each, places in wanted:
                pairs = zip(places.tolist(), each.rows[places].tolist(), strict=True)
                queue = deque(_Kept(place, *samples[row]) for place, row in pairs if place >= each.position)
                if queue and block not in each.held:
                    size = sum(entry.size for entry in queue)
                    each.held[block], each.nbytes = queue, each.nbytes + size
                    each.sample_bytes = each.sample_bytes or size // len(queue)
            value = asking.pop(block)
            self._make_room()
        return value

    def recent(self, key: Hashable, load: Callable[[], Held]) -> Any:
        """A value that is kept while there is room for it, and loaded again if it has gone."""
        with _lock:
            if entry := self._recent.get(key):
                self._recent[key] = _Kept(next(_clock), entry.value, entry.size)
                self._recent.move_to_end(key)
                return entry.value
        value, size = load()
        with _lock:
            self.forget(key)
            self._recent[key] = _Kept(next(_clock), value, size)
            self._recent_bytes += size
            self._make_room()
        return value

    def forget(self, key: Hashable) -> None:
        with _lock:
            if entry := self._recent.pop(key, None):
                self._recent_bytes -= entry.size

    def clear(self) -> None:
        with _lock:
            self._recent.clear()
            self._recent_bytes = 0

    def _budget(self, held: int) -> float:
        """All loading processes of the machine together keep to half of the memory that is not in use."""
        worker = get_worker_info()
        readers = len(machine.local_cpu_sets()) * (worker.num_workers if worker else self._options.workers)
        size = max(cache._block_bytes for cache in _caches)
        least = max(_LARGE_BLOCKS * size, min(_SMALL_BLOCKS * size, _SMALL_BYTES))
        return max(least, min(self._options.cache_bytes, (machine.memory().available / readers + held) / 2))

    def _make_room(self) -> None:
        budget = self._budget(held_bytes())
        while held_bytes() > budget:
            if oldest := [(*next(iter(cache._recent.items())), cache) for cache in _caches if cache._recent]:
                key, _, cache = min(oldest, key=lambda each: each[1].number)
                cache.forget(key)
            else:
                queues = [(each, block) for cache in _caches for each in cache._expected for block in each.held]
                expected, block = max(queues, key=lambda queue: Expected.wait(*queue))
                for _ in range(len(expected.held[block]) // 4 + 1):
                    expected.pop(block, last=True)


def held_bytes() -> int:
    """The bytes that all caches of this process hold."""
    with _lock:
        return sum(cache._recent_bytes + sum(each.nbytes for each in cache._expected) for cache in _caches)

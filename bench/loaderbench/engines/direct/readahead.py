"""Overlapping reads, but only once the storage proves slow: on cached files, threads would only cost."""

import resource
from collections import deque
from concurrent.futures import Future, ThreadPoolExecutor

from loaderbench.backends.source import Fields, RandomAccess
from loaderbench.payload import Array, Tally

_THREADS = 16
_SAMPLES_AHEAD = 32
_BYTES_AHEAD = 64 * 2**20
_WAITS_TO_START = 2  # reads in a row that had to wait
_SAMPLES_BEFORE_RETRY = 2048  # then plain reads are tried again, in case the storage is fast now


def _waits() -> int:
    """How often this thread has given up the CPU to wait. Being pre-empted does not count."""
    return resource.getrusage(resource.RUSAGE_THREAD).ru_nvcsw


class ReadAhead(RandomAccess):
    """A source that knows which rows will be asked of it, in order."""

    def __init__(self, source: RandomAccess, rows: Array) -> None:
        self._source, self._rows = source, rows
        self.backend, self.root, self.keys, self.kinds = source.backend, source.root, source.keys, source.kinds
        self._pool: ThreadPoolExecutor | None = None
        self._pending: deque[Future[tuple[Fields, Tally]]] = deque()
        self._done = self._asked = self._until = self._slow = 0
        self._depth = 2 * _WAITS_TO_START

    def files(self, rows: Array) -> list[str]:
        return self._source.files(rows)

    def _fetch(self, row: int, limit: int) -> tuple[Fields, Tally]:
        tally = Tally()
        return self._source.read(row, self.keys[row], limit, tally), tally

    def _ask_ahead(self, limit: int) -> None:
        self._asked = max(self._asked, self._done)
        end = min(self._done + self._depth, self._until, len(self._rows))
        for row in self._rows[self._asked : end].tolist():
            self._asked += 1
            if not self._source.announce(row) and not self._source.shared_files:
                self._pool = self._pool or ThreadPoolExecutor(_THREADS, "read-ahead")
                self._pending.append(self._pool.submit(self._fetch, row, limit))

    def read(self, row: int, key: str, limit: int, tally: Tally) -> Fields:
        self._done += 1
        before = tally.bytes_read
        if self._pending:
            ahead = self._pending.popleft()
            self._ask_ahead(limit)
            fields, fetched = ahead.result()
            tally.add(fetched)
        elif self._done < self._until:
            self._ask_ahead(limit)
            fields = self._source.read(row, key, limit, tally)
        else:
            waits = _waits()
            fields = self._source.read(row, key, limit, tally)
            self._slow = self._slow + 1 if _waits() > waits else 0
            if self._slow >= _WAITS_TO_START:
                self._until = self._done + _SAMPLES_BEFORE_RETRY
                self._ask_ahead(limit)
            return fields
        self._depth = max(2, min(_SAMPLES_AHEAD, _BYTES_AHEAD // (tally.bytes_read - before + 1)))
        return fields

    def close(self) -> None:
        """Waits for the reads under way, so that none spills into what comes next."""
        if self._pool:
            self._pool.shutdown(cancel_futures=True)
        self._pool = None
        self._pending.clear()

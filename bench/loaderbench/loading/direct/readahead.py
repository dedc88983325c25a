"""Overlapping reads, but only once the storage proves slow: on cached files, threads would only cost."""

import resource
import time
from concurrent.futures import Future, ThreadPoolExecutor

from loaderbench.catalog.base import Fields, RandomAccess
from loaderbench.catalog.files import FileSource, OpenFiles
from loaderbench.io import remote
from loaderbench.tally import READS_AHEAD, Array, Tally

_BYTES_AHEAD = 64 * 2**20
_WAITS_TO_ANNOUNCE, _WAITS_TO_THREAD = 2, 7  # reads in a row that had to wait
_WORTH_A_THREAD = 0.001  # seconds; a shorter wait is a busy disk, which threads would not speed up
_SAMPLES_BEFORE_RETRY = 2048  # then plain reads are tried again, in case the storage is fast now


def waits() -> int:
    """How often this thread has given up the CPU to wait. Being pre-empted does not count."""
    return resource.getrusage(resource.RUSAGE_THREAD).ru_nvcsw


class ReadAhead(RandomAccess):
    """A source that knows which rows will be asked of it, in order.

    It reads plainly until reads wait. Then it announces the next rows to the kernel, which costs least. If
    it still waits, as where opening a file is slow, threads read them.
    """

    def __init__(self, source: RandomAccess, rows: Array, first: int, before: "ReadAhead | None") -> None:
        """Nothing past the ``first`` rows is fetched until it is asked for: that may be before a clock starts.

        It goes on as the last epoch's, ``before``, left off.
        """
        self._source, self._rows, self._first = source, rows, first
        self.backend, self.root, self.keys, self.kinds = source.backend, source.root, source.keys, source.kinds
        self._pool: ThreadPoolExecutor | None = None
        self._pending: dict[int, Future[tuple[Fields, Tally]]] = {}
        self._open: dict[int, OpenFiles] = {}
        self._done = self._asked = self._until = self._slow = 0
        self._depth, self._threaded = 4, False
        if remote.is_url(source.root):  # a server is always worth overlapping
            self._until, self._threaded = len(rows), True
        elif before and before._threaded:
            self._until, self._threaded = before._until - before._done, True

    def files(self, rows: Array) -> list[str]:
        return self._source.files(rows)

    def _fetch(self, row: int, limit: int) -> tuple[Fields, Tally]:
        tally = Tally()
        return self._source.read(row, self.keys[row], limit, tally), tally

    def _ask_ahead(self, limit: int) -> None:
        end = min(self._done + self._depth, self._until, self._first if self._done <= self._first else len(self._rows))
        if not self._threaded:  # a few at a time, in case announcing is what waits
            end = min(end, max(self._asked, self._done) + 3, self._done + READS_AHEAD // len(self.kinds))
        for position in range(max(self._asked, self._done), end):
            row, self._asked = self._rows.item(position), position + 1
            if isinstance(self._source, FileSource) and not self._threaded:
                if files := self._source.open_ahead(row):
                    self._open[position] = files
            elif self._threaded or not (self._source.announce(row) or self._source.shared_files):
                self._pool = self._pool or ThreadPoolExecutor(READS_AHEAD, "read-ahead")
                self._pending[position] = self._pool.submit(self._fetch, row, limit)

    def read(self, row: int, key: str, limit: int, tally: Tally) -> Fields:
        ahead, before, waited = self._pending.pop(self._done, None), tally.bytes_read, waits()
        files, began = self._open.pop(self._done, None), time.perf_counter()
        self._done += 1
        if active := self._done < self._until:
            self._ask_ahead(limit)
        if ahead:
            fields, fetched = ahead.result()
            tally.add(fetched)
        else:
            fields = files.read(limit, tally) if files else self._source.read(row, key, limit, tally)
            slow = (not active or time.perf_counter() - began > _WORTH_A_THREAD) and waits() > waited
            self._slow = self._slow + 1 if slow else 0
            if not active and self._slow >= _WAITS_TO_ANNOUNCE:
                self._until, self._threaded = self._done + _SAMPLES_BEFORE_RETRY, False
            elif active and self._slow >= _WAITS_TO_THREAD:
                self._threaded = not self._source.shared_files
        self._depth = max(2, min(READS_AHEAD, _BYTES_AHEAD // (tally.bytes_read - before + 1)))
        return fields

    def close(self) -> None:
        """Waits for the reads under way, so that none spills into what comes next."""
        if self._pool:
            self._pool.shutdown(cancel_futures=True)
        self._pool = None
        self._pending.clear()
        while self._open:
            self._open.popitem()[1].close()

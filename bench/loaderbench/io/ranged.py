"""Parts of a file, from a path or a URL. Only what is asked for is fetched, and all of it is counted."""

import io
import os
from itertools import pairwise
from typing import Any

import numpy as np

from loaderbench.columns import Array
from loaderbench.errors import lacks_descriptors, unreadable
from loaderbench.io import remote
from loaderbench.observer import current, lap
from loaderbench.system.threads import in_parallel

SMALL_REQUEST_BYTES = 2**16  # merges the small reads of a Parquet footer or a zip directory
_WASTED_SHARE = 0.75  # of the bytes that are needed: so many more may be fetched from a server, to save requests
_LOCAL_BYTES = 8192  # the least that is read at once; it is also what libsndfile asks for
_LEAST_REQUEST, _MOST_REQUEST = 2**16, 2**22  # from a server, where requests double while the reading is in sequence


def read_range(path: str, start: int, size: int) -> bytes:
    try:
        if remote.is_url(path):
            content = remote.read(path, (start, start + size))
        else:
            descriptor = os.open(path, os.O_RDONLY)
            try:
                lap("open")
                content = os.pread(descriptor, size, start)
                while len(content) < size and (more := os.pread(descriptor, size - len(content), start + len(content))):
                    content += more
            finally:
                os.close(descriptor)
    except OSError as error:
        if lacks_descriptors(error):
            raise
        raise unreadable(path, error.strerror) from None
    if len(content) != size:
        raise unreadable(path, "it has been cut short since it was indexed")
    current.tally.bytes_read += size
    return content


def read_spans(path: str, starts: Array, ends: Array) -> list[bytes]:
    """The bytes of each span of a file. Spans that adjoin are one read, and a server is spared the shortest gaps."""
    if not len(starts):
        return []
    order, is_url = np.argsort(starts, kind="stable"), remote.is_url(path)
    firsts, reach = starts[order], np.maximum.accumulate(ends[order])
    gaps = (firsts[1:] - reach[:-1]).clip(0)
    by_size = np.argsort(gaps, kind="stable")
    allowed = _WASTED_SHARE * (ends - starts).sum() if is_url else 0
    breaks = np.sort(by_size[gaps[by_size].cumsum() > allowed]) + 1
    runs = list(pairwise([0, *breaks.tolist(), len(order)]))

    def read(run: tuple[int, int]) -> bytes:
        return read_range(path, firsts.item(run[0]), reach.item(run[1] - 1) - firsts.item(run[0]))

    contents, jobs = [b""] * len(order), min(len(runs), remote.THREADS) if is_url else 1
    for (first, last), content in zip(runs, in_parallel(read, runs, jobs), strict=True):
        for at in order[first:last].tolist():
            contents[at] = content[starts.item(at) - firsts.item(first) : ends.item(at) - firsts.item(first)]
    return contents


class RangedFile(io.RawIOBase):
    """A seekable file for a decoder. An object's size is looked up once, and kept in ``sizes``.

    A C library would swallow an error in its callback and see the file end, so one is raised on leaving ``with``.
    """

    def __init__(self, path: str, sizes: dict[str, int]) -> None:
        self._path, self._descriptor = path, -1
        self._at, self._block, self._block_start = 0, b"", 0
        self._error: Exception | None = None
        if not remote.is_url(path):
            try:
                self._descriptor = os.open(path, os.O_RDONLY)
            except OSError as error:
                if lacks_descriptors(error):
                    raise
                raise unreadable(path, error.strerror) from None
            self._size = os.fstat(self._descriptor).st_size
        else:
            if path not in sizes:
                if (stamp := remote.stamp(path)) is None:
                    raise unreadable(path, "there is no such object")
                sizes[path] = stamp[0]
            self._size = sizes[path]
        lap("open")

    def __exit__(self, *_: object) -> None:
        if self._descriptor >= 0:
            os.close(self._descriptor)
        if self._error:
            raise self._error

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._at

    def seek(self, offset: int, whence: int = os.SEEK_SET, /) -> int:
        self._at = max(0, offset + (0, self._at, self._size)[whence])
        return self._at

    def readinto(self, buffer: Any, /) -> int:
        start = self._at - self._block_start
        wanted = max(0, min(len(buffer), self._size - self._at))
        content = self._block[start : start + wanted] if start >= 0 else b""
        count = len(content)
        buffer[:count] = content
        if count < wanted and not self._error:
            lap("decode")
            try:
                count += self._fetch_into(memoryview(buffer)[count:wanted], self._at + count)
            except Exception as error:
                self._error = unreadable(self._path, error.strerror) if isinstance(error, OSError) else error
                return 0
            lap("read")
        self._at += count
        current.tally.bytes_used += count
        return count

    def _fetch_into(self, target: memoryview, start: int) -> int:
        least = len(target)
        if self._descriptor >= 0 and least >= _LOCAL_BYTES:  # nothing would be left over to keep
            count = os.preadv(self._descriptor, [target], start)
            current.tally.bytes_read += count
            return count
        if self._descriptor >= 0:
            block = os.pread(self._descriptor, _LOCAL_BYTES, start)
        else:
            follows = start == self._block_start + len(self._block)
            size = max(least, _LEAST_REQUEST, min(2 * len(self._block), _MOST_REQUEST) if follows else 0)
            block = remote.read(self._path, (start, min(start + size, self._size)))
        self._block, self._block_start = block, start
        current.tally.bytes_read += len(block)
        count = min(least, len(block))
        target[:count] = block[:count]
        return count

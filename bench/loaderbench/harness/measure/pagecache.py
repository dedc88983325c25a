"""Making files warm or cold, and checking that it worked."""

import contextlib
import mmap
import os
import queue
import random
import resource
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

import numpy as np

from loaderbench.system import libc

T = TypeVar("T")
Tick = Callable[[], object]

_THREADS = 16  # hides the latency of a network file system
_CHECK_SECONDS = 0.02
_FILES_CHECKED, _LEAST_CHECKED, _CHECKING_SECONDS = 1000, 64, 0.1
_PAGES_PROBED = 8
_IDLE_BELOW = 0.7  # of a core: a process that uses less is mostly waiting for the storage
_ALL_RESIDENT = 0.999  # then reading the files again would gain nothing
_DISCARDED = bytearray(2**20)


def _each(work: Callable[[int, Tick], T], paths: Sequence[str], tick: Tick) -> list[T]:
    """Apply ``work`` to each file's descriptor. A file that cannot be read is left for the loader to report."""
    outcomes: list[T] = []
    remaining = iter(paths)
    done: queue.SimpleQueue[None] = queue.SimpleQueue()

    def serve() -> None:
        try:
            for path in remaining:
                with contextlib.suppress(OSError), _opened(path) as descriptor:
                    outcomes.append(work(descriptor, tick))
                tick()
        finally:
            done.put(None)

    started = finished = 0
    idle = True
    while not started or finished < started:
        # Threads are added only while the process waits; on cached files they would fight over the GIL.
        if idle and not finished:
            doubled = min(max(2 * started, 1), _THREADS)
            for _ in range(doubled - started):
                threading.Thread(target=serve, daemon=True).start()  # a daemon cannot hold up the exit
            started = doubled
        used = time.process_time()
        try:
            done.get(timeout=_CHECK_SECONDS)
            finished += 1
        except queue.Empty:
            idle = time.process_time() - used < _IDLE_BELOW * _CHECK_SECONDS
    return outcomes


@contextlib.contextmanager
def _opened(path: str) -> Iterator[int]:
    descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


def _read(descriptor: int, tick: Tick) -> int:
    total = 0
    while count := os.readv(descriptor, [_DISCARDED]):
        total += count
        tick()
    return total


def _drop(descriptor: int, tick: Tick) -> None:
    if hasattr(os, "posix_fadvise"):
        os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_DONTNEED)


def _flush_and_drop(descriptor: int, tick: Tick) -> None:
    os.fsync(descriptor)  # dirty pages cannot be dropped
    _drop(descriptor, tick)


def _by_mincore(descriptor: int, size: int) -> float:
    return float(np.mean(np.frombuffer(libc.page_flags(descriptor, size), np.uint8) & 1))


def _is_cached(descriptor: int, offset: int) -> bool:
    """Asking starts a read, which a fast disk may finish in time, so it must also have fetched nothing."""
    fetched = resource.getrusage(resource.RUSAGE_THREAD).ru_inblock
    at_once = libc.reads_without_waiting(descriptor, offset)
    return at_once and resource.getrusage(resource.RUSAGE_THREAD).ru_inblock == fetched


def _by_probing(descriptor: int, size: int) -> float:
    """Ask for a few pages without waiting for the disk, and drop those that the asking brought in."""
    os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_RANDOM)
    pages = range(0, size, mmap.PAGESIZE)
    offsets = random.Random(size).sample(pages, min(len(pages), _PAGES_PROBED))
    missed = 0
    for offset in offsets:
        if not _is_cached(descriptor, offset):
            missed += 1
            os.pread(descriptor, 1, offset)
            os.posix_fadvise(descriptor, offset, mmap.PAGESIZE, os.POSIX_FADV_DONTNEED)
    return 1 - missed / len(offsets)


def _resident(descriptor: int, tick: Tick) -> tuple[float, int]:
    status = os.fstat(descriptor)
    if not status.st_size:
        return 0, 0
    # Linux's mincore calls every page resident in a file that the caller neither owns nor may write. Being
    # root is not enough: in a rootless container that gives no right to other users' files.
    honest = os.geteuid() == status.st_uid or os.access(f"/proc/self/fd/{descriptor}", os.W_OK)
    method = _by_mincore if honest else _by_probing
    return method(descriptor, status.st_size) * status.st_size, status.st_size


def is_bypassed(file_system: str) -> bool:
    """Whether a file system has a cache of its own, as ZFS has, which can be neither emptied nor looked at."""
    return "zfs" in file_system.split("+")


def resident_share(paths: Sequence[str], tick: Tick = lambda: None) -> float | None:
    """The share of the files' bytes in the page cache, from a random thousand; None if it cannot be told.

    Where opening files is slow, it makes do with fewer.
    """
    some, deadline = random.sample(paths, min(len(paths), _FILES_CHECKED)), time.monotonic() + _CHECKING_SECONDS
    found = _each(_resident, some[:_LEAST_CHECKED], tick)
    for start in range(_LEAST_CHECKED, len(some), _LEAST_CHECKED):
        if time.monotonic() < deadline:
            found += _each(_resident, some[start : start + _LEAST_CHECKED], tick)
    total = sum(size for _, size in found)
    return sum(resident for resident, _ in found) / total if total else None


def load(paths: Sequence[str], tick: Tick = lambda: None) -> int:
    """Read the files, and return their bytes."""
    return sum(_each(_read, paths, tick))


def drop(paths: Sequence[str], tick: Tick = lambda: None) -> None:
    """Drop the files' clean pages."""
    _each(_drop, paths, tick)


def make_warm(paths: Sequence[str], tick: Tick = lambda: None) -> float | None:
    if (share := resident_share(paths, tick)) and share > _ALL_RESIDENT:
        return share
    load(paths, tick)
    return resident_share(paths, tick)


def make_cold(paths: Sequence[str], tick: Tick = lambda: None) -> float | None:
    """Evict the files, and give the share that is left: the kernel reports success even where it drops nothing."""
    drop(paths, tick)
    if not (share := resident_share(paths, tick)):
        return share
    _each(_flush_and_drop, paths, tick)
    return resident_share(paths, tick)

"""The part that runs inside a worker. It reports by datagram, and never waits for the training process."""

import contextlib
import os
import socket
import threading
import time
from collections import deque
from collections.abc import Callable
from pathlib import Path
from typing import Any

import msgspec

from loaderbench.harness.watch.safety import safe
from loaderbench.harness.watch.stopwatch import Stopwatch, this_thread
from loaderbench.results.watched import Spent, Work

MOST_REPORT_BYTES = 2**17
_REPORT_SECONDS = 1.0
_SITES_A_REPORT = _FETCHES_A_REPORT = 100


class WorkerReport(msgspec.Struct):
    """What a worker has done since its last report."""

    loader: int
    pid: int
    is_first: bool
    work: Work
    fetches: list[tuple[float, float]]  # when each began, and how long it took


def _cpu_seconds_of(is_wanted: Callable[[str], bool]) -> float:
    """Return the CPU seconds of those threads of this process whose names are wanted."""
    seconds = 0.0
    for thread in threading.enumerate():
        if is_wanted(thread.name):
            with contextlib.suppress(OSError):
                seconds += int(Path(f"/proc/self/task/{thread.native_id}/schedstat").read_text().split()[0]) / 1e9
    return seconds


def _other_cpu_seconds() -> tuple[float, float]:
    """Return the CPU seconds of the threads that send batches, and of all else that works beside the main thread."""
    sending = _cpu_seconds_of(lambda name: name == "QueueFeederThread" or name.endswith("(_serve)"))
    profiling, times = _cpu_seconds_of(lambda name: name.startswith("loaderbench")), os.times()
    beside = time.process_time() - time.thread_time() + times.children_user + times.children_system
    return sending, beside - sending - profiling


class _WorkerStopwatch(Stopwatch):
    def __init__(self, address: str, loader: int) -> None:
        super().__init__()
        self._address, self._loader, self._made = address, loader, 0
        self._fetches: deque[tuple[float, float]] = deque(maxlen=_FETCHES_A_REPORT)
        self._reported, self._other_cpu, self._busy = time.monotonic(), _other_cpu_seconds(), 0.0

    @safe
    def batch_is_made(self) -> None:
        if self.stack:  # by a loader inside the dataset
            return
        self.batches += 1
        self._made += 1
        busy = sum(spent.wall for spent in self.stages.values())
        self._fetches.append((time.time() - (busy - self._busy), busy - self._busy))
        self._busy = busy
        # Early reports come sooner, since a short run may end while its workers live on.
        if self._made.bit_count() == 1 or time.monotonic() - self._reported > _REPORT_SECONDS:
            self.report()

    @safe
    def report(self) -> None:
        if not self.batches:
            return
        work, other_cpu = self.work(), _other_cpu_seconds()
        sending, work.helper_cpu = (max(0.0, now - then) for now, then in zip(other_cpu, self._other_cpu, strict=True))
        work.stages["send"] = Spent(sending, sending)
        work.sites = sorted(work.sites, key=lambda site: -site.cpu - site.blocked)[:_SITES_A_REPORT]
        for site in work.sites:
            site.file = site.file.encode(errors="backslashreplace").decode()
        report = WorkerReport(self._loader, os.getpid(), self._made == 1, work, list(self._fetches))
        # If the training process is gone or behind, the report is dropped. All figures are means for a batch.
        with contextlib.suppress(OSError), socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as line:
            line.sendto(msgspec.msgpack.encode(report), socket.MSG_DONTWAIT, self._address)
        self.reset()
        self._fetches.clear()
        self._reported, self._other_cpu, self._busy = time.monotonic(), other_cpu, 0.0


class WatchedTarget:
    """A stand-in for the function that a worker process runs, which watches it whether forked or spawned."""

    def __init__(self, target: Callable[..., Any], address: str, loader: int) -> None:
        self._target, self._address, self._loader = target, address, loader

    @safe
    def _begin(self) -> _WorkerStopwatch:
        from loaderbench.harness.watch import hooks

        hooks.install()
        stopwatch = this_thread.stopwatch = _WorkerStopwatch(self._address, self._loader)
        return stopwatch

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        stopwatch = self._begin()
        try:
            return self._target(*arguments, **keywords)
        finally:
            if stopwatch:
                stopwatch.report()

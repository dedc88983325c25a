"""Where a thread's time goes while it loads. The stages are:

sampler, dataset, collate   the user's three parts; they are profiled
waiting                     for a worker's batch; its CPU time is that of receiving the batch
send                        a worker's threads that pass batches on
pin, device                 pinning, and what accelerate does around a loader: mostly the copy to the device
restart                     starting and ending workers
"""

import contextlib
import os
import threading
import time
from collections.abc import Callable
from typing import Any, TypeVar

from loaderbench.harness.watch.profiler import Profile, Profiler
from loaderbench.harness.watch.safety import safe
from loaderbench.results.watched import Spent, Work

T = TypeVar("T")

PROFILED = ("sampler", "dataset", "collate")


class _Thread(threading.local):
    stopwatch: "Stopwatch | None" = None  # of the loader that it is inside
    profiler: Profiler | None = None
    scheduler_file: Any = None


this_thread = _Thread()
os.register_at_fork(after_in_child=lambda: this_thread.__dict__.clear())


def queued_seconds() -> float:
    """How long this thread has waited for a free CPU, or 0 where the kernel does not tell."""
    if this_thread.scheduler_file is None:
        this_thread.scheduler_file = False
        with contextlib.suppress(OSError):
            this_thread.scheduler_file = open("/proc/thread-self/schedstat", "rb", 0)  # noqa: SIM115
    file = this_thread.scheduler_file
    return int(os.pread(file.fileno(), 80, 0).split()[1]) / 1e9 if file else 0.0


class Stopwatch:
    """Adds up the time of each stage. Only one thread at a time may use it.

    ``owner`` is told of the loaders and the processes that start inside its stages.
    """

    def __init__(self, owner: Any = None) -> None:
        self.owner, self.stack = owner, list[str]()
        self.weight = 1  # how many batches the present one stands for; with 0, only restarts are timed
        self._clocks = (0.0, 0.0, 0.0)
        self.reset()

    def reset(self) -> None:
        self.batches, self.stages, self._samples = 0, dict[str, Spent](), Profile()

    def work(self) -> Work:
        return Work(batches=self.batches, stages=self.stages.copy(), sites=self._samples.sites())

    def seconds(self, stage: str) -> float:
        return self.stages[stage].wall if stage in self.stages else 0.0

    def _switch(self, old: str | None, new: str | None) -> None:
        # Only the user's own parts must be told from a busy machine, and asking the scheduler costs most.
        asks = old in PROFILED or new in PROFILED
        wall, cpu, queued = time.perf_counter(), time.thread_time(), queued_seconds() if asks else 0.0
        if old is not None:
            spent = self.stages.get(old) or self.stages.setdefault(old, Spent())
            weight = 1 if old == "restart" else self.weight
            spent.wall += weight * (wall - self._clocks[0])
            spent.cpu += weight * (cpu - self._clocks[1])
            if old in PROFILED:
                spent.queued += weight * (queued - self._clocks[2])
        self._clocks = wall, cpu, queued
        profiler = this_thread.profiler
        if profiler is None and new in PROFILED and threading.current_thread() is threading.main_thread():
            profiler = this_thread.profiler = Profiler(timed.__code__)
        if profiler:
            profiler.follow((self._samples, new) if new in PROFILED else None, cpu)

    @safe
    def enter(self, stage: str) -> None:
        self._switch(self.stack[-1] if self.stack else None, stage)
        self.stack.append(stage)

    @safe
    def leave(self) -> None:
        old = self.stack.pop()
        self._switch(old, self.stack[-1] if self.stack else None)

    def batch_is_made(self) -> None:
        """Count a batch, in a worker's stopwatch. The training process counts the batches that arrive instead."""


def timed(stage: str, function: Callable[..., T], /, *arguments: Any, **keywords: Any) -> T:
    """Call a function, as a stage if this thread is inside a loader that is watched."""
    if (stopwatch := this_thread.stopwatch) is None or not (stopwatch.weight or stage == "restart"):
        return function(*arguments, **keywords)
    stopwatch.enter(stage)
    try:
        return function(*arguments, **keywords)
    finally:
        stopwatch.leave()

"""Starting worker processes, and what each does first."""

import contextlib
import multiprocessing
import os
import sys
import threading
import time
from multiprocessing.connection import wait
from multiprocessing.context import BaseContext, ForkContext, ForkProcess
from typing import Any

import psutil
import threadpoolctl

from loaderbench.errors import WorkerError
from loaderbench.system import libc

is_direct_worker = False  # whether this process is one of a DirectLoader's

_MOST_DEFAULT_WORKERS = 16  # beyond that, the one process that receives all batches sets the pace
_WATCH_SECONDS = 0.5
_REPORT_SECONDS = (1, 2, 4, 8, 16, 32)  # a child takes milliseconds; the later waits are for a machine that is swapping


def default_workers(cpus: float, most: int | None = None, spare_cpus: int = 0) -> int:
    """A worker for each of a rank's CPUs that is not to stay spare, up to the ``most`` that its storage suits."""
    whole = max(int(round(cpus, 6)), 1)  # a rank's share is a sum of fractions
    return min(whole - spare_cpus, most or _MOST_DEFAULT_WORKERS)


def _exit_after(owner: psutil.Process) -> None:
    with contextlib.suppress(psutil.NoSuchProcess):
        while owner.is_running() and owner.status() != psutil.STATUS_ZOMBIE:
            time.sleep(_WATCH_SECONDS)
    os._exit(1)


def end_with(owner: int) -> None:
    """End this process soon after another, where the kernel cannot see to it: see ``libc.die_with_parent``."""
    threading.Thread(target=_exit_after, args=[psutil.Process(owner)], name="loaderbench-owner", daemon=True).start()


def set_up_worker(die_with_parent: bool = True) -> None:
    threadpoolctl.threadpool_limits(1)  # torch limits its own threads, but not those of BLAS and OpenMP
    if die_with_parent and sys.platform == "linux":
        libc.die_with_parent()


class _WatchedFork(ForkProcess):
    """A forked process that is started again if it never gets out of the fork.

    Around a collective, gloo's threads hold a lock of CPython's without the GIL. A child that is forked at that moment
    waits for it for ever, about once in 5,000 times under load. It has done nothing yet, so it can be replaced.
    """

    _report: int  # the pipe on which the child says that it is running

    @staticmethod
    def _Popen(process_obj: Any) -> Any:  # how multiprocessing lets a start method be customised
        for seconds in _REPORT_SECONDS:
            listen, process_obj._report = os.pipe()
            with open(listen, "rb"):
                try:
                    child = ForkProcess._Popen(process_obj)
                finally:
                    os.close(process_obj._report)
                reported = False
                try:
                    reported = bool(wait([listen], seconds))
                finally:
                    if not reported:
                        child.kill()
                        child.wait()
                        child.close()
                if reported:
                    return child
        raise WorkerError(f"A worker hung as it was forked, {len(_REPORT_SECONDS)} times. Start workers by spawn.")

    def run(self) -> None:
        os.write(self._report, b"!")
        os.close(self._report)
        super().run()


class _WatchedForkContext(ForkContext):
    Process = _WatchedFork


def worker_context(method: str | BaseContext | None) -> Any:
    """The multiprocessing context for a start method, or for Python's default. Forks that hang are made again."""
    context = multiprocessing.get_context(method) if isinstance(method, str | None) else method
    return _WatchedForkContext() if type(context) is ForkContext else context

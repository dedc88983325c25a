"""What every worker process does first."""

import ctypes
import signal
import sys

import threadpoolctl

SPAWN_SECONDS = 120  # on top of --timeout: each spawned worker imports torch anew
_PR_SET_PDEATHSIG = 1


def settle_in(die_with_parent: bool = True) -> None:
    threadpoolctl.threadpool_limits(1)  # torch limits its own threads, but not those of BLAS and OpenMP
    if die_with_parent and sys.platform == "linux":  # even in the middle of a read
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)

"""What every worker process does first."""

import ctypes
import signal
import sys
from typing import Any

import threadpoolctl
import torch

_PR_SET_PDEATHSIG = 1


def settle_in(die_with_parent: bool = True) -> None:
    threadpoolctl.threadpool_limits(1)  # torch limits its own threads, but not those of BLAS and OpenMP
    if die_with_parent and sys.platform == "linux":  # even in the middle of a read
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)


def start_worker(strategy: str, worker: int) -> None:
    """A DataLoader's ``worker_init_fn``."""
    torch.multiprocessing.set_sharing_strategy(strategy)  # spawned workers do not inherit it
    settle_in()


def as_it_is(value: Any) -> Any:
    """The ``collate_fn`` of a dataset that collates its own batches."""
    return value

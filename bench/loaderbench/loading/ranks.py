"""What the library asks of torch.distributed. None of it is a collective, so any one rank may ask alone."""

import os
from collections.abc import Callable
from typing import Any

import numpy as np
import torch.distributed as dist

from loaderbench.columns import Array
from loaderbench.system import slurm

_ROWS_A_JOB = 1024  # small enough to share well, and to be done long before the store's timeout
_LAUNCHERS = ("RANK", "WORLD_SIZE"), ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"), ("PMI_RANK", "PMI_SIZE")


def _has_group() -> bool:
    return dist.is_available() and dist.is_initialized()


def this_rank() -> tuple[int, int]:
    """The rank and the world size in the process group."""
    return (dist.get_rank(), dist.get_world_size()) if _has_group() else (0, 1)


def launched_rank() -> tuple[int, int]:
    """The rank and the world size, from the process group or else from the launcher's variables."""
    if _has_group():
        return this_rank()
    for rank, size in _LAUNCHERS:
        if os.environ.get(size, "").isdigit():
            return int(os.environ.get(rank, 0)), int(os.environ[size])
    task = slurm.this_task()
    return (task.rank, task.size) if task else (0, 1)


def group_store(name: str) -> Any:
    """A part of the process group's key-value store. What was put there before a restart is out of sight."""
    attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
    c10d: Any = dist.distributed_c10d
    return c10d.PrefixStore(f"loaderbench/{attempt}/{name}", c10d._get_default_store())


def measured_together(name: str, rows: Array, measure: Callable[[Array], Array]) -> Array:
    """``measure(rows)`` as float32, with the work divided among the ranks that ask for the same ``name``.

    Each takes jobs from a counter in the group's store and leaves its results there, for ranks that ask later too.
    """
    if this_rank()[1] == 1 or not len(rows):
        return measure(rows).astype(np.float32)
    store = group_store(name)
    jobs = np.array_split(rows, -(-len(rows) // _ROWS_A_JOB))
    while (number := store.add("taken", 1) - 1) < len(jobs):
        result = b""  # which has the others try it themselves, and so fail with the cause
        try:
            result = measure(jobs[number]).astype("<f4").tobytes()
        finally:
            store.set(str(number), result)
    results = []
    for number, job in enumerate(jobs):
        result = store.get(str(number))
        results.append(np.frombuffer(result, "<f4") if result else measure(job).astype(np.float32))
    return np.concatenate(results)

"""What the library asks of torch.distributed. None of it is a collective, so any one rank may ask alone."""

import os
import warnings
from collections.abc import Callable

import numpy as np
import torch.distributed as dist

from loaderbench.columns import Array

_ROWS_A_JOB = 1024  # small enough to share well, and to be done long before the store's timeout


def _has_group() -> bool:
    return dist.is_available() and dist.is_initialized()


def this_rank() -> tuple[int, int]:
    """The rank and the world size."""
    return (dist.get_rank(), dist.get_world_size()) if _has_group() else (0, 1)


def warn_if_ranks_are_unknown() -> None:
    """For whoever is about to deliver the share of ``this_rank``."""
    if not _has_group() and (launched := os.environ.get("WORLD_SIZE", "1")) != "1":
        warnings.warn(
            f"WORLD_SIZE is {launched}, but there is no process group yet, so every rank gets all samples. "
            "Start the group before the first batch, or give DirectLoader rank= and world_size=.",
            stacklevel=3,
        )


def measured_together(name: str, rows: Array, measure: Callable[[Array], Array]) -> Array:
    """``measure(rows)`` as float32, with the work divided among the ranks that ask for the same ``name``.

    Each takes jobs from a counter in the group's store and leaves its results there, for ranks that ask later too.
    """
    if this_rank()[1] == 1 or not len(rows):
        return measure(rows).astype(np.float32)
    attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")  # a job that was taken before a crash is never done
    store, prefix = dist.distributed_c10d._get_default_store(), f"loaderbench/{attempt}/{name}"
    jobs = np.array_split(rows, -(-len(rows) // _ROWS_A_JOB))
    while (number := store.add(f"{prefix}/taken", 1) - 1) < len(jobs):
        result = b""  # which has the others try it themselves, and so fail with the cause
        try:
            result = measure(jobs[number]).astype("<f4").tobytes()
        finally:
            store.set(f"{prefix}/{number}", result)  # type: ignore[arg-type]
    results = []
    for number, job in enumerate(jobs):
        result = store.get(f"{prefix}/{number}")
        results.append(np.frombuffer(result, "<f4") if result else measure(job).astype(np.float32))
    return np.concatenate(results)

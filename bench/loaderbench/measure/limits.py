"""What a loader needs of the open-file limit and of shared memory, at worst.

The peak comes when one worker lags and the others' batches pile up in the main process, so a quiet run
understates it.
"""

import resource
from typing import NamedTuple

import psutil

_HELD = 2  # batches in the training loop's hands: the current one, and the one before until it is replaced
_SPARE = 16  # for a library that opens files of its own


class Needs(NamedTuple):
    open_files: int  # for each process
    shm_bytes: int  # for each rank


def open_now() -> int:
    return psutil.Process().num_fds()


def needs(workers: int, prefetch: int, tensors: int, batch_bytes: int, already_open: int, by_descriptor: bool) -> Needs:
    """``tensors`` counts those in one batch; ``by_descriptor`` is torch's file_descriptor strategy."""
    if not workers:
        return Needs(already_open + _SPARE, 0)
    in_flight = workers * prefetch + _HELD
    main = 2 + 4 * workers + tensors * in_flight * by_descriptor
    last_worker = 8 + 4 * workers + tensors * (prefetch + 1) * by_descriptor
    return Needs(already_open + max(main, last_worker) + _SPARE, in_flight * batch_bytes)


def open_file_limits() -> tuple[int, int]:
    soft, hard = (
        2**31 if limit == resource.RLIM_INFINITY else limit for limit in resource.getrlimit(resource.RLIMIT_NOFILE)
    )
    return soft, hard


def raise_open_files(wanted: int) -> tuple[int, int] | None:
    """Raise the soft limit towards ``wanted``, and return it before and after if it changed."""
    soft, hard = open_file_limits()
    if min(wanted, hard) <= soft:
        return None
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(wanted, hard), resource.getrlimit(resource.RLIMIT_NOFILE)[1]))
    return soft, min(wanted, hard)

"""What a loader needs of the open-file limit and of shared memory, at worst.

The peak comes when one worker lags and the others' batches pile up in the main process, so a quiet run
understates it.
"""

import mmap
import resource
from typing import NamedTuple

import psutil

from loaderbench.tally import READS_AHEAD, Crew

_HELD = 2  # batches in the training loop's hands: the current one, and the one before until it is replaced
_SPARE_FILES = 16  # for a library that opens files of its own
_SPARE_SHM = 1.25  # for a batch of longer samples than any that were seen


class Needs(NamedTuple):
    open_files: int  # for each process
    shm_bytes: int  # for each rank


def open_now() -> int:
    return psutil.Process().num_fds()


def needs(crew: Crew, tensors: int, batch_bytes: int, already_open: int) -> Needs:
    """``tensors`` and ``batch_bytes`` are those of one batch."""
    workers, prefetch, sharing = crew
    if sharing == "ring":  # a descriptor and a mapping for each buffer, and none of it in /dev/shm
        return Needs(already_open + 4 + 4 * workers + 2 * (workers * (prefetch + 1) + 5) + READS_AHEAD, 0)
    if not workers:
        return Needs(already_open + 2, 0)
    in_flight = workers * prefetch + _HELD
    descriptors = tensors * (sharing == "file_descriptor")
    main = 2 + 4 * workers + descriptors * in_flight
    last_worker = 8 + 4 * workers + descriptors * (prefetch + 1)
    pages = in_flight * tensors + 3 * workers + 10  # each tensor is rounded up to one, and each lock takes one
    return Needs(already_open + max(main, last_worker), in_flight * batch_bytes + pages * mmap.PAGESIZE)


def advised_open_files(needed: int) -> int:
    return -(-(needed + _SPARE_FILES) // 16) * 16


def advised_shm(needed: int) -> int:
    """In whole MiB, and no less than Docker's default."""
    return max(64, -(-int(needed * _SPARE_SHM) // 2**20)) * 2**20


def open_file_limits() -> tuple[int, int]:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    return (soft if soft != resource.RLIM_INFINITY else 2**31, hard if hard != resource.RLIM_INFINITY else 2**31)


def raise_open_files(wanted: int) -> tuple[int, int] | None:
    """Raise the soft limit towards ``wanted``, and return it before and after if it changed."""
    soft, hard = open_file_limits()
    if min(wanted, hard) <= soft:
        return None
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(wanted, hard), resource.getrlimit(resource.RLIMIT_NOFILE)[1]))
    return soft, min(wanted, hard)

"""What every worker process does first."""

import sys

import threadpoolctl

from loaderbench.system import libc


def set_up_worker(die_with_parent: bool = True) -> None:
    threadpoolctl.threadpool_limits(1)  # torch limits its own threads, but not those of BLAS and OpenMP
    if die_with_parent and sys.platform == "linux":
        libc.die_with_parent()

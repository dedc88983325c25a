"""Starting local ranks for ``--ranks N``, and recognising a launcher. Nothing here imports torch."""

import contextlib
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time

import psutil

from loaderbench.errors import UsageError
from loaderbench.system import slurm

RENDEZVOUS = "LOADERBENCH_RENDEZVOUS"  # a file, so that local ranks need no port to meet on
INTERRUPTED = 130  # the exit status that shells give for Ctrl-C
_GRACE = 10.0  # for the other ranks to notice that one has ended, and to say so


def srun_task() -> slurm.SlurmTask | None:
    """This process's Slurm task, unless a launcher within that task has given the process a rank of its own."""
    if {"RANK", "LOCAL_RANK", "ACCELERATE_MIXED_PRECISION", "OMPI_COMM_WORLD_RANK"} & set(os.environ):
        return None
    task = slurm.this_task()
    # An mpiexec sets PMI_SIZE, but so does srun --mpi=pmi2.
    return task if task and os.environ.get("PMI_SIZE", str(task.size)) == str(task.size) else None


def adopt_srun_task() -> None:
    """Give a task of ``srun`` the variables that torchrun would, so that the tasks are the ranks of one job."""
    if (task := srun_task()) is None:
        return
    if not os.environ.get("MASTER_ADDR"):
        if (task.rank == 0) != (task.node == task.local_rank == 0):
            raise UsageError("Task 0 is not on the step's first node. Set MASTER_ADDR to the node that it is on.")
        first = slurm.first_node(os.environ.get("SLURM_STEP_NODELIST", ""))
        os.environ["MASTER_ADDR"] = "127.0.0.1" if task.local_size == task.size else first
    os.environ.update(
        MASTER_PORT=os.environ.get("MASTER_PORT") or str(task.port),
        RANK=str(task.rank),
        WORLD_SIZE=str(task.size),
        LOCAL_RANK=str(task.local_rank),  # accelerate takes it modulo the GPUs that the task sees
        LOCAL_WORLD_SIZE=str(task.local_size),
        GROUP_RANK=str(task.node),
    )
    os.environ.setdefault("OMP_NUM_THREADS", "1")


def speaks_for_host() -> bool:
    """Whether this process is the one on its host to print what every rank would."""
    return task.local_rank == 0 if (task := srun_task()) else os.environ.get("LOCAL_RANK", "0") == "0"


def launched_ranks() -> int:
    """How many ranks a launcher started, this process included."""
    names = ("WORLD_SIZE", "OMPI_COMM_WORLD_SIZE", "PMI_SIZE")
    return next((int(os.environ[name]) for name in names if os.environ.get(name, "").isdigit()), 1)


def ranks_asked_of_accelerate() -> int:
    """The ``--num_processes`` of a parent ``accelerate launch``, which with ``--cpu`` starts only one."""
    with contextlib.suppress(psutil.Error, ValueError, IndexError):
        # accelerate's flags may be written --num-processes=2 too.
        words = " ".join(psutil.Process(os.getppid()).cmdline()).replace("=", " ").replace("-p", "_p").split()
        if "ACCELERATE_MIXED_PRECISION" in os.environ:
            return int(words[words.index("--num_processes") + 1])
    return 1


def run_ranks(count: int, arguments: list[str], settings: dict[str, str] | None = None) -> int:
    """Run ``loaderbench ARGUMENTS`` as ``count`` ranks on loopback, and return the exit status."""
    with tempfile.TemporaryDirectory(prefix="loaderbench-") as folder:
        shared = {
            **os.environ,
            **(settings or {}),
            RENDEZVOUS: f"{folder}/rendezvous",
            "WORLD_SIZE": str(count),
            "LOCAL_WORLD_SIZE": str(count),
            "MASTER_ADDR": "127.0.0.1",
            "GLOO_SOCKET_IFNAME": next(name for _, name in socket.if_nameindex() if name in ("lo", "lo0")),
        }
        command = [sys.executable, "-m", "loaderbench", *arguments]
        ranks = [
            subprocess.Popen(command, env={**shared, "RANK": str(rank), "LOCAL_RANK": str(rank)})
            for rank in range(count)
        ]
        try:
            while all(rank.poll() is None for rank in ranks):
                time.sleep(0.1)
        except KeyboardInterrupt:
            for rank in ranks:
                rank.send_signal(signal.SIGTERM)
            _reap(ranks)
            return INTERRUPTED
        _reap(ranks)
    statuses = [rank.returncode for rank in ranks]
    return max(statuses) if max(statuses) > 0 else int(any(statuses))


def _reap(ranks: list[subprocess.Popen[bytes]]) -> None:
    deadline = time.monotonic() + _GRACE
    for rank in ranks:
        try:
            rank.wait(max(0, deadline - time.monotonic()))
        except subprocess.TimeoutExpired:
            rank.kill()
            rank.wait()

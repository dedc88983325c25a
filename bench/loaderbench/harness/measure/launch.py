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

RENDEZVOUS = "LOADERBENCH_RENDEZVOUS"  # a file, so that local ranks need no port to meet on
INTERRUPTED = 130  # the exit status that shells give for Ctrl-C
_GRACE = 10.0  # for the other ranks to notice that one has ended, and to say so


def launched_ranks() -> int:
    """How many ranks a launcher started, this process included."""
    names = ("WORLD_SIZE", "OMPI_COMM_WORLD_SIZE", "PMI_SIZE")
    return next((int(os.environ[name]) for name in names if os.environ.get(name, "").isdigit()), 1)


def ranks_asked_of_accelerate() -> int:
    """The ``--num_processes`` of a parent ``accelerate launch``, which with ``--cpu`` starts only one."""
    with contextlib.suppress(psutil.Error, ValueError, IndexError):
        # Its flags may be written --num-processes=2 too.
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

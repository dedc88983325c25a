"""This process's place among the tasks that ``srun`` started, read from Slurm's variables."""

import contextlib
import os
import re
from typing import NamedTuple

import psutil

_FIRST_PORT, _PORTS = 20000, 9000  # below torchrun's defaults, and the ports that Linux gives to outgoing connections
_PORTS_A_JOB = 101  # shares no factor with _PORTS, so that jobs go through every port before one is used again


class SlurmTask(NamedTuple):
    rank: int
    size: int
    local_rank: int
    local_size: int
    node: int
    job: int
    step: int

    @property
    def port(self) -> int:
        """A port that all tasks of the step agree on, and that the steps and jobs around it do not choose."""
        return _FIRST_PORT + (self.job * _PORTS_A_JOB + self.step) % _PORTS


def _number(name: str, default: int = 0) -> int:
    return int(text) if (text := os.environ.get(f"SLURM_{name}", "")).isdigit() else default


def this_task() -> SlurmTask | None:
    """The task that this process belongs to, if ``srun`` started several that all run this program.

    ``SLURM_NTASKS`` cannot tell: a batch script and the shell of ``salloc`` have it too, and run once.
    """
    size = _number("STEP_NUM_TASKS")
    if size < 2 or _is_typed_into_a_shell() or _is_in_a_batch_script():
        return None
    local_size = os.environ["SLURM_GTIDS"].count(",") + 1 if "SLURM_GTIDS" in os.environ else size
    return SlurmTask(
        _number("PROCID"),
        size,
        _number("LOCALID"),
        local_size,
        _number("NODEID"),
        _number("JOB_ID"),
        _number("STEP_ID"),
    )


def _is_typed_into_a_shell() -> bool:
    """Whether this command was typed into the shell of ``srun -n 8 --pty bash``, and so runs only once.

    Only task 0 has the terminal, and its shell gives each command a process group.

    A further ``srun`` from that shell passes ``SLURM_PTY_PORT`` on, but its tasks have no terminal.
    """
    is_apart = "SLURM_PTY_PORT" in os.environ and os.getpgrp() != _number("TASK_PID")
    return is_apart and psutil.Process().terminal() is not None


def _is_in_a_batch_script() -> bool:
    """Whether this process runs in a batch script, and not in a step.

    A job that was submitted from within a step inherits that step's variables, but its daemon's title is its own.
    """
    with contextlib.suppress(psutil.Error):
        daemon = psutil.Process(_number("TASK_PID", os.getpid())).parent()
        return daemon is not None and f"[{_number('JOB_ID')}.batch" in " ".join(daemon.cmdline())
    return False


def first_node(nodes: str) -> str:
    """The first name of a compressed list: ``gpu[01-03,7],x`` gives ``gpu01``."""
    return re.sub(r"\[(\w+)[^\]]*\]", r"\1", nodes).partition(",")[0]


def cpu_sets(task: SlurmTask, own: frozenset[int]) -> list[frozenset[int]]:
    """The CPUs that each task on this node may run on. Tasks that Slurm has not bound are taken to share ``own``."""
    masks = re.findall(r"(?:0x)?([0-9a-f]+)", os.environ.get("SLURM_CPU_BIND_LIST", "").lower())
    if not masks or not os.environ.get("SLURM_CPU_BIND_TYPE", "").startswith("mask_cpu"):
        return [own] * task.local_size
    bound = [frozenset(cpu for cpu, bit in enumerate(f"{int(mask, 16):b}"[::-1]) if bit == "1") for mask in masks]
    # Slurm goes through a short list again. A wrapper such as numactl may have changed this task's CPUs since.
    return [own if local == task.local_rank else bound[local % len(bound)] for local in range(task.local_size)]

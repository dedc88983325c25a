"""The ranks of a run: who they are, and how they agree without ever waiting for ever.

accelerate picks the ranks and devices. Messages go over gloo on the CPU, so a GPU does nothing but
receive batches. A rank waits for another as long as that one's pulse, kept in the rendezvous store, goes on.
"""

import contextlib
import os
import signal
import socket
import time
from collections.abc import Callable
from datetime import timedelta
from typing import Any, NamedTuple, TypeVar, cast

import torch
import torch.distributed as dist

from loaderbench.errors import DataError, UsageError, describe, describe_briefly, some
from loaderbench.harness.measure.launch import RENDEZVOUS, launched_ranks
from loaderbench.harness.measure.watchdog import Stalled, Watchdog
from loaderbench.system import machine
from loaderbench.system.network import ADVICE, choose_interface

T = TypeVar("T")

_JOIN_SECONDS = 300.0  # the least that ranks get to find each other: importing torch can be slow
_NEVER = timedelta(days=30)  # for our own collectives, whose waits go by the pulses instead


class Failure(Exception):
    """Work failed on some rank. Every rank raises it, so all can go on together."""

    def __init__(self, message: str, bad_input: bool = False) -> None:
        super().__init__(message)
        self.bad_input = bad_input


class RankLost(Exception):
    """A rank is gone, so the run cannot go on."""


class _Outcome(NamedTuple):
    value: Any = None
    error: str | None = None
    bad_input: bool = False


def _not_found(error: Exception) -> RankLost:
    return RankLost(f"The ranks did not find each other ({describe_briefly(error)}). {ADVICE}")


def _accelerator(device: str, timeout: float) -> Any:
    from accelerate import Accelerator, InitProcessGroupKwargs

    if device == "cuda" and not torch.cuda.is_available():
        raise UsageError("--device cuda was asked for, but torch sees no GPU. Use --device cpu or auto.")
    if launched_ranks() > 1:
        choose_interface()
    patience = timedelta(seconds=max(timeout, _JOIN_SECONDS))
    try:
        if path := os.environ.get(RENDEZVOUS):
            rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
            dist.init_process_group(
                "gloo",
                store=torch._C._distributed_c10d.FileStore(path, size),
                rank=rank,
                world_size=size,
                timeout=patience,
            )
        # Without cpu=True and without a GPU, each process would believe that it is alone.
        return Accelerator(
            cpu=device == "cpu" or not torch.cuda.is_available(),
            kwargs_handlers=[InitProcessGroupKwargs(backend="gloo", timeout=patience)] if launched_ranks() > 1 else [],
        )
    except (RuntimeError, ValueError) as error:
        raise _not_found(error) from None


def join(device: str, timeout: float) -> "Ranks":
    accelerator = _accelerator(device, timeout)
    if accelerator.num_processes < launched_ranks():
        raise UsageError(
            f"The launcher started {launched_ranks()} ranks but accelerate sees {accelerator.num_processes}. "
            "Launch with accelerate launch --multi_gpu, with torchrun or srun, or with --ranks."
        )
    return Ranks(accelerator.device, timeout)


class Ranks:
    """The ranks of a run, and the ways in which they work and fail together.

    ``embedded`` is for use inside someone else's program, which is never ended and keeps its process group.
    """

    def __init__(self, device: torch.device, timeout: float, embedded: bool = False) -> None:
        self.rank, self.size = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
        # Several CPU ranks get "cpu:0", and a move there would copy every tensor.
        self.device = torch.device("cpu") if device.type == "cpu" else device
        self.embedded = embedded
        launched = {"LOCAL_RANK", "ACCELERATE_MIXED_PRECISION"} & set(os.environ)
        self._launcher = os.getppid() if launched and not embedded else None
        self._store: Any = dist.distributed_c10d._get_default_store() if self.size > 1 else None
        try:
            self._group: Any = dist.new_group(backend="gloo", timeout=_NEVER) if self.size > 1 else None
        except RuntimeError as error:
            raise _not_found(error) from None
        self.hosts = [""] * self.size
        self.watchdog = Watchdog(timeout, None if embedded else f"Rank {self.rank}", self._pulse)
        nodes = self.gather((socket.gethostname(), os.environ.get("GROUP_RANK", "0")))
        # Launches that share a host name, as containers may, are still separate machines.
        self.hosts = [
            name if len({n for n in nodes if n[0] == name}) == 1 else f"{name}/{node}" for name, node in nodes
        ]
        self.neighbours = [rank for rank, host in enumerate(self.hosts) if host == self.hosts[self.rank]]

    @property
    def leads_host(self) -> bool:
        return self.rank == self.neighbours[0]

    def cpu_share(self) -> float:
        """This rank's share of its machine's CPUs. All ranks must ask together."""
        name, own = socket.gethostname(), machine.cpu_set()  # not ``hosts``, since two launches may share a machine
        on_machine = [cpus for host, cpus in self.gather((name, own)) if host == name]
        return machine.cpu_share(own, on_machine, machine.cpu_quota())

    def gather(self, value: T) -> list[T]:
        if self.size == 1:
            return [value]
        self.any(False)  # only a plain collective can be waited for patiently
        values: list[Any] = [None] * self.size
        self._exchange(lambda: dist.all_gather_object(values, value, self._group))
        return values

    def _exchange(self, collective: Callable[[], object]) -> None:
        try:
            with self.watchdog.watching("exchanging data with the other ranks"):
                collective()
        except RuntimeError:
            raise self._lost() from None

    def together(self, doing: str, work: Callable[[], T], extra_seconds: float = 0.0) -> list[T]:
        """Do ``work`` on every rank, and return all values. If it fails anywhere, it fails everywhere."""
        return self.settle(self.attempt(doing, work, extra_seconds))

    def locally(self, doing: str, work: Callable[[], T]) -> T:
        """Do ``work`` on every rank, and fail everywhere if it fails anywhere. Each rank gets only its own value."""
        outcome = self.attempt(doing, work)
        self.settle(outcome._replace(value=None))
        return cast(T, outcome.value)

    def first(self, doing: str, work: Callable[[], T]) -> T:
        """Do ``work`` on rank 0 alone, and give its value to all."""
        outcome = self.attempt(doing, work) if self.rank == 0 else _Outcome()
        self.settle(outcome._replace(value=None), named=False)
        parcel = [outcome.value]
        if self.size > 1:  # gathering would allocate an index's size for every rank, on every rank
            self._exchange(lambda: dist.broadcast_object_list(parcel, 0, self._group))
        return cast(T, parcel[0])

    def attempt(self, doing: str, work: Callable[[], object], extra_seconds: float = 0.0) -> _Outcome:
        try:
            with self.watchdog.watching(doing, extra_seconds):
                return _Outcome(work())
        except RankLost:
            raise
        except Stalled as error:
            return _Outcome(error=str(error))
        except Exception as error:
            return _Outcome(error=describe(error), bad_input=isinstance(error, DataError | UsageError))

    def settle(self, outcome: _Outcome, named: bool = True) -> list[Any]:
        outcomes = self.gather(outcome)
        failed = [rank for rank, outcome in enumerate(outcomes) if outcome.error]
        if failed:
            _, error, bad_input = outcomes[failed[0]]
            everywhere = not named or all(outcome.error == error for outcome in outcomes)
            raise Failure(f"{error}" if everywhere else f"{self._names(failed[:1])}: {error}", bad_input)
        return [outcome.value for outcome in outcomes]

    def any(self, flag: bool) -> bool:
        """A barrier that tells whether ``flag`` is set on any rank."""
        if self.size == 1:
            return flag
        flags = torch.tensor([int(flag)])
        with self.watchdog.watching(None):
            try:
                self._wait(dist.all_reduce(flags, group=self._group, async_op=True))
            except RuntimeError:
                raise self._lost() from None
        return bool(flags.item())

    def close(self) -> None:
        """Leave together: a launcher stops all ranks as soon as one exits with an error."""
        with contextlib.suppress(RankLost):
            self.any(False)
        self.watchdog.close()
        if self.embedded and self.size > 1:
            dist.destroy_process_group(self._group)
        elif not self.embedded and dist.is_initialized():
            dist.destroy_process_group()

    def _wait(self, work: Any) -> None:
        heard: dict[int, tuple[int, float]] = {}
        while True:
            try:
                work.wait(timedelta(seconds=1))
                return
            except RuntimeError:
                if work.is_completed():
                    work.wait()  # the collective ended just now, or with an error
                    return
            now = time.monotonic()
            for rank, pulse in enumerate(self._pulses()):
                if rank not in heard or heard[rank][0] != pulse:
                    heard[rank] = pulse, now
            if silent := [rank for rank, (_, since) in heard.items() if now - since > self.watchdog.timeout + 1]:
                raise RankLost(
                    f"{self._names(silent)} has been silent for {self.watchdog.timeout:g} s: it is frozen, or its "
                    "machine is cut off. If it is only slow, raise --timeout."
                )

    def _pulses(self) -> list[int]:
        return [self._store.add(f"loaderbench/pulse/{rank}", 0) for rank in range(self.size)]

    def _pulse(self) -> None:
        if self._launcher not in (None, os.getppid()):
            self._launcher = None
            os.kill(os.getpid(), signal.SIGHUP)
        if self._store:
            with contextlib.suppress(RuntimeError):
                self._store.add(f"loaderbench/pulse/{self.rank}", 1)

    def _lost(self) -> RankLost:
        """Return the error for a broken connection. It names the rank whose pulse has stopped."""
        try:
            before = self._pulses()
            time.sleep(1)
            gone = [rank for rank, pulse in enumerate(self._pulses()) if pulse == before[rank] and rank != self.rank]
        except RuntimeError:
            gone = [0]  # the store lives with rank 0 or its launcher
        who = self._names(gone) if gone else "Another rank"
        return RankLost(f"{who} is gone: it was killed or crashed. Look in its log, and for an out-of-memory kill.")

    def _names(self, ranks: list[int]) -> str:
        return "Rank " + some([f"{rank} on {self.hosts[rank] or 'its host'}" for rank in ranks])

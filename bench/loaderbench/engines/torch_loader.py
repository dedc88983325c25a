"""The torch engine: a DataLoader, with its workers held after their first batch until the clock starts."""

import ctypes
import multiprocessing
import signal
import sys
import warnings
from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

import threadpoolctl
import torch
from torch.utils.data import DataLoader, Dataset

from loaderbench.data.collate import collate
from loaderbench.data.dataset import GenericDataset
from loaderbench.engines.feed import Feed, Job
from loaderbench.errors import WorkerError, describe
from loaderbench.payload import Delivery, Tally

_PR_SET_PDEATHSIG = 1


class _Order(NamedTuple):
    rows: list[int]
    hold: bool  # a worker's first batch of the epoch


class _Gate:
    """Without it, workers that start early would load ahead while the clock waits for the last one."""

    def __init__(self, context: Any) -> None:
        self.arrived, self.go = context.Semaphore(0), context.Semaphore(0)

    def wait(self) -> None:
        self.arrived.release()
        self.go.acquire()


class _Batches(Dataset[Any]):
    """Does what a DataLoader's own fetcher does, load and collate, and adds the tally."""

    def __init__(self, dataset: GenericDataset, gate: _Gate | None) -> None:
        self._dataset, self._gate = dataset, gate

    def __getitem__(self, order: Any) -> Delivery | WorkerError:
        tally = Tally()
        outcome: Delivery | WorkerError
        try:
            outcome = Delivery(collate(self._dataset.load(order.rows, tally), tally), tally)
        except Exception as error:  # sent as a value, or torch would bury the message in a traceback
            outcome = WorkerError(describe(error))
        if order.hold and self._gate:
            self._gate.wait()
        return outcome


class _Orders:
    """The sampler. Emptying ``pending`` ends an epoch early."""

    def __init__(self) -> None:
        self.pending: list[Any] = []
        self.held = 0

    def __iter__(self) -> Iterator[_Order]:
        for number, rows in enumerate(self.pending):
            yield _Order(rows.tolist(), number < self.held)


def start_worker(strategy: str, worker: int) -> None:
    torch.multiprocessing.set_sharing_strategy(strategy)  # spawned workers do not inherit it
    threadpoolctl.threadpool_limits(1)  # torch limits its own threads, but not those of BLAS and OpenMP
    if sys.platform == "linux":  # die with the parent, even in the middle of a read
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)


def _as_it_is(value: Any) -> Any:
    return value


class TorchFeed(Feed):
    def __init__(self, job: Job) -> None:
        self._job, self._workers = job, job.case.num_workers or 0
        self.round = self.lead = max(self._workers, 1)
        self._orders = _Orders()
        self._gate: _Gate | None = None
        self._loader: DataLoader[Any] | None = None
        self._iterator: Any = None

    def _build(self) -> DataLoader[Any]:
        case = self._job.case
        options: dict[str, Any] = {}
        if self._workers:
            context = multiprocessing.get_context(case.start_method)
            self._gate = _Gate(context)
            options = {
                "multiprocessing_context": context,
                "prefetch_factor": case.prefetch_factor,
                "worker_init_fn": partial(start_worker, case.sharing_strategy or "file_descriptor"),
                # They must outlive the epoch for their CPU time and memory to be read; close() ends them.
                "persistent_workers": True,
            }
        return DataLoader(
            _Batches(self._job.dataset, self._gate),
            batch_size=None,
            sampler=self._orders,
            collate_fn=_as_it_is,
            num_workers=self._workers,
            pin_memory=self._job.pin_memory,
            generator=torch.Generator().manual_seed(case.seed + self._job.rank),
            **options,
        )

    def start(self, epoch: int) -> None:
        torch.multiprocessing.set_sharing_strategy(self._job.case.sharing_strategy)
        self._orders.pending = self._job.batches(epoch)
        self._orders.held = min(self._workers, len(self._orders.pending))
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "This DataLoader will create")  # more workers than cores
            if self._loader is None:
                self._loader = self._build()
            self._iterator = iter(self._loader)
        for _ in range(self._orders.held):
            while self._gate and not self._gate.arrived.acquire(timeout=0.25):
                if not all(worker.is_alive() for worker in self._iterator._workers):
                    raise WorkerError("A worker died before its first batch. Look for an out-of-memory kill.")

    def batches(self) -> Iterator[Delivery]:
        for _ in range(self._orders.held):
            if self._gate:
                self._gate.go.release()
        return map(_checked, self._iterator)

    def stop(self) -> None:
        self._orders.pending.clear()
        for _ in self._iterator:
            pass
        self._orders.held = 0

    def close(self) -> None:
        workers = getattr(self._iterator, "_workers", [])
        if self._orders.held:  # in the middle of an epoch: they may be stuck, or waiting at the gate
            for worker in workers:
                worker.terminate()
        if workers:
            self._iterator._shutdown_workers()
        for worker in workers:
            worker.kill()
            worker.join(1)
        self._loader = self._iterator = self._gate = None


def _checked(outcome: Delivery | WorkerError) -> Delivery:
    if isinstance(outcome, WorkerError):
        raise outcome
    return outcome

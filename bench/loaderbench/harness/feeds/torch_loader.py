"""The torch engine: a DataLoader, with its workers held after their first batch until the clock starts."""

import contextlib
import os
import time
from collections.abc import Iterator
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils._pytree import tree_leaves
from torch.utils.data import DataLoader, Dataset

from loaderbench.errors import WorkerError, describe
from loaderbench.harness.case import changed
from loaderbench.harness.feeds.base import Feed, Job
from loaderbench.harness.feeds.dataloaders import as_it_is, checked, delivered, many_workers_allowed, worker_options
from loaderbench.loading.dataset import GenericDataset, Reader
from loaderbench.tally import Array, Crew, Delivery


class _Order(NamedTuple):
    rows: list[int]
    lane: tuple[Array, int | None] | None  # with a worker's first batch: all its rows, and a seed for them
    held: bool  # a worker's second batch


def _try_descriptors(batch: Any) -> None:
    """Sending takes descriptors, in a thread where running out would hang the loader instead of raising."""
    if torch.multiprocessing.get_sharing_strategy() == "file_descriptor":
        with contextlib.ExitStack() as taken:
            for _ in range(6 + sum(2 - leaf.is_shared() for leaf in tree_leaves(batch) if torch.is_tensor(leaf))):
                taken.callback(os.close, os.open(os.devnull, os.O_RDONLY))


class _Batches(Dataset[Any]):
    def __init__(self, dataset: GenericDataset, gate: Any) -> None:
        self._dataset, self._gate = dataset, gate

    def __getitem__(self, order: Any) -> Delivery | WorkerError:
        if order.held:
            self._gate.acquire()
        if not order.lane:
            return delivered(self._load, order.rows)
        try:
            self._dataset.index.source.close()  # shards cached in the last epoch would cost nothing now
            self._load: Reader = self._dataset.reader(*order.lane)
            outcome = delivered(self._load, order.rows)
            if self._gate:
                _try_descriptors(outcome)
        except Exception as error:
            return WorkerError(describe(error))
        return outcome


class _Orders:
    """The sampler. Emptying ``pending`` ends an epoch early."""

    def __init__(self, job: Job) -> None:
        self._job, self._workers = job, job.case.num_workers or 0
        self.pending: list[Array] = []
        self.epoch = 0

    def __iter__(self) -> Iterator[_Order]:
        lanes = max(self._workers, 1)
        for number, rows in enumerate(self.pending):
            lane = None
            if number < lanes:
                lane = np.concatenate(self.pending[number::lanes]), self._job.buffer_seed(self.epoch, number)
            yield _Order(rows.tolist(), lane, self._workers <= number < 2 * self._workers)


class TorchFeed(Feed):
    def __init__(self, job: Job) -> None:
        super().__init__(job)
        self._workers = job.case.num_workers or 0
        self.crew = Crew(self._workers, job.case.prefetch_factor, job.case.sharing_strategy or "")
        self.round = self.lead = max(self._workers, 1)
        self._orders = _Orders(job)
        self._gate: Any = None  # without it, workers would load ahead while the clock waits for the last one
        self._running = False
        self._loader: DataLoader[Any] | None = None
        self._iterator: Any = None

    def _build(self) -> DataLoader[Any]:
        case = self.job.case
        # Workers must outlive the epoch for their CPU time and memory to be read; close() ends them.
        options = worker_options(changed(case, persistent_workers=True))
        self._gate = options["multiprocessing_context"].Semaphore(0) if self._workers else None
        return DataLoader(
            _Batches(self.job.dataset, self._gate),
            batch_size=None,
            sampler=self._orders,
            collate_fn=as_it_is,
            pin_memory=case.pin_memory,
            generator=torch.Generator().manual_seed(case.seed + self.job.rank),
            **options,
        )

    def start(self, epoch: int) -> float:
        torch.multiprocessing.set_sharing_strategy(self.job.case.sharing_strategy)
        self._orders.pending, self._orders.epoch = self.job.batches(epoch, self.round), epoch
        self._running, began, first_batch = True, time.perf_counter(), 0.0
        with many_workers_allowed():
            if self._loader is None:
                self._loader = self._build()
            self._iterator = iter(self._loader)
        for outcome in islice(self._iterator, self.lead):
            self.first.append(checked(outcome))
            first_batch = first_batch or time.perf_counter() - began
        return first_batch

    def workers(self) -> list[int]:
        return [worker.pid for worker in getattr(self._iterator, "_workers", [])]

    def _open_gate(self) -> None:
        for _ in self._orders.pending[self._workers : 2 * self._workers]:
            self._gate.release()

    def batches(self) -> Iterator[Delivery]:
        yield from self._first_round(self._open_gate)
        yield from map(checked, self._iterator)

    def wind_down(self) -> bool:
        self._orders.pending.clear()
        return True

    def stop(self) -> None:
        self._orders.pending.clear()
        for _ in self._iterator:
            pass
        self._running = False
        if not self.job.case.persistent_workers:
            self.close()

    def close(self) -> None:
        workers = getattr(self._iterator, "_workers", [])
        super().close()
        if self._running:  # they may be stuck, or waiting at the gate
            for worker in workers:
                worker.terminate()
        if workers:
            self._iterator._shutdown_workers()
        for worker in workers:
            worker.kill()
            worker.join(1)
        self._loader = self._iterator = self._gate = None

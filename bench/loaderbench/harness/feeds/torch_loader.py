"""The torch engine: a DataLoader, with its workers held after their first batch until the clock starts."""

import contextlib
import os
import time
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch.utils._pytree import tree_leaves
from torch.utils.data import DataLoader, Dataset

from loaderbench.catalog.base import Catalog
from loaderbench.columns import Array
from loaderbench.errors import Skipped, WorkerError, describe
from loaderbench.harness.case import changed
from loaderbench.harness.feeds.base import Job
from loaderbench.harness.feeds.dataloaders import as_it_is, checked, delivered, many_workers_allowed, worker_options
from loaderbench.harness.feeds.dataset import DatasetFeed, SampleSource
from loaderbench.harness.measure.limits import WorkerSetup
from loaderbench.loading.order.batches import Batches
from loaderbench.loading.order.plan import Cursor
from loaderbench.observer import Delivery

_SENDING_DESCRIPTORS = 6  # for the listener and the connections over which torch passes descriptors


class _BatchRequest(NamedTuple):
    rows: list[int]
    epoch_rows: Array | None  # with a worker's first batch: all that it will be asked for in this epoch
    held: bool  # a worker's second batch


def _try_descriptors(batch: Any) -> None:
    """Sending takes descriptors, in a thread where running out would hang the loader instead of raising."""
    if torch.multiprocessing.get_sharing_strategy() != "file_descriptor":
        return
    # One to send each tensor, and another to move it into shared memory first if it is not there yet.
    needed = sum(1 if leaf.is_shared() else 2 for leaf in tree_leaves(batch) if torch.is_tensor(leaf))
    with contextlib.ExitStack() as taken:
        for _ in range(_SENDING_DESCRIPTORS + needed):
            taken.callback(os.close, os.open(os.devnull, os.O_RDONLY))


class _RequestedBatches(Dataset[Any]):
    def __init__(self, source: SampleSource, gate: Any) -> None:
        self._source, self._gate = source, gate

    def __getitem__(self, request: Any) -> Delivery | WorkerError:
        if request.held:
            self._gate.acquire()
        if request.epoch_rows is None:
            return delivered(self._source, request.rows)
        try:
            self._source.begin(request.epoch_rows)
            outcome = delivered(self._source, request.rows)
            if self._gate:
                _try_descriptors(outcome)
        except Exception as error:
            return WorkerError(describe(error))
        return outcome


class _Requests:
    """The sampler. Setting ``ended`` ends an epoch early."""

    batches: Batches
    ended = False

    def __init__(self, workers: int) -> None:
        self._workers = workers

    def __iter__(self) -> Iterator[_BatchRequest]:
        turn = max(self._workers, 1)
        for number, rows in enumerate(self.batches):
            if self.ended:
                return
            epoch_rows = self.batches[number::turn].rows if number < turn else None
            yield _BatchRequest(rows.tolist(), epoch_rows, held=self._workers <= number < 2 * self._workers)


class TorchFeed(DatasetFeed):
    def __init__(self, job: Job, catalog: Catalog) -> None:
        if catalog.streamed and job.case.has_budget:
            raise Skipped("A DataLoader batches a stream only by its number of samples. Use --engine direct.")
        super().__init__(job, catalog)
        self._workers = job.case.num_workers or 0
        self.setup = WorkerSetup(self._workers, job.case.prefetch_factor, job.case.sharing_strategy)
        self.round = self.lead = max(self._workers, 1)
        self._requests = _Requests(self._workers)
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
            _RequestedBatches(self.source, self._gate),
            batch_size=None,
            sampler=self._requests,
            collate_fn=as_it_is,
            pin_memory=case.pin_memory,
            generator=torch.Generator().manual_seed(case.seed + self.job.rank),
            **options,
        )

    def order(self, epoch: int) -> Batches:
        return self.plan.batches(Cursor(epoch), self.job.rank, dataloader_workers=self._workers)

    def start(self, epoch: int) -> float:
        torch.multiprocessing.set_sharing_strategy(self.job.case.sharing_strategy)
        self._requests.batches = self.order(epoch)
        self._requests.ended = False
        self._running, began = True, time.perf_counter()
        with many_workers_allowed():
            if self._loader is None:
                self._loader = self._build()
            self._iterator = iter(self._loader)
        return self._receive_lead(map(checked, self._iterator), began)

    def workers(self) -> list[int]:
        return [worker.pid for worker in getattr(self._iterator, "_workers", [])]

    def _open_gate(self) -> None:
        for _ in self._requests.batches[self._workers : 2 * self._workers]:
            self._gate.release()

    def batches(self) -> Iterator[Delivery]:
        yield from self._first_round(self._open_gate)
        yield from map(checked, self._iterator)

    def wind_down(self) -> bool:
        self._requests.ended = True
        return True

    def stop(self) -> None:
        self._requests.ended = True
        for _ in self._iterator:
            pass
        self._running = False
        super().stop()
        if self._workers and not self.job.case.persistent_workers:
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

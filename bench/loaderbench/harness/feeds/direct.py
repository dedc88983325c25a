"""The direct engine: a DirectLoader, built and iterated as a user would, with an observer that paces its workers."""

import os
import time
from collections.abc import Callable, Iterator
from typing import Any

from torch.utils.data import get_worker_info

from loaderbench.harness.feeds.base import LEAST_ROUNDS
from loaderbench.harness.feeds.dataset import DatasetFeed, batching_of
from loaderbench.harness.measure.limits import WorkerSetup
from loaderbench.loading.dataset import dataset_of
from loaderbench.loading.loader import DirectLoader
from loaderbench.loading.stages.assigning import round_of
from loaderbench.observer import Delivery, Observer, Tally
from loaderbench.system.workers import worker_context


class _WoundDown(Exception):
    """Takes the place of a batch that had not been begun when the epoch was cut."""


class _Pacer(Observer):
    """Holds each worker after its part of the lead until the clock starts, and keeps the latest batch's tally."""

    def __init__(self, context: Any, leads: list[int]) -> None:
        self._leads, self._gate = leads, context.Semaphore(0)
        self.pids, self._is_wound_down = context.RawArray("q", len(leads)), context.RawValue("b")
        self._made, self.tally = 0, Tally()
        self._lead: int | None = None  # of the worker that has this copy

    def hold(self) -> None:
        self._is_wound_down.value = False
        while self._gate.acquire(False):  # left by a worker that had no batch beyond its lead
            pass

    def let_go(self) -> None:
        for _ in self._leads:
            self._gate.release()

    def wind_down(self) -> None:
        self._is_wound_down.value = True

    def run(self, stage: str, function: Callable[..., Any], *arguments: Any) -> Any:
        if stage == "sampler" and (worker := get_worker_info()):  # its epoch begins
            self._made, self._lead, self.pids[worker.id] = 0, self._leads[worker.id], os.getpid()
        elif stage == "dataset":
            if self._made == self._lead:
                self._gate.acquire()
            self._made += 1
            if self._is_wound_down.value:
                raise _WoundDown
        return function(*arguments)

    def counted(self, tally: Tally) -> None:
        self.tally = tally


class DirectFeed(DatasetFeed):
    """The workers always persist, since new buffers would be faulted in on the clock."""

    loader: DirectLoader | None = None
    _pacer: _Pacer | None = None

    def prepare(self) -> None:
        case, workers = self.job.case, self.job.case.num_workers or 0
        self.loader = DirectLoader(
            dataset_of(self.pipeline),
            batching_of(case, self.job.world_size).batch_size,
            case.shuffle,
            batch_seconds=case.batch_seconds,
            batch_tokens=case.batch_tokens,
            num_workers=workers,
            prefetch_factor=case.prefetch_factor,
            persistent_workers=True,
            seed=case.seed,
            rank=self.job.rank,
            world_size=self.job.world_size,
            equal_steps=False,  # each sample is counted once
            bucket=case.bucket,
            device="cuda" if case.pin_memory and case.device == "cuda" else None,
            multiprocessing_context=case.start_method,
        )
        self.setup = WorkerSetup(workers, case.prefetch_factor, "buffers")
        self._owners = round_of(self.plan.turns, max(workers, 1))
        self.round = len(self._owners)
        if len(self.loader) < LEAST_ROUNDS * self.round:  # a rough round is better than timing the start-up
            self.round = max(workers, 1)
        self.lead = self.round

    def _deliveries(self, batches: Iterator[Any], pacer: _Pacer) -> Iterator[Delivery]:
        """The batches with their tallies, up to a whole round of which none was begun."""
        not_begun = 0
        while not_begun < len(self._owners):
            try:
                yield Delivery(next(batches), pacer.tally)
                not_begun = 0
            except _WoundDown:
                not_begun += 1
            except StopIteration:
                return

    def start(self, epoch: int) -> float:
        assert self.loader is not None
        if self._pacer is None:
            leads = [self._owners[: self.lead].count(worker) for worker in range(self.loader.num_workers)]
            self._pacer = self.loader.observer = _Pacer(worker_context(self.job.case.start_method), leads)
        self._pacer.hold()
        began = time.perf_counter()
        self.loader.set_epoch(epoch)
        self._iterator: Any = iter(self.loader)
        self._rest = self._deliveries(self._iterator, self._pacer)
        return self._receive_lead(self._rest, began)

    def batches(self) -> Iterator[Delivery]:
        assert self._pacer is not None
        yield from self._first_round(self._pacer.let_go)
        yield from self._rest

    def wind_down(self) -> bool:
        if self._pacer:
            self._pacer.wind_down()
        return True

    def workers(self) -> list[int]:
        return [pid for pid in self._pacer.pids if pid] if self._pacer else []

    def stop(self) -> None:
        if self._pacer:
            self._pacer.let_go()
            self._iterator.close()

    def close(self) -> None:
        super().close()
        if self._pacer:
            self._pacer.wind_down()
            self._pacer.let_go()
        self._pacer = None
        if self.loader is not None:
            self.loader.close()

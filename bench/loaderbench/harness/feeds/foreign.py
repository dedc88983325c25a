"""A loader that someone else built: any iterable of batches."""

import gc
import time
from collections.abc import Callable, Iterable, Iterator
from itertools import chain, islice
from typing import Any

import psutil
import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset

from loaderbench.errors import UsageError
from loaderbench.harness.feeds.base import Feed, Job
from loaderbench.harness.feeds.dataloaders import many_workers_allowed
from loaderbench.tally import Crew


def _children() -> set[int]:
    return {child.pid for child in psutil.Process().children(recursive=True)}


class ForeignFeed(Feed):
    """Its workers cannot be held, so all that they may prefetch is left untimed at both ends of the epoch."""

    reads_own_rows = False
    rounds_ahead = 0  # that a wrapper around the loader fetches

    def __init__(self, job: Job, build: Callable[[], Iterable[Any]]) -> None:
        super().__init__(job)
        self.assigned = None
        self._build = build
        self._loader: Any = None
        self._iterator: Iterator[Any] = iter(())
        self._pids: set[int] = set()

    def prepare(self) -> None:
        if self._loader is not None:
            return
        case, before = self.job.case, _children()
        with many_workers_allowed():
            loader = self._loader = self._build()
        of_samples = isinstance(loader, Dataset) and not isinstance(loader, IterableDataset)
        if of_samples or not (isinstance(loader, Iterable) or hasattr(loader, "__getitem__")):
            raise UsageError(
                f"The loader is a {type(loader).__name__}. Give an iterable of batches, such as a DataLoader."
            )
        workers, prefetch = case.num_workers or 0, case.prefetch_factor
        if isinstance(loader, DataLoader):
            workers, prefetch = loader.num_workers, loader.prefetch_factor or 0
            self.crew = Crew(workers, prefetch, torch.multiprocessing.get_sharing_strategy())
        self.round = max(workers, 1)
        self.tail = workers * prefetch + self.rounds_ahead * self.round
        self.lead = (workers * prefetch or 1) + self.rounds_ahead * self.round
        self.files = getattr(loader, "files", None)
        self._pids = _children() - before

    def start(self, epoch: int) -> float:
        self.prepare()
        for part in (
            self._loader,
            *(getattr(self._loader, name, None) for name in ("sampler", "batch_sampler", "dataset")),
        ):
            if part is not None and hasattr(part, "set_epoch"):
                part.set_epoch(epoch)
        before, began = _children(), time.perf_counter()
        with many_workers_allowed():
            self._iterator = iter(self._loader)
        self.first.extend(islice(self._iterator, 1))
        seconds = time.perf_counter() - began
        now = _children()
        self._pids = (self._pids & now) | (now - before)
        return seconds

    def workers(self) -> list[int]:
        return sorted(pid for pid in self._pids if psutil.pid_exists(pid))

    def batches(self) -> Iterator[Any]:
        case, batches = self.job.case, chain(self._hand_over_first(), self._iterator)
        return islice(batches, -(-case.max_samples // (case.batch_size * self.job.world_size)) or None)

    def stop(self) -> None:
        if isinstance(self._loader, Iterator):  # it can be gone through only once
            self._loader = None
        self._iterator = iter(())
        gc.collect(1)  # an iterator in a reference cycle would keep its workers running and its files mapped

    def close(self) -> None:
        super().close()
        self._loader, self._iterator = None, iter(())

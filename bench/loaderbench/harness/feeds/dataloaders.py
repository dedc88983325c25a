"""What the engines that are built on a DataLoader share."""

import atexit
import contextlib
import time
import warnings
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch.utils.data import DataLoader, dataloader, get_worker_info

from loaderbench.errors import WorkerError, describe
from loaderbench.harness.case import Case
from loaderbench.harness.feeds.dataset import SampleSource
from loaderbench.loading.stages.collate import autocollate
from loaderbench.observer import Delivery, observing
from loaderbench.system.workers import set_up_worker, worker_context


def _start_worker(strategy: str, worker: int) -> None:
    torch.multiprocessing.set_sharing_strategy(strategy)  # spawned workers do not inherit it
    set_up_worker()


def worker_options(case: Case) -> dict[str, Any]:
    """The DataLoader's arguments about workers."""
    if not case.num_workers:
        return {}
    return {
        "num_workers": case.num_workers,
        "prefetch_factor": case.prefetch_factor,
        "persistent_workers": case.persistent_workers,
        "multiprocessing_context": worker_context(case.start_method),
        "worker_init_fn": partial(_start_worker, case.sharing_strategy or "file_descriptor"),
    }


@contextlib.contextmanager
def many_workers_allowed() -> Iterator[None]:
    """torch warns of more workers than cores, which is a setting worth measuring."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "This DataLoader will create")
        yield


@contextlib.contextmanager
def forks_watched(loader: Any) -> Iterator[None]:
    """While someone else's DataLoader starts its workers, have those that hang in the fork started again."""
    if not isinstance(loader, DataLoader) or not loader.num_workers:
        yield
        return
    own = loader.multiprocessing_context
    loader.multiprocessing_context = worker_context(own)
    try:
        yield
    finally:
        loader.multiprocessing_context = own


def forget_ended_workers() -> None:
    """Before torch 2.13, each persistent worker of a pinning DataLoader is kept for an exit hook, with two descriptors.

    Those would count as a need of every later case. We end all workers ourselves, so the hook has nothing to do.
    """
    if hook := getattr(dataloader._MultiProcessingDataLoaderIter, "_clean_up_worker", None):
        atexit.unregister(hook)


def as_it_is(value: Any) -> Any:
    """The ``collate_fn`` of a dataset that collates its own batches."""
    return value


def delivered(source: SampleSource, rows: list[int]) -> Delivery | WorkerError:
    """Load and collate, as a DataLoader's own fetcher does. An error is a value, or torch would bury its message."""
    try:
        with observing() as tally:
            batch = autocollate(source.load(rows))
        if get_worker_info():
            tally.made_at = time.perf_counter()
        return Delivery(batch, tally)
    except Exception as error:
        return WorkerError(describe(error))


def checked(outcome: Delivery | WorkerError) -> Delivery:
    if isinstance(outcome, WorkerError):
        raise outcome
    return outcome

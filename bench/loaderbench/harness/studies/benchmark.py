"""``loaderbench.benchmark``: the runner, for a loader that exists already."""

import copy
from collections.abc import Iterable, Iterator
from typing import Any

import msgspec
import torch

from loaderbench.harness.case import Case
from loaderbench.harness.measure.ranks import Ranks
from loaderbench.harness.runner.runner import Runner
from loaderbench.harness.runner.session import Session
from loaderbench.loading.loader import DirectLoader
from loaderbench.reports import terminal
from loaderbench.reports.report import document
from loaderbench.results.schema import Result


def benchmark(
    loader: Iterable[Any],
    *,
    epochs: int = 5,
    max_seconds: float = 2.0,
    step_time: float = 0.0,
    device: str | torch.device = "cpu",
    timeout: float = 120.0,
    quiet: bool = False,
) -> Result:
    """Time any iterable of batches as ``loaderbench run`` would, print the table, and return the result.

    The figures are in ``result.cases[0].summary``. An iterator can be gone through only once, so it gets
    one epoch and no interval. Under torch.distributed, every rank must make the call.

    Example:
        result = benchmark(DataLoader(dataset, 8, num_workers=4), step_time=0.15, device="cuda")
        result.cases[0].summary.utilization
    """
    once = isinstance(loader, Iterator)
    case = Case(
        engine="loader",
        epochs=1 if once else epochs,
        max_seconds=max_seconds,
        step_time=step_time,
        timeout=timeout,
        batch_size=getattr(loader, "batch_size", None) or 1,
        num_workers=getattr(loader, "num_workers", 0),
        prefetch_factor=getattr(loader, "prefetch_factor", None) or 2,
    )
    case = msgspec.convert(msgspec.to_builtins(case), Case)  # checks the ranges
    schedule = copy.copy(loader._schedule) if isinstance(loader, DirectLoader) else None
    ranks = Ranks(torch.device(device), timeout, embedded=True)
    try:
        session = Session(ranks, None, "run")
        speaks = session.console.speaks and not quiet
        session.console.speaks = False  # the runner would describe a batch size that we may not know
        with Runner(session, [case]) as runner:
            session.console.speaks = speaks
            record = runner.add(case, build=lambda job: loader)
            if once:
                runner.epoch(record, 1)
            else:
                runner.interleave([record])
    finally:
        ranks.close()
        if isinstance(loader, DirectLoader) and schedule:  # whose passes would use up epochs, and a loaded state
            loader._schedule = schedule
    if record.summary is None:
        raise RuntimeError(f"The loader could not be timed: {record.error}")
    session.result.complete = True
    if speaks:
        print(terminal.render(document(session.result)), end="")
    return session.result

"""Feeds that answer a question instead of feeding a model: they replay batches, or time each stage."""

import contextlib
import time
from collections.abc import Iterator
from itertools import cycle, islice
from typing import Any

import torch
from torch.utils._pytree import tree_map_only

from loaderbench.columns import Array
from loaderbench.harness.feeds.dataset import DatasetFeed, SampleSource
from loaderbench.harness.feeds.torch_loader import TorchFeed
from loaderbench.loading.order.plan import Cursor
from loaderbench.loading.stages.collate import autocollate
from loaderbench.observer import Delivery, Observer, Tally, current, observing

_REPLAYED_BATCHES = 8  # enough for their lengths to vary as the dataset's do


def _load_some(feed: DatasetFeed) -> list[tuple[list[Any], Tally]]:
    """The samples of the first few batches."""
    batches, loaded = feed.plan.batches(Cursor(0), feed.job.rank)[:_REPLAYED_BATCHES], []
    with contextlib.closing(feed.source):
        feed.source.begin(batches.rows)
        for rows in batches:
            with observing() as tally:
                if samples := feed.source.load(rows.tolist()):
                    loaded.append((samples, tally))
    return loaded


def _pinned(feed: DatasetFeed, batch: Any) -> Any:
    """A batch, pinned if those of the other rows are: copying from unpinned memory is several times slower."""
    return tree_map_only(torch.Tensor, torch.Tensor.pin_memory, batch) if feed.job.case.pin_memory else batch


class ReplayFeed(DatasetFeed):
    """Batches that are in memory already: the ceiling, with no loading at all."""

    def prepare(self) -> None:
        self._ready = [(_pinned(self, autocollate(samples)), tally) for samples, tally in _load_some(self)]
        batches, budget = self.plan.batches(Cursor(0), self.job.rank), self.plan.budget
        self._sizes = batches.sizes.tolist()
        # The step must be that of the planned batch, whichever is replayed in its place.
        self._longest = [float(budget.lengths[rows].max()) for rows in batches] if budget else None
        if self.job.case.batch_tokens and self.catalog.audio:  # its lengths are tokens, and the step goes by seconds
            self._longest = None

    def files(self, epoch: int) -> list[str]:
        return []

    def start(self, epoch: int) -> float:
        return 0.0

    def batches(self) -> Iterator[Delivery]:
        for number, (size, (batch, loaded)) in enumerate(zip(self._sizes, cycle(self._ready), strict=False)):
            longest = self._longest[number] if self._longest else loaded.longest
            yield Delivery(batch, Tally(size, longest=longest))


class _Replayed(SampleSource):
    """Hands out the same few samples again and again, whichever are asked for."""

    def __init__(self, samples: list[Any]) -> None:
        self._samples = samples

    def begin(self, rows: Array) -> None:
        self._endless = cycle(self._samples)

    def load(self, rows: list[int]) -> list[Any]:
        samples = list(islice(self._endless, len(rows)))
        current.tally.samples += len(samples)
        return samples

    def rest(self) -> None:
        return None

    def close(self) -> None:
        return None


class HopFeed(TorchFeed):
    """Workers whose samples are in memory already: all that is left is to collate them and hand them over."""

    def prepare(self) -> None:
        self.source = _Replayed([sample for samples, _ in _load_some(self) for sample in samples])

    def files(self, epoch: int) -> list[str]:
        return []


class StageTimer(Observer):
    """Keeps the seconds of each stage, by its name and its annotation."""

    times_stages = True

    def __init__(self) -> None:
        self.stages: dict[tuple[str, str], float] = {}
        self.annotation, self.last_lap = "", time.perf_counter()

    def enter(self, annotation: str) -> None:
        self.annotation = annotation

    def lap(self, stage: str) -> None:
        now, name = time.perf_counter(), (stage, self.annotation)
        self.stages[name] = self.stages.get(name, 0.0) + now - self.last_lap
        self.last_lap = now


class StagedFeed(DatasetFeed):
    """The work of a DataLoader without workers, with each stage timed."""

    def _batch(self, rows: Array) -> Delivery:
        timer = StageTimer()
        with observing(timer) as tally:
            batch = autocollate(self.pipeline.load(self.source.reader, rows.tolist()))
        timer.lap("collate")
        if self.job.case.pin_memory:
            batch = _pinned(self, batch)
            timer.lap("pin")
        tally.stages, tally.staged_samples = timer.stages, tally.samples
        return Delivery(batch, tally)

    def start(self, epoch: int) -> float:
        began, batches = time.perf_counter(), self.plan.batches(Cursor(epoch), self.job.rank, dataloader_workers=0)
        self.source.begin(batches.rows)
        self._rest = map(self._batch, batches)
        for batch, tally in islice(self._rest, 1):
            if not self.catalog.shared_files:  # start-up, unless it fetched a shard for the batches after it
                tally.stages, tally.staged_samples = {}, 0
            self.first.append(Delivery(batch, tally))
        return time.perf_counter() - began

    def batches(self) -> Iterator[Delivery]:
        yield from self._hand_over_first()
        yield from self._rest

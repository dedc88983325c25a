"""One loader on this rank: the waits for its batches, and the steps between them."""

import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import msgspec
import torch
import wrapt
from torch._C._autograd import _get_sequence_nr  # how many nodes of autograd graphs this thread has made
from torch.utils.data import DataLoader, IterableDataset

from loaderbench.harness.measure.consume import arrays_in
from loaderbench.harness.measure.launch import speaks_for_host
from loaderbench.harness.watch import gpu, safety
from loaderbench.harness.watch.profiler import GOLDEN_RATIO
from loaderbench.harness.watch.replay import Replay
from loaderbench.harness.watch.resources import ResourceWatch
from loaderbench.harness.watch.safety import safe, say
from loaderbench.harness.watch.settings import WatchSettings
from loaderbench.harness.watch.stopwatch import Stopwatch, queued_seconds, this_thread, timed
from loaderbench.harness.watch.timeline import Timeline
from loaderbench.harness.watch.worker import WatchedTarget, WorkerReport
from loaderbench.loading.loader import DirectLoader
from loaderbench.results import stats
from loaderbench.results.watched import LoaderWatch, RankWatch

_BATCHES_TRACED = 500
# Timing a batch's stages takes up to 0.3 ms. In a loop quicker than this, after so many batches, one in eight is timed.
_QUICK_SECONDS, _BATCHES_ALL_TIMED, _THINNING = 0.05, 64, 8


def description_of(loader: Any) -> LoaderWatch:
    if not isinstance(loader, DataLoader | DirectLoader):
        return LoaderWatch(name=getattr(loader, "__name__", type(loader).__name__), kind="iterable")
    size = loader.batch_size or getattr(getattr(loader, "batch_sampler", None), "batch_size", None)
    return LoaderWatch(
        name=type(loader.dataset).__name__,
        kind="DataLoader" if isinstance(loader, DataLoader) else "DirectLoader",
        batch_size=size if type(size) is int else None,
        num_workers=int(loader.num_workers),
        prefetch_factor=int(loader.prefetch_factor or 0),
        persistent_workers=bool(loader.persistent_workers),
        is_stream=isinstance(loader, DataLoader) and isinstance(loader.dataset, IterableDataset),
    )


class _Step(NamedTuple):
    """A training step that is under way, with the clocks as it began."""

    epoch: int
    wait: float
    began: float
    weight: int  # how many batches this one stands for, where only some are timed
    cpu: float
    queued: float
    graph_nodes: int
    marks: tuple[Any, Any]  # on the GPU, around the wait


@dataclass
class _Others:
    """What other loaders did during a step."""

    waits: float = 0.0
    steps: float = 0.0
    has_trained: bool = False

    @property
    def seconds(self) -> float:
        """The time to take off this step.

        Validation in the middle of an epoch is no part of a training step. A loader that is zipped with ours is.
        """
        return self.waits + self.steps if self.steps else 0.0


class LoaderRecord:
    """The waits and the steps of one loader on this rank.

    ``all_records`` are this process's records, and ``address`` is where the loader's workers report.
    """

    def __init__(self, loader: Any, all_records: list["LoaderRecord"], address: str, settings: WatchSettings) -> None:
        self.description, self.figures = description_of(loader), RankWatch()
        self._all, self._number, self._address, self._settings = all_records, len(all_records), address, settings
        self._stopwatch, self.pinning = Stopwatch(self), Stopwatch()
        self.resources, self._gpu = ResourceWatch(), gpu.GpuClock(self.figures)
        self._timeline, self._replay = Timeline(time.time()), Replay()
        self._batches: deque[tuple[float, float, float]] = deque(maxlen=_BATCHES_TRACED)
        self._fetches: deque[tuple[int, float, float]] = deque(maxlen=_BATCHES_TRACED)
        self._iterations, self._epoch_of_last_batch = 0, 0
        self._step: _Step | None = None
        self._others = _Others()
        self._asked, self._asked_mark = 0.0, None
        # What ending one epoch and beginning the next has taken so far, and the clocks of those stages.
        self._stall, self._sampler_clock, self._restart_clock = 0.0, 0.0, 0.0
        self._has_said_it = False

    # For the hooks.

    @safe
    def describe(self, inner: Any) -> None:
        """Describe this record by a loader inside the watched one, if that is where the workers are."""
        found = description_of(inner)
        if self.description.kind == "iterable" or found.num_workers > self.description.num_workers:
            self.description = found

    def watched_target(self, target: Callable[..., Any]) -> WatchedTarget:
        return WatchedTarget(target, self._address, self._number)

    def inside(self, stage: str, function: Callable[..., Any], *arguments: Any) -> Any:
        this_thread.stopwatch = self._stopwatch
        try:
            return timed(stage, function, *arguments)
        finally:
            this_thread.stopwatch = None

    def iterate(self, begin: Callable[[], Iterator[Any]], stage: str) -> Iterator[Any]:
        self._iterations += 1
        self._sampler_clock = self._stopwatch.seconds("sampler")
        self.ask(self._iterations)
        iterator = self.inside("dataset" if stage == "dataset" else "restart", begin)
        self.get_nothing()
        return _Iterator(iterator, self, self._iterations, stage)

    # The loop.

    def _tell_others(self, began: float, wait: float, step: float = 0.0, has_trained: bool = False) -> None:
        for other in self._all:
            if other is not self and other._step and other._step.began <= began:
                other._others.waits += wait
                other._others.steps += step
                other._others.has_trained |= has_trained

    @safe
    def ask(self, epoch: int) -> None:
        now, step, figures = time.perf_counter(), self._step, self.figures
        self._step, self._asked, self._asked_mark = None, now, gpu.mark()
        self._stopwatch.weight = 1
        # Much else may have happened since an epoch was left, unless the script calls next(iter(loader)) each step.
        if step is None or (step.epoch != epoch and figures.batches > figures.epochs):
            return
        seconds = max(0.0, now - step.began - self._others.seconds)
        has_trained = _get_sequence_nr() != step.graph_nodes and not self._others.has_trained
        self._tell_others(step.began, 0.0, seconds, has_trained)
        figures.training_steps += has_trained
        self._batches.append((time.time() - (now - step.began) - step.wait, step.wait, seconds))
        if figures.batches == 1:
            figures.startup_seconds += seconds
            return
        own_share = seconds / (now - step.began)
        figures.steps += 1
        figures.step_spent.wall += seconds
        if step.weight:
            figures.step_spent.cpu += (time.process_time() - step.cpu) * own_share * step.weight
            figures.step_spent.queued += (queued_seconds() - step.queued) * own_share * step.weight
        if figures.batches > _BATCHES_ALL_TIMED and step.wait + seconds < _QUICK_SECONDS:
            self._stopwatch.weight = _THINNING if figures.batches * GOLDEN_RATIO % 1 < 1 / _THINNING else 0
        self._timeline.add(time.time(), step.wait, seconds)
        if self._others.seconds < seconds:
            self._gpu.add(*step.marks, self._asked_mark)

    @safe
    def get_nothing(self) -> None:
        """Note that an epoch has begun or ended.

        The time that this took counts for the next batch, if one ever comes.
        """
        seconds = time.perf_counter() - self._asked
        self._tell_others(self._asked, seconds)
        self._stall += seconds
        self._restart_clock = self._stopwatch.seconds("restart")

    @safe
    def get(self, batch: Any, epoch: int) -> None:
        figures, stopwatch = self.figures, self._stopwatch
        figures.batches += 1
        if figures.batches.bit_count() == 1:
            self.resources.note_batch(
                [each.nbytes for each in arrays_in(batch) if getattr(each, "layout", torch.strided) == torch.strided]
            )
        cpu, queued = (time.process_time(), queued_seconds()) if stopwatch.weight else (0.0, 0.0)
        mark, now = gpu.mark(), time.perf_counter()
        wait = now - self._asked
        self._tell_others(self._asked, wait)
        begins_epoch, self._epoch_of_last_batch = (
            epoch > self._epoch_of_last_batch,
            max(epoch, self._epoch_of_last_batch),
        )
        if begins_epoch:
            wait, self._stall = wait + self._stall, 0.0
            figures.epochs += 1
            figures.in_thread |= threading.current_thread() is not threading.main_thread()
        else:  # accelerate looks a batch ahead, so the workers end before the epoch does
            ending = stopwatch.seconds("restart") - self._restart_clock
            wait, self._stall = wait - ending, self._stall + ending
        if figures.batches == 1:
            figures.startup_seconds = wait
            stopwatch.reset()
        else:
            self._count(wait, begins_epoch)
        self._restart_clock, self._others = stopwatch.seconds("restart"), _Others()
        self._step = _Step(
            epoch, wait, now, stopwatch.weight, cpu, queued, _get_sequence_nr(), (self._asked_mark, mark)
        )

    def _count(self, wait: float, begins_epoch: bool) -> None:
        figures, bucket = self.figures, stats.bucket(wait)
        self._stopwatch.batches += 1
        figures.waits += 1
        figures.wait_seconds += wait
        figures.wait_histogram[bucket] = figures.wait_histogram.get(bucket, 0) + 1
        if begins_epoch:
            figures.stalls += 1
            figures.stall_seconds += wait
            figures.stall_sampler_seconds += self._stopwatch.seconds("sampler") - self._sampler_clock

    # --steps and --replay.

    def has_done_its_steps(self) -> bool:
        if self._settings.steps is None or self.figures.batches < self._settings.steps:
            return False
        is_any_training = any(record.figures.training_steps for record in self._all)
        if threading.current_thread() is not threading.main_thread():  # ending it would leave the script waiting
            if not self._has_said_it:
                self._has_said_it = True
                say(
                    "A background thread iterates the loader, so the script cannot be stopped. Ctrl-C gives the report."
                )
            return False
        return bool(self.figures.training_steps) or (not is_any_training and torch.is_grad_enabled())

    def after_its_steps(self, batches: Iterator[Any], epoch: int) -> Any:
        if self._settings.replay and self._replay.seconds is None:
            if not self._has_said_it:
                self._has_said_it = True
                say("Replaying batches from here on. That spoils the training: keep no checkpoint from now.")
            return self._replay.next(batches, epoch)
        self.figures.replayed_step_seconds = self._replay.seconds
        if speaks_for_host():
            say(f"Stopping the script after {self.figures.batches:,} batches, as asked.")
        raise SystemExit(0)

    # For the recorder's thread.

    def take_report(self, report: WorkerReport) -> None:
        (self.figures.new_workers if report.is_first else self.figures.workers).add(report.work)
        self._fetches.extend((report.pid, *fetch) for fetch in report.fetches)
        self.resources.note_worker(report.pid)

    def snapshot(self, rank: int) -> LoaderWatch:
        """Copy the figures so far. ``to_builtins`` holds the GIL throughout, so the loop cannot change them halfway."""
        figures = msgspec.convert(msgspec.to_builtins(self.figures), RankWatch)
        figures.main.add(self._stopwatch.work())
        figures.main.add(self.pinning.work())
        figures.rank, figures.resources, figures.timeline = rank, self.resources.peaks(), self._timeline.points()
        figures.last_batches, figures.last_fetches = list(self._batches.copy()), list(self._fetches.copy())
        return msgspec.structs.replace(self.description, ranks=[figures])


class _Iterator(wrapt.ObjectProxy):  # type: ignore[type-arg]
    """A timing proxy for a loader's own iterator, whose class and attributes Lightning looks at."""

    def __init__(self, iterator: Iterator[Any], record: LoaderRecord, epoch: int, stage: str) -> None:
        super().__init__(iterator)
        self._self_state = record, epoch, stage  # wrapt keeps names that start so on the proxy

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        record, epoch, stage = self._self_state
        if this_thread.stopwatch or safety.has_failed:
            return next(self.__wrapped__)
        record.ask(epoch)
        if record.has_done_its_steps():
            return record.after_its_steps(self.__wrapped__, epoch)
        try:
            batch = record.inside(stage, next, self.__wrapped__)
        except BaseException:
            record.get_nothing()
            raise
        record.get(batch, epoch)
        return batch

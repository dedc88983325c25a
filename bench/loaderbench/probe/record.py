"""One loader on this rank: the waits for its batches, and the steps between them."""

from __future__ import annotations

import math
import sys
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass, field
from typing import Any, NamedTuple

from . import gpu, training
from .audit import LoaderAudit
from .description import description_of
from .fingerprints import leaves
from .hangs import HangWatch
from .iterator import TimedIterator
from .resources import ResourceWatch
from .safety import safe
from .settings import Settings
from .step_limit import StepLimit
from .stopwatch import Stopwatch, queued_seconds, this_thread, timed
from .timeline import Timeline
from .work import Work
from .worker import WatchedTarget

_BATCHES_TRACED = _MOST_SITES = 500
# Timing a batch's stages takes up to 0.3 ms. In a loop quicker than this, after so many batches, one in eight is timed.
_QUICK_SECONDS, _BATCHES_ALL_TIMED, _THINNING = 0.05, 64, 8
_GOLDEN_RATIO = 0.618034  # its multiples pick those, so that the choice cannot keep step with a pattern of batches
_MOST_WAITS_A_BATCH = 8  # on a GPU; a script may begin any number of passes that give none
BUCKET, SHORTEST_MICROSECONDS = 1.02, 0.1  # of the histogram of waits, as in results.stats


@dataclass
class Spent:
    wall: float = 0.0
    cpu: float = 0.0
    queued: float = 0.0


@dataclass
class Figures:
    """The running sums among the fields of results.watched.RankWatch, which explains them."""

    batches: int = 0
    epochs: int = 0
    startup_seconds: float = 0.0
    waits: int = 0
    wait_seconds: float = 0.0
    stalls: int = 0
    stall_seconds: float = 0.0
    stall_sampler_seconds: float = 0.0
    steps: int = 0
    step_spent: Spent = field(default_factory=Spent)
    step_main_cpu: float = 0.0
    training_steps: int = 0
    backward_steps: int = 0
    gpu_idle_seconds: float = 0.0
    gpu_busy_seconds: float = 0.0
    gpu_steps: int = 0
    replayed_step_seconds: float | None = None
    in_thread: bool = False


class _Step(NamedTuple):
    """A training step that is under way, with the clocks as it began."""

    epoch: int
    wait: float
    began: float
    weight: int  # how many batches this one stands for, where only some are timed
    cpu: float
    main_cpu: float  # of the loop's own thread
    queued: float
    graph_nodes: int
    backward_passes: int
    marks: list[Any]  # on the GPU, around each wait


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

    def __init__(self, loader: Any, all_records: list[LoaderRecord], address: str, settings: Settings) -> None:
        self.description, self.figures = description_of(loader), Figures()
        self._all, self._number, self._address = all_records, len(all_records), address
        self._stopwatch, self.pinning = Stopwatch(self), Stopwatch()
        self.resources, self._gpu = ResourceWatch(), gpu.GpuClock(self.figures)
        self._timeline, self.step_limit = Timeline(time.time()), StepLimit(settings, self.figures, all_records)
        self._batches: deque[tuple[float, float, float]] = deque(maxlen=_BATCHES_TRACED)
        self._fetches: deque[tuple[int, float, float]] = deque(maxlen=_BATCHES_TRACED)
        self._iterations, self._epoch_of_last_batch = 0, 0
        self._step: _Step | None = None
        self._others = _Others()
        self._asked, self._asked_mark = 0.0, None
        # What ending one epoch and beginning the next has taken so far, and the clocks of those stages.
        self._stall, self._sampler_clock, self._restart_clock = 0.0, 0.0, 0.0
        self._marks: list[Any] = []
        self._histogram: dict[int, int] = {}
        self._workers, self._new_workers = Work(), Work()
        self._sizes: list[int] = []  # of a few batches, in samples
        self._framework, self._needs_gradients = training.framework_of(loader), sys.modules["torch"].is_grad_enabled()
        self._is_data_parallel = False
        self._is_dispatched = type(loader).__name__ == "DataLoaderDispatcher"  # accelerate reads on rank 0 for all
        self.audit, self.hang_watch = LoaderAudit(), HangWatch()
        self._pass_before, self._is_own_pass = 0, False  # the audit's number as ``iter`` was called; see ``_audit``
        self._iterator: Callable[[], Any] = lambda: None  # torch's
        self.is_waiting, self.thread = False, threading.get_ident()
        self._in_epoch = 0  # batches
        self._longest_waits = [0.0, 0.0]  # for one of an epoch's first batches, and for a later one

    # For the hooks.

    @safe
    def describe(self, inner: Any) -> None:
        """Describe this record by a loader inside the watched one, if that is where the workers are."""
        found = description_of(inner)
        if self.description["kind"] == "iterable" or found["num_workers"] > self.description["num_workers"]:
            self.description = found

    def watched_target(self, target: Callable[..., Any]) -> WatchedTarget:
        return WatchedTarget(target, self._address, self._number, self.audit.number if self.audit.takes_more else None)

    @safe
    def begin_pass(self, iterator: Any) -> None:
        """Note that one of torch's iterators begins a pass."""
        self._iterator = weakref.ref(iterator)
        self.audit.begin_pass(iterator)

    def inside(self, stage: str, function: Callable[..., Any], *arguments: Any) -> Any:
        this_thread.stopwatch, self.is_waiting, self.thread = self._stopwatch, True, threading.get_ident()
        try:
            return timed(stage, function, *arguments)
        finally:
            this_thread.stopwatch, self.is_waiting = None, False

    def iterate(self, begin: Callable[[], Iterator[Any]], stage: str) -> Iterator[Any]:
        self._iterations, self._in_epoch, self._pass_before = self._iterations + 1, 0, self.audit.number
        self._sampler_clock = self._stopwatch.work.seconds("sampler")
        self.ask(self._iterations)
        iterator = self.inside("dataset" if stage == "dataset" else "restart", begin)
        self.get_nothing()
        return TimedIterator(iterator, self, self._iterations, stage)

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
        has_trained = training.graph_nodes() != step.graph_nodes and not self._others.has_trained
        self._tell_others(step.began, 0.0, seconds, has_trained)
        figures.training_steps += has_trained
        figures.backward_steps += has_trained and training.backward_passes != step.backward_passes
        self._batches.append((time.time() - (now - step.began) - step.wait, step.wait, seconds))
        if figures.batches == 1:
            figures.startup_seconds += seconds
            return
        own_share = seconds / (now - step.began)
        figures.steps += 1
        figures.step_spent.wall += seconds
        if step.weight:
            figures.step_spent.cpu += (time.process_time() - step.cpu) * own_share * step.weight
            figures.step_main_cpu += (time.thread_time() - step.main_cpu) * own_share * step.weight
            figures.step_spent.queued += (queued_seconds() - step.queued) * own_share * step.weight
        if figures.batches > _BATCHES_ALL_TIMED and step.wait + seconds < _QUICK_SECONDS:
            self._stopwatch.weight = _THINNING if figures.batches * _GOLDEN_RATIO % 1 < 1 / _THINNING else 0
        self._timeline.add(time.time(), step.wait, seconds)
        if self._others.seconds < seconds:
            self._gpu.add(step.marks, self._asked_mark)

    @safe
    def get_nothing(self, is_exhausted: bool = False) -> None:
        """Note that an epoch has begun or ended.

        The time that this took counts for the next batch, if one ever comes.
        """
        seconds = time.perf_counter() - self._asked
        self._tell_others(self._asked, seconds)
        self._stall += seconds
        self._marks = [*self._marks[-2 * _MOST_WAITS_A_BATCH :], self._asked_mark, gpu.mark()]
        if is_exhausted:
            self.audit.end_pass()
        self._restart_clock = self._stopwatch.work.seconds("restart")

    @safe
    def get(self, batch: Any, epoch: int) -> None:
        figures, stopwatch = self.figures, self._stopwatch
        figures.batches += 1
        if figures.batches & (figures.batches - 1) == 0:
            self.resources.note_batch(batch)
            self._is_data_parallel = training.is_data_parallel() and not self._is_dispatched
        if figures.batches <= _BATCHES_ALL_TIMED and not self.description.get("batch_size"):
            self._sizes += [each.shape[0] for each in leaves(batch) if getattr(each, "ndim", 0)][:1]
        self._audit(batch)
        clocks = (time.process_time(), time.thread_time(), queued_seconds()) if stopwatch.weight else (0.0, 0.0, 0.0)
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
            ending = stopwatch.work.seconds("restart") - self._restart_clock
            wait, self._stall = wait - ending, self._stall + ending
        if figures.batches == 1:
            figures.startup_seconds = wait
            stopwatch.work = Work()
        else:
            self._count(wait, begins_epoch)
        self._restart_clock, self._others = stopwatch.work.seconds("restart"), _Others()
        is_later = self._in_epoch > max(1, self.description["num_workers"])
        self._longest_waits[is_later] = max(self._longest_waits[is_later], wait)
        marks, self._marks = [*(self._marks if begins_epoch else []), self._asked_mark, mark], []
        graph = training.graph_nodes(), training.backward_passes
        self._step = _Step(epoch, wait, now, stopwatch.weight, *clocks, *graph, marks)

    def _audit(self, batch: Any) -> None:
        """Count a batch. A loader without one of torch's iterators shows no samples, so its batches stand for them."""
        if not self._in_epoch:
            self._is_own_pass = self.audit.number == self._pass_before
            if self._is_own_pass:
                self.audit.begin_pass(None)
        self._in_epoch += 1
        self.audit.count_batch()
        if self._is_own_pass and (stream := self.audit.own_stream()) and stream.is_looking:
            stream.note_samples([batch])

    def _count(self, wait: float, begins_epoch: bool) -> None:
        figures, bucket = self.figures, round(math.log(max(wait * 1e6, SHORTEST_MICROSECONDS), BUCKET))
        self._stopwatch.work.batches += 1
        figures.waits += 1
        figures.wait_seconds += wait
        self._histogram[bucket] = self._histogram.get(bucket, 0) + 1
        if begins_epoch:
            figures.stalls += 1
            figures.stall_seconds += wait
            figures.stall_sampler_seconds += self._stopwatch.work.seconds("sampler") - self._sampler_clock

    # For the recorder's thread.

    @property
    def is_latest(self) -> bool:
        """Whether this is the loader that is awaited now, or else the one that was asked last."""
        return self.is_waiting or not any(each.is_waiting or each._asked > self._asked for each in self._all)

    @property
    def longest_wait(self) -> float | None:
        """The longest wait so far for a batch like the next one. None while each worker's very first is awaited."""
        first_ones = max(1, self.description["num_workers"])
        if self.figures.batches < first_ones:
            return None
        knows_later_ones = self._in_epoch >= first_ones and self.figures.batches >= 2 * first_ones
        return self._longest_waits[1] if knows_later_ones else max(self._longest_waits)

    def awaited_worker(self) -> int | None:
        iterator = self._iterator()
        return getattr(iterator, "_task_info", {}).get(getattr(iterator, "_rcvd_idx", None), [None])[0]  # type: ignore[no-any-return]

    def take_report(self, report: dict[str, Any]) -> None:
        self.resources.note_worker(report["pid"])
        if "stream" in report:
            self.audit.take_stream(report["of_pass"], report["worker"], report["stream"])
        elif "stuck" in report:
            self.hang_watch.stuck_workers[report["worker"]] = tuple(report["stuck"])
        else:
            (self._new_workers if report["is_first"] else self._workers).add(report["work"])
            self._fetches.extend((report["pid"], *fetch) for fetch in report["fetches"])

    def snapshot(self) -> dict[str, Any]:
        """The fields of results.watched.LoaderWatch so far, with those of its one RankWatch under "rank"."""
        main, sizes = Work(), list(self._sizes)
        for stopwatch in (self._stopwatch, self.pinning):
            main.add(stopwatch.work.fields(_MOST_SITES))
        works = {"main": main, "workers": self._workers, "new_workers": self._new_workers}
        audit = {
            "passes": self.audit.passes(),
            "hangs": self.hang_watch.hangs,
            "needs_gradients": self._needs_gradients,
            "is_data_parallel": self._is_data_parallel,
            "allows_uneven_steps": training.allows_uneven_steps,
            "is_shared_stream": self.audit.is_shared_stream,
        }
        rank = {
            **asdict(self.figures),
            **{name: work.fields(_MOST_SITES) for name, work in works.items()},
            "audit": audit,
            "batch_samples": sum(sizes) / len(sizes) if sizes else self.description.get("batch_size"),
            "wait_histogram": self._histogram.copy(),
            "resources": self.resources.look(),
            "timeline": self._timeline.points(),
            "last_batches": list(self._batches.copy()),
            "last_fetches": list(self._fetches.copy()),
        }
        return {**self.description, "framework": self._framework, "rank": rank}

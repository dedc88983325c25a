"""One case on one rank: set up once, then run an epoch at a time."""

import os
import time
from collections import Counter
from collections.abc import Callable
from typing import Any

from loaderbench.errors import DataError, Skipped, describe
from loaderbench.harness.feeds.base import SPAWN_SECONDS, Feed
from loaderbench.harness.feeds.dataloaders import forget_ended_workers
from loaderbench.harness.measure import limits, pagecache, steady
from loaderbench.harness.measure.consume import Consumer, arrays_in
from loaderbench.harness.measure.loop import LoopSettings, Trace, time_epoch
from loaderbench.harness.measure.usage import Usage
from loaderbench.harness.runner import fit
from loaderbench.harness.runner.session import Session
from loaderbench.harness.runner.subset import cache_for
from loaderbench.io.files import mount_of
from loaderbench.loading.stages.collate import autocollate
from loaderbench.probe.resources import shm_in_use
from loaderbench.results.schema import CaseResult, Epoch, RankEpoch

_TENSORS_ALLOWED_FOR = 128  # in a batch that cannot be looked at beforehand


def _weigh(batch: Any) -> tuple[int, int]:
    """A batch's tensors, and their bytes."""
    arrays = arrays_in(batch)
    return len(arrays), sum(array.nbytes for array in arrays)


def _weigh_as_batch(sample: Any, batch_size: int) -> tuple[int, int]:
    """Return the tensors and the bytes of a batch of such samples.

    Tensors inside lists are not joined, so their number grows with the batch.
    """
    (one, size), (two, _) = (_weigh(autocollate([sample] * count)) for count in (1, 2))
    return one + (two - one) * (batch_size - 1), size * batch_size


class Trial:
    def __init__(self, session: Session, record: CaseResult, feed: Feed) -> None:
        self.session, self.record, self.case, self.feed = session, record, record.config, feed
        catalog = feed.catalog
        # The root of its dataset, if each file there holds many samples.
        self.store = catalog.root if catalog is not None and catalog.shared_files else None
        record.cache = "cold" if cache_for(self.case, session) == "cold" else "warm"
        self.cache = record.cache if catalog is None or catalog.is_local else None  # what the page cache is brought to
        self._tensors = self._batch_bytes = self._already_open = 0
        # Descriptors that stay open between epochs: for its own workers, and for those of the other cases.
        self._kept = self._borrowed = 0

    def check_fit(self) -> None:
        """Check that the case fits the machine's limits, before any worker starts.

        What a transform or a foreign loader delivers is checked at its first round.
        """
        needs = self.session.ranks.together("loading the first samples", self._preview, SPAWN_SECONDS)
        setup, unseen = self.feed.setup, self.case.transform or self.case.is_users_loader
        headroom = _TENSORS_ALLOWED_FOR * setup.workers * (setup.prefetch + 1) if unseen else 0
        self.record.limits = fit.require(self.session, needs, headroom)
        self._check_workers()

    def _check_workers(self) -> None:
        """Warn if a user's function ignored the workers that it was asked for, since the figure would mislead."""
        case, (workers, prefetch, sharing) = self.case, self.session.ranks.gather(self.feed.setup)[0]
        if sharing and (workers != case.num_workers or (workers and prefetch != case.prefetch_factor)):
            built = f"num_workers={workers}" if workers != case.num_workers else f"prefetch_factor={prefetch}"
            problem = f"{case.loader} built a DataLoader with {built}, not with case.{built.partition('=')[0]}."
            if self.session.result.command == "tune":
                raise Skipped(f"{problem} Pass that on, or it cannot be tuned.")
            self.session.warn(problem)

    def _preview(self) -> limits.Needs:
        self.feed.prepare()
        samples, self._already_open, batch_size = self.feed.preview()
        self._open_at_rest = limits.open_now()
        for sample in samples:
            self._note_batch(*_weigh_as_batch(sample, batch_size))
        return self._needs()

    def _note_batch(self, tensors: int, size: int) -> None:
        self._tensors, self._batch_bytes = max(self._tensors, tensors), max(self._batch_bytes, size)

    def _needs(self) -> limits.Needs:
        """Return the descriptors and the shared memory that the largest batch seen so far calls for."""
        return limits.needs(self.feed.setup, self._tensors, self._batch_bytes, self._already_open)

    def epoch(self, number: int, progress: Callable[[float], object]) -> Epoch:
        """Run epoch ``number``, where 0 warms up, on all ranks together."""
        session, ranks, case = self.session, self.session.ranks, self.case
        open_before = limits.open_now()
        if not self.feed.workers():
            self._kept = 0
        self._borrowed = max(0, open_before - self._open_at_rest - self._kept)
        self._shm_before = shm_in_use([os.getpid()])  # by the other cases
        borrowed = max(ranks.gather(self._borrowed))
        self.record.limits = fit.require(session, ranks.gather(self._needs()), borrowed=borrowed)
        shares = ranks.together("preparing the page cache", lambda: self._set_cache(number))
        importing = SPAWN_SECONDS if case.num_workers and case.start_method != "fork" else 0
        needs = ranks.together("waiting for the first batch", lambda: self._start(number), importing)
        self.record.limits = fit.require(session, needs, borrowed=borrowed)
        outcome = ranks.attempt("waiting for a batch", lambda: self._time(number, progress), case.step_time)
        while case.step_time and ranks.any(False):
            pass  # a rank that is done, or has failed, keeps answering the syncs of the others
        runs, unreadable = zip(*ranks.settle(outcome), strict=True)
        ranks.together("ending the epoch", self._stop)
        self._kept += limits.open_now() - open_before
        shm_by_host: Counter[str] = Counter()
        for run, host in zip(runs, ranks.hosts, strict=True):
            shm_by_host[host] += run.shm_bytes
        for run, share, host in zip(runs, shares, ranks.hosts, strict=True):
            run.resident_share, run.shm_bytes = share, shm_by_host[host]
        self.record.unreadable = sorted({*self.record.unreadable, *(name for names in unreadable for name in names)})
        if not any(run.samples for run in runs):
            raise DataError("No sample was delivered. " + "".join(self.record.unreadable[:1]))
        return Epoch(
            warmup=number == 0,
            seconds=max(run.seconds for run in runs),
            samples=sum(run.samples for run in runs),
            ranks=list(runs),
        )

    def contrast(self) -> None:
        """After the last epoch, time a second read if the case made first reads, or the reverse, where possible."""

    def _stop(self) -> None:
        self.feed.stop()
        if not self.session.ranks.embedded:
            forget_ended_workers()

    def close(self) -> None:
        self.feed.close()
        if not self.session.ranks.embedded:
            forget_ended_workers()

    def damage(self) -> str | None:
        """Return what is damaged in the dataset's files, if anything, to explain a failure.

        A worker dies of a bus error, and says no more, if a file that it maps is cut short.
        """
        try:
            if self.feed.catalog is not None and self.feed.catalog.is_local:
                self.feed.catalog.check_intact()
        except (DataError, OSError) as error:
            return describe(error)
        return None

    def _set_cache(self, number: int) -> float | None:
        """Warm or evict an epoch's files, and return their share in the page cache where that is known.

        Each rank sees to its own loose files. One rank on each host sees to files that all share.
        """
        ranks = self.session.ranks
        if self.cache is None or not (self.feed.has_own_files or ranks.leads_host):
            return None
        make = pagecache.make_warm if self.cache == "warm" else pagecache.make_cold
        paths = self.feed.files(number)
        if paths and pagecache.is_bypassed(mount_of(paths)[0]):
            if self.cache == "warm":
                pagecache.load(paths, ranks.watchdog.beat)
            return None
        return make(paths, ranks.watchdog.beat)

    def _start(self, number: int) -> limits.Needs:
        self._assigned = self.feed.assigned(number)
        self._has_new_workers = not self.feed.workers()
        self._disk_before = Usage(self.feed.workers()).disk_bytes()
        began = time.perf_counter()
        self._first_batch_seconds = self.feed.start(number)
        self._start_seconds = time.perf_counter() - began
        self._usage = Usage(self.feed.workers())
        self._usage.sample()
        for batch in self.feed.first:
            self._note_batch(*_weigh(batch))
        return self._needs()

    def _reads_ahead(self) -> bool:
        """Whether a batch may fetch bytes for later ones. From a warm store without shards, it takes only its own."""
        if (catalog := self.feed.catalog) is None or not catalog.shared_files:
            return False
        return not (catalog.layout == "store" and self.cache == "warm" and catalog.sharding is None)

    def _time(self, number: int, progress: Callable[[float], object]) -> tuple[RankEpoch, list[str]]:
        ranks, case, feed, usage = self.session.ranks, self.case, self.feed, self._usage
        assigned = self._assigned
        accum_steps = case.accum_steps if case.step_time and ranks.size > 1 else 1
        settings = LoopSettings(
            round=feed.round,
            lead=feed.lead,
            tail=feed.tail,
            workers=max(feed.setup.workers, 1),
            max_seconds=case.max_seconds,
            step_time=case.step_time,
            step_size=case.step_size,
            accum_steps=accum_steps,
            has_new_workers=self._has_new_workers,
            reads_ahead=self._reads_ahead(),
            batches_by_length=bool(case.has_budget or case.bucket),
        )

        def tick(trace: Trace) -> None:
            ranks.watchdog.beat()
            elapsed = (trace.ends[-1] - trace.began) / case.max_seconds if case.max_seconds else 0
            progress(min(1.0, max(elapsed, trace.tally.samples / assigned if assigned else 0)))
            if number == 0:
                usage.sample()

        usage.restart()
        consume = Consumer(ranks.device, case.non_blocking)
        trace = time_epoch(feed.batches(), consume, settings, lambda: ranks.any(True), tick, feed.wind_down)
        cores, disk = usage.cores(), usage.disk_bytes()
        usage.sample()
        self._note_batch(0, trace.tally.largest_batch_bytes)
        run = steady.reduce(trace, settings, self._start_seconds, assigned)
        run.rank, run.first_batch_seconds = ranks.rank, self._first_batch_seconds
        run.cpu_cores, run.pss_bytes, run.worker_heaps = cores, usage.peak_pss, usage.worker_heaps
        run.padding_saved = feed.padding_saved(number)
        run.open_files = usage.peak_open_files - self._borrowed
        if self._needs().shm_bytes:
            run.shm_bytes = max(0, usage.peak_shm - self._shm_before)
        run.disk_bytes = sum(count - self._disk_before.get(pid, 0) for pid, count in disk.items())
        return run, trace.tally.unreadable

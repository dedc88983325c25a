"""One case on one rank: set up once, then run an epoch at a time."""

import copy
import dataclasses
import time
from collections.abc import Callable
from typing import Any

from loaderbench.backends.blocks import BlockStore
from loaderbench.backends.store import Store
from loaderbench.data.collate import autocollate
from loaderbench.data.dataset import GenericDataset
from loaderbench.decoders.options import Options
from loaderbench.engines import ENGINES
from loaderbench.engines.feed import Job
from loaderbench.errors import DataError
from loaderbench.measure import limits, pagecache, steady
from loaderbench.measure.consume import Consumer, arrays_in
from loaderbench.measure.loop import Pace, Trace, time_epoch
from loaderbench.measure.usage import Usage
from loaderbench.payload import Tally
from loaderbench.plugins import Plugin
from loaderbench.results.schema import CaseResult, Epoch, RankEpoch
from loaderbench.studies.placement import Placement
from loaderbench.studies.session import Session
from loaderbench.studies.subset import cache_for

_SPAWN_SECONDS = 120  # on top of --timeout: each spawned worker imports torch anew
_PROBED_SAMPLES = 8
_TENSORS_A_TRANSFORM_MAY_ADD = 128


class Trial:
    def __init__(self, session: Session, record: CaseResult, placement: Placement) -> None:
        self.session, self.record, self.case, self._placement = session, record, record.config, placement
        case, ranks = self.case, session.ranks
        self.source = source = copy.copy(placement.index.source)  # with handles of its own
        if isinstance(source, BlockStore):
            source.cache_bytes = case.shard_cache_bytes
        if isinstance(source, Store) and placement.copy:
            record.unreadable = source.manifest.unreadable
        record.cache = "warm" if cache_for(case, session.data(case), session) == "warm" else "cold"
        options = Options(case.decoder, case.sample_rate, case.channels, case.max_sample_bytes)
        transform = Plugin(case.transform) if case.transform else None
        index = dataclasses.replace(placement.index, source=source)
        dataset, order = GenericDataset._over(index, options, transform, case.on_error), placement.order(case)
        self.job = Job(
            case, ranks.rank, ranks.size, dataset, order.share(placement.rows, ranks.rank, ranks.size), order
        )
        self.feed = ENGINES[case.engine](self.job)

    def open_files_needed(self) -> int:
        """From a few real samples. Loading them also gets the decoders' imports out of the way.

        The transform is not run, so that it sees each sample only when that is delivered.
        """
        case, dataset, rows = self.case, self.job.dataset, self.job.rows[:_PROBED_SAMPLES]
        plain = GenericDataset._over(dataset.index, dataset.options, on_error="skip")
        samples = plain.reader(rows, None)(rows.tolist(), Tally())
        already_open = limits.open_now()
        self.source.close()
        tensors = max((_tensors_in_batch(sample, case.batch_size) for sample in samples), default=0)
        tensors += _TENSORS_A_TRANSFORM_MAY_ADD * bool(case.transform)
        by_descriptor = case.sharing_strategy == "file_descriptor"
        return limits.needs(
            case.num_workers or 0, case.prefetch_factor, tensors, 0, already_open, by_descriptor
        ).open_files

    def epoch(self, number: int, progress: Callable[[float], object]) -> Epoch:
        """Run epoch ``number``, where 0 warms up, on all ranks together."""
        ranks, case = self.session.ranks, self.case
        shares = ranks.together("preparing the page cache", self._set_cache)
        importing = _SPAWN_SECONDS if case.num_workers and case.start_method != "fork" else 0
        ranks.together("waiting for the first batch", lambda: self._start(number), importing)
        outcome = ranks.attempt("waiting for a batch", lambda: self._time(number, progress), case.step_time)
        while case.step_time and ranks.any(False):
            pass  # a rank that is done, or has failed, keeps answering the syncs of the others
        runs, unreadable = zip(*ranks.settle(outcome), strict=True)
        ranks.together("ending the epoch", self._stop)
        for run, share in zip(runs, shares, strict=True):
            run.resident_share = share
        self.record.unreadable = sorted({*self.record.unreadable, *(name for names in unreadable for name in names)})
        if not any(run.samples for run in runs):
            raise DataError("No sample was delivered. " + "".join(self.record.unreadable[:1]))
        return Epoch(
            warmup=number == 0,
            seconds=max(run.seconds for run in runs),
            samples=sum(run.samples for run in runs),
            ranks=list(runs),
        )

    def close(self) -> None:
        """End the workers and unmap the files; the page cache cannot drop what is mapped."""
        self.feed.close()
        self.source.close()

    def _set_cache(self) -> float | None:
        """Each rank sees to its own loose files; one rank on each host sees to files that all share."""
        ranks, shared = self.session.ranks, self.source.shared_files
        if shared and not ranks.leads_host:
            return None
        make = pagecache.make_warm if self.record.cache == "warm" else pagecache.make_cold
        return make(self.source.files(self._placement.rows if shared else self.job.rows), ranks.watchdog.beat)

    def _start(self, number: int) -> None:
        self._disk_before = Usage(self.feed.workers()).disk_bytes()
        began = time.perf_counter()
        self._first_batch_seconds = self.feed.start(number)
        self._start_seconds = time.perf_counter() - began

    def _time(self, number: int, progress: Callable[[float], object]) -> tuple[RankEpoch, list[str]]:
        ranks, case, feed, assigned = self.session.ranks, self.case, self.feed, len(self.job.rows)
        accum_steps = case.accum_steps if case.step_time and ranks.size > 1 else 1
        pace = Pace(feed.round, feed.lead, case.max_seconds, case.step_time, accum_steps, self.source.shared_files)
        usage = Usage(feed.workers())

        def tick(trace: Trace) -> None:
            ranks.watchdog.beat()
            elapsed = (trace.ends[-1] - trace.began) / case.max_seconds if case.max_seconds else 0
            progress(min(1.0, max(elapsed, trace.tally.samples / assigned)))
            if number == 0:
                usage.sample_memory()

        trace = time_epoch(
            feed.batches(), Consumer(ranks.device, case.non_blocking), pace, lambda: ranks.any(True), tick
        )
        cores, disk = usage.cores(), usage.disk_bytes()
        usage.sample_memory()
        run = steady.reduce(trace, pace, self._start_seconds, assigned)
        run.rank, run.first_batch_seconds = ranks.rank, self._first_batch_seconds
        run.cpu_cores, run.pss_bytes = cores, usage.peak_pss
        run.disk_bytes = sum(count - self._disk_before.get(pid, 0) for pid, count in disk.items())
        return run, trace.tally.unreadable

    def _stop(self) -> None:
        self.feed.stop()
        self.source.close()
        if not self.case.persistent_workers:
            self.feed.close()


def _tensors_in_batch(sample: Any, batch_size: int) -> int:
    """Tensors inside lists are not joined, so their number grows with the batch."""
    one, two = (len(list(arrays_in(autocollate([sample] * count)))) for count in (1, 2))
    return one + (two - one) * (batch_size - 1)

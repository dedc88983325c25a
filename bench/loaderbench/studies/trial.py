"""One case on one rank: set up once, then run an epoch at a time."""

import time
from collections.abc import Callable
from typing import Any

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
from loaderbench.payload import Array, Tally
from loaderbench.plugins import Plugin
from loaderbench.results.schema import CaseResult, Epoch, RankEpoch
from loaderbench.studies.session import Session
from loaderbench.studies.subset import cache_for

_SPAWN_SECONDS = 120  # on top of --timeout: each spawned worker imports torch anew
_PROBED_SAMPLES = 8
_TENSORS_A_TRANSFORM_MAY_ADD = 128


class Trial:
    def __init__(self, session: Session, record: CaseResult, rows: Array) -> None:
        self.session, self.record, self.case = session, record, record.config
        case, ranks, data = self.case, session.ranks, session.data(record.config)
        record.dataset_samples, record.measured_samples = data.info.samples, len(rows)
        record.cache = "warm" if cache_for(case, data, session) == "warm" else "cold"
        record.file_system = data.info.file_system
        options = Options(case.decoder, case.sample_rate, case.channels, case.max_sample_bytes)
        transform = Plugin(case.transform) if case.transform else None
        dataset = GenericDataset._over(data.index, options, transform, case.on_error)
        self.job = Job(case, ranks.rank, ranks.size, dataset, rows[ranks.rank :: ranks.size], case.pin_memory)
        self.feed = ENGINES[case.engine](self.job)

    def open_files_needed(self) -> int:
        """From a few real samples. Loading them also gets the decoders' imports out of the way.

        The transform is not run, so that it sees each sample only when that is delivered.
        """
        case, dataset = self.case, self.job.dataset
        plain = GenericDataset._over(dataset.index, dataset.options, on_error="skip")
        samples = plain.load(self.job.rows[:_PROBED_SAMPLES].tolist(), Tally())
        tensors = max((len(list(arrays_in(autocollate([sample])))) for sample in samples), default=0)
        tensors += _TENSORS_A_TRANSFORM_MAY_ADD * bool(case.transform)
        by_descriptor = case.sharing_strategy == "file_descriptor"
        return limits.needs(
            case.num_workers or 0, case.prefetch_factor, tensors, 0, limits.open_now(), by_descriptor
        ).open_files

    def epoch(self, number: int, progress: Callable[[float], object]) -> Epoch:
        """Run epoch ``number``, where 0 warms up, on all ranks together."""
        ranks, case = self.session.ranks, self.case
        shares = ranks.together("preparing the page cache", self._set_cache)
        importing = _SPAWN_SECONDS if case.num_workers and case.start_method != "fork" else 0
        starts = ranks.together("waiting for the first batch", lambda: self._start(number), importing)
        outcome = ranks.attempt(
            "waiting for a batch", lambda: self._time(number, progress, starts[ranks.rank]), case.step_time
        )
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

    def _set_cache(self) -> float | None:
        make = pagecache.make_warm if self.record.cache == "warm" else pagecache.make_cold
        return make(self.job.dataset.index.source.files(self.job.rows), self.session.ranks.watchdog.beat)

    def _start(self, number: int) -> float:
        began = time.perf_counter()
        self.feed.start(number)
        seconds = time.perf_counter() - began
        self._usage = Usage()
        return seconds

    def _time(
        self, number: int, progress: Callable[[float], object], start_seconds: float
    ) -> tuple[RankEpoch, list[str]]:
        ranks, case, usage, assigned = self.session.ranks, self.case, self._usage, len(self.job.rows)
        pace = Pace(self.feed.round, self.feed.lead, case.max_seconds, case.step_time, case.accum_steps)

        def tick(trace: Trace) -> None:
            ranks.watchdog.beat()
            elapsed = (trace.ends[-1] - trace.began) / case.max_seconds if case.max_seconds else 0
            progress(min(1.0, max(elapsed, trace.tally.samples / assigned)))
            if number == 0:
                usage.sample_memory()

        def sync() -> Any:
            return ranks.any(True)

        usage.restart()
        trace = time_epoch(self.feed.batches(), Consumer(ranks.device, case.non_blocking), pace, sync, tick)
        cores = usage.cores()
        usage.sample_memory()
        run = steady.reduce(trace, pace, start_seconds)
        run.rank, run.assigned, run.cpu_cores, run.pss_bytes = ranks.rank, assigned, cores, usage.peak_pss
        run.cut = run.cut and run.samples + run.unreadable < assigned
        return run, trace.tally.unreadable

    def _stop(self) -> None:
        self.feed.stop()
        if not self.case.persistent_workers:
            self.feed.close()

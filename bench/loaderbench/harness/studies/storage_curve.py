"""What the storage gives: more and more readers on all ranks, until the rate flattens."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np

from loaderbench.columns import Array
from loaderbench.harness.case import Case, changed
from loaderbench.harness.feeds.dataset import pipeline_for
from loaderbench.harness.measure import limits, pagecache, readers
from loaderbench.harness.measure.readers import Fetch, Fetched
from loaderbench.harness.runner.fresh import FreshSamples
from loaderbench.harness.runner.placement import requests_a_sample
from loaderbench.harness.runner.session import Session
from loaderbench.harness.studies.time_budget import TimeBudget
from loaderbench.results.capacity import Ending, Load

LOADS = 16  # about the number of loads in a curve, with its repeats
_REPEATS = 3
_PROBE_LOADS = 2  # the loads' worth of samples that the requests for single bytes take
_LONGEST_LOAD = 2.5  # seconds
_LOADS_IN_BUDGET = 30  # which leaves time to draw samples, to start readers and to let them finish
_STILL_RISING = 1.1  # of the best rate so far, for a doubling of the readers to count as a gain
_FLAT_DOUBLINGS = 2  # in a row, since one may be bad luck
_CPU_BOUND = 0.6  # of the readers' CPU time: then they, and not the storage, may have set the pace
_STARVED = 0.9  # of their time, on a CPU or waiting for one: the same, on a machine that is busy with other work
_MOST_THREADS, _MOST_PROCESSES = 512, 32  # on a rank
_READS_A_READER, _SHORTEST_SECONDS = 4, 1.0  # the least that a load's samples must last for
_SPARE = 1.25  # so that no reader runs out of samples before the others


class Curve(NamedTuple):
    loads: list[Load]
    ending: Ending
    repeats: list[Load]
    small_requests_per_s: float | None


def _lacked_cpus(load: Load) -> bool:
    return load.cpu_share > _CPU_BOUND or load.cpu_share + load.queued_share > _STARVED


class StorageCurve:
    def __init__(self, session: Session, case: Case, fresh: FreshSamples, budget: TimeBudget) -> None:
        self._session, self._case, self._fresh, self._budget = session, case, fresh, budget
        self._catalog, self._seconds = fresh.catalog, min(_LONGEST_LOAD, budget.seconds / _LOADS_IN_BUDGET)
        groups = self._catalog.groups
        self._starts = groups if groups is not None else np.arange(len(self._catalog) + 1)  # of what a reader takes
        self._requests = requests_a_sample(self._catalog)
        self._makes_first_reads = not fresh.are_in_memory()
        self._random = np.random.default_rng(case.seed)  # the same on all ranks

    def _rows(self, count: int, rate: float, loads_to_come: int) -> tuple[Array, int | None]:
        """Samples for ``count`` readers in all, and their draw. Once too few are unread, they are read again."""
        fresh, unit = self._fresh, len(self._catalog) / (len(self._starts) - 1)
        least = int(max(count * max(_READS_A_READER, unit), rate * min(_SHORTEST_SECONDS, self._seconds)))
        wanted = max(least, int(_SPARE * rate * self._seconds))
        self._makes_first_reads &= fresh.left() >= least * (1 + loads_to_come)
        if self._makes_first_reads and (rows := fresh.draw(wanted, least, f"{count} readers")) is not None:
            return rows, len(self._session.result.draws) - 1
        self._makes_first_reads = False
        units = self._random.choice(len(self._starts) - 1, min(len(self._starts) - 1, int(wanted / unit) + 1), False)
        rows = np.concatenate([np.arange(*self._starts[number : number + 2]) for number in np.sort(units)])
        fresh.note_read(self._catalog.take(rows))
        return rows, None

    def _shares(self, rows: Array, count: int) -> list[Array]:
        """The samples of each of this rank's readers, as places in ``rows``. No shard or recording is split."""
        ranks, units = self._session.ranks, self._starts.searchsorted(rows, "right")
        pieces = np.split(np.arange(len(rows)), np.flatnonzero(np.diff(units)) + 1)
        pieces = [pieces[number] for number in self._random.permutation(len(pieces))]
        own = range(ranks.rank, count, ranks.size)
        return [np.concatenate(pieces[reader % len(pieces) :: count]) for reader in own]

    def _run(self, fetch: Fetch, each: int, rate: float, loads_to_come: int) -> tuple[list[Fetched], int | None]:
        """Load the storage once, with ``each`` readers on every rank, who are expected to reach ``rate`` samples/s."""
        session, ranks, count = self._session, self._session.ranks, each * self._session.ranks.size
        rows, draw = self._rows(count, rate, loads_to_come)
        part, shares = self._catalog.take(rows), self._shares(rows, count)
        if self._fresh.are_evicted or (part.is_local and draw is None):
            evict = pagecache.make_cold if self._fresh.on_disk else pagecache.drop
            paths = part.files(np.concatenate(shares))
            ranks.together("emptying the page cache", lambda: evict(paths, ranks.watchdog.beat))
        if not part.is_local and draw is None:  # no page cache is in the way, so a few objects can last for long
            shares = [np.tile(share, int(_SPARE * rate * self._seconds / len(rows)) + 1) for share in shares]
        limits.raise_open_files(limits.advised_open_files(limits.open_now() + 4 * each))
        pipeline, start_method = pipeline_for(changed(self._case, shard_cache_bytes=0), part), self._case.start_method
        work = partial(readers.run_readers, fetch, pipeline, shares, self._seconds, session.cpus, start_method)
        return ranks.together("reading", lambda: work(lambda: ranks.any(False)), self._seconds), draw

    def _load(self, each: int, rate: float, loads_to_come: int) -> Load:
        found, draw = self._run(readers.whole_samples, each, rate, loads_to_come)
        samples = sum(rank.samples / rank.seconds for rank in found)
        return Load(
            readers=each * len(found),
            samples_per_s=samples,
            bytes_per_s=sum(rank.bytes_read / rank.seconds for rank in found),
            requests_per_s=sum(rank.requests / rank.seconds for rank in found) or samples * self._requests,
            cpu_share=max(rank.cpu_share for rank in found),
            queued_share=max(rank.queued_share for rank in found),
            draw=draw,
        )

    def _climb(self, guess: float, say: Callable[[Load], object]) -> tuple[list[Load], Ending]:
        size, loads, flat = self._session.ranks.size, list[Load](), 0
        is_threaded = pipeline_for(self._case, self._catalog).reader().concurrent
        each, best = 1, 0.0
        while True:
            began = self._budget.spent()
            loads.append(load := self._load(each, (1 if flat else 2) * best or guess, _REPEATS + _PROBE_LOADS))
            say(load)
            if loads[1:] and (load.draw is None) != (loads[-2].draw is None):
                best = 0.0  # samples that are read again start a curve of their own
            flat = 0 if load.samples_per_s > _STILL_RISING * best else flat + 1
            each, best = 2 * each, max(best, load.samples_per_s)
            if flat == _FLAT_DOUBLINGS:
                return loads, "cpus" if all(map(_lacked_cpus, loads[-flat:])) else "flat"
            if each > (_MOST_THREADS if is_threaded else _MOST_PROCESSES):
                return loads, "readers"
            if each * size * (1 if self._catalog.groups is not None else _READS_A_READER) >= len(self._starts):
                return loads, "samples"
            if self._budget.left() < (_REPEATS + 2) * (self._budget.spent() - began):
                return loads, "time"

    def measure(self, guess: float) -> Curve:
        """Measure the curve. ``guess`` is the samples/s that one reader on each rank may reach."""
        with self._session.console.bar("Loading the storage", unit="loads") as bar:

            def say(load: Load) -> None:
                bar.set_postfix_str(f"{load.readers} readers: {load.samples_per_s:,.0f} samples/s", refresh=False)
                bar.update()

            loads, ending = self._climb(guess, say)
            # The best point is partly the luckiest, so the figure comes from measuring it again.
            best = max(
                (load for load in loads if (load.draw is None) == (loads[-1].draw is None)),
                key=lambda load: load.samples_per_s,
            )
            each, repeats = best.readers // self._session.ranks.size, list[Load]()
            while len(repeats) < _REPEATS and (not repeats or self._budget.left() > 2 * self._seconds):
                repeats.append(self._load(each, best.samples_per_s, 0))
                say(repeats[-1])
            if ending != "flat":
                return Curve(loads, ending, repeats, None)
            most = loads[-1].readers // self._session.ranks.size
            found, draw = self._run(readers.single_bytes, most, _PROBE_LOADS * best.samples_per_s, 0)
        if draw is None and repeats[-1].draw is not None and not self._catalog.shared_files:
            return Curve(loads, "samples", repeats, None)  # a cache would make requests look plentiful
        return Curve(loads, ending, repeats, sum(rank.samples / rank.seconds for rank in found))

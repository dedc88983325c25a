"""Which samples a run measures, so that it ends in good time however large the data is."""

import time
from functools import partial

import numpy as np

from loaderbench.catalog.base import Source
from loaderbench.harness.case import Case
from loaderbench.harness.measure import pagecache
from loaderbench.harness.runner.session import Data, Session
from loaderbench.io import remote
from loaderbench.loading.plan import Order
from loaderbench.tally import Array

_SAMPLES_A_SECOND = 10_000  # for each rank: few loaders are faster, and theirs is only a shorter epoch
_BYTES_A_SECOND = 256e6  # for each rank, where samples are converted
_LEAST_SAMPLES = 5_000
_WARMING_SECONDS = 4.0
_FITS_SHARE = 0.8  # of the available memory; the rest is for the workers


def cache_for(case: Case, session: Session) -> str:
    """``auto`` is what training would see from its second epoch on."""
    if case.cache != "auto" or not case.indexed:
        return case.cache
    return "warm" if session.data(case).info.estimated_bytes < _FITS_SHARE * session.memory_available else "cold"


def draw(source: Source, count: int, case: Case) -> Array:
    """``count`` rows in a seeded order, so that any prefix is a fair sample too. Shards are drawn whole."""
    total = len(source.keys)
    if not case.shuffle:
        return np.arange(min(count, total))
    if source.blocks is not None:
        return Order(source.blocks, streamed=True).shuffled(np.arange(total), case.seed)[:count]
    return np.random.default_rng(case.seed).choice(total, min(count, total), replace=False)


def _affordable(session: Session, data: Data, rows: Array, warm: bool, seconds: float) -> int:
    """How many of this rank's ``rows`` can be warmed, or evicted, in ``seconds``."""
    prepare = pagecache.load if warm else pagecache.drop
    room = session.memory_available / 2 / len(session.ranks.neighbours)
    deadline, done = time.monotonic() + seconds, 0
    while done < len(rows) and time.monotonic() < deadline and room > 0:
        step = min(max(done // 2, 32), 1024)
        room -= prepare(data.index.source.files(rows[done : done + step]), session.ranks.watchdog.beat) or 0
        done += step
    return done


def choose(session: Session, cases: list[Case]) -> dict[str, Array]:
    """The rows to measure in each dataset, over all ranks. Copies of a dataset get the same ones."""
    case, ranks = cases[0], session.ranks
    datasets = {each.data: session.data(each) for each in cases}
    if case.max_samples or not case.max_seconds:
        return {
            root: draw(data.index.source, case.max_samples or data.info.samples, case)
            for root, data in datasets.items()
        }
    most = ranks.size * max(_LEAST_SAMPLES, int(_SAMPLES_A_SECOND * case.max_seconds))
    if packed := any(each.backend != "files" for each in cases):
        # By size and not by time, so that the next run picks the same samples and can reuse their conversion.
        each_sample = max(data.info.estimated_bytes / data.info.samples for data in datasets.values())
        fitting = ranks.size * _BYTES_A_SECOND * max(case.max_seconds, 1) / max(each_sample, 1)
        most = min(most, max(int(float(f"{fitting:.2g}")), ranks.size))
    drawn = {root: draw(data.index.source, most, case) for root, data in datasets.items()}
    if resumed := [each.measured_samples or 0 for each in session.earlier if each.config.ranks == ranks.size]:
        return {root: rows[: max(resumed) or most] for root, rows in drawn.items()}
    for root, data in () if packed else datasets.items():
        if remote.is_url(root):  # there is no cache of ours to prepare
            continue
        warm = any(cache_for(each, session) == "warm" for each in cases if each.data == root)
        seconds = max(_WARMING_SECONDS, case.max_seconds) / (1 if warm else 4)  # evicting recurs every epoch
        own = drawn[root][:most][ranks.rank :: ranks.size]
        work = partial(_affordable, session, data, own, warm, seconds)
        count = ranks.size * min(done or most for done in ranks.together(f"reading {root}", work))
        if count < len(drawn[root]) - ranks.size:
            most = min(most, count)
    return {root: rows[:most] for root, rows in drawn.items()}

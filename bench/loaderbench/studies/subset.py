"""Which samples a run measures, so that it ends in good time however large the data is."""

import time
from functools import partial

import numpy as np

from loaderbench.case import Case
from loaderbench.measure import pagecache
from loaderbench.payload import Array
from loaderbench.studies.session import Data, Session

_SAMPLES_A_SECOND = 10_000  # for each rank: few loaders are faster, and theirs is only a shorter epoch
_LEAST_SAMPLES = 5_000
_WARMING_SECONDS = 4.0
_FITS_SHARE = 0.8  # of the available memory; the rest is for the workers


def cache_for(case: Case, data: Data, session: Session) -> str:
    """``auto`` is what training would see from its second epoch on."""
    if case.cache != "auto":
        return case.cache
    return "warm" if data.info.estimated_bytes < _FITS_SHARE * session.memory_available else "cold"


def draw(total: int, count: int, case: Case) -> Array:
    """``count`` rows in a seeded order, so that any prefix is a fair sample too."""
    if not case.shuffle:
        return np.arange(min(count, total))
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
            root: draw(data.info.samples, case.max_samples or data.info.samples, case)
            for root, data in datasets.items()
        }
    most = ranks.size * max(_LEAST_SAMPLES, int(_SAMPLES_A_SECOND * case.max_seconds))
    drawn = {root: draw(data.info.samples, most, case) for root, data in datasets.items()}
    for root, data in datasets.items():
        warm = any(cache_for(each, data, session) == "warm" for each in cases if each.data == root)
        seconds = max(_WARMING_SECONDS, case.max_seconds) / (1 if warm else 4)  # evicting recurs every epoch
        own = drawn[root][:most][ranks.rank :: ranks.size]
        work = partial(_affordable, session, data, own, warm, seconds)
        count = ranks.size * min(done or most for done in ranks.together(f"reading {root}", work))
        if count < len(drawn[root]) - ranks.size:
            most = min(most, count)
    return {root: rows[:most] for root, rows in drawn.items()}

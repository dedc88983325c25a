"""Samples that nothing has read, for cold figures: a server's cache cannot be emptied, but it can be avoided."""

import math
from functools import cached_property
from itertools import pairwise

import numpy as np

from loaderbench.catalog.base import Catalog
from loaderbench.columns import Array
from loaderbench.harness.case import Case
from loaderbench.harness.feeds.base import LEAST_ROUNDS
from loaderbench.harness.measure import pagecache
from loaderbench.harness.runner.history import History
from loaderbench.harness.runner.session import Session
from loaderbench.results.schema import Draw, Obstacle
from loaderbench.results.summary import COLD_BELOW

_CANDIDATES = 3  # for each sample of a draw that is matched in size
_MATCHED_UP_TO = 2000  # samples; larger draws agree to about 2% by chance
_MOST_DRAWN = 100_000  # samples for an epoch, all of which the result lists
_REFERENCE_SAMPLES = 1024  # whose sizes stand for the dataset's
_POLLED_SAMPLES = 20_000  # so many are looked up to tell how many samples are unread
_SCOUTS = 16  # samples for each rank
_LAST_DRAWS = 10  # no draw takes more than it must of what is left, beyond one part in so many


def _nearest(values: Array, targets: Array) -> Array:
    """The places of as many different ``values`` as there are sorted ``targets``, each close to its own."""
    order, steps = np.argsort(values, kind="stable"), np.arange(len(targets))
    slack = np.maximum.accumulate(values[order].searchsorted(targets) - steps)
    return np.asarray(order[slack.clip(0, len(values) - len(targets)) + steps])


class FreshSamples:
    """One dataset's never-read samples. All ranks make the same calls, and rank 0 draws for them.

    Samples are drawn in units: a shard or a recording where they share one, and otherwise one by one. The order is not
    seeded, so that a run that cannot see an earlier one's history is unlikely to meet its samples either.
    """

    def __init__(self, session: Session, case: Case, epochs: int) -> None:
        """Open the history of a case's dataset. ``epochs`` is how many draws the study expects to make."""
        self._session, self._shuffle = session, case.shuffle
        self.catalog, self._info = session.data(case)
        self.on_disk = all(session.ranks.gather(self.catalog.is_on_disk))
        self._groups = self.catalog.groups
        self._units = len(self.catalog) if self._groups is None else len(self._groups) - 1
        ranks = session.ranks
        self._history = History(self.catalog) if ranks.leads_host else None
        if len(set(ranks.hosts)) > 1:
            for marks in ranks.gather(self._history.marks if self._history else None):
                if self._history and marks is not None:
                    self._history.add(marks)
        self._is_used_up, self._epochs = False, epochs
        self._info.unread_samples, self._info.history = self.left(), str(self._history.path) if self._history else ""
        self._divide()
        self.best_rate = 0.0  # samples/s, in any epoch so far

    def left(self) -> int:
        """Return about how many samples are still unread."""
        return 0 if self._is_used_up else self._session.ranks.first("counting the unread samples", self._count_unread)

    def _divide(self) -> None:
        """Set each epoch's share. A draw takes half of that where it will do, so that the next run has some too."""
        self._share = (self.left() - _SCOUTS * self._session.ranks.size) / self._epochs

    def least(self, case: Case, workers: int | None = None) -> int:
        """The fewest samples that give an epoch of this case a steady figure, and each worker a unit of its own."""
        if case.max_samples:
            return case.max_samples
        readers = self._session.ranks.size * max((case.num_workers or 0) if workers is None else workers, 1)
        batch = float(case.batch_size)
        if case.batch_seconds and self.catalog.durations is not None:
            batch = case.batch_seconds / min(float(self.catalog.durations.array.mean()), case.crop or math.inf)
        return readers * math.ceil(max(LEAST_ROUNDS * batch, len(self.catalog) / self._units))

    def most_workers(self, case: Case) -> int:
        """The most workers a rank for which every epoch of the study can have samples of its own."""
        if case.max_samples:
            return case.max_samples // (LEAST_ROUNDS * case.batch_size * self._session.ranks.size)
        return int(self._share // self.least(case, 1))

    def obstacle(self, case: Case, workers: int | None = None) -> Obstacle | None:
        """Return why the epochs of a case cannot have never-read samples, or None if they can."""
        durations = self.catalog.durations
        needs_lengths = case.batch_seconds or (case.bucket and not (self.on_disk or self.catalog.origin))
        if case.batch_tokens or (needs_lengths and (durations is None or np.isnan(durations.array).any())):
            return "lengths"  # which are looked up by reading each file
        if not case.max_seconds and not case.max_samples:
            return "whole epochs"
        return "too few" if self._share < self.least(case, workers) else None

    def note_read(self, part: Catalog) -> None:
        if self._history:
            self._history.add(self._history.marks_of(part, np.arange(len(part))))
            if self._history.problem:
                self._session.warn(
                    f"Cannot write {self._history.path} ({self._history.problem}), so a later run may meet some of "
                    "this one's samples by chance. Set XDG_CACHE_HOME to a folder that you can write."
                )

    def note_warmed(self, part: Catalog) -> None:
        """Add ``part`` to the history, with all other samples in its files, since warming reads files whole."""
        catalog, files = self.catalog, set(part.files(np.arange(len(part))))
        if self._groups is not None:
            units = [np.arange(start, end) for start, end in pairwise(self._groups.tolist())]
            catalog = catalog.take(np.concatenate([rows for rows in units if files & {*catalog.files(rows[:1])}]))
        self.note_read(catalog)
        self._divide()

    def draw(self, wanted: float, least: int, purpose: str, multiple: int = 1) -> Array | None:
        """The sorted rows of about ``wanted`` samples, which now count as read; None if ``least`` are not left."""
        session = self._session
        count = int(min(wanted, self._share / 2, self.left() / _LAST_DRAWS, _MOST_DRAWN))
        count = max(least, count - count % multiple)
        rows = session.ranks.first("drawing never-read samples", lambda: self._pick(count))
        if len(rows) < least * 0.5 or (self._groups is None and len(rows) < least):  # shards differ in size
            self._is_used_up = True
            return None
        self.note_read(self.catalog.take(rows))
        session.result.draws.append(Draw(self._info.data, purpose, rows.tolist()))
        return rows

    @cached_property
    def scouts(self) -> tuple[Catalog, float | None]:
        """A few samples to look at in place of those that are timed, and their share in any host's page cache.

        Merely opening a file warms a server's cache of names, so the timed ones are left alone.
        """
        ranks, count = self._session.ranks, _SCOUTS * self._session.ranks.size
        rows = self.draw(count, count, "a first look")
        catalog = self.catalog.take(self.catalog.spread(count) if rows is None else rows)
        paths = catalog.files(np.arange(len(catalog))) if catalog.is_local and ranks.leads_host else []
        shares = ranks.together("looking at the page cache", lambda: pagecache.resident_share(paths))
        return catalog, max((share for share in shares if share is not None), default=None)

    @property
    def are_evicted(self) -> bool:
        """Whether the files of a draw are evicted from the page cache before their first read.

        A server's loose files are not, since evicting would open them. The scouts tell that there is no need.
        """
        return self.catalog.is_local and (self.on_disk or self.catalog.shared_files)

    def are_in_memory(self) -> bool:
        """Whether some other program has read a server's files into a page cache here, and so into the server's."""
        return not (self.on_disk or self.catalog.shared_files) and (self.scouts[1] or 0) >= COLD_BELOW

    # The methods below run on rank 0 alone.

    @cached_property
    def _polled_marks(self) -> Array:
        assert self._history
        return self._history.marks_of(self.catalog, self.catalog.spread(_POLLED_SAMPLES))

    def _count_unread(self) -> int:
        assert self._history
        return round(len(self.catalog) * float(np.mean(~self._history.has(self._polled_marks).any(axis=1))))

    @cached_property
    def _queue(self) -> Array:
        """The units that have not been looked at."""
        return np.random.default_rng().permutation(self._units) if self._shuffle else np.arange(self._units)

    def _unread_rows(self, count: int) -> Array:
        """The rows of the next unread units in the queue, until they come to ``count``."""
        assert self._history
        self._history.refresh()
        found, total = [np.empty(0, np.int64)], 0
        while total < count and len(self._queue):
            step = count - total if self._groups is None else 1
            rows, self._queue = self._queue[:step], self._queue[step:]
            if self._groups is not None:
                rows = np.arange(self._groups[rows[0]], self._groups[rows[0] + 1])
            is_read = self._history.has(self._history.marks_of(self.catalog, rows)).any(axis=1)
            if self._groups is None or not is_read.any():
                found.append(rows[~is_read])
                total += len(found[-1])
            self._session.ranks.watchdog.beat()
        return np.concatenate(found)

    def _sizes(self, rows: Array) -> Array:
        """Return the sizes of these rows, by which draws are matched.

        Asking a server for a size would warm it, so there the place in the listing stands in: neighbours mostly share a
        speaker or a source.
        """
        catalog = self.catalog
        if catalog.durations is not None and not np.isnan(catalog.durations.array[0]):
            return np.asarray(np.nan_to_num(catalog.durations.array[rows]))
        return catalog.sizes(rows) if self.on_disk or catalog.origin else rows

    @cached_property
    def _reference_sizes(self) -> Array:
        return self._sizes(self.catalog.spread(_REFERENCE_SAMPLES))

    def _pick(self, count: int) -> Array:
        is_matched = self._shuffle and self._groups is None and count <= _MATCHED_UP_TO
        rows = self._unread_rows(count * _CANDIDATES if is_matched else count)
        if is_matched and len(rows) > count:
            targets = np.quantile(self._reference_sizes, (np.arange(count) + 0.5) / count)
            chosen = _nearest(self._sizes(rows), targets)
            self._queue = np.append(self._queue, np.delete(rows, chosen))
            rows = rows[chosen]
        return np.sort(rows)

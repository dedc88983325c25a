"""A case over one of our datasets, and which samples each of its epochs reads."""

from collections.abc import Callable

import numpy as np

from loaderbench.catalog.base import Catalog
from loaderbench.columns import Array
from loaderbench.errors import Skipped
from loaderbench.harness.feeds.base import LEAST_ROUNDS
from loaderbench.harness.feeds.dataset import DatasetFeed
from loaderbench.harness.runner.first_reads import FirstReads
from loaderbench.harness.runner.mixing import mixing_of
from loaderbench.harness.runner.session import Session
from loaderbench.harness.runner.trial import Trial
from loaderbench.loading import lengths
from loaderbench.results.schema import CaseResult, Epoch
from loaderbench.results.summary import epoch_rate

_FIRST_GUESS = 1000  # samples/s on a rank, before any rate is known
_SHARE_OF_CAP = 0.8  # a draw is sized for this share of the cap, so that most epochs read all of theirs
_CONTRAST_SECONDS, _LEAST_CONTRAST_SAMPLES = 0.4, 256  # of the one epoch that shows the other way of reading


class DatasetTrial(Trial):
    """A trial whose epochs all read the same samples: the run's subset, or a copy of that."""

    feed: DatasetFeed

    def __init__(
        self,
        session: Session,
        record: CaseResult,
        feed_of: Callable[[Catalog], DatasetFeed],
        catalog: Catalog,
        first_reads: FirstReads,
    ) -> None:
        super().__init__(session, record, feed_of(catalog))
        self._feed_of, self._all_samples = feed_of, catalog
        self._first_reads, self._fresh = first_reads, first_reads.fresh[self.case.data]

    def epoch(self, number: int, progress: Callable[[float], object]) -> Epoch:
        epoch = super().epoch(number, progress)
        if number == 1 and self.record.role == "compared":
            feed = self.feed
            self.record.mixing = self.session.ranks.first(
                "judging the shuffle", lambda: mixing_of(feed.catalog, feed.order(number), self._all_samples)
            )
        return epoch

    def _use(self, rows: Array) -> None:
        """Have the next epoch read these rows of the dataset, with new workers."""
        self.close()

        def prepared() -> DatasetFeed:
            catalog = self._fresh.catalog.take(rows)
            if not self._fresh.on_disk:  # reading headers would put these files in the server's cache
                lengths.take_as_stated(catalog)
            feed = self._feed_of(catalog)
            feed.prepare()
            return feed

        self.feed = self.session.ranks.locally("preparing the next samples", prepared)

    def _use_fresh(self, wanted: float, purpose: str) -> Array | None:
        case = self.case
        name = f"{self.record.stage or self.record.role}, {case.engine}, {case.num_workers} workers, {purpose}"
        # Whole rounds: a short last one would not be timed, but be read ahead at the others' expense.
        a_round = self.session.ranks.size * max(case.num_workers or 0, 1) * case.batch_size
        if (rows := self._fresh.draw(wanted, self._fresh.least(case), name, a_round)) is not None:
            self._use(rows)
        return rows

    def _first_read(self, timed: Callable[[], Epoch]) -> Epoch:
        """Time an epoch of the samples that were drawn last."""
        is_left_alone = not self._fresh.are_evicted
        self.cache, draw = None if is_left_alone else "cold", len(self.session.result.draws) - 1
        epoch = timed()
        epoch.draw = draw
        for run in epoch.ranks if is_left_alone else ():
            run.resident_share = self._fresh.scouts[1]
        return epoch

    def contrast(self) -> None:
        """Add what a first read gives to a warm case on a server. The case cannot go on afterwards."""
        case, storage, first_reads = self.case, self.record.storage, self._first_reads
        if first_reads.is_cold(case) or not first_reads.wants_one(case):
            return
        if not storage or first_reads.obstacle(case, storage.copy):
            return
        if self._use_fresh(_LEAST_CONTRAST_SAMPLES * self.session.ranks.size, "first read") is not None:
            self.record.first_read = self._first_read(lambda: Trial.epoch(self, 1, lambda share: None))


class FreshTrial(DatasetTrial):
    """A trial whose every epoch reads samples that nothing has read before."""

    _last: tuple[int, Array] | None = None  # the number of its last epoch, and the rows that were drawn for that

    def _wanted(self, number: int) -> float:
        if not number:  # a warm-up only has to show the rate
            return 2 * self._fresh.least(self.case)
        if self.record.epochs:
            rate = epoch_rate(self.record.epochs[-1])
        else:
            rate = 2 * self._fresh.best_rate or _FIRST_GUESS * self.session.ranks.size
        return self._fresh.least(self.case) / LEAST_ROUNDS + _SHARE_OF_CAP * self.case.max_seconds * rate

    def epoch(self, number: int, progress: Callable[[float], object]) -> Epoch:
        wanted = self.case.max_samples or self._wanted(number)
        if (rows := self._use_fresh(wanted, f"epoch {number}")) is None:
            raise Skipped("No samples are left that nothing has read. Use fewer --epochs, or a larger dataset.")
        self._all_samples, self._last = self._fresh.catalog, (number, rows)
        epoch = self._first_read(lambda: DatasetTrial.epoch(self, number, progress))
        self._fresh.best_rate = max(self._fresh.best_rate, epoch_rate(epoch))
        self.close()
        return epoch

    def contrast(self) -> None:
        """Read a part of the last epoch again, past this machine's page cache."""
        if not self._last or not self.record.summary:
            return
        (number, rows), ranks = self._last, self.session.ranks
        wanted = max(2 * self._fresh.least(self.case), _CONTRAST_SECONDS * self.record.summary.samples_per_s)
        batches = self.record.epochs[-1].ranks[ranks.rank].batches
        delivered = self.feed.order(number).rows_before(batches)[: int(wanted / ranks.size)]
        self._use(np.unique(rows[np.concatenate(ranks.gather(delivered))]))
        self.cache = "cold" if self._fresh.catalog.is_local else None
        self.record.reread = Trial.epoch(self, number, lambda share: None)

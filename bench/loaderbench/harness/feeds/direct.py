"""The direct engine: a DirectLoader, built as a user would build it."""

import time
from collections.abc import Iterator
from itertools import islice

from loaderbench.harness.feeds.base import LEAST_ROUNDS
from loaderbench.harness.feeds.dataset import DatasetFeed, batching_of
from loaderbench.harness.measure.limits import WorkerSetup
from loaderbench.loading.dataset import dataset_of
from loaderbench.loading.loader import DirectLoader
from loaderbench.loading.transport.pool import Ring, round_of
from loaderbench.observer import Delivery


class DirectFeed(DatasetFeed):
    """Its workers always persist, as DirectLoader's do by default: new buffers would be faulted in on the clock."""

    loader: DirectLoader | None = None
    _ring: Ring | None = None

    def prepare(self) -> None:
        case, workers = self.job.case, self.job.case.num_workers or 0
        self.loader = DirectLoader(
            dataset_of(self.pipeline),
            batching_of(case, self.job.world_size).batch_size,
            case.shuffle,
            batch_seconds=case.batch_seconds,
            batch_tokens=case.batch_tokens,
            num_workers=workers,
            prefetch_factor=case.prefetch_factor,
            seed=case.seed,
            rank=self.job.rank,
            world_size=self.job.world_size,
            bucket=case.bucket,
            device="cuda" if case.pin_memory and case.device == "cuda" else None,
            multiprocessing_context=case.start_method,
        )
        self.setup = WorkerSetup(workers, case.prefetch_factor, "ring")
        self.round = len(round_of(self.plan.turns, max(workers, 1)))
        if len(self.loader) < LEAST_ROUNDS * self.round:  # a rough round is better than timing the start-up
            self.round = max(workers, 1)
        self.lead = self.round

    def _hold_after_lead(self, ring: Ring) -> None:
        self._ring = ring
        ring.allow(self.lead)

    def start(self, epoch: int) -> float:
        assert self.loader is not None
        began = time.perf_counter()
        self.loader.set_epoch(epoch)
        self._deliveries = self.loader.deliveries(self._hold_after_lead)
        return self._receive_lead(self._deliveries, began)

    def batches(self) -> Iterator[Delivery]:
        assert self._ring is not None
        yield from self._first_round(self._ring.allow)
        yield from islice(self._deliveries, None)  # without islice, an epoch that is cut would end the workers

    def wind_down(self) -> bool:
        if self._ring:
            self._ring.end_early()
        return True

    def workers(self) -> list[int]:
        return self._ring.pids() if self._ring else []

    def stop(self) -> None:
        self.wind_down()
        for _ in self._deliveries:
            pass
        if self._ring:
            self._ring.rest(release=self.catalog.blocks is not None)  # cached shards would cost nothing next time

    def release(self) -> None:
        if self._ring:
            self._ring.rest(release=True)

    def close(self) -> None:
        super().close()
        self._ring = None
        if self.loader is not None:
            self.loader.close()

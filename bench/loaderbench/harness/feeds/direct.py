"""The direct engine under the runner: DirectLoader's ring, over the rows that the runner chose."""

import multiprocessing
import time
from collections.abc import Iterator
from itertools import islice

from loaderbench.harness.feeds.base import Feed, Job
from loaderbench.loading.direct.ring import Ring
from loaderbench.loading.direct.worker import Maker
from loaderbench.tally import Crew, Delivery


class DirectFeed(Feed):
    """Its workers always persist, as DirectLoader's do: new buffers would be faulted in on the clock."""

    def __init__(self, job: Job) -> None:
        super().__init__(job)
        self.crew = Crew(job.case.num_workers or 0, job.case.prefetch_factor, "ring")
        self.round = self.lead = max(self.crew.workers, 1)
        self._ring: Ring | None = None

    def prepare(self) -> None:
        self._maker = Maker(self.job.dataset, 0, False, self.crew.workers)

    def start(self, epoch: int) -> float:
        job, case, (workers, prefetch, _) = self.job, self.job.case, self.crew
        batches = job.batches(epoch, self.round)
        began, first_batch = time.perf_counter(), 0.0
        if self._ring is None:
            context = multiprocessing.get_context(case.start_method)
            self._ring = Ring(self._maker, workers, prefetch, context, case.pin_memory)
        self._ring.begin(batches, hash((case.seed, epoch, job.rank)), case.shuffle and job.order.buffered)
        for delivery in islice(self._ring, self.lead):
            self.first.append(delivery)
            first_batch = first_batch or time.perf_counter() - began
        return first_batch

    def batches(self) -> Iterator[Delivery]:
        if self._ring:
            yield from self._first_round(self._ring.open_up)
            yield from islice(self._ring, None)  # a bare "yield from" would close the ring when an epoch is cut

    def wind_down(self) -> bool:
        if self._ring:
            self._ring.ask_no_more()
        return True

    def workers(self) -> list[int]:
        return self._ring.pids() if self._ring else []

    def stop(self) -> None:
        if self._ring:
            self._ring.drain(let_go=self.job.dataset.index.source.blocks is not None)  # cached shards would be free

    def release(self) -> None:
        if self._ring:
            self._ring.drain(let_go=True)

    def close(self) -> None:
        super().close()
        ring, self._ring = self._ring, None
        if ring:
            ring.close()

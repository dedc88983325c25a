"""The accelerate engine: a DataLoader under ``accelerator.prepare``, as most training scripts have it."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
from torch.utils.data import DataLoader, Dataset

from loaderbench.catalog.base import Catalog
from loaderbench.errors import Skipped, WorkerError
from loaderbench.harness.feeds.base import Job
from loaderbench.harness.feeds.dataloaders import as_it_is, checked, delivered, worker_options
from loaderbench.harness.feeds.dataset import DatasetFeed, SampleSource
from loaderbench.harness.feeds.iterable import IterableFeed
from loaderbench.loading.dataset import BatchSampler
from loaderbench.tally import Delivery


class _Batches(Dataset[Any]):
    def __init__(self, source: SampleSource) -> None:
        self._source = source

    def __getitems__(self, rows: list[int]) -> Delivery | WorkerError:
        return delivered(self._source, rows)


class PreparedFeed(IterableFeed, DatasetFeed):
    """accelerate evens out the ranks by repeating samples. Those are counted apart, and not as throughput."""

    rounds_ahead = 1

    def __init__(self, job: Job, catalog: Catalog) -> None:
        if catalog.streamed:
            raise Skipped("accelerator.prepare would have rank 0 read a stream for all. Use --engine torch or direct.")
        super().__init__(job, catalog)
        # Every rank has the batches of all ranks, and accelerate picks its own.
        workers = job.world_size * max(job.case.num_workers or 0, 1)
        self._sampler = BatchSampler(replace(self.plan, world_size=1), workers)
        self.assigned = sum(map(self._fresh, range(-(-len(self._sampler) // job.world_size))))
        self.has_own_files = False

    def _fresh(self, number: int) -> int:
        """The samples of this rank's batch ``number`` that no other batch has."""
        size = self.job.case.batch_size
        start = (number * self.job.world_size + self.job.rank) * size
        return min(max(len(self.catalog) - start, 0), size)

    def build(self) -> Any:
        from accelerate import Accelerator, DataLoaderConfiguration

        case = self.job.case
        torch.multiprocessing.set_sharing_strategy(case.sharing_strategy)
        loader: DataLoader[Any] = DataLoader(
            _Batches(self.source),
            batch_sampler=self._sampler,
            collate_fn=as_it_is,
            pin_memory=case.pin_memory,
            **worker_options(case),
        )
        copying = DataLoaderConfiguration(non_blocking=case.non_blocking)
        return Accelerator(cpu=case.device == "cpu", dataloader_config=copying).prepare(loader)

    def start(self, epoch: int) -> float:
        self._sampler.set_epoch(epoch)
        return super().start(epoch)

    def batches(self) -> Iterator[Delivery]:
        for number, outcome in enumerate(map(checked, super().batches())):
            tally = outcome.tally
            tally.repeated = max(0, tally.samples - self._fresh(number))
            if tally.repeated:
                share = 1 - tally.repeated / tally.samples
                tally.bytes_read, tally.bytes_used = round(tally.bytes_read * share), round(tally.bytes_used * share)
                tally.audio_seconds *= share
                tally.samples -= tally.repeated
            yield outcome

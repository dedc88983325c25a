"""The accelerate engine: a DataLoader under ``accelerator.prepare``, as most training scripts have it."""

from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from itertools import chain, repeat
from typing import Any

import torch
from torch.utils.data import DataLoader, Dataset

from loaderbench.catalog.base import Catalog
from loaderbench.errors import Skipped, WorkerError
from loaderbench.harness.feeds.base import Job
from loaderbench.harness.feeds.dataloaders import as_it_is, checked, delivered, worker_options
from loaderbench.harness.feeds.dataset import DatasetFeed, SampleSource
from loaderbench.harness.feeds.iterable import IterableFeed
from loaderbench.loading.order.batch_sampler import PlanSampler
from loaderbench.loading.order.batches import Batches
from loaderbench.observer import Delivery


class _PreparedBatches(Dataset[Any]):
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
        self.has_own_files = False

    @cached_property
    def _sampler(self) -> PlanSampler:
        """Every rank has the batches of all ranks, and accelerate picks its own."""
        workers = self.job.world_size * max(self.job.case.num_workers or 0, 1)
        return PlanSampler(replace(self.plan, world_size=1), workers)

    def _fresh(self, epoch: int) -> list[int]:
        """For each of this rank's batches, the samples that no other batch has."""
        return self.order(epoch).sizes.tolist()  # type: ignore[no-any-return]

    def order(self, epoch: int) -> Batches:
        return self._sampler.batches(epoch)[self.job.rank :: self.job.world_size]

    def assigned(self, epoch: int) -> int:
        return sum(self._fresh(epoch))

    def build(self) -> Any:
        from accelerate import Accelerator, DataLoaderConfiguration

        case = self.job.case
        torch.multiprocessing.set_sharing_strategy(case.sharing_strategy)
        loader: DataLoader[Any] = DataLoader(
            _PreparedBatches(self.source),
            batch_sampler=self._sampler,
            collate_fn=as_it_is,
            pin_memory=case.pin_memory,
            **worker_options(case),
        )
        copying = DataLoaderConfiguration(non_blocking=case.non_blocking)
        return Accelerator(cpu=case.device == "cpu", dataloader_config=copying).prepare(loader)

    def start(self, epoch: int) -> float:
        self._sampler.set_epoch(epoch)
        self._fresh_samples = self._fresh(epoch)
        return super().start(epoch)

    def batches(self) -> Iterator[Delivery]:
        for outcome, fresh in zip(map(checked, super().batches()), chain(self._fresh_samples, repeat(0)), strict=False):
            tally = outcome.tally
            tally.repeated = max(0, tally.samples - fresh)
            if tally.repeated:
                share = 1 - tally.repeated / tally.samples
                tally.bytes_read, tally.bytes_used = round(tally.bytes_read * share), round(tally.bytes_used * share)
                tally.audio_seconds *= share
                tally.samples -= tally.repeated
            yield outcome

"""The accelerate engine: a DataLoader under ``accelerator.prepare``, as most training scripts have it."""

from collections.abc import Iterator
from itertools import chain
from typing import Any

import torch
from torch.utils.data import DataLoader, Dataset

from loaderbench.errors import Skipped, WorkerError
from loaderbench.harness.feeds.base import Job
from loaderbench.harness.feeds.dataloaders import as_it_is, checked, delivered, worker_options
from loaderbench.harness.feeds.foreign import ForeignFeed
from loaderbench.loading.dataset import GenericDataset
from loaderbench.tally import Delivery


class _Batches(Dataset[Any]):
    def __init__(self, dataset: GenericDataset) -> None:
        self._dataset = dataset

    def __getitems__(self, rows: list[int]) -> Delivery | WorkerError:
        return delivered(self._dataset.load, rows)


class _Sampler:
    """The batches of all ranks, the same on each. accelerate picks this rank's."""

    drop_last = False

    def __init__(self, job: Job) -> None:
        self._job, self.batch_size, self.epoch = job, job.case.batch_size, 0

    def __len__(self) -> int:
        return -(-len(self._job.all_rows) // self.batch_size)

    def __iter__(self) -> Iterator[list[int]]:
        job, case = self._job, self._job.case
        rows = job.order.shuffled(job.all_rows, case.seed, self.epoch, 0) if case.shuffle else job.all_rows
        seed = hash((case.seed, self.epoch)) if case.shuffle else None
        lanes = job.world_size * max(case.num_workers or 0, 1)
        return (batch.tolist() for batch in job.order.batches(rows, self.batch_size, lanes, seed))


class PreparedFeed(ForeignFeed):
    """accelerate evens out the ranks by repeating samples. Those are counted apart, and not as throughput."""

    rounds_ahead = 1

    def __init__(self, job: Job) -> None:
        if job.order.streamed:
            raise Skipped("accelerator.prepare would have rank 0 read a stream for all. Use --engine torch or direct.")
        super().__init__(job, self._prepared)
        self._sampler = _Sampler(job)
        self.assigned = sum(map(self._fresh, range(-(-len(self._sampler) // job.world_size))))

    def _fresh(self, number: int) -> int:
        """The samples of this rank's batch ``number`` that no other batch has."""
        size = self.job.case.batch_size
        start = (number * self.job.world_size + self.job.rank) * size
        return min(max(len(self.job.all_rows) - start, 0), size)

    def _prepared(self) -> Any:
        from accelerate import Accelerator

        case = self.job.case
        torch.multiprocessing.set_sharing_strategy(case.sharing_strategy)
        loader: DataLoader[Any] = DataLoader(
            _Batches(self.job.dataset),
            batch_sampler=self._sampler,
            collate_fn=as_it_is,
            pin_memory=case.pin_memory,
            **worker_options(case),
        )
        return Accelerator(cpu=case.device == "cpu").prepare(loader)

    def start(self, epoch: int) -> float:
        self._sampler.epoch = epoch
        return super().start(epoch)

    def batches(self) -> Iterator[Delivery]:
        for number, outcome in enumerate(map(checked, chain(self._hand_over_first(), self._iterator))):
            tally = outcome.tally
            tally.repeated = max(0, tally.samples - self._fresh(number))
            if tally.repeated:
                share = 1 - tally.repeated / tally.samples
                tally.bytes_read, tally.bytes_used = round(tally.bytes_read * share), round(tally.bytes_used * share)
                tally.audio_seconds *= share
                tally.samples -= tally.repeated
            yield outcome

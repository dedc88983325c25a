"""Grain: a MapDataset whose items are whole batches of the loose files, read by its threads."""

from collections.abc import Iterator
from typing import Any

import grain

from loaderbench.harness.case import Case
from loaderbench.peers import common


def build(case: Case, rank: int, world_size: int) -> common.EpochIterable:
    records, threads = common.records(case), case.num_workers or 0

    def batches(epoch: int) -> Iterator[Any]:
        dataset = grain.MapDataset.source(common.share(records, case, epoch, rank, world_size))
        dataset = dataset.batch(case.batch_size, batch_fn=lambda batch: common.load_batch(batch, case.sample_rate))
        yield from dataset.to_iter_dataset(grain.ReadOptions(threads, threads * case.prefetch_factor))

    return common.EpochIterable(batches)

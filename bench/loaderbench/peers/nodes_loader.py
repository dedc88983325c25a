"""torchdata.nodes: a Batcher and a ParallelMapper of threads over the loose files."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torchdata.nodes as tn

from loaderbench.harness.case import Case
from loaderbench.peers import common


def build(case: Case, rank: int, world_size: int) -> common.EpochIterable:
    records, threads = common.records(case), case.num_workers or 0

    load = partial(common.load_batch, rate=case.sample_rate)

    def batches(epoch: int) -> Iterator[Any]:
        node = tn.IterableWrapper(common.share(records, case, epoch, rank, world_size))
        node = tn.Batcher(node, case.batch_size, drop_last=False)
        yield from tn.Loader(tn.ParallelMapper(node, load, num_workers=threads, method="thread"))

    return common.EpochIterable(batches)

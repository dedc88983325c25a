"""Loaders that mark the machine's limits, and the direct engine's work done in threads. For ``--loader``."""

import os
import queue
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import cycle
from typing import Any

import numpy as np

from loaderbench import GenericDataset, autocollate
from loaderbench.harness.case import Case
from loaderbench.harness.peers.common import Epochs, records, share
from loaderbench.loading.batches import Batches
from loaderbench.loading.direct.builder import BatchBuilder, Collation, Task
from loaderbench.loading.direct.slot import Slot
from loaderbench.loading.source import Source


def _in_threads(case: Case, rank: int, world_size: int, items: list[Any], work: Callable[[list[Any]], Any]) -> Epochs:
    threads = max(case.num_workers or 0, 1)

    def batches(epoch: int) -> Iterator[Any]:
        mine = share(items, case, epoch, rank, world_size)
        with ThreadPoolExecutor(threads) as pool:
            waiting: deque[Future[Any]] = deque()
            for start in range(0, len(mine), case.batch_size):
                waiting.append(pool.submit(work, mine[start : start + case.batch_size]))
                if len(waiting) >= threads * case.prefetch_factor:
                    yield waiting.popleft().result()
            yield from (future.result() for future in waiting)

    return Epochs(batches)


def read(case: Case, rank: int, world_size: int) -> Epochs:
    def work(batch: list[dict[str, str]]) -> Any:
        for path in (path for record in batch for name, path in record.items() if name != "key"):
            descriptor = os.open(path, os.O_RDONLY)
            os.read(descriptor, os.fstat(descriptor).st_size)
            os.close(descriptor)
        return {"key": [record["key"] for record in batch]}

    return _in_threads(case, rank, world_size, records(case), work)


def copy(case: Case, rank: int, world_size: int) -> Epochs:
    """As many bytes as our padded batches hold, from one place in memory to another."""
    dataset = GenericDataset(case.data, case.annotations, sample_rate=case.sample_rate)
    rows = np.random.default_rng(0).permutation(len(dataset))[: 24 * case.batch_size].reshape(24, -1)
    made = [autocollate([dataset[row] for row in batch]) for batch in rows]
    sources = [np.ones(sum(batch[name].nbytes for name in case.annotations), np.uint8) for batch in made]
    target = np.ones(max(map(len, sources)), np.uint8)

    def batches(epoch: int) -> Iterator[Any]:
        for _, source in zip(range(len(dataset) // world_size // case.batch_size), cycle(sources), strict=False):
            target[: len(source)] = source
            yield {"key": [""] * case.batch_size}

    return Epochs(batches)


def direct_in_threads(case: Case, rank: int, world_size: int) -> Epochs:
    dataset = GenericDataset(case.data, case.annotations, sample_rate=case.sample_rate)
    slots: queue.SimpleQueue[Slot] = queue.SimpleQueue()
    for _ in range(max(case.num_workers or 0, 1) * case.prefetch_factor + 2):
        slots.put(Slot())

    def work(rows: list[int]) -> Any:
        builder, slot = BatchBuilder(dataset, Source.of(dataset), Collation(), 0), slots.get()
        builder.begin(Task({0: Batches.cut(np.array(rows), starts=np.array([0]))}))
        filled = builder.build(0, slot)
        slots.put(slot)  # behind all that can be in use
        return slot.open(filled.description, filled.used, lend=True, pin_for=None, convert=None)

    return _in_threads(case, rank, world_size, list(range(len(dataset))), work)

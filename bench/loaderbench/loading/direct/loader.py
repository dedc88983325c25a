"""DirectLoader: a drop-in for ``DataLoader(GenericDataset, collate_fn=autocollate)``."""

import copy
import multiprocessing
import os
import weakref
from collections.abc import Iterator, Mapping
from typing import Any, Self

import numpy as np
import torch

from loaderbench.loading.collate import autocollate
from loaderbench.loading.dataset import GenericDataset
from loaderbench.loading.direct.ring import Ring
from loaderbench.loading.direct.worker import Maker, is_plain
from loaderbench.loading.plan import Order, this_rank
from loaderbench.system import machine
from loaderbench.tally import Array


def _close_all(rings: list[Ring]) -> None:
    while rings:
        rings.pop().close()


class DirectLoader:
    """The batches that ``autocollate`` makes, written by workers straight into reused buffers.

    A batch stays valid for as long as you hold it or any view of it. Workers stay between epochs, and end
    on ``close()``, when the loader is collected, or when an epoch is left early.

    Args:
        dataset: A GenericDataset. Any other map-style dataset works too, without the single-pass decoding.
        shuffle: A new order each epoch, which depends only on ``seed`` and the epoch.
        num_workers: By default, this rank's share of the CPUs. With 0, batches are made when asked for.
        rank, world_size: The share to deliver; by default that of torch.distributed. Each sample is in one.
        equal_steps: Give all ranks the same number of batches, as DDP needs. A rank that is one short splits
            a batch, or repeats a sample if it cannot; with ``drop_last`` the others drop one.
        bucket: Put samples of similar length together, which saves padding.
        pin_memory: By default, where there is a GPU.
        timeout: Raise TimeoutError after this many seconds without a batch; 0 waits on.
        pad_value, left: As for ``autocollate``.
    """

    def __init__(
        self,
        dataset: Any,
        batch_size: int = 1,
        shuffle: bool = False,
        *,
        num_workers: int | None = None,
        prefetch_factor: int | None = 2,
        drop_last: bool = False,
        seed: int = 0,
        rank: int | None = None,
        world_size: int | None = None,
        equal_steps: bool = False,
        bucket: bool = False,
        pin_memory: bool | None = None,
        persistent_workers: bool = True,
        multiprocessing_context: Any = None,
        timeout: float = 0,
        pad_value: float | Mapping[str, float] = 0,
        left: bool = False,
        collate_fn: Any = autocollate,
    ) -> None:
        self.rank, self.world_size = (
            ours if given is None else given for given, ours in zip((rank, world_size), this_rank(), strict=True)
        )
        if num_workers is None:
            num_workers = machine.default_workers(
                "direct", machine.usable_cpus() / int(os.environ.get("LOCAL_WORLD_SIZE", 1))
            )
        self.dataset, self.batch_size, self.shuffle, self.num_workers = dataset, batch_size, shuffle, num_workers
        self.prefetch_factor = 2 if prefetch_factor is None else prefetch_factor
        self.drop_last, self.seed, self.equal_steps = drop_last, seed, equal_steps
        self.persistent_workers, self.timeout = persistent_workers, timeout
        self.pin_memory = pin_memory is not False and torch.cuda.is_available()
        if min(batch_size, self.prefetch_factor) < 1 or min(num_workers, seed) < 0:
            raise ValueError("batch_size and prefetch_factor must be 1 or more, and num_workers and seed 0 or more")
        if not 0 <= self.rank < self.world_size:
            raise ValueError(f"rank {self.rank} is not one of world_size={self.world_size}")
        if collate_fn is not autocollate:
            raise ValueError("DirectLoader collates as autocollate does. Pass pad_value= and left=, not collate_fn=.")
        ours = is_plain(dataset)
        if bucket and not ours:
            raise ValueError("bucket=True needs a GenericDataset, whose files tell the lengths.")
        self._order = Order.of(dataset.index.source, bucket=bucket) if ours else Order()
        self._samples = len(dataset.keys if ours else dataset)
        self._maker = Maker(dataset, pad_value, left, num_workers)
        is_name = isinstance(multiprocessing_context, str | None)
        self._context = multiprocessing.get_context(multiprocessing_context) if is_name else multiprocessing_context
        self.epoch, self._counts_epochs = 0, True
        self._idle: list[Ring] = []
        self._busy: list[Ring] = []
        for rings in (self._idle, self._busy):
            weakref.finalize(self, _close_all, rings)

    def set_epoch(self, epoch: int) -> None:
        """Until this is first called, each pass counts as the next epoch."""
        self.epoch, self._counts_epochs = epoch, False

    def _steps(self, rank: int) -> int:
        samples = len(range(rank, self._samples, self.world_size))
        return samples // self.batch_size if self.drop_last else -(-samples // self.batch_size)

    def __len__(self) -> int:
        return self._steps((self.world_size - 1) * self.drop_last if self.equal_steps else self.rank)

    def _batches(self) -> list[Array]:
        order, rows = self._order, np.arange(self._samples)
        if self.shuffle:
            rows = order.shuffled(rows, self.seed, self.epoch)
        share = order.share(rows, self.rank, self.world_size)[: len(self) * self.batch_size]
        # Unshuffled, the batches must come in the dataset's order, whatever that costs a store of shards.
        lanes = max(self.num_workers, 1) if self.shuffle else 1
        batches = order.batches(share, self.batch_size, lanes, hash((self.seed, self.epoch)) if self.shuffle else None)
        if len(batches) < len(self):
            batches[-1:] = (
                np.array_split(batches[-1], 2) if batches and self.batch_size > 1 else [*batches[-1:], rows[:1]]
            )
        return batches

    def __iter__(self) -> Iterator[Any]:
        batches, seed = self._batches(), hash((self.seed, self.epoch, self.rank))
        self.epoch += self._counts_epochs
        return self._run(batches, seed)

    def _run(self, batches: list[Array], seed: int) -> Iterator[Any]:
        if self._idle:
            ring = self._idle.pop()
        else:
            maker = copy.copy(self._maker)
            ring = Ring(maker, self.num_workers, self.prefetch_factor, self._context, self.pin_memory, self.timeout)
        self._busy.append(ring)
        finished = False
        try:
            ring.begin(batches, seed, self.shuffle and self._order.buffered)
            ring.open_up()
            for _ in batches:
                yield self._unwrap(ring)
            finished = True
        finally:
            if ring in self._busy:
                self._busy.remove(ring)
            if finished and self.persistent_workers and not self._idle:
                self._idle.append(ring)
            else:
                ring.close()

    def _unwrap(self, ring: Ring) -> Any:
        if ring not in self._busy:
            raise RuntimeError("The loader was closed during this epoch.")
        batch, tally = next(ring)
        if isinstance(self.dataset, GenericDataset):
            self.dataset._warn(tally)
        return batch

    def close(self) -> None:
        """End the workers. The next epoch starts new ones."""
        _close_all(self._idle)
        _close_all(self._busy)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

"""Which rank reads which samples, and in what order."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch.distributed as dist
from torch.utils.data import Sampler

from loaderbench.catalog.base import Source, Stream
from loaderbench.tally import Array

_BATCHES_A_POOL = 50  # sorted together: the padding falls to about 2%


def this_rank() -> tuple[int, int]:
    """The rank and the world size."""
    return (dist.get_rank(), dist.get_world_size()) if dist.is_available() and dist.is_initialized() else (0, 1)


class Lengths:
    """Samples' lengths, as far as their files' sizes tell. Each file is looked at once."""

    def __init__(self, source: Source) -> None:
        self._source, self._known = source, np.full(len(source.keys), -1)

    def of(self, rows: Array) -> Array:
        if len(unknown := rows[self._known[rows] < 0]):
            self._known[unknown] = self._source.sizes(unknown)
        return self._known.take(rows)

    def bucketed(self, rows: Array, size: int, seed: int | None) -> Array:
        """Sort within pools, so that a sample still meets other neighbours each epoch. A short batch stays last."""
        whole, pool = len(rows) - len(rows) % size, size * _BATCHES_A_POOL
        batches = rows[np.lexsort((self.of(rows[:whole]), np.arange(whole) // pool))].reshape(-1, size)
        if seed is not None:
            draws = np.random.default_rng(seed % 2**63).random(len(batches))
            batches = batches[np.lexsort((draws, np.arange(len(batches)) // _BATCHES_A_POOL))]
        return np.concatenate([batches.ravel(), rows[whole:]])

    def saving(self, rows: Array, size: int) -> float:
        """The share by which bucketing shrinks the padded batches of ``rows``."""
        starts = np.arange(0, len(rows), size)
        plain, bucketed = (
            int(np.maximum.reduceat(self.of(order), starts) @ np.diff(starts, append=len(rows)))
            for order in (rows, self.bucketed(rows, size, None))
        )
        return 1 - bucketed / plain if plain else 0.0


@dataclass(frozen=True)
class Order:
    """A global shuffle would fetch a whole block for each sample, so blocks are kept together."""

    blocks: Array | None = None
    streamed: bool = False
    lengths: Lengths | None = None  # to make batches of similar length by

    @classmethod
    def of(cls, source: Source, local: bool = True, bucket: bool = False) -> "Order":
        streamed = isinstance(source, Stream)
        return cls(source.blocks if local or streamed else None, streamed, Lengths(source) if bucket else None)

    @property
    def buffered(self) -> bool:
        """A shuffle buffer would undo the buckets, so a bucketed stream seeks to each sample instead."""
        return self.streamed and self.lengths is None

    @property
    def kind(self) -> str:
        return "shards + buffer" if self.buffered else "global" if self.blocks is None else "shard-local"

    def share(self, rows: Array, part: int, parts: int) -> Array:
        """One of ``parts`` shares that differ by at most one sample."""
        return rows[part::parts] if self.blocks is None else np.array_split(rows, parts)[part]

    def shuffled(self, rows: Array, *seed: int) -> Array:
        """A stream keeps its order within a block; its shuffle buffer does the rest."""
        random = np.random.default_rng(seed)
        if self.blocks is None:
            return random.permutation(rows)
        rows = np.sort(rows) if self.buffered else random.permutation(rows)
        places = random.permutation(len(self.blocks))[np.searchsorted(self.blocks, rows, "right") - 1]
        return np.take(rows, np.argsort(places, kind="stable"))

    def batches(self, rows: Array, size: int, lanes: int = 1, seed: int | None = None) -> list[Array]:
        """Batch i goes to worker i % ``lanes``, and each worker gets one stretch of the blocks.

        ``seed`` shuffles the buckets, which would otherwise run from short to long.
        """
        if self.lengths:
            rows = self.lengths.bucketed(rows, size, seed)
        batches = [rows[start : start + size] for start in range(0, len(rows), size)]
        if self.blocks is None or lanes <= 1:
            return batches
        whole = len(rows) // size  # a short batch stays last
        slots = np.argsort(np.arange(whole) % lanes, kind="stable")
        return [batches[at] for at in np.argsort(slots)] + batches[whole:]


class BatchSampler(Sampler[list[int]]):
    """The batches of the whole dataset, in an order that suits its storage."""

    def __init__(self, order: Order, samples: int, batch_size: int, num_workers: int, seed: int) -> None:
        self._order, self._samples, self._lanes, self._seed = order, samples, num_workers, seed
        self.batch_size, self.drop_last, self.epoch = batch_size, False, 0

    def set_epoch(self, epoch: int) -> None:
        self.epoch = epoch

    def __len__(self) -> int:
        return -(-self._samples // self.batch_size)

    def __iter__(self) -> Iterator[list[int]]:
        rows = self._order.shuffled(np.arange(self._samples), self._seed, self.epoch)
        return (
            batch.tolist()
            for batch in self._order.batches(rows, self.batch_size, self._lanes, hash((self._seed, self.epoch)))
        )

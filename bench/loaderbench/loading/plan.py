"""Which samples form which batch, on which rank and in what order. Nothing else shuffles or shards.

An epoch is shuffled, then shared out among the ranks, then cut into batches. The number of workers plays no part.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import NamedTuple, Self

import numpy as np

from loaderbench.columns import Array
from loaderbench.columns.buffer import Buffer
from loaderbench.columns.ragged import Ragged

_BATCHES_A_POOL = 50  # sorted by length together: the padding falls to about 2%
_MOST_LANES = 8  # DirectLoader's most workers by default; each lane keeps a shard in memory
_BLOCKS_A_LANE = 4  # at least: a block in which two lanes meet is read by both
_BUFFERED_SHARE = 1 / 16  # of a lane, at most: a larger buffer would do much of the reading before the first batch
_ROWS_MOVED_AT_ONCE = 2**16  # bounds the memory that ``_move_a_little`` takes


class Cursor(NamedTuple):
    """A place in training: an epoch, and the number of its batches that each rank has had."""

    epoch: int
    step: int = 0


class Batches(Ragged[Array]):
    """The rows of each batch, in two flat arrays. Batches may differ in size."""

    # Batch i belongs to lane i % lanes. A lane works through its own stretch of the blocks, so whoever makes the
    # batches of a lane needs no other lane's blocks.
    lanes = 1

    @classmethod
    def cut(cls, rows: Array, starts: Array) -> Self:
        batches = cls(rows.dtype)
        batches._values, batches._offsets = Buffer(rows), Buffer(np.append(starts, len(rows)))
        return batches

    @property
    def rows(self) -> Array:
        return self._values.array

    @property
    def sizes(self) -> Array:
        return np.diff(self._offsets.array)

    def append(self, value: Array) -> None:
        self._push(value)

    def _item(self, row: int) -> Array:
        return self._span(row)


class Lengths:
    """A stand-in for each sample's length, looked up once, when it is first needed."""

    def __init__(self, look_up: Callable[[Array], Array], samples: int) -> None:
        self._look_up, self._known = look_up, np.full(samples, -1)

    def of(self, rows: Array) -> Array:
        if len(unknown := rows[self._known[rows] < 0]):
            self._known[unknown] = self._look_up(unknown)
        return self._known.take(rows)


def _move_a_little(rows: Array, distance: int, random: np.random.Generator) -> None:
    """Shuffle in place so that no row moves by ``distance`` or more, as a shuffle buffer of that size does."""
    for start in range(0, len(rows), _ROWS_MOVED_AT_ONCE):
        part = rows[start : start + _ROWS_MOVED_AT_ONCE]
        part[:] = part[np.argsort(np.arange(len(part)) + random.uniform(0, distance, len(part)))]


@dataclass(frozen=True, kw_only=True)
class Plan:
    """The same plan gives the same batches, in any process and at any time."""

    samples: int
    batch_size: int = 1
    shuffle: bool = False
    seed: int = 0
    world_size: int = 1
    drop_last: bool = False
    equal_steps: bool = False
    lengths: Lengths | None = None  # to make batches of similar length by
    # A global shuffle would fetch a whole block for each sample, so the samples of each of these stay together.
    blocks: Array | None = None  # the first row of each block, and then the end
    buffer: int = 0  # for blocks that are read from front to back: the samples that a reader may hold back

    def steps(self, rank: int = 0) -> int:
        """The batches that a rank gets in an epoch."""
        if self.equal_steps:  # the first ranks have a sample more than the last
            rank = self.world_size - 1 if self.drop_last else 0
        samples = len(range(rank, self.samples, self.world_size))
        return samples // self.batch_size if self.drop_last else -(-samples // self.batch_size)

    @property
    def lanes(self) -> int:
        """How many stretches of the blocks a rank reads side by side, so that its workers can share them out."""
        if self.blocks is None or not self.shuffle:
            return 1
        blocks = np.count_nonzero(np.diff(self.blocks)) / self.world_size
        lanes = _MOST_LANES
        while lanes > 1 and blocks < lanes * _BLOCKS_A_LANE:
            lanes //= 2
        return lanes

    def batches(self, cursor: Cursor, rank: int = 0, lanes: int | None = None) -> Batches:
        """A rank's batches from the cursor to the end of its epoch.

        ``lanes`` is for a torch DataLoader, which cannot be told which worker is to make which batch: it gives
        batch i to worker i % workers. With a lane for each worker, it gets the same batches in another order.
        """
        random = np.random.default_rng(np.random.SeedSequence([self.seed, cursor.epoch]))
        everything = self._order(random)
        rows = self._share(everything, rank)
        rows = rows[: self.steps(rank) * self.batch_size]
        if self.shuffle and self.buffer:
            self._mix_through_buffer(rows, random)
        if self.lengths:
            self._bucket(rows, self.lengths.of(rows), random)
        batches = self._cut(rows, self.steps(rank), spare=everything[:1])
        if self.blocks is not None:
            batches = self._interleave(batches, lanes or self.lanes)
        return batches[cursor.step :] if cursor.step else batches

    def rows(self, epoch: int, rank: int = 0) -> Array:
        """A rank's samples in order, for whoever does not batch them by this plan."""
        unbatched = replace(self, drop_last=False, equal_steps=False, lengths=None)
        return unbatched.batches(Cursor(epoch), rank, lanes=1).rows

    def draw(self, count: int) -> Array:
        """Up to ``count`` samples, in such an order that the first few are a fair sample too. Blocks come whole."""
        count, random = min(count, self.samples), np.random.default_rng(self.seed)
        if not self.shuffle:
            return np.arange(count)
        if self.blocks is None:
            return random.choice(self.samples, count, replace=False)
        blocks = random.permutation(list(pairwise(self.blocks.tolist())))
        return np.concatenate([np.arange(start, end) for start, end in blocks])[:count]

    def _order(self, random: np.random.Generator) -> Array:
        """All samples, in this epoch's order."""
        rows = np.arange(self.samples, dtype=np.int32 if self.samples < 2**31 else np.int64)
        if not self.shuffle:
            return rows
        if self.blocks is None:
            random.shuffle(rows)
            return rows
        blocks = [rows[start:end] for start, end in pairwise(self.blocks.tolist())]
        if not self.buffer:
            for block in blocks:
                random.shuffle(block)
        return np.concatenate([blocks[number] for number in random.permutation(len(blocks))])

    def _share(self, rows: Array, rank: int) -> Array:
        """The ranks' shares differ by one sample at most. Where there are blocks, each gets one stretch of them."""
        if self.blocks is None:
            return np.ascontiguousarray(rows[rank :: self.world_size])
        return np.array_split(rows, self.world_size)[rank]

    def _mix_through_buffer(self, rows: Array, random: np.random.Generator) -> None:
        """In place, and within each lane: a sample that moved to another would have both read its neighbours."""
        lanes, whole = self.lanes, len(rows) // self.batch_size
        ends = np.cumsum([len(range(lane, whole, lanes)) * self.batch_size for lane in range(lanes)])
        for stretch in np.split(rows, ends[:-1]):
            _move_a_little(stretch, min(self.buffer, max(2, int(_BUFFERED_SHARE * len(stretch)))), random)

    def _bucket(self, rows: Array, lengths: Array, random: np.random.Generator) -> None:
        """Sort in place within pools, so that a sample still meets other neighbours each epoch."""
        whole, pool = len(rows) - len(rows) % self.batch_size, self.batch_size * _BATCHES_A_POOL
        for start in range(0, whole, pool):  # a short batch stays last
            part = slice(start, min(start + pool, whole))
            batches = rows[part][np.argsort(lengths[part], kind="stable")].reshape(-1, self.batch_size)
            if self.shuffle:  # or each pool would run from short to long
                batches = random.permutation(batches)
            rows[part] = batches.ravel()

    def _cut(self, rows: Array, steps: int, spare: Array) -> Batches:
        """A rank that is one step short splits its last batch, or else repeats the ``spare`` sample."""
        starts = np.arange(0, len(rows), self.batch_size)
        if len(starts) == steps:
            return Batches.cut(rows, starts)
        if len(rows) and self.batch_size > 1:
            return Batches.cut(rows, np.append(starts, len(rows) - self.batch_size // 2))
        return Batches.cut(np.append(rows, spare), np.append(starts, len(rows)))

    def _interleave(self, batches: Batches, lanes: int) -> Batches:
        """Give each lane one stretch of the batches, and let the lanes take turns. A short batch stays last."""
        if lanes == 1:
            return batches
        whole = np.count_nonzero(batches.sizes == self.batch_size)
        turns = np.concatenate([np.arange(lane, whole, lanes) for lane in range(lanes)])
        order = np.arange(len(batches))
        order[turns] = np.arange(whole)
        interleaved = batches.take(order)
        interleaved.lanes = lanes
        return interleaved

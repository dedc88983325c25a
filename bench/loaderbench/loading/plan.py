"""Which samples form which batch, on which rank and in what order. Nothing else shuffles or shards.

An epoch is shuffled, then shared out among the ranks, then cut into batches. The number of workers plays no part,
except under a torch DataLoader, which decides for itself which worker does what: see ``batches`` and ``rows``.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import NamedTuple, Self

import numpy as np

from loaderbench.columns import Array
from loaderbench.columns.buffer import Buffer
from loaderbench.columns.ragged import Ragged

_BATCHES_A_POOL = 50  # sorted by length together: the padding falls to about 2%
# Where samples come in blocks, a rank's are divided into eight consecutive stretches, the lanes, which take turns.
# That lets up to eight workers each keep to their own blocks. In this order, the first and the second half of the
# lanes alternate, and so do their quarters, which spreads the turns evenly among two workers or four.
_TURNS = (0, 4, 2, 6, 1, 5, 3, 7)
_BUFFERED_SHARE = 0.5  # of a lane, at most: a larger buffer would do nearly all the reading before the first batch
_ROWS_MIXED_AT_ONCE = 2**16  # bounds the memory that ``_through_buffer`` takes


class Cursor(NamedTuple):
    """A place in training: an epoch, and the number of its batches that each rank has had."""

    epoch: int
    step: int = 0


class Batches(Ragged[Array]):
    """The rows of each batch, in two flat arrays. Batches may differ in size."""

    turns: tuple[int, ...] = (0,)  # the lanes of the first batches, which then repeat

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


def _through_buffer(rows: Array, size: int, random: np.random.Generator) -> None:
    """Shuffle in place as a buffer does: it fills with ``size`` rows, and then lets out a random one for each new one.

    So each row leaves after an exponential wait, which starts when it has arrived and the buffer is full.
    """
    for start in range(0, len(rows), _ROWS_MIXED_AT_ONCE):
        part = rows[start : start + _ROWS_MIXED_AT_ONCE]
        leaves = np.maximum(np.arange(len(part)), size) + random.exponential(size, len(part))
        part[:] = part[np.argsort(leaves)]


def _places(batches: int, turns: tuple[int, ...]) -> list[Array]:
    """For each lane in order, the places in the epoch that its batches take."""
    return [np.arange(turns.index(lane), batches, len(turns)) for lane in range(len(turns))]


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

    def __post_init__(self) -> None:
        if self.batch_size < 1:
            raise ValueError(f"batch_size must be 1 or more, not {self.batch_size}")

    def steps(self, rank: int = 0) -> int:
        """The batches that a rank gets in an epoch."""
        if self.equal_steps:  # the first ranks have a sample more than the last
            rank = self.world_size - 1 if self.drop_last else 0
        samples = len(range(rank, self.samples, self.world_size))
        return samples // self.batch_size if self.drop_last else -(-samples // self.batch_size)

    @property
    def turns(self) -> tuple[int, ...]:
        """The order in which the lanes take turns. Unshuffled, the batches must come in the dataset's order."""
        return _TURNS if self.blocks is not None and self.shuffle else (0,)

    def batches(self, cursor: Cursor, rank: int = 0, dataloader_workers: int | None = None) -> Batches:
        """A rank's batches from the cursor to the end of its epoch.

        A torch DataLoader gives batch i to worker i % workers. For it, the same batches are dealt into a lane for
        each of its workers, or each of them would read every block.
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
            turns = self.turns if dataloader_workers is None else tuple(range(max(dataloader_workers, 1)))
            batches = self._interleave(batches, turns)
        if cursor.step:
            batches, first = batches[cursor.step :], cursor.step % len(batches.turns)
            batches.turns = batches.turns[first:] + batches.turns[:first]
        return batches

    def rows(self, epoch: int, rank: int = 0, worker: int = 0, workers: int = 1) -> Array:
        """A rank's samples, for whoever batches them itself; or the stretch of them for one of a stream's workers."""
        unbatched = replace(self, drop_last=False, equal_steps=False, lengths=None)
        return np.array_split(unbatched.batches(Cursor(epoch), rank, dataloader_workers=0).rows, workers)[worker]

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
        sizes = [len(places) * self.batch_size for places in _places(len(rows) // self.batch_size, self.turns)]
        for lane in np.split(rows, np.cumsum(sizes)[:-1]):
            _through_buffer(lane, min(self.buffer, math.ceil(_BUFFERED_SHARE * len(lane))), random)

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

    def _interleave(self, batches: Batches, turns: tuple[int, ...]) -> Batches:
        """Give each lane one stretch of the batches, and let the lanes take turns. A short batch stays last."""
        if len(turns) == 1:
            return batches
        whole = int(np.count_nonzero(batches.sizes == self.batch_size))
        order = np.arange(len(batches))
        order[np.concatenate(_places(whole, turns))] = np.arange(whole)
        interleaved = batches.take(order)
        interleaved.turns = turns
        return interleaved

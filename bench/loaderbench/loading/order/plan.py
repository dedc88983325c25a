"""Which samples form which batch, on which rank and in what order. Nothing else shuffles or shards.

An epoch is shuffled, then shared out among the ranks, then cut into batches. The number of workers plays no part,
except under a torch DataLoader, which decides for itself which worker does what: see ``batches`` and ``rows``.
"""

import copy
import math
import warnings
from collections.abc import Callable, Container, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch

from loaderbench.columns import Array
from loaderbench.loading.order.batches import Batches
from loaderbench.loading.order.budget import Budget, Layout, deal, line_up
from loaderbench.loading.order.shuffle import Part, mixed, shuffled, through_buffer

_BATCHES_A_POOL = 50  # sorted by length together: the padding falls to about 2%
# Where samples come in blocks, a rank's are divided into eight consecutive stretches, the lanes, which take turns.
# That lets up to eight workers each keep to their own blocks. In this order, the first and the second half of the
# lanes alternate, and so do their quarters, which spreads the turns evenly among two workers or four.
_TURNS = (0, 4, 2, 6, 1, 5, 3, 7)
_BUFFERED_SHARE = 0.5  # of a lane, at most: a larger buffer would do nearly all the reading before the first batch
# With fewer pools, the same samples would meet in each epoch. So there, each moves by up to so many batches.
_FEW_POOLS, _BLUR_BATCHES = 4, 1.5
_WEIGHTED_MARGIN = 1.02  # over the first epoch's batches, where other epochs draw other lengths


class Cursor(NamedTuple):
    """A place in training: an epoch, and the number of its batches that each rank has had."""

    epoch: int
    step: int = 0
    # If the epoch was begun with other ranks or other batches: each earlier plan, and the steps that it made.
    earlier: "tuple[tuple[Plan, int], ...]" = ()
    torch_seed: int | None = None  # makes the epoch's order that of a RandomSampler whose generator has this seed


class Lengths:
    """A stand-in for each sample's length, looked up once, when it is first needed."""

    def __init__(self, look_up: Callable[[Array], Array], samples: int) -> None:
        self._look_up, self._known = look_up, np.full(samples, -1)

    def of(self, rows: Array) -> Array:
        if len(unknown := rows[self._known[rows] < 0]):
            self._known[unknown] = self._look_up(unknown)
        return self._known.take(rows)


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
    dealing: str = "samples"  # see Batching
    version: int = 2
    lengths: Lengths | None = None  # to make batches of similar length by
    budget: Budget | None = None  # in place of batch_size
    # A global shuffle would fetch a whole block for each sample, so the samples of each of these stay together.
    blocks: Array | None = None  # the first row of each block, and then the end
    buffer: int = 0  # for blocks that are read from front to back: the samples that a reader may hold back
    parts: tuple[Part, ...] = ()  # in place of blocks, where the dataset is not simply one catalog
    is_weighted: bool = False  # the quotas of its parts are not their sizes

    def __post_init__(self) -> None:
        if self.batch_size < 1:
            raise ValueError(f"batch_size must be 1 or more, not {self.batch_size}")
        if self.dealing != "samples" and (self.budget or self.lengths or self.is_weighted):
            raise ValueError("Whole batches are dealt to the ranks only without a budget, bucket or weights.")

    @property
    def has_blocks(self) -> bool:
        return self.blocks is not None or any(part.blocks is not None for part in self.parts)

    @property
    def turns(self) -> tuple[int, ...]:
        """The order in which the lanes take turns. Unshuffled, the batches must come in the dataset's order."""
        return _TURNS if self.has_blocks and self.shuffle and self.dealing == "samples" else (0,)

    def steps(self, rank: int = 0) -> int:
        """The batches that a rank gets in an epoch."""
        if self.budget:
            return len(range(rank, self._budgeted_batches, self.world_size))
        return self.steps_for(self.samples, rank)

    def repeats(self, cursor: Cursor, rank: int = 0) -> int:
        """How many samples at the end of a rank's last batch are only there to even out the ranks."""
        if not self.equal_steps or self.drop_last:
            return 0
        if cursor.earlier:
            return self.batches(cursor._replace(step=0), rank).repeats
        if self.dealing != "samples":
            return self._by_turns_repeats(self.samples, rank)
        is_short = self.steps(rank) > len(range(rank, self.samples, self.world_size))
        return int(is_short and not (self.budget and self.version == 1))

    def batches(self, cursor: Cursor, rank: int = 0, dataloader_workers: int | None = None) -> Batches:
        """A rank's batches from the cursor to the end of its epoch.

        A torch DataLoader gives batch i to worker i % workers. For it, the same batches are dealt into a lane for
        each of its workers, or each of them would read every block.
        """
        order, random = self._order(cursor.epoch, cursor.torch_seed)
        if cursor.earlier:
            is_left = np.ones(order.max(initial=0) + 1, bool)
            for plan, steps in cursor.earlier:
                # Each has the same draws, but a budget has its own order of them.
                its_order, its_random = plan._order(cursor.epoch, cursor.torch_seed)
                if not is_left.all():
                    its_order = its_order[is_left.take(its_order)]
                for share in plan._shares(its_order, its_random, range(plan.world_size)):
                    is_left[share.rows_before(steps)] = False
            order = order[is_left.take(order)]
        return next(self._shares(order, random, [rank], dataloader_workers)).from_step(cursor.step)

    def batches_of(self, order: Array) -> Batches:
        """A single rank's batches of an order that someone else has made."""
        return next(self._by_count(order, np.random.default_rng(self.seed), [0]))

    def spares(self, count: int) -> Array:
        """Up to so many samples from all over, of those that an epoch may have."""
        if not self.is_weighted:
            return np.arange(0, self.samples, self.samples // count + 1)
        rows = np.concatenate([part.rows for part in self.parts if part.quota])
        return rows[:: len(rows) // count + 1]

    def rows(self, epoch: int, rank: int = 0, worker: int = 0, workers: int = 1) -> Array:
        """A rank's samples, for whoever batches them itself; or the stretch of them for one of a stream's workers."""
        unbatched = replace(self, drop_last=False, equal_steps=False, lengths=None, budget=None)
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

    def _order(self, epoch: int, torch_seed: int | None = None) -> tuple[Array, np.random.Generator]:
        """An epoch's draws in their order, and the generator for its other choices."""
        random = np.random.default_rng(np.random.SeedSequence([self.seed, epoch]))
        if torch_seed is not None:
            return torch.randperm(self.samples, generator=torch.Generator().manual_seed(torch_seed)).numpy(), random
        if self.is_weighted or (self.parts and self.has_blocks and self.shuffle):
            return mixed(self.parts, self.samples, self.seed if self.shuffle else None, epoch, random), random
        if self.budget and self.shuffle and self.blocks is None:
            return self.budget.shuffled_in_groups(random), random
        rows = np.arange(self.samples, dtype=np.int32 if self.samples < 2**31 else np.int64)
        if self.shuffle:
            rows = shuffled(rows, self.blocks, bool(self.buffer), random)
        return rows, random

    def _shares(
        self, order: Array, random: np.random.Generator, ranks: Container[int], dataloader_workers: int | None = None
    ) -> Iterator[Batches]:
        """The batches of each of ``ranks``. Neither ``order`` nor ``random`` is changed."""
        if self.dealing != "samples":
            yield from (self._by_turns(order, rank) for rank in range(self.world_size) if rank in ranks)
            return
        shares = self._by_budget if self.budget else self._by_count
        turns = self.turns if dataloader_workers is None else tuple(range(max(dataloader_workers, 1)))
        for batches in shares(order, random, ranks):
            yield self._interleave(batches, turns) if self.has_blocks else batches

    def _interleave(self, batches: Batches, turns: tuple[int, ...]) -> Batches:
        """Give each lane one stretch of the batches, and let the lanes take turns. What is left over stays last."""
        if len(turns) == 1:
            return batches
        if self.budget:  # so that ranks with a batch more keep the same lengths at each step as the others
            whole = min(len(batches), self._budgeted_batches // self.world_size)
        else:
            whole = int(np.count_nonzero(batches.sizes == self.batch_size))
        if self.version > 1:
            whole = min(whole, len(batches) - batches.repeats)
        order = np.arange(len(batches))
        order[np.concatenate(_places(whole, turns))] = np.arange(whole)
        interleaved = batches.take(order)
        interleaved.turns, interleaved.repeats = turns, batches.repeats
        return interleaved

    # Batches of ``batch_size`` samples.

    def steps_for(self, samples: int, rank: int = 0) -> int:
        if self.dealing != "samples":
            whole, rest = divmod(samples, self.batch_size * self.world_size)
            first = rank * self.batch_size if self.dealing == "filled" else rank
            return whole + (not self.drop_last and rest > (0 if self.equal_steps else first))
        if self.equal_steps:  # the first ranks have a sample more than the last
            rank = self.world_size - 1 if self.drop_last else 0
        share = len(range(rank, samples, self.world_size))
        return share // self.batch_size if self.drop_last else -(-share // self.batch_size)

    def _by_turns_repeats(self, samples: int, rank: int) -> int:
        rest = samples % (self.batch_size * self.world_size)
        if not rest or not self.equal_steps or self.drop_last:
            return 0
        if self.dealing == "filled":
            return min(max((rank + 1) * self.batch_size - rest, 0), self.batch_size)
        return int(rank >= rest)

    def _by_turns(self, order: Array, rank: int) -> Batches:
        size, repeats = self.batch_size, self._by_turns_repeats(len(order), rank)
        whole, rest = np.split(order, [len(order) - len(order) % (size * self.world_size)])
        if self.drop_last:
            last = rest[:0]
        elif self.dealing == "batches":
            last = order[:1] if repeats else np.array_split(rest, self.world_size)[rank]
        else:
            if self.equal_steps and len(rest):
                rest = np.append(rest, np.resize(order, size * self.world_size - len(rest)))
            last = rest[rank * size : (rank + 1) * size]
        rows = np.append(whole.reshape(-1, self.world_size, size)[:, rank], last)
        return Batches.cut(rows, np.arange(0, len(rows), size), repeats)

    def _by_count(self, order: Array, random: np.random.Generator, ranks: Container[int]) -> Iterator[Batches]:
        """The ranks' shares differ by one sample at most. Where there are blocks, each gets one stretch of them."""
        stretches = np.array_split(order, self.world_size)
        for rank in filter(ranks.__contains__, range(self.world_size)):
            steps, own_random = self.steps_for(len(order), rank), copy.deepcopy(random)
            rows = stretches[rank] if self.has_blocks else order[rank :: self.world_size]
            rows = rows[: steps * self.batch_size].copy()
            if self.shuffle and self.buffer:
                self._mix_through_buffer(rows, own_random)
            if self.lengths:
                self._bucket(rows, self.lengths.of(rows % self.samples), own_random)
            yield self._cut(rows, steps, spare=order[:1])

    def _mix_through_buffer(self, rows: Array, random: np.random.Generator) -> None:
        """In place, and within each lane: a sample that moved to another would have both read its neighbours."""
        sizes = [len(places) * self.batch_size for places in _places(len(rows) // self.batch_size, self.turns)]
        for lane in np.split(rows, np.cumsum(sizes)[:-1]):
            through_buffer(lane, min(self.buffer, math.ceil(_BUFFERED_SHARE * len(lane))), random)

    def _bucket(self, rows: Array, lengths: Array, random: np.random.Generator) -> None:
        """Sort in place within pools, so that a sample still meets other neighbours each epoch."""
        whole, pool = len(rows) - len(rows) % self.batch_size, self.batch_size * _BATCHES_A_POOL
        for start in range(0, whole, pool):  # a short batch stays last
            part = slice(start, min(start + pool, whole))
            by_length = rows[part][np.argsort(lengths[part], kind="stable")]
            if self.shuffle and self.samples < _FEW_POOLS * pool:
                moves = random.uniform(0, _BLUR_BATCHES * self.batch_size, len(by_length))
                by_length = by_length[np.argsort(np.arange(len(by_length)) + moves)]
            batches = by_length.reshape(-1, self.batch_size)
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
        return Batches.cut(np.append(rows, spare), np.append(starts, len(rows)), repeats=1)

    # Batches within a ``budget``.

    def _layout_of(self, order: Array) -> Layout:
        assert self.budget
        if len(order) == self.samples and not self.is_weighted:
            return self.budget.whole._replace(groups=self.budget.whole.groups.take(order))
        return self.budget.layout(self.budget.lengths[order % self.samples])

    def _evened(self, batches: int) -> int:
        """Of all ranks together."""
        if not self.equal_steps:
            return batches
        steps = batches // self.world_size if self.drop_last else -(-batches // self.world_size)
        return steps * self.world_size

    @cached_property
    def _budgeted_batches(self) -> int:
        """Of all ranks together, in any whole epoch."""
        assert self.budget
        if not self.is_weighted:
            return self._evened(len(self.budget.whole.starts))
        first = len(self._layout_of(self._order(0)[0]).starts)
        return self._evened(min(math.ceil(_WEIGHTED_MARGIN * first), self.samples))

    def _by_budget(self, order: Array, random: np.random.Generator, ranks: Container[int]) -> Iterator[Batches]:
        random = copy.deepcopy(random)
        if self.shuffle and self.buffer:
            order, lane = order.copy(), len(order) / self.world_size / len(self.turns)
            through_buffer(order, min(self.buffer, math.ceil(_BUFFERED_SHARE * lane)), random)
        layout = self._layout_of(order)
        count = self._budgeted_batches if len(order) == self.samples else self._evened(len(layout.starts))
        if (surplus := len(layout.starts) - count) >= (self.world_size if self.drop_last else 1):
            warnings.warn(
                f"This epoch drew longer samples than the first, so {surplus} batches are left out.", stacklevel=1
            )
        dealt = count if self.version == 1 else min(count, len(order))
        lined = line_up(layout, dealt)
        keeps_order = self.has_blocks or not self.shuffle
        for rank, numbers in enumerate(
            deal(lined, dealt, self.world_size, random if self.shuffle else None, keeps_order)
        ):
            if rank in ranks:
                places = lined.places.take(numbers)
                rows, starts = order.take(places.rows), places.starts
                if len(numbers) < len(range(rank, count, self.world_size)):
                    yield Batches.cut(np.append(rows, order[:1]), np.append(starts, len(rows)), repeats=1)
                else:
                    yield Batches.cut(rows, starts)

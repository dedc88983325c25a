"""Which samples form which batch, on which rank and in what order. Nothing else shuffles or shards.

An epoch is shuffled, then shared out among the ranks, then cut into batches. The number of workers plays no part,
except under a torch DataLoader, which decides for itself which worker does what: see ``batches`` and ``rows``.
"""

import copy
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch

from loaderbench.columns import Array
from loaderbench.loading.order import budget as budgets
from loaderbench.loading.order.batches import Batches
from loaderbench.loading.order.budget import Budget, Cuts, Lineup
from loaderbench.loading.order.lanes import Lanes, lanes_for
from loaderbench.loading.order.parts import Corpus
from loaderbench.loading.order.shuffle import cycle_of, in_order, shuffled, through_buffer
from loaderbench.loading.order.turns import InTurn

# A pool is a run of batches that are sorted by length together. With 50 of them, the padding falls to about 2%.
_LEAST_POOL, _MOST_POOL = 8, 50
# With fewer pools, the same samples would meet in each epoch. So there, each moves by up to so many batches.
_FEW_POOLS, _BLUR_BATCHES = 4, 1.5
_BUFFERED_SHARE = 0.5  # of a lane, at most: a larger buffer would do nearly all the reading before the first batch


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


@dataclass(frozen=True, kw_only=True)
class Plan:
    """The batches of every epoch and rank. Equal plans give equal batches, in any process and at any time."""

    samples: int
    batch_size: int = 1
    shuffle: bool = False
    seed: int = 0
    world_size: int = 1
    drop_last: bool = False
    equal_steps: bool = False
    dealing: str = "samples"  # see Batching
    lengths: Lengths | None = None  # to make batches of similar length by
    budget: Budget | None = None  # in place of batch_size
    corpora: tuple[Corpus, ...] = ()  # needed only where there are shards or weights
    is_weighted: bool = False

    def __post_init__(self) -> None:
        if self.batch_size < 1:
            raise ValueError(f"batch_size must be 1 or more, not {self.batch_size}")
        if self._in_turn and (self.budget or self.lengths or self.is_weighted):
            raise ValueError("Whole batches are dealt to the ranks only without a budget, bucket or weights.")

    @property
    def has_blocks(self) -> bool:
        return any(corpus.shardings for corpus in self.corpora)

    @cached_property
    def lanes(self) -> Lanes:
        """An unshuffled epoch has a single lane, since its batches must come in the dataset's order."""
        return lanes_for(self.corpora, self.world_size) if self.shuffle else Lanes()

    @property
    def turns(self) -> tuple[int, ...]:
        """The order in which the lanes take turns."""
        return (0,) if self._in_turn else self.lanes.turns

    @property
    def _in_turn(self) -> InTurn | None:
        if self.dealing in ("samples", "padded"):
            return None
        return InTurn(self.batch_size, self.world_size, self.drop_last, self.equal_steps, self.dealing == "filled")

    def steps(self, rank: int = 0) -> int:
        """The batches that a rank gets in an epoch."""
        if self.budget:
            return len(range(rank, self._budgeted_batches, self.world_size))
        return self.steps_for(self.samples, rank)

    def batches(self, cursor: Cursor, rank: int = 0, dataloader_workers: int | None = None) -> Batches:
        """A rank's batches from the cursor to the end of its epoch.

        A torch DataLoader gives batch i to worker i % workers. For it, the same batches are dealt into a lane for
        each of its workers, or each of them would read every block.
        """
        order, random = self._order(cursor)
        if cursor.earlier:
            is_left = np.ones(order.max(initial=0) + 1, bool)
            for plan, steps in cursor.earlier:
                its_order, its_random = plan._order(cursor)  # the same draws, perhaps in another order
                for share in plan._shares(its_order[is_left.take(its_order)], its_random, range(plan.world_size)):
                    is_left[share.rows_before(steps)] = False
            order = order[is_left.take(order)]
        return next(self._shares(order, random, [rank], dataloader_workers)).from_step(cursor.step)

    def batches_of(self, order: Array) -> Batches:
        """A single rank's batches of an order that someone else has made."""
        return next(self._by_count(order, np.random.default_rng(self.seed), [0]))

    def spares(self, count: int) -> Array:
        """Up to ``count`` samples from all over, of those that an epoch may have."""
        if not self.is_weighted:
            return np.arange(0, self.samples, self.samples // count + 1)
        rows = np.concatenate([part.rows for corpus in self.corpora if corpus.quota for part in corpus.parts])
        return rows[:: len(rows) // count + 1]

    def rows(self, epoch: int, rank: int = 0, worker: int = 0, workers: int = 1) -> Array:
        """A rank's samples, for whoever batches them itself; or the stretch of them for one of a stream's workers."""
        unbatched = replace(self, drop_last=False, equal_steps=False, lengths=None, budget=None)
        return np.array_split(unbatched.batches(Cursor(epoch), rank, dataloader_workers=0).rows, workers)[worker]

    def _order(self, cursor: Cursor) -> tuple[Array, np.random.Generator]:
        """An epoch's draws in their order, and the generator for the epoch's other choices."""
        random = np.random.default_rng(np.random.SeedSequence([self.seed, cursor.epoch]))
        if (seed := cursor.torch_seed) is not None:
            return torch.randperm(self.samples, generator=torch.Generator().manual_seed(seed)).numpy(), random
        if self.is_weighted or (self.shuffle and self.has_blocks):
            return self._mixed(cursor.epoch, random), random
        if self.shuffle and self.budget:
            return self.budget.shuffled_in_groups(random), random
        rows = np.arange(self.samples, dtype=np.int32 if self.samples < 2**31 else np.int64)
        if self.shuffle:
            random.shuffle(rows)
        return rows, random

    def _mixed(self, epoch: int, random: np.random.Generator) -> Array:
        if self.shuffle:
            return shuffled(self.corpora, self.samples, self.lanes, self.seed, epoch, random)
        return in_order(self.corpora, self.samples, epoch)

    def _shares(
        self, order: Array, random: np.random.Generator, ranks: Sequence[int], dataloader_workers: int | None = None
    ) -> Iterator[Batches]:
        """The batches of each of ``ranks``. Neither ``order`` nor ``random`` is changed."""
        if in_turn := self._in_turn:
            return (in_turn.batches(order, rank) for rank in ranks)
        lanes = self.lanes
        if dataloader_workers is not None and self.has_blocks:
            lanes = Lanes(tuple(range(max(dataloader_workers, 1))))
        shares = self._by_budget if self.budget else self._by_count
        return (self._interleaved(batches, lanes) for batches in shares(order, random, ranks))

    def _interleaved(self, batches: Batches, lanes: Lanes) -> Batches:
        """Give each lane one stretch of the batches, and let the lanes take turns. What is left over stays last."""
        if len(lanes.turns) == 1:
            return batches
        if self.budget:  # so that ranks with a batch more keep the same lengths at each step as the others
            whole = self._budgeted_batches // self.world_size
        else:
            whole = int(np.count_nonzero(batches.sizes == self.batch_size))
        whole, order = min(whole, len(batches) - batches.repeats), np.arange(len(batches))
        order[np.concatenate(lanes.places(whole))] = np.arange(whole)
        interleaved = batches.take(order)
        interleaved.turns = lanes.turns
        return interleaved

    def _through_buffer(self, rows: Array, lane_samples: float, random: np.random.Generator) -> None:
        through_buffer(rows, min(self.lanes.buffer, math.ceil(_BUFFERED_SHARE * lane_samples)), random)

    def _pools(self, batches: int, batch_samples: float) -> list[tuple[int, int]]:
        """Where each pool of a rank's batches starts and ends. A reader that holds samples must hold a whole pool."""
        if not self.lanes.held_samples:
            return list(pairwise([*range(0, batches, _MOST_POOL), batches]))
        size, bounds = min(max(self.lanes.held_samples / batch_samples, _LEAST_POOL), _MOST_POOL), [0]
        for start, end in pairwise([0, *self.lanes.ends(batches)]):
            bounds += np.linspace(start, end, math.ceil((end - start) / size) + 1).astype(int)[1:].tolist()
        return list(pairwise(bounds))

    # Batches of ``batch_size`` samples.

    def steps_for(self, samples: int, rank: int = 0) -> int:
        """The batches that a rank gets of an order of so many samples."""
        if self._in_turn:
            return self._in_turn.steps(samples, rank)
        if self.equal_steps:  # the first ranks have a sample more than the last
            rank = self.world_size - 1 if self.drop_last and self.dealing != "padded" else 0
        share = len(range(rank, samples, self.world_size))
        return share // self.batch_size if self.drop_last else -(-share // self.batch_size)

    def _by_count(self, order: Array, random: np.random.Generator, ranks: Sequence[int]) -> Iterator[Batches]:
        """The ranks' shares differ by one sample at most. Where there are blocks, each share is one stretch."""
        if self.dealing == "padded":
            order = np.resize(order, -(-len(order) // self.world_size) * self.world_size)
        stretches = np.array_split(order, self.world_size)
        for rank in ranks:
            steps, own_random = self.steps_for(len(order), rank), copy.deepcopy(random)
            rows = stretches[rank] if self.has_blocks else order[rank :: self.world_size]
            rows = rows[: steps * self.batch_size].copy()
            if self.lanes.buffer:  # within each lane: a sample that moved to another would be a read of its own
                for lane in np.split(rows, self.lanes.ends(len(rows) // self.batch_size)[:-1] * self.batch_size):
                    self._through_buffer(lane, len(lane), own_random)
            if self.lengths:
                self._bucket(rows, self.lengths.of(rows % self.samples), own_random)
            yield self._cut(rows, steps, spare=order[:1])

    def _bucket(self, rows: Array, lengths: Array, random: np.random.Generator) -> None:
        """Sort in place within pools, so that a sample still meets other neighbours each epoch."""
        size = self.batch_size
        for start, end in self._pools(len(rows) // size, size):  # a short batch stays last
            pool = slice(start * size, end * size)
            by_length = rows[pool][np.argsort(lengths[pool], kind="stable")]
            if self.shuffle and self.samples < _FEW_POOLS * _MOST_POOL * size:
                moves = random.uniform(0, _BLUR_BATCHES * size, len(by_length))
                by_length = by_length[np.argsort(np.arange(len(by_length)) + moves)]
            batches = by_length.reshape(-1, size)
            if self.shuffle:  # or each pool would run from short to long
                batches = random.permutation(batches)
            rows[pool] = batches.ravel()

    def _cut(self, rows: Array, steps: int, spare: Array) -> Batches:
        """A rank that is one step short splits its last batch, or else repeats the ``spare`` sample."""
        starts = np.arange(0, len(rows), self.batch_size)
        if len(starts) == steps:
            return Batches.cut(rows, starts)
        if len(rows) and self.batch_size > 1:
            return Batches.cut(rows, np.append(starts, len(rows) - self.batch_size // 2))
        return Batches.cut(rows, starts).ending_in(spare)

    # Batches within a ``budget``.

    def _evened(self, batches: int) -> int:
        """The batches of all ranks together, rounded to whole steps if the ranks must have equal steps."""
        if not self.equal_steps:
            return batches
        steps = batches // self.world_size if self.drop_last else -(-batches // self.world_size)
        return steps * self.world_size

    @cached_property
    def _budgeted_batches(self) -> int:
        """The batches of all ranks together in any whole epoch. With weights, the most that any epoch can need."""
        assert self.budget
        if not self.is_weighted:
            return self._evened(len(self.budget.whole.starts))
        seed = self.seed if self.shuffle else None
        cycles = [(cycle_of(each, at, seed), each.quota) for at, each in enumerate(self.corpora) if each.quota]
        return self._evened(min(self.budget.most_batches(cycles), self.samples))

    def _cuts_of(self, order: Array) -> Cuts:
        assert self.budget
        if self.is_weighted or len(order) == self.samples:
            return self.budget.in_whole_groups(order % self.samples)
        return self.budget.cuts(self.budget.lengths[order])

    def _lined_up(self, cuts: Cuts, count: int) -> Lineup:
        return budgets.line_up(cuts, count)

    def _by_budget(self, order: Array, random: np.random.Generator, ranks: Sequence[int]) -> Iterator[Batches]:
        random = copy.deepcopy(random)
        if self.lanes.buffer:
            order = order.copy()
            self._through_buffer(order, len(order) / self.world_size / len(self.turns), random)
        cuts = self._cuts_of(order)
        count = self._budgeted_batches if len(order) == self.samples else self._evened(len(cuts.starts))
        lineup = self._lined_up(cuts, count)
        numbers, last_step = budgets.choose(lineup, count, self.world_size, random if self.shuffle else None)
        if not len(numbers):
            table = numbers.reshape(self.world_size, 0)
        elif self.lanes.held_samples:
            pools = self._pools(len(numbers) // self.world_size, len(order) / count)
            table = budgets.deal_stretches(lineup, numbers, self.world_size, pools, random)
        elif self.has_blocks or not self.shuffle:
            table = budgets.deal_by_group(lineup, numbers, self.world_size)
        else:
            table = random.permutation(numbers.reshape(-1, self.world_size)).T
        for rank in ranks:
            places = lineup.places.take(np.append(table[rank], last_step[rank : rank + 1]))
            batches = Batches.cut(order.take(places.rows), places.starts)
            is_short = len(batches) < len(range(rank, count, self.world_size))  # there are fewer samples than batches
            yield batches.ending_in(order[:1]) if is_short else batches

"""The order in which a loader state of format 1 finishes its epoch. It must never change.

This order goes through one shard at a time in each lane, and gives each part of a corpus a quota of its own.
"""

import math
import warnings
from collections.abc import Sequence
from dataclasses import dataclass, fields
from functools import cached_property
from itertools import pairwise

import numpy as np

from loaderbench.catalog.base import Catalog
from loaderbench.columns import Array
from loaderbench.loading.order.batches import Batches
from loaderbench.loading.order.budget import Cuts, Lineup
from loaderbench.loading.order.lanes import TURNS, Lanes
from loaderbench.loading.order.parts import Part
from loaderbench.loading.order.plan import Cursor, Plan
from loaderbench.loading.order.shuffle import spread

_BUFFER_SAMPLES, _BUFFER_BYTES = 1000, 128 * 2**20
_WEIGHTED_MARGIN = 1.02  # over the first epoch's batches


@dataclass(frozen=True, kw_only=True)
class PlanOfVersion1(Plan):
    buffers: tuple[int, ...]  # of each catalog; 0 for one that is no stream
    parts: tuple[tuple[Part, int], ...]  # each with its quota
    is_one_dataset: bool

    @cached_property
    def lanes(self) -> Lanes:
        if not self.shuffle:
            return Lanes()
        return Lanes(TURNS if self.has_blocks else (0,), buffer=max(self.buffers, default=0))

    def _interleaved(self, batches: Batches, lanes: Lanes) -> Batches:
        if len(lanes.turns) > 1:
            batches.repeats = 0  # a repeated sample does not stay last
        return super()._interleaved(batches, lanes)

    def _shuffled(self, part: Part, random: np.random.Generator) -> Array:
        rows = part.rows.astype(np.int64)
        if part.sharding is None:
            return random.permutation(rows)
        blocks = [rows[start:end] for start, end in pairwise(part.sharding.blocks.tolist())]
        for block in () if self.buffers[part.leaf] else blocks:
            random.shuffle(block)
        return np.concatenate([blocks[number] for number in random.permutation(len(blocks))])

    def _mixed(self, epoch: int, random: np.random.Generator) -> Array:
        if self.is_one_dataset:
            return self._shuffled(self.parts[0][0], random)
        lines = []
        for number, (part, quota) in enumerate(self.parts):
            size, start, end, laps = len(part.rows), epoch * quota, (epoch + 1) * quota, [np.empty(0, np.int64)]
            for repeat, lap in enumerate(range(start // size, -(-end // size)) if quota else ()):
                own = np.random.default_rng(np.random.SeedSequence([self.seed, lap], spawn_key=[number]))
                rows = self._shuffled(part, own) if self.shuffle else part.rows.astype(np.int64)
                laps.append(rows[max(start - lap * size, 0) : end - lap * size] + repeat * self.samples)
            lines.append(np.concatenate(laps))
        return spread(lines, random if self.shuffle else None)

    @cached_property
    def _budgeted_batches(self) -> int:
        batches = len(self._cuts_of(self._order(Cursor(0))[0]).starts)
        return self._evened(min(math.ceil(_WEIGHTED_MARGIN * batches), self.samples) if self.is_weighted else batches)

    def _cuts_of(self, order: Array) -> Cuts:
        assert self.budget
        return self.budget.cuts(self.budget.lengths[order % self.samples])

    def _lined_up(self, cuts: Cuts, count: int) -> Lineup:
        lineup = super()._lined_up(cuts, count)
        if (surplus := len(lineup.groups) - count) >= (self.world_size if self.drop_last else 1):
            warnings.warn(
                f"This epoch was begun by an earlier release, which leaves out {surplus} batches.", stacklevel=1
            )
        if surplus >= 0:
            return lineup
        places = np.append(lineup.places.rows, np.resize(lineup.places.rows[::-1], -surplus))
        return Lineup(Batches.cut(places, np.arange(count)), cuts.groups[places])


def _buffer(catalog: Catalog) -> int:
    return max(1, min(_BUFFER_SAMPLES, _BUFFER_BYTES * len(catalog) // max(catalog.footprint().bytes, 1)))


def _quotas(shares: Array, total: int) -> list[int]:
    exact = shares / shares.sum() * total
    counts = np.maximum(exact.astype(np.int64), shares > 0)
    while counts.sum() < total:
        counts[np.argmax(exact - counts)] += 1
    counts[np.argmax(counts)] -= counts.sum() - total
    return list(map(int, counts))


def of(plan: Plan, catalogs: Sequence[Catalog], weights: Sequence[float] | None, is_one_dataset: bool) -> Plan:
    """The plan of version 1 that has the data and the arguments of ``plan``."""
    parts = [part for corpus in plan.corpora for part in corpus.parts]
    counts = [len(part.rows) for part in parts]
    if weights is not None:
        corpora = zip(plan.corpora, weights, strict=True)
        shares = [len(part.rows) * (weight / corpus.size) for corpus, weight in corpora for part in corpus.parts]
        counts = _quotas(np.array(shares), plan.samples)
    return PlanOfVersion1(
        **{field.name: getattr(plan, field.name) for field in fields(Plan)},
        buffers=tuple(_buffer(catalog) if catalog.streamed else 0 for catalog in catalogs),
        parts=tuple(zip(parts, counts, strict=True)),
        is_one_dataset=is_one_dataset,
    )

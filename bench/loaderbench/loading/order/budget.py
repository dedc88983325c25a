"""Batches that are bounded by their padded size, in seconds or in tokens.

Samples of nearly the same length form a group, and all batches of a group have the same number of samples. So the
number of batches depends on the lengths and not on their order. It is the same in every epoch, as Lightning and the
Hugging Face Trainer assume: they would cut a longer epoch short.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from loaderbench.columns import Array
from loaderbench.loading.order.batches import Batches

_GROUP_RATIO = 1.1  # of a group's longest sample to its shortest, which makes the padding about 5%
_LEAST_BATCHES = 1.5  # in a group, or a small dataset would have the same batches in every epoch


class Layout(NamedTuple):
    """How some samples are cut into batches, once they are lined up by group, the longest first."""

    groups: Array  # of each sample
    starts: Array  # of each batch in that line


@dataclass(frozen=True, eq=False)
class Budget:
    lengths: Array  # of each sample
    limit: float  # of a batch's samples times its longest
    most_samples: int | None = None

    def _capacity(self, longest: float, samples: int) -> int:
        most = self.most_samples or samples
        return max(1, min(most, int(self.limit / longest))) if longest else most

    def layout(self, lengths: Array) -> Layout:
        ascending, total = np.sort(lengths), len(lengths)
        shortest, starts = [], [np.empty(0, np.int64)]
        grouped = batched = 0
        while grouped < total:
            longest = ascending[total - 1 - grouped]
            size = self._capacity(float(longest), total)
            end = total - int(ascending.searchsorted(longest / _GROUP_RATIO))
            if size > 1:
                wanted = grouped + math.ceil(_LEAST_BATCHES * size)
                # Equal lengths are not parted, so it stops before them: there may be any number.
                wider = total if wanted >= total else total - ascending.searchsorted(ascending[-1 - wanted], "right")
                end = max(end, int(wider))
            shortest.append(ascending[total - end])
            starts.append(np.arange(batched, end, size))  # the last is filled up from the next group
            grouped, batched = end, batched + len(starts[-1]) * size
        groups = len(shortest) - np.array(shortest[::-1], lengths.dtype).searchsorted(lengths, "right")
        return Layout(groups.astype(np.min_scalar_type(len(shortest))), np.concatenate(starts))

    @cached_property
    def whole(self) -> Layout:
        return self.layout(self.lengths)

    def shuffled_in_groups(self, random: np.random.Generator) -> Array:
        """This gives batches as random as a full shuffle does, and in half the time: a group fits the CPU's cache."""
        rows = np.argsort(self.whole.groups, kind="stable")
        for group in np.split(rows, np.cumsum(np.bincount(self.whole.groups))):
            random.shuffle(group)
        return rows


class Lined(NamedTuple):
    """The batches of all ranks, those of the longest samples first."""

    places: Batches  # of their samples in the epoch's order
    groups: Array  # of each batch


def _split_until(starts: Array, samples: int, batches: int) -> Array:
    """Halve the largest batches until there are so many, or each has one sample."""
    while len(starts) < min(batches, samples):
        sizes = np.diff(starts, append=samples)
        largest = np.argsort(-sizes, kind="stable")[: min(batches - len(starts), np.count_nonzero(sizes > 1))]
        starts = np.sort(np.concatenate([starts, starts[largest] + sizes[largest] // 2]))
    return starts


def line_up(layout: Layout, least_batches: int) -> Lined:
    """The samples of a batch are neighbours in the epoch's order, as far as their lengths allow."""
    places = np.argsort(layout.groups, kind="stable")
    # Every other group runs backwards, so that a batch which spans two has the ends or the starts of both.
    for group in np.split(places, np.cumsum(np.bincount(layout.groups)))[1::2]:
        group[:] = group[::-1]
    starts = _split_until(layout.starts, len(places), least_batches)
    if lacking := max(least_batches - len(starts), 0):  # samples must be repeated
        starts = np.arange(least_batches)
        places = np.append(places, np.resize(places[::-1], lacking))
    return Lined(Batches.cut(places, starts), layout.groups[places[starts]])


def deal(
    lined: Lined, count: int, world_size: int, random: np.random.Generator | None, keeps_order: bool
) -> Iterator[Array]:
    """For each rank, the numbers of its batches, ``count`` in all. At each step, all ranks have similar lengths.

    With ``keeps_order``, each rank has one stretch of the epoch's order, and goes through it from front to back.
    """
    firsts = lined.places.rows[lined.places.starts]
    by_chance = np.argsort(firsts, kind="stable") if random is None else random.permutation(len(firsts))
    in_whole_steps = count - count % world_size
    numbers, last_step = np.sort(by_chance[:in_whole_steps]), by_chance[in_whole_steps:count]
    if not len(numbers):
        table = numbers.reshape(world_size, 0)
    elif keeps_order:
        changes = np.flatnonzero(np.diff(lined.groups[numbers[::world_size]])) + 1
        groups = np.split(numbers, changes * world_size)
        table = np.hstack([each[np.argsort(firsts[each], kind="stable")].reshape(world_size, -1) for each in groups])
        table = table[:, np.argsort(firsts[table].sum(axis=0), kind="stable")]
    else:
        assert random is not None
        table = random.permutation(numbers.reshape(-1, world_size)).T
    for rank in range(world_size):
        yield np.append(table[rank], last_step[rank : rank + 1])

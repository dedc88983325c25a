"""A user's sampler or batch sampler in place of the plan. As under a DataLoader, its indices are one rank's."""

import operator
from collections.abc import Iterable
from itertools import chain, islice
from typing import Any, NamedTuple

import numpy as np

from loaderbench.columns import Array
from loaderbench.columns.ragged import offsets_of
from loaderbench.errors import UsageError
from loaderbench.loading.order.batches import Batches
from loaderbench.loading.order.plan import Plan
from loaderbench.loading.order.seeds import SampleSeeds, random_state_kept

# An epoch's indices are drawn before its first batch, so an endless sampler must be told from a long one.
_MOST_LAPS, _LEAST_LIMIT = 10, 10**6


def _listed(items: Iterable[Any], most: int) -> list[Any]:
    if hasattr(items, "__len__"):
        return list(items)
    if len(listed := list(islice(items, most + 1))) > most:
        raise UsageError(f"The sampler has no length and gave over {most:,} items. End it with each epoch.")
    return listed


def _as_draws(indices: Iterable[Any], samples: int) -> Array:
    try:
        rows = np.fromiter(map(operator.index, indices), np.int64)
    except TypeError as error:
        raise TypeError(f"A sampler must give integers, and a batch_sampler lists of them: {error}") from None
    if len(outside := rows[(rows < -samples) | (rows >= samples)]):
        raise IndexError(f"The sampler gave the index {outside[0]}, but the dataset has {samples:,} samples.")
    rows %= max(samples, 1)
    by_row = np.argsort(rows, kind="stable")
    repeats = np.arange(len(rows)) - rows[by_row].searchsorted(rows[by_row])
    rows[by_row] += repeats * samples
    return rows


class UsersSampler(NamedTuple):
    sampler: Any
    gives_batches: bool

    def _layers(self) -> list[Any]:
        """torch's BatchSampler has the sampler inside it."""
        return [self.sampler, getattr(self.sampler, "sampler", None)]

    @property
    def knows_its_rank(self) -> bool:
        """By its looks: nothing else can tell."""
        sizes = [getattr(each, name, None) for each in self._layers() for name in ("num_replicas", "world_size")]
        return any(isinstance(size, int) and size > 1 for size in sizes)

    @property
    def has_own_generator(self) -> bool:
        """Then its order depends on how often it was gone through."""
        has_epoch = any(hasattr(each, "set_epoch") for each in self._layers())
        return not has_epoch and any(getattr(each, "generator", None) is not None for each in self._layers())

    def number(self, name: str) -> int | None:
        """Such as its epoch or its seed, if it has one."""
        return next((value for each in self._layers() if isinstance(value := getattr(each, name, None), int)), None)

    def set_epoch(self, epoch: int) -> None:
        for each in self._layers():
            if hasattr(each, "set_epoch"):
                each.set_epoch(epoch)

    def steps(self, plan: Plan) -> int:
        if self.gives_batches:
            return len(self.sampler)
        return plan.steps_for(len(self.sampler))

    def batches(self, plan: Plan, seeds: SampleSeeds) -> Batches:
        """``plan`` is of a single rank. A sampler that draws from the global generators does so alike on a resume."""
        with random_state_kept():
            seeds.apply_to_sampler()
            items = _listed(self.sampler, max(_MOST_LAPS * plan.samples, _LEAST_LIMIT))
        if not self.gives_batches:
            return plan.batches_of(_as_draws(items, plan.samples))
        if not all(hasattr(batch, "__len__") and len(batch) for batch in items):
            raise TypeError("A batch_sampler must give lists of integers, none of them empty.")
        starts = offsets_of(np.array([len(batch) for batch in items], np.int64))[:-1]
        return Batches.cut(_as_draws(chain.from_iterable(items), plan.samples), starts)


def share_of(batches: Batches, rank: int, world_size: int, equal_steps: bool) -> Batches:
    """As ``accelerator.prepare`` shards: by whole batches, and starting over to even out the last step."""
    count = -(-len(batches) // world_size) * world_size if equal_steps else len(batches)
    return batches.take(np.arange(rank, count, world_size) % max(len(batches), 1))

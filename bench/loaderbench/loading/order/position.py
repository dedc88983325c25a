"""Which epoch comes next, and which pass a loader's state speaks of.

A pass counts only once it is asked for a second batch. Until then it may be a mere look at one batch, which must
use up neither an epoch nor a loaded state.
"""

import copy
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch

from loaderbench.loading.order.batching import Batching
from loaderbench.loading.order.generators import OwnGenerators
from loaderbench.loading.order.samplers import UserSampler
from loaderbench.loading.order.seeds import EpochSeeds
from loaderbench.loading.order.state import Progress, State

_MOST_LOOKS = 3  # in a row; a program that takes more trains on next(iter(loader)), and needs a new epoch each time


class LoaderSettings(NamedTuple):
    """A loader's arguments as they are now: its rank may be known only late, and users assign to the others."""

    batching: Batching
    rank: int
    shuffle: bool
    seed: int | None  # None for a user's dataset that follows torch's seed
    sampler: UserSampler | None
    generator: torch.Generator | None
    shared_seed: int = 0  # takes the place of a seed of None on several ranks
    deals_sampler: bool = False  # the sampler gives the batches of all ranks
    shuffles_as_sampler: bool = False  # the order is that of a DistributedSampler with the shared seed

    @property
    def own_generators(self) -> OwnGenerators:
        own = {} if self.generator is None else {"loader": self.generator}
        return own | (self.sampler.generators if self.sampler else {})


@dataclass(eq=False)
class Pass:
    """One iteration over a loader."""

    settings: LoaderSettings
    progress: Progress
    seeds: EpochSeeds
    is_resumed: bool  # it goes on from a loaded state
    advances: bool = False  # the next pass is of the next epoch
    base_seed: int = 0  # of its workers
    last_step: int | None = None  # where that is known in advance
    repeats: int = 0  # the samples at the end of its last batch that only even out the ranks
    sampler_checksums: Sequence[int] = ()  # see SamplerRun
    handed_out: int = 0
    is_open: bool = True
    is_superseded: bool = False  # a state has been loaded since it began


class Position:
    """A loader's next epoch, its loaded state, and its latest passes."""

    def __init__(self) -> None:
        self.epoch = 0  # of the next pass
        self.is_told = False  # by set_epoch
        self.loaded: State | None = None  # until a pass that counts has begun
        self._counted: Pass | None = None
        self._tentative: list[Pass] = []  # begun since then, the latest last
        self._looks = 0

    def copy(self) -> "Position":
        """A position that stays where this one is now. The passes that are under way go on in this one alone."""

        def left(each: Pass) -> Pass:
            return replace(each, progress=copy.deepcopy(each.progress), is_open=False)

        twin = copy.copy(self)
        twin._counted, twin._tentative = self._counted and left(self._counted), list(map(left, self._tentative))
        return twin

    def _passes(self) -> list[Pass]:
        return [*filter(None, [self._counted]), *self._tentative]

    def set_epoch(self, epoch: int) -> None:
        for each in self._passes():
            each.advances = False
        self.epoch, self.is_told, self._tentative = epoch, True, []
        if self._counted and (self._counted.progress.finished or self._counted.progress.epoch != epoch):
            self._counted = None

    def load(self, state: State) -> None:
        for each in self._passes():
            each.is_superseded = True
        self.loaded, self._counted, self._tentative, self._looks = state, None, [], 0
        self.epoch = state.progress.epoch + state.progress.finished

    def make_way(self) -> None:
        """Settle what the latest pass was, before another begins."""
        if not self._tentative or (self._counted and self._counted.is_open):
            return
        latest = self._tentative[-1]
        looks = self._looks + latest.handed_out
        is_side_by_side = latest.is_open and not latest.handed_out and not self.loaded  # as in zip(loader, loader)
        if is_side_by_side or looks > _MOST_LOOKS:
            self.count(latest)
        self._looks = looks

    def begin(self, this_pass: Pass) -> None:
        self._tentative = [*(each for each in self._tentative if each.is_open), this_pass]

    def count(self, this_pass: Pass) -> None:
        """Take a pass for a real one, which uses up its epoch and any loaded state."""
        if this_pass.is_superseded:
            return
        self._counted, self._tentative, self.loaded, self._looks = this_pass, [], None, 0
        if this_pass.advances:
            self.epoch = this_pass.progress.epoch + 1

    def current(self) -> Pass | None:
        """The pass that the program is training on, or else the one that it last trained on."""
        counted = [*filter(None, [self._counted])]
        passes = counted + [each for each in reversed(self._tentative) if each.handed_out]
        return next((each for each in passes if each.is_open), passes[0] if passes else None)

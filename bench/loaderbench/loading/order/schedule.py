"""The batches of a DirectLoader's passes: their epoch, their seeds, and what a loaded state has had already."""

import copy
import warnings
import zlib
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import islice
from typing import Any

import numpy as np
import torch
from torch.utils.data import IterableDataset

from loaderbench.errors import UsageError
from loaderbench.loading.inventory import Inventory
from loaderbench.loading.order import sampling
from loaderbench.loading.order.batches import Batches
from loaderbench.loading.order.batching import Batching
from loaderbench.loading.order.generators import Generators, restore_own
from loaderbench.loading.order.plan import Cursor, Plan
from loaderbench.loading.order.position import LoaderSettings, Pass, Position
from loaderbench.loading.order.seeds import EpochSeeds, manual_seed
from loaderbench.loading.order.state import FORMAT_VERSION, Progress, State, Stretch, refusal
from loaderbench.loading.stages.pipeline import pipeline_of


def is_users_iterable(dataset: Any) -> bool:
    """Whether this is a user's IterableDataset."""
    return isinstance(dataset, IterableDataset) and pipeline_of(dataset) is None


def _inventory_of(dataset: Any) -> Inventory:
    return Inventory.of(dataset) if hasattr(dataset, "__len__") and not is_users_iterable(dataset) else Inventory(0)


def _drawn_seed(generator: torch.Generator | None = None) -> int:
    return int(torch.empty((), dtype=torch.int64, device="cpu").random_(generator=generator))


def _cut_of(batching: Batching) -> tuple[Any, ...]:
    """The arguments that decide how a sampler's indices become batches."""
    return batching.batch_size, batching.bucket, batching.world_size, batching.drop_last


class Schedule:
    """Begins passes and gives their batches. checkpoint.py saves and loads what this holds."""

    def __init__(self, dataset: Any, weights: Sequence[float] | None) -> None:
        self.inventory, self.position = _inventory_of(dataset), Position()
        self.weights = None if weights is None else [float(weight) for weight in weights]
        if self.weights is not None:
            self.inventory.check_weights(self.weights)
        self._plans: dict[tuple[Any, ...], tuple[Plan, int | None]] = {}
        self.generators = Generators()
        self.inherited: State | None = None  # the latest state that was loaded, for its seeds
        self.seed_at_load: int | None = None  # torch's; the program has reseeded it once it is another
        self.replayed: sampling.SamplerRun | None = None  # the sampler's batches of the loaded epoch
        self.base_seed: int | None = None  # of the workers that were last started
        self._has_warned = False

    def __getstate__(self) -> dict[str, Any]:
        own = {"position": self.position.copy(), "generators": copy.deepcopy(self.generators)}
        return self.__dict__ | own | {"_plans": dict(self._plans), "replayed": None}

    def follow(self, dataset: Any) -> None:
        """Take up a change in the dataset's items."""
        if not (inventory := _inventory_of(dataset)).has_same_items(self.inventory):
            self.inventory, self._plans = inventory, {}

    # Seeds and plans.

    def global_seed(self, settings: LoaderSettings) -> int:
        inherited = self.inherited.global_seed if self.inherited else None
        if inherited is not None and torch.initial_seed() == self.seed_at_load:
            return inherited
        return manual_seed() if settings.generator is None else settings.generator.initial_seed()

    def order_seed(self, settings: LoaderSettings) -> int:
        if settings.seed is not None:
            return settings.seed
        is_alone = settings.batching.world_size == 1
        if self.inherited and (not is_alone or torch.initial_seed() == self.seed_at_load):
            return self.inherited.order.seed
        return self.global_seed(settings) if is_alone else settings.shared_seed

    def _planned(self, batching: Batching, shuffle: bool, seed: int, version: int) -> tuple[Plan, int | None]:
        """A plan, and a checksum of the lengths that its budget goes by."""
        if (key := (batching, shuffle, seed, version)) not in self._plans:
            plan = self.inventory.plan(batching, shuffle, seed, self.weights, version=version)
            self._plans[key] = plan, zlib.crc32(plan.budget.lengths.data) if plan.budget else None
        return self._plans[key]

    def plan(self, settings: LoaderSettings) -> Plan:
        return self._planned(settings.batching, settings.shuffle, self.order_seed(settings), FORMAT_VERSION)[0]

    def _lengths(self, batching: Batching, settings: LoaderSettings) -> int | None:
        if batching.limit is None:
            return None
        return self._planned(batching, settings.shuffle, self.order_seed(settings), FORMAT_VERSION)[1]

    def steps(self, settings: LoaderSettings) -> int:
        """The batches of a whole epoch, also where a loaded state has had some of them."""
        if (sampler := settings.sampler) is None:
            return self.plan(settings).steps(settings.rank)
        if settings.deals_sampler:
            return sampler.dealt_steps(settings.batching, settings.rank)
        return len(sampler.batched(settings.batching))

    # A pass.

    def open(self, settings: LoaderSettings, skip: int | None, advances: bool, keeps_workers: bool) -> Pass:
        """Begin a pass. ``skip`` counts from the epoch's start, so it may say again what a loaded state says.

        A pass that ``advances`` is followed by the next epoch even after a ``set_epoch``. A loader that
        ``keeps_workers`` draws their seed only once, as a DataLoader does.
        """
        position = self.position
        position.make_way()
        if position.loaded:
            self.generators.drop_stand_ins(only_if_restored=True)
        if torch.initial_seed() != self.seed_at_load:
            self.generators.drop_stand_ins(only_if_restored=False)
        if state := self._state_to_resume(settings, skip):
            this_pass = self._resumed(state, settings)
        else:
            this_pass = self._fresh(settings, skip or 0, keeps_workers)
        this_pass.advances = advances or not position.is_told
        position.begin(this_pass)
        return this_pass

    def _state_to_resume(self, settings: LoaderSettings, skip: int | None) -> State | None:
        position = self.position
        if (state := position.loaded) is None:
            return None
        progress = state.progress
        if position.epoch < progress.epoch:
            raise UsageError(
                f"The loaded state is in epoch {progress.epoch}, but set_epoch went back to {position.epoch}, which "
                "would repeat samples. Start your loop at loader.epoch, or do not load the state."
            )
        if position.epoch == progress.epoch and (progress.steps or progress.early or progress.finished):
            if skip in (None, progress.steps):
                return state
            if skip or position.is_told or progress.steps < self.steps(settings):
                raise refusal(f"has had {progress.steps} batches of its epoch, but {skip} are to be skipped.")
            position.epoch += 1  # it was saved at an epoch's last step, and the caller is at the next epoch's first
        if self.replayed:  # which has set the sampler's generators back
            self.replayed = None
            restore_own(state.generators, settings.own_generators)
        return None

    def _fresh(self, settings: LoaderSettings, skip: int, keeps_workers: bool) -> Pass:
        batching, epoch = settings.batching, self.position.epoch
        progress = Progress(epoch, [Stretch(batching, skip, self._lengths(batching, settings))])
        seeds = EpochSeeds(self.global_seed(settings), self.order_seed(settings), epoch)
        base_seed = self.base_seed if keeps_workers else None
        follows_torch = self.follows_torch(settings)
        if base_seed is None and (self.inventory.leaves or (skip and not follows_torch)):
            base_seed = seeds.for_workers(settings.rank)
        elif base_seed is None:
            with self.generators.drawing(settings.own_generators, matters=follows_torch):
                base_seed = _drawn_seed(settings.generator)
        if follows_torch:
            progress.base_seed, seeds = base_seed, seeds._replace(global_seed=base_seed)
        if settings.shuffles_as_sampler:
            progress.torch_seed = seeds.seed + epoch
        self.base_seed = base_seed
        return Pass(settings, progress, seeds, is_resumed=False, base_seed=base_seed)

    def follows_torch(self, settings: LoaderSettings) -> bool:
        """Whether a pass draws from torch's generator as a DataLoader does: on one rank, with its arguments alone."""
        if self.inventory.leaves or settings.batching.world_size > 1 or self.weights or settings.seed is not None:
            return False
        return settings.generator is not None or not self.position.is_told

    def _resumed(self, state: State, settings: LoaderSettings) -> Pass:
        progress = self.continued(state.progress, settings)
        known = [progress.base_seed, state.global_seed, self.global_seed(settings)]
        global_seed = next(seed for seed in known if seed is not None)
        seeds = EpochSeeds(global_seed, state.order.seed, progress.epoch, progress.order_version)
        self.base_seed = seeds.for_workers(settings.rank) if progress.base_seed is None else progress.base_seed
        if not (progress.is_midway or self.position.is_told):
            warnings.warn(
                f"The state is from the last step of epoch {progress.epoch}, so this pass is empty. If your loop has "
                "gone on to the next epoch, tell the loader with set_epoch.",
                stacklevel=2,
            )
        return Pass(settings, progress, seeds, is_resumed=True, base_seed=self.base_seed)

    def continued(self, progress: Progress, settings: LoaderSettings) -> Progress:
        """A copy of a loaded progress, whose last stretch has today's settings."""
        progress, batching = copy.deepcopy(progress), settings.batching
        progress.stretches = [stretch for stretch in progress.stretches if stretch.steps or progress.early]
        for stretch in progress.stretches if progress.is_midway else ():
            if stretch.lengths != self._lengths(stretch.batching, settings):
                raise refusal("is of other data: the samples had other lengths, or another crop.")
        last = progress.stretches[-1].batching if progress.stretches else None
        if last and (last == batching or (settings.sampler and _cut_of(last) == _cut_of(batching))):
            return progress
        if progress.is_midway and (settings.sampler or progress.early):
            cause = "a sampler or a generator" if settings.sampler else "in_order=False"
            raise refusal(f"was saved with other ranks or other batches, which {cause} cannot make up for.")
        progress.finished = not progress.is_midway
        progress.stretches.append(Stretch(batching, 0, self._lengths(batching, settings)))
        return progress

    def batches(self, this_pass: Pass) -> Batches | Iterator[Any]:
        """The batches from a pass's present step on. Only a sampler of a user's dataset is drawn from as needed."""
        settings, progress = this_pass.settings, this_pass.progress
        if progress.finished:
            return Batches.cut(np.empty(0, int), np.empty(0, int))
        if settings.sampler:
            return self._sampled_batches(this_pass)
        if progress.base_seed is not None and settings.shuffle and progress.torch_seed is None:
            with self.generators.drawing({}):
                progress.torch_seed = _drawn_seed()
        batches = self.planned_batches(progress, settings, this_pass.seeds.seed)
        this_pass.last_step, this_pass.repeats = progress.steps + len(batches) - 1, batches.repeats
        if (budget := self.plan(settings).budget) and not self._has_warned:
            self._has_warned = True
            self.inventory.warn_of_long_samples(budget, settings.batching.batch_seconds is not None)
        return batches

    def planned_batches(self, progress: Progress, settings: LoaderSettings, seed: int) -> Batches:
        *earlier, (plan, steps) = (
            (self._planned(each.batching, settings.shuffle, seed, progress.order_version)[0], each.steps)
            for each in progress.stretches
        )
        return plan.batches(Cursor(progress.epoch, steps, tuple(earlier), progress.torch_seed), settings.rank)

    def steps_left(self, settings: LoaderSettings) -> int | None:
        """The steps that a loaded state has left, if it is midway and goes on with other batches."""
        if (state := self.position.loaded) is None or not state.progress.is_midway:
            return None
        if len((progress := self.continued(state.progress, settings)).stretches) == 1:
            return None
        return len(self.planned_batches(progress, settings, state.order.seed))

    def _sampled_batches(self, this_pass: Pass) -> Batches | Iterator[Any]:
        settings, progress = this_pass.settings, this_pass.progress
        sampler = settings.sampler
        assert sampler is not None
        if this_pass.is_resumed:
            samples, is_ours = self.inventory.samples, bool(self.inventory.leaves)
            run = self.replayed or sampling.replay(progress, settings, this_pass.seeds, samples, is_ours)
            self.replayed = None
        else:
            run = sampling.start(progress, settings, self.generators)
        this_pass.sampler_checksums = run.checksums
        batches: Iterator[Any] = run
        if settings.deals_sampler:
            batches = sampler.dealt(run, settings.batching, settings.rank, partial(setattr, this_pass, "repeats"))
        if not self.inventory.leaves:
            return islice(batches, progress.steps, None)
        whole = sampler.listed(batches, self.inventory.samples)
        if settings.batching.bucket:
            alone = settings.batching._replace(world_size=1)
            whole = self.plan(settings._replace(batching=alone)).batches_of(whole.rows)
        this_pass.last_step = len(whole) - 1
        return whole.from_step(progress.steps)

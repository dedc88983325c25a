"""A schedule's place as a state, and back."""

import copy
from typing import Any

import torch

from loaderbench.loading.order import sampling
from loaderbench.loading.order.generators import Generators, initial_seeds
from loaderbench.loading.order.position import LoaderSettings
from loaderbench.loading.order.schedule import Schedule
from loaderbench.loading.order.seeds import EpochSeeds
from loaderbench.loading.order.state import FORMAT_VERSION, Data, Order, Progress, Saver, State, check_fits, refusal


def _about(schedule: Schedule, settings: LoaderSettings, seed: int) -> tuple[Data, Order]:
    inventory = schedule.inventory
    order = Order(settings.shuffle, seed, schedule.weights, settings.sampler is not None)
    return Data(inventory.samples, inventory.checksum, inventory.some_sizes), order


def state_of(schedule: Schedule, settings: LoaderSettings, keeps_abandoned: bool = True) -> dict[str, Any]:
    """A schedule's place as a plain state. A pass that was left early counts only with ``keeps_abandoned``."""
    position, current = schedule.position, schedule.position.current()
    loaded = position.loaded.progress if position.loaded else None
    global_seed: int | None = schedule.global_seed(settings)
    seed = schedule.order_seed(settings)
    if current and (keeps_abandoned or current.is_open or not current.progress.is_midway):
        progress, settings, seed = copy.copy(current.progress), current.settings, current.seeds.seed
        progress.sampled = sampling.so_far(current)
        global_seed = current.seeds.global_seed if progress.base_seed is None else global_seed
    elif loaded and position.epoch in (loaded.epoch, loaded.epoch + loaded.finished):
        progress = loaded
    else:
        progress = Progress(position.epoch)
    if progress.finished:  # without equal_steps, the ranks have made different numbers of steps
        progress = Progress(progress.epoch, finished=True, base_seed=progress.base_seed)
    generators, saver = schedule.generators.saved(settings.own_generators), None
    if settings.batching.world_size > 1:
        global_seed = global_seed if progress.order_version == 1 else None
        if progress.early or (settings.sampler and generators and not settings.deals_sampler):
            saver = Saver(settings.rank, initial_seeds(generators, settings.own_generators))
    return State(*_about(schedule, settings, seed), global_seed, progress, FORMAT_VERSION, generators, saver).plain()


def _check_saver(state: State, settings: LoaderSettings) -> None:
    saver, progress = state.saver, state.progress
    if saver is None or saver.rank == settings.rank:
        return
    if progress.early or saver.seeds != initial_seeds(state.generators, settings.own_generators):
        if progress.is_midway:
            cause = "in_order=False" if progress.early else "a sampler that each rank seeds differently"
            raise refusal(f"is rank {saver.rank}'s. With {cause}, each rank must save and load its own state.")
        state.generators, progress.finished = {}, progress.has_last_batch or progress.finished


def load(schedule: Schedule, state: State, settings: LoaderSettings, is_settled: bool) -> None:
    """Have the next pass go on from a state. Unless the loader's share ``is_settled``, that pass checks the ranks."""
    progress, seed = state.progress, state.order.seed if settings.seed is None else settings.seed
    check_fits(state, *_about(schedule, settings, seed))
    _check_saver(state, settings)
    if is_settled:
        schedule.continued(progress, settings)
    generators, replayed = Generators(), None
    generators.load(state.generators, settings.own_generators)
    if settings.sampler:
        epoch = progress.epoch + progress.finished
        settings.sampler.set_epoch(epoch if progress.sampler_epoch is None else progress.sampler_epoch)
        if progress.is_midway:
            seeds = EpochSeeds(state.global_seed or 0, seed, progress.epoch)
            replayed = sampling.replay(
                progress, settings, seeds, schedule.inventory.samples, bool(schedule.inventory.leaves)
            )
    schedule.position.load(state)
    schedule.generators, schedule.replayed, schedule.base_seed = generators, replayed, progress.base_seed
    schedule.inherited, schedule.seed_at_load = state, torch.initial_seed()

"""All that we change in accelerate, which knows only torch's DataLoader.

``prepare`` would ignore a DirectLoader and shard a stream a second time, ``skip_first_batches`` would rebuild a
DirectLoader as a DataLoader, and ``gather_for_metrics`` would fail on its batches of different sizes.
"""

import copy
import functools
import json
import warnings
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar

import torch
import wrapt
from torch.utils._pytree import tree_leaves, tree_map
from torch.utils.data import DataLoader

from loaderbench.errors import DataError, UsageError
from loaderbench.io.files import write_atomically
from loaderbench.loading.frameworks.base import Framework, Hosted, patch
from loaderbench.loading.order import checkpoint
from loaderbench.loading.order.batch_sampler import PlanSampler
from loaderbench.loading.order.position import LoaderSettings, Pass
from loaderbench.loading.order.schedule import is_users_iterable
from loaderbench.loading.order.seeds import manual_seed
from loaderbench.loading.share import Share
from loaderbench.observer import Tally


class _ActivePass:
    """A pass as accelerate sees one. At its last batch, ``accumulate`` steps however few batches it has gathered."""

    end_of_dataloader = False
    remainder = 0  # so that accelerate cuts nothing off the last batch
    own_samples = 0  # in this rank's batch, less those that only even out the ranks
    repeats = 0
    is_filler = False  # the batch stands in for one whose samples were all unreadable
    has_trained = False


@dataclass
class Accelerate(Framework):
    splits_batches: bool = False
    shards: bool = True  # the user has given no share
    trains: bool = False  # a pass that is left early is worth resuming, as one for validation is not
    lacks_state: bool = False  # a checkpoint has been loaded that has no state for this loader
    _active: dict[Pass, _ActivePass] = field(default_factory=dict)

    looks_ahead: ClassVar = True
    counts_epochs: ClassVar = True
    restarts_streams: ClassVar = True

    def adjusted(self, settings: LoaderSettings, is_ours: bool, is_plain: bool) -> LoaderSettings:
        batching, sampler = settings.batching, settings.sampler
        if self.splits_batches:
            if not batching.batch_size or batching.limit or batching.batch_size % batching.world_size:
                raise UsageError(
                    f"split_batches needs a batch_size that is a multiple of the {batching.world_size} ranks, and no "
                    "budget or batch_sampler. Turn it off, and give each rank's size."
                )
            batching = batching._replace(batch_size=batching.batch_size // batching.world_size)
        if is_plain and not sampler and not (is_ours and settings.shuffle):
            batching = batching._replace(dealing="batches" if is_ours else "filled")
        deals_sampler = self.shards and sampler is not None and not sampler.knows_its_rank
        return settings._replace(batching=batching, shared_seed=self.seed or 0, deals_sampler=deals_sampler)

    def pass_begins(self, loader: Any) -> None:
        """Tell the epoch to the dataset and the sampler, and make a shared sampler's generator rank 0's."""
        from accelerate.utils import synchronize_rng_states

        if not loader._is_ours and hasattr(loader.dataset, "set_epoch"):
            loader.dataset.set_epoch(loader.epoch)
        if sampler := loader._sampler:
            sampler.set_epoch(loader.epoch)
            for generator in sampler.generators.values() if loader._settings().deals_sampler else ():
                synchronize_rng_states(["generator"], generator)

    def batch_handed_out(self, this_pass: Pass, tally: Tally, is_last: bool) -> None:
        from accelerate.state import GradientState

        if (active := self._active.get(this_pass)) is None:
            active = self._active[this_pass] = _ActivePass()
            GradientState()._add_dataloader(active)
        active.end_of_dataloader, active.is_filler = is_last, bool(tally.repeated)
        active.repeats = min(this_pass.repeats, tally.samples) if is_last else 0
        active.own_samples = tally.samples - active.repeats
        is_shuffled = this_pass.settings.shuffle or this_pass.settings.sampler is not None
        self.trains |= active.has_trained or (is_shuffled and torch.is_grad_enabled())

    def pass_ended(self, this_pass: Pass) -> None:
        from accelerate.state import GradientState

        if (active := self._active.pop(this_pass, None)) is not None:
            self.trains |= active.has_trained
            if active in GradientState().dataloader_references:
                GradientState()._remove_dataloader(active)


def _from_rank_zero(value: int) -> int:
    from accelerate.utils import broadcast_object_list

    return int(broadcast_object_list([value])[0])


def _model_is_shared(accelerator: Any) -> bool:
    """Whether several ranks hold parts of one model, and so need the same batches."""
    state, parallel = accelerator.state, getattr(accelerator, "parallelism_config", None)
    deepspeed = getattr(getattr(state, "deepspeed_plugin", None), "deepspeed_config", {})
    megatron = getattr(state, "megatron_lm_plugin", None)
    sizes = [
        getattr(parallel, "non_data_parallel_size", 1),
        deepspeed.get("tensor_parallel", {}).get("autotp_size", 1),
        getattr(getattr(state, "torch_tp_plugin", None), "tp_size", 1),
        *(getattr(megatron, name, 1) for name in ("tp_degree", "pp_degree")),
    ]
    return any(isinstance(size, int) and size > 1 for size in sizes)


def _adopt(accelerator: Any, loader: Any, is_placed: bool | None) -> Any:
    if not isinstance(loader._framework, Accelerate):
        loader._framework = _framework_for(accelerator, loader)
        loader._settings()  # which refuses what does not fit
        is_placed = accelerator.device_placement if is_placed is None else is_placed
        if loader.device is None and is_placed and accelerator.device.type != "cpu":
            loader.device = accelerator.device
    if not hasattr(accelerator, "_direct_loaders"):
        accelerator._direct_loaders = []
        accelerator.register_save_state_pre_hook(functools.partial(_save_all, weakref.proxy(accelerator)))
        accelerator.register_load_state_pre_hook(functools.partial(_load_all, weakref.proxy(accelerator)))
    if loader not in _loaders_of(accelerator).values():
        accelerator._direct_loaders.append(weakref.ref(loader))
    return loader


def _framework_for(accelerator: Any, loader: Any) -> Accelerate:
    shards, ranks = loader._world_size is None and loader._rank is None, accelerator.num_processes
    framework = Accelerate(splits_batches=accelerator.split_batches, shards=shards)
    if is_users_iterable(loader.dataset):
        if shards and ranks > 1:
            raise UsageError(
                "accelerate shares out a DataLoader's IterableDataset among the ranks, and DirectLoader does not. "
                "If the dataset shards itself by rank, give world_size=1. Otherwise use a DataLoader."
            )
        return framework
    if shards and _model_is_shared(accelerator):
        raise UsageError("Ranks that share a model need the same batches. Give the data-parallel rank and world_size.")
    framework.share, framework.equal_steps = Share(accelerator.process_index, ranks), accelerator.even_batches
    if shards and ranks > 1:
        if loader.shuffle and loader.seed is None and (loader.generator is not None or not loader._is_ours):
            own = manual_seed() if loader.generator is None else loader.generator.initial_seed()
            framework.seed = _from_rank_zero(own)
        for layer in loader._sampler.layers() if loader._sampler and not loader._sampler.knows_its_rank else ():
            if getattr(layer, "generator", False) is None:  # accelerate gives it one, which all ranks then share
                layer.generator = torch.Generator().manual_seed(int(torch.empty((), dtype=torch.int64).random_()))
    return framework


# Checkpoints. The accelerator holds its loaders weakly, so that one that is dropped takes its workers along.


def _loaders_of(accelerator: Any) -> dict[int, Any]:
    """The loaders that are still in use, by the order in which they were prepared."""
    loaders = enumerate(reference() for reference in getattr(accelerator, "_direct_loaders", ()))
    return {number: loader for number, loader in loaders if loader is not None}


def save_state(accelerator: Any, state: dict[str, Any], stem: Path) -> None:
    """Save a loader's state once on each machine, and for each rank if something in it is that rank's alone."""
    if accelerator.is_local_main_process:
        write_atomically(Path(f"{stem}.json"), json.dumps(state).encode())
    if "saver" in state:
        write_atomically(Path(f"{stem}_rank{accelerator.process_index}.json"), json.dumps(state).encode())
    else:
        Path(f"{stem}_rank{accelerator.process_index}.json").unlink(missing_ok=True)


def saved_state(accelerator: Any, stem: Path) -> dict[str, Any] | None:
    paths = [Path(f"{stem}_rank{accelerator.process_index}.json"), Path(f"{stem}.json")]
    return next((json.loads(path.read_bytes()) for path in paths if path.exists()), None)


def _save_all(accelerator: Any, models: Any, weights: Any, folder: str) -> None:
    for number, loader in _loaders_of(accelerator).items():
        state = checkpoint.state_of(loader._schedule, loader._settings(), keeps_abandoned=loader._framework.trains)
        save_state(accelerator, state, Path(folder, f"direct_loader_{number}"))


def _load_all(accelerator: Any, models: Any, folder: str) -> None:
    if not accelerator._optimizers and any(Path(folder).glob("optimizer*")):
        return  # a script that only evaluates a checkpoint of training has other loaders
    for number, loader in _loaders_of(accelerator).items():
        state = saved_state(accelerator, Path(folder, f"direct_loader_{number}"))
        loader._framework.lacks_state = state is None
        try:
            if state:
                loader.load_state_dict(state)
        except DataError as error:
            raise DataError(f"{error} To start without it, prepare the loader after load_state.") from None


# The patches.


class _Skipping(wrapt.ObjectProxy):  # type: ignore[type-arg]
    """What ``skip_first_batches`` gives: the loader less its first batches, which are not read."""

    def __init__(self, loader: Any, batches: int) -> None:
        super().__init__(loader)
        self._self_batches = batches

    def __iter__(self) -> Iterator[Any]:
        self.__wrapped__._skip = self._self_batches
        batches: Iterator[Any] = iter(self.__wrapped__)
        return batches

    def __len__(self) -> int:
        return max(len(self.__wrapped__) - self._self_batches, 0)


def _skip_first_batches(original: Callable[..., Any], dataloader: Any, num_batches: int = 0) -> Any:
    loader: Any = dataloader
    if not isinstance(dataloader, Hosted):
        return original(dataloader, num_batches)
    if num_batches and loader.shuffle and getattr(loader._framework, "lacks_state", False):
        cause = (
            "The checkpoint has no state of this shuffled DirectLoader. If another loader was in use when it was "
            "saved, skipping batches would repeat some samples and lose others."
        )
        if not loader._is_ours and loader.seed is None:
            raise DataError(f"{cause} Skip none (ignore_data_skip=True), or give the seed= that the order had.")
        warnings.warn(cause, stacklevel=3)
    return _Skipping(loader, num_batches)


def _prepare(original: Callable[..., Any], accelerator: Any, *objects: Any, **keywords: Any) -> Any:
    placed = zip(objects, keywords.get("device_placement") or [None] * len(objects), strict=False)
    loaders = [_adopt(accelerator, each, is_placed) for each, is_placed in placed if isinstance(each, Hosted)]
    has_scheduler = any(isinstance(each, torch.optim.lr_scheduler.LRScheduler) for each in objects)
    steps_for_all = accelerator.step_scheduler_with_optimizer and not accelerator.split_batches
    if has_scheduler and steps_for_all and any(each._has_told_own_length for each in _loaders_of(accelerator).values()):
        raise UsageError(
            "len(loader) gave this rank's steps before prepare, where accelerate's scheduler counts those of all "
            "ranks, so it would end early. Make the Accelerator first and leave out equal_steps, which prepare sets."
        )
    deepspeed, key = getattr(accelerator.state, "deepspeed_plugin", None), "train_micro_batch_size_per_gpu"
    if loaders and deepspeed and deepspeed.is_auto(key):  # which accelerate fills in only from a DataLoader
        sizes = [loader.total_batch_size and loader.total_batch_size // loader.world_size for loader in loaders]
        if not all(sizes):
            raise UsageError(f"Batches of varying size cannot tell DeepSpeed its {key}. Give a number in its config.")
        deepspeed.deepspeed_config[key] = min(sizes) if deepspeed.is_train_batch_min else max(sizes)
    return original(accelerator, *objects, **keywords)


def _prepare_data_loader(
    original: Callable[..., Any], accelerator: Any, data_loader: Any, *more: Any, **named: Any
) -> Any:
    if isinstance(data_loader, Hosted):
        return _adopt(accelerator, data_loader, more[0] if more else named.get("device_placement"))
    return original(accelerator, _to_be_sharded(data_loader, accelerator.num_processes), *more, **named)


def _to_be_sharded(loader: Any, processes: int) -> Any:
    """A DataLoader that has the samples of all ranks, as accelerate assumes."""
    if not isinstance(loader, DataLoader) or getattr(loader, "_is_accelerate_prepared", False):
        return loader
    if isinstance(loader.batch_sampler, PlanSampler) and min(loader.batch_sampler.world_size, processes) > 1:
        raise UsageError("accelerator.prepare would shard this batch_sampler again. Leave out its rank and world_size.")
    if hasattr(type(loader.dataset), "unsharded"):
        loader = copy.copy(loader)
        vars(loader)["dataset"] = loader.dataset.unsharded()  # a DataLoader refuses to have it assigned
    return loader


def _gathered(accelerator: Any, active: _ActivePass, tensor: torch.Tensor) -> torch.Tensor:
    """Gather any number of rows from each rank, where accelerate needs as many from each."""
    tensor = torch.atleast_1d(tensor)[: 0 if active.is_filler else None]
    counts = accelerator.gather(torch.tensor([len(tensor)], device=tensor.device)).tolist()
    padded = accelerator.gather(accelerator.pad_across_processes(tensor)).unflatten(0, (len(counts), max(counts)))
    return torch.cat([rows[:count] for rows, count in zip(padded, counts, strict=True)])


def _gather_for_metrics(
    original: Callable[..., Any], accelerator: Any, input_data: Any, use_gather_object: bool = False
) -> Any:
    """Gather a step's values. The samples that even out the last step come last, and are cut off."""
    active, own = accelerator.gradient_state.active_dataloader, None
    if not isinstance(active, _ActivePass):
        return original(accelerator, input_data, use_gather_object)
    if active.end_of_dataloader:
        counts = torch.tensor([[active.own_samples, active.repeats]], device=accelerator.device)
        samples, repeats = accelerator.gather(counts).sum(0).tolist()
        own = samples if repeats else None
    if use_gather_object or not all(map(torch.is_tensor, tree_leaves(input_data))):
        is_dropped = active.is_filler and isinstance(input_data, list | tuple)
        gathered = original(accelerator, [] if is_dropped else input_data, use_gather_object)
        return gathered if own is None else gathered[:own]
    return tree_map(lambda tensor: _gathered(accelerator, active, tensor)[:own], input_data)


def _backward(original: Callable[..., Any], accelerator: Any, *arguments: Any, **keywords: Any) -> Any:
    if isinstance(active := accelerator.gradient_state.active_dataloader, _ActivePass):
        active.has_trained = True
    return original(accelerator, *arguments, **keywords)


def _patch(module: Any) -> None:
    patch(module.Accelerator, "prepare", _prepare)
    patch(module.Accelerator, "prepare_data_loader", _prepare_data_loader)
    patch(module.Accelerator, "gather_for_metrics", _gather_for_metrics)
    patch(module.Accelerator, "backward", _backward)
    patch(module, "skip_first_batches", _skip_first_batches)


@functools.cache
def install() -> None:
    wrapt.register_post_import_hook(_patch, "accelerate.accelerator")

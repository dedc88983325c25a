"""All that we change in accelerate, which knows only torch's DataLoader. Other loaders are left as they are.

``prepare`` would ignore a DirectLoader and shard a stream a second time, ``skip_first_batches`` would rebuild a
DirectLoader as a DataLoader, and ``gather_for_metrics`` would fail on its batches of different sizes.
"""

import contextlib
import copy
import functools
import inspect
import json
import sys
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
import wrapt
from torch.utils._pytree import tree_leaves, tree_map
from torch.utils.data import DataLoader

from loaderbench.errors import UsageError
from loaderbench.io.files import write_atomically
from loaderbench.loading.order.batch_sampler import BatchSampler


class Preparable:
    """What the hooks ask of a DirectLoader."""

    state_dict: Callable[[], dict[str, Any]]
    load_state_dict: Callable[[dict[str, Any]], None]
    _prepare: Callable[[Any], None]
    _skipping: Callable[[int], Any]


class GradientSync:
    """A pass as accelerate sees one. At its last batch, ``accumulate`` steps however few batches it has gathered."""

    end_of_dataloader = False
    remainder = 0  # so that accelerate cuts nothing off the last batch
    is_repeat = False  # this rank's batch only evens out the steps

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        from accelerate.state import GradientState

        state = GradientState()
        state._add_dataloader(self)
        try:
            yield
        finally:
            state._remove_dataloader(self)


def _save_with(accelerator: Any, loader: Preparable) -> None:
    """Have ``save_state`` and ``load_state`` keep its state, in a file of its own."""
    loaders = vars(accelerator).setdefault("_direct_loaders", [])
    if loader in loaders:
        return
    name = f"direct_loader_{len(loaders)}.json"
    loaders.append(loader)

    def save(models: Any, weights: Any, folder: str) -> None:
        if accelerator.is_local_main_process:
            write_atomically(Path(folder, name), json.dumps(loader.state_dict()).encode())

    def load(models: Any, folder: str) -> None:
        if (path := Path(folder, name)).exists():
            loader.load_state_dict(json.loads(path.read_bytes()))
        else:
            warnings.warn(f"{folder} has no {name}, so that DirectLoader is not resumed.", stacklevel=2)

    accelerator.register_save_state_pre_hook(save)
    accelerator.register_load_state_pre_hook(load)


def _adopt(accelerator: Any, loader: Preparable) -> Preparable:
    loader._prepare(accelerator)
    _save_with(accelerator, loader)
    return loader


def _to_be_sharded(loader: Any, processes: int) -> Any:
    """A DataLoader that has the samples of all ranks, as accelerate assumes."""
    if not isinstance(loader, DataLoader) or getattr(loader, "_is_accelerate_prepared", False):
        return loader
    if isinstance(loader.batch_sampler, BatchSampler) and min(loader.batch_sampler.world_size, processes) > 1:
        raise UsageError("accelerator.prepare would shard this batch_sampler again. Leave out its rank and world_size.")
    if hasattr(type(loader.dataset), "unsharded"):
        loader = copy.copy(loader)
        vars(loader)["dataset"] = loader.dataset.unsharded()  # a DataLoader refuses to have it assigned
    return loader


def _gathered(accelerator: Any, tensor: torch.Tensor) -> torch.Tensor:
    """accelerate's own gathering needs as many rows from each rank, since it would have repeated samples."""
    tensor = torch.atleast_1d(tensor)
    if accelerator.gradient_state.active_dataloader.is_repeat:
        tensor = tensor[:0]
    counts = accelerator.gather(torch.tensor([len(tensor)], device=tensor.device)).tolist()
    padded = accelerator.gather(accelerator.pad_across_processes(tensor)).unflatten(0, (len(counts), max(counts)))
    return torch.cat([rows[:count] for rows, count in zip(padded, counts, strict=True)])


def _patch(module: Any) -> None:
    prepare, prepare_data_loader = module.Accelerator.prepare, module.Accelerator.prepare_data_loader
    skip, gather_for_metrics = module.skip_first_batches, module.Accelerator.gather_for_metrics

    @functools.wraps(prepare)
    def prepare_any(accelerator: Any, *objects: Any, **keywords: Any) -> Any:
        for each in objects:
            if isinstance(each, Preparable):
                _adopt(accelerator, each)
        return prepare(accelerator, *objects, **keywords)

    @functools.wraps(prepare_data_loader)
    def prepare_any_loader(accelerator: Any, data_loader: Any, *arguments: Any, **keywords: Any) -> Any:
        if isinstance(data_loader, Preparable):
            return _adopt(accelerator, data_loader)
        data_loader = _to_be_sharded(data_loader, accelerator.num_processes)
        return prepare_data_loader(accelerator, data_loader, *arguments, **keywords)

    @functools.wraps(gather_for_metrics)
    def gather_any(accelerator: Any, input_data: Any, use_gather_object: bool = False) -> Any:
        is_ours = isinstance(accelerator.gradient_state.active_dataloader, GradientSync)
        if is_ours and not use_gather_object and all(map(torch.is_tensor, tree_leaves(input_data))):
            return tree_map(functools.partial(_gathered, accelerator), input_data)
        return gather_for_metrics(accelerator, input_data, use_gather_object)

    @functools.wraps(skip)
    def skip_in_any(dataloader: Any, num_batches: int = 0) -> Any:
        if isinstance(dataloader, Preparable):
            return dataloader._skipping(num_batches)
        return skip(dataloader, num_batches)

    module.Accelerator.prepare, module.Accelerator.prepare_data_loader = prepare_any, prepare_any_loader
    module.Accelerator.gather_for_metrics = gather_any
    for importer in list(sys.modules.values()):  # ``from accelerate import skip_first_batches`` may have run already
        if inspect.getattr_static(importer, "skip_first_batches", None) is skip:  # which wakes no lazy module
            vars(importer)["skip_first_batches"] = skip_in_any


@functools.cache
def install() -> None:
    """Now, or as soon as the program imports accelerate."""
    wrapt.register_post_import_hook(_patch, "accelerate.accelerator")

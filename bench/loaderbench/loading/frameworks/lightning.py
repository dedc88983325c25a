"""All that we change in Lightning, which shards only torch's DataLoader, and does not always load a loader's state."""

import functools
import os
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar

import wrapt
from torch.utils.data import DistributedSampler

from loaderbench.errors import UsageError
from loaderbench.loading.frameworks.base import Framework, Hosted, patch
from loaderbench.loading.order.position import LoaderSettings
from loaderbench.loading.order.samplers import UserSampler
from loaderbench.loading.order.schedule import is_users_iterable
from loaderbench.loading.order.state import refusal
from loaderbench.loading.share import Share


@dataclass
class Lightning(Framework):
    pads: bool = False  # Lightning would give a DataLoader a DistributedSampler, which repeats samples to even out
    shuffles: bool = False  # and that sampler would shuffle

    starts_late: ClassVar = True
    looks_ahead: ClassVar = True
    restarts_streams: ClassVar = True

    def adjusted(self, settings: LoaderSettings, is_ours: bool, is_plain: bool) -> LoaderSettings:
        """A user's own dataset gets the batches that it would get from a DistributedSampler."""
        settings = settings._replace(shared_seed=self.seed or 0)
        if is_ours or settings.sampler or not (is_plain and self.pads and settings.batching.equal_steps):
            return settings
        batching = settings.batching._replace(dealing="padded")
        return settings._replace(batching=batching, shuffles_as_sampler=self.shuffles and settings.seed is None)


def _prepare_dataloader(original: Callable[..., Any], connector: Any, dataloader: Any, shuffle: bool, mode: Any) -> Any:
    if not isinstance(dataloader, Hosted):
        return original(connector, dataloader, shuffle, mode)
    loader: Any = dataloader
    trainer, sampler = connector.trainer, loader._sampler
    framework = loader._framework = Lightning()
    if not (ranks := trainer.distributed_sampler_kwargs) or is_users_iterable(
        loader.dataset
    ):  # the data-parallel ranks
        return loader
    is_wanted = trainer._accelerator_connector.use_distributed_sampler
    if is_wanted or sampler or loader.shuffle or loader._equal_steps:
        framework.share = Share(ranks["rank"], ranks["num_replicas"], is_inferred=not (is_wanted or sampler))
    framework.equal_steps = mode != "predict"
    if loader._world_size is not None or loader._rank is not None:
        return loader
    framework.seed, framework.shuffles = int(os.getenv("PL_GLOBAL_SEED", 0)), shuffle and not trainer.overfit_batches
    framework.pads = is_wanted and mode != "predict"
    if sampler and is_wanted and not (sampler.knows_its_rank or isinstance(sampler.sampler, DistributedSampler)):
        if sampler.gives_batches:
            raise UsageError(
                "Lightning would rebuild this batch_sampler around a DistributedSampler, which DirectLoader cannot. "
                "Shard in the batch_sampler, and give the Trainer use_distributed_sampler=False."
            )
        distributed = sys.modules[original.__module__]._get_distributed_sampler
        wrapped = distributed(loader, shuffle, trainer.overfit_batches, mode, **ranks)
        loader._sampler = UserSampler(wrapped, gives_batches=False)
    return loader


def _check_dataloader_iterable(original: Callable[..., Any], dataloader: Any, *arguments: Any, **keywords: Any) -> Any:
    """Lightning's check would begin a pass before the loader knows its rank."""
    return None if isinstance(dataloader, Hosted) else original(dataloader, *arguments, **keywords)


def _resolve_overfit_batches(original: Callable[..., Any], combined_loader: Any, *arguments: Any, **named: Any) -> Any:
    """Turn shuffling off, for which Lightning would build the loader anew as a DataLoader."""
    for loader in combined_loader.flattened:
        if isinstance(loader, Hosted):
            vars(loader)["shuffle"] = False
    return original(combined_loader, *arguments, **named)


def _set_sampler_epoch(original: Callable[..., Any], dataloader: Any, epoch: int) -> Any:
    return dataloader.set_epoch(epoch) if isinstance(dataloader, Hosted) else original(dataloader, epoch)  # type: ignore[attr-defined]


def _reset(original: Callable[[Any], None], fit_loop: Any) -> None:
    """Load the states, which Lightning skips after ``estimated_stepping_batches``, and mend its count of batches.

    Lightning ends an epoch by its own count. On other ranks, another number of batches is left than it thinks.
    """
    loaders = fit_loop._combined_loader.flattened if fit_loop._combined_loader is not None else []
    if ours := [loader for loader in loaders if isinstance(loader, Hosted)]:
        fit_loop._load_combined_loader_states()
    loader: Any
    for loader in ours:
        if (steps := loader._schedule.steps_left(loader._settings())) is None:
            continue
        if len(loaders) > 1 or steps > len(loader) or fit_loop.max_batches != len(loader):
            raise refusal(
                "was saved with other ranks or other batches, and Lightning's count of batches would not fit."
            )
        counts = fit_loop.epoch_loop.batch_progress.current
        shift = len(loader) - steps - counts.ready
        for name in ("ready", "started", "processed", "completed"):
            setattr(counts, name, getattr(counts, name) + shift)
    original(fit_loop)


def _patch(package: str, fit_loop: Any) -> None:
    connector = sys.modules[f"{package}.trainer.connectors.data_connector"]
    patch(connector._DataConnector, "_prepare_dataloader", _prepare_dataloader)
    patch(connector, "_check_dataloader_iterable", _check_dataloader_iterable)
    patch(connector, "_resolve_overfit_batches", _resolve_overfit_batches)
    patch(fit_loop, "_set_sampler_epoch", _set_sampler_epoch)
    patch(fit_loop._FitLoop, "reset", _reset)


@functools.cache
def install() -> None:
    for package in ("lightning.pytorch", "pytorch_lightning"):
        wrapt.register_post_import_hook(functools.partial(_patch, package), f"{package}.loops.fit_loop")

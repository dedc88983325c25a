"""All that ``watch`` changes in other code. Each module is patched once the script has imported it.

A patch only notes the time around a call, and does nothing in a thread that is not inside a watched loader.
"""

import functools
import threading
import weakref
from collections.abc import Callable, Iterator
from multiprocessing.process import BaseProcess
from typing import Any

import wrapt

from loaderbench.harness.watch import safety
from loaderbench.harness.watch.safety import safe
from loaderbench.harness.watch.stopwatch import Stopwatch, this_thread, timed
from loaderbench.observer import Observer
from loaderbench.system.patching import wrap

_is_installed = _watches_every_loader = False
_pinners: "weakref.WeakKeyDictionary[threading.Thread, Stopwatch]" = weakref.WeakKeyDictionary()


def _stage(name: str) -> Callable[..., Any]:
    return functools.partial(timed, name)


@safe
def _record_of(loader: Any) -> Any:
    from loaderbench.harness.watch.recorder import the_recorder

    return the_recorder().record_of(loader)


def _iterate(stage: str, original: Callable[[Any], Any], loader: Any) -> Any:
    """Begin a pass, with a record if the loader is the outermost. The loader's own time counts as ``stage``."""
    if stopwatch := this_thread.stopwatch:
        if stopwatch.owner:
            stopwatch.owner.describe(loader)
        return timed("restart", original, loader)
    if _watches_every_loader and (record := _record_of(loader)):
        return record.iterate(lambda: original(loader), stage)
    return original(loader)


def _make_batch(original: Callable[..., Any], *arguments: Any) -> Any:
    batch = timed("dataset", original, *arguments)
    if stopwatch := this_thread.stopwatch:
        stopwatch.batch_is_made()
    return batch


def _fetch(original: Callable[..., Any], fetcher: Any, *arguments: Any) -> Any:
    if this_thread.stopwatch is None or not this_thread.stopwatch.weight or not hasattr(fetcher, "collate_fn"):
        return original(fetcher, *arguments)
    collate = fetcher.collate_fn
    fetcher.collate_fn = functools.partial(timed, "collate", collate)
    try:
        return _make_batch(original, fetcher, *arguments)
    finally:
        fetcher.collate_fn = collate


def _begin_epoch(original: Callable[..., Any], iterator: Any, *arguments: Any, **keywords: Any) -> Any:
    """Time a DataLoader's ``iter`` on its sampler, and learn which thread pins for that loader."""
    stopwatch, thread = this_thread.stopwatch, getattr(iterator, "_pin_memory_thread", None)
    if stopwatch and stopwatch.owner and thread:
        _pinners[thread] = stopwatch.owner.pinning
    return timed("sampler", original, iterator, *arguments, **keywords)


def _pin(original: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
    this_thread.stopwatch = this_thread.stopwatch or _pinners.get(threading.current_thread())
    return timed("pin", original, *arguments, **keywords)


def _start_process(original: Callable[[Any], None], process: Any) -> None:
    stopwatch = this_thread.stopwatch
    if stopwatch and stopwatch.owner and getattr(process, "_target", None) and not safety.has_failed:
        process._target = stopwatch.owner.watched_target(process._target)
    original(process)


def _patch_torch(module: Any) -> None:
    wrap(module.DataLoader, "__iter__", functools.partial(_iterate, "waiting"))
    iterator, parts = module._BaseDataLoaderIter, module._utils
    wrap(iterator, "__init__", _stage("sampler"))
    wrap(iterator, "_reset", _begin_epoch)
    wrap(iterator, "_next_index", _stage("sampler"))
    wrap(iterator, "__next__", _stage("waiting"))
    wrap(module._MultiProcessingDataLoaderIter, "_shutdown_workers", _stage("restart"))
    wrap(parts.fetch._MapDatasetFetcher, "fetch", _fetch)
    wrap(parts.fetch._IterableDatasetFetcher, "fetch", _fetch)
    wrap(parts.fetch._IterableDatasetFetcher, "__init__", _stage("sampler"))  # which calls iter on the dataset
    wrap(parts.pin_memory, "pin_memory", _pin)


def _patch_torchdata(module: Any) -> None:
    wrap(module.StatefulDataLoader, "__iter__", functools.partial(_iterate, "waiting"))
    wrap(module._StatefulMultiProcessingDataLoaderIter, "_shutdown_workers", _stage("restart"))


def _patch_accelerate(module: Any) -> None:
    for loader in (module.DataLoaderShard, module.DataLoaderDispatcher):
        wrap(loader, "__iter__", functools.partial(_iterate, "device"))


class _DirectObserver(Observer):
    """Times the stages of every DirectLoader."""

    def iterate(self, loader: Any, begin: Callable[[], Iterator[Any]]) -> Any:
        return _iterate("waiting", lambda _: begin(), loader)

    def run(self, stage: str, function: Callable[..., Any], *arguments: Any) -> Any:
        return _make_batch(function, *arguments) if stage == "dataset" else timed(stage, function, *arguments)


def _observe_direct(module: Any) -> None:
    module.DirectLoader.observer = _DirectObserver()


_PATCHES = {
    "torch.utils.data.dataloader": _patch_torch,
    "torchdata.stateful_dataloader.stateful_dataloader": _patch_torchdata,
    "accelerate.data_loader": _patch_accelerate,
    "loaderbench.loading.loader": _observe_direct,
}


@safe
def install(every_loader: bool = False) -> None:
    global _is_installed, _watches_every_loader
    _watches_every_loader |= every_loader
    if not _is_installed:
        _is_installed = True
        wrap(BaseProcess, "start", _start_process)
        for name, patch in _PATCHES.items():
            wrapt.register_post_import_hook(safe(patch), name)

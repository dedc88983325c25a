"""Comparing a store with the dataset that it was made from."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch

from loaderbench.catalog.base import Catalog, Tick
from loaderbench.errors import DataError, printable


def identical(ours: Any, theirs: Any) -> bool:
    """The same structure, and in each tensor the same dtype, shape and bits."""
    if type(ours) is not type(theirs):
        return False
    if isinstance(ours, torch.Tensor):
        bits = (
            tensor.flatten().clone(memory_format=torch.contiguous_format).view(torch.uint8) for tensor in (ours, theirs)
        )
        return (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape) and (not ours.numel() or torch.equal(*bits))
    if isinstance(ours, dict):
        return ours.keys() == theirs.keys() and all(identical(ours[name], theirs[name]) for name in ours)
    if isinstance(ours, list | tuple):
        return len(ours) == len(theirs) and all(map(identical, ours, theirs))
    return repr(ours) == repr(theirs)


def verify(store: Catalog, source: Catalog, load: Callable[[Catalog], Iterator[Any]], tick: Tick) -> None:
    """Compare every sample of the store with the source's. ``load`` gives all the samples of a catalog in order."""

    def differs(key: str) -> DataError:
        return DataError(
            printable(f"The sample '{key}' in {store.root} differs from its source. ")
            + "Remove the store and convert again."
        )

    rows: list[int] = []
    for row, key in enumerate(source.keys):  # the store may lack samples that could not be read
        if len(rows) < len(store) and key == store.keys[len(rows)]:
            rows.append(row)
    if len(rows) < len(store):
        raise differs(store.keys[len(rows)])
    for ours, theirs in zip(load(store), load(source.take(np.array(rows))), strict=True):
        if not identical(ours, theirs):
            raise differs(ours["key"])
        tick(1)

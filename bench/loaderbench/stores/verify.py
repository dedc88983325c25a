"""Comparing a store with the folders that it was made from."""

import bisect
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from loaderbench.errors import DataError, printable
from loaderbench.loading.dataset import GenericDataset
from loaderbench.tally import Tally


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


def verify(store: GenericDataset, source: GenericDataset, tick: Callable[[int], object]) -> None:
    """Read every sample of the store back, and compare it with the source's."""
    rows = np.arange(len(store.keys))
    load = store.reader(rows, None)
    for row in range(len(rows)):
        (sample,) = load([row], Tally())
        at = bisect.bisect_left(source.keys, sample["key"])
        if at == len(source) or not identical([sample], source.load([at], Tally())):
            raise DataError(
                printable(f"The sample '{sample['key']}' in {store.index.source.root} differs from its source. ")
                + "Remove the store and convert again."
            )
        tick(1)

"""Which share of an epoch a loader delivers. Where the user has not said so and it is not plain, we refuse."""

import sys
import time
import zlib
from pathlib import PurePath
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils._pytree import tree_leaves

from loaderbench.errors import UsageError
from loaderbench.loading.ranks import group_store, launched_rank, this_rank

_EITHER = "Give world_size=1 to have all samples here, or rank= and world_size= to have this rank's share."
_SEARCH_DEPTH, _ENTRIES, _CHARACTERS = 3, 8, 200
_WAIT_SECONDS, _POLL_SECONDS = 30, 0.05


class Share(NamedTuple):
    rank: int
    world_size: int
    doubt: str = ""  # why the loader must not run; until it does, it has a DataLoader's length
    allows_look: bool = False  # one batch is delivered in spite of the doubt
    is_inferred: bool = False  # from the process group alone, so the other ranks must agree


def stated_share(rank: int | None, world_size: int | None) -> Share:
    """The share of a loader that was given ``rank``, ``world_size`` or both."""
    launched, launched_size = launched_rank()
    size = launched_size if world_size is None else world_size
    if rank is None and size > 1 and size != launched_size:
        return Share(0, 1, f"world_size is {size}, but this process is one of {launched_size}. Give rank= too.")
    if rank is None:
        rank = launched if size > 1 else 0
    if not 0 <= rank < size:
        if world_size is None and size == 1:  # the group may yet be started
            return Share(0, 1, f"rank is {rank}, but there is no process group. Give world_size= too.")
        raise ValueError(f"rank {rank} is not one of world_size={size}")
    return Share(rank, size)


def inferred_share(shuffle: bool, equal_steps: bool) -> Share:
    """The share of a loader that was given no rank. Asking for ``equal_steps`` shows that it is meant to shard."""
    rank, size = launched_rank()
    if size == 1:
        return Share(0, 1)
    if this_rank()[1] == 1:
        return Share(0, 1, f"This process is one of {size}, but there is no process group to shard by. {_EITHER}")
    if equal_steps:
        return Share(rank, size, is_inferred=True)
    if (state := sys.modules.get("accelerate.state")) and state.AcceleratorState._shared_state:
        doubt = f"accelerate runs {size} ranks, but this DirectLoader has not been through accelerator.prepare."
        return Share(0, 1, f"{doubt} Prepare it. Or: {_EITHER}", allows_look=True)
    if not shuffle:
        return Share(
            0, 1, f"There are {size} ranks, and an unshuffled loader may be meant for one or for all. {_EITHER}"
        )
    return Share(rank, size, is_inferred=True)


def listed_items(holder: Any, samples: int, depth: int = _SEARCH_DEPTH) -> Any:
    """A few entries of each list or array in a dataset that has one for each sample, such as its paths or indices.

    They let ranks tell that their datasets differ, and no sample is loaded for it.
    """
    if isinstance(holder, list | tuple | np.ndarray | torch.Tensor) and getattr(holder, "ndim", True):
        if len(holder) == samples:
            entries = [holder[at] for at in range(0, samples, samples // _ENTRIES + 1)]
            return [leaf for leaf in map(_plain, tree_leaves(entries)) if leaf is not None]
        inner = holder[:_ENTRIES] if isinstance(holder, list | tuple) else ()
    else:
        inner = list(getattr(holder, "__dict__", {}).values())
    return [found for each in inner if depth and (found := listed_items(each, samples, depth - 1))]


def _plain(entry: Any) -> Any:
    if isinstance(entry, np.ndarray | torch.Tensor):
        return [_plain(each) for each in entry.reshape(-1)[:_ENTRIES].tolist()]
    return str(entry)[:_CHARACTERS] if isinstance(entry, str | int | float | PurePath | np.generic) else None


class Agreement:
    """The check that the next rank shards the same data in the same way. It is no collective."""

    STEPS = 1000  # by then the next rank has begun, however many batches are accumulated between collectives

    def __init__(self, description: Any) -> None:
        rank, size = this_rank()
        self._store = group_store(f"share/{zlib.crc32(ascii(description).encode())}")
        self._store.set(str(rank), "")
        self._next = (rank + 1) % size
        self._was_there = self._store.check([str(self._next)])  # the store may be gone once that rank is done

    def insist(self) -> None:
        deadline = time.monotonic() + _WAIT_SECONDS
        while not (self._was_there or self._store.check([str(self._next)])):
            if time.monotonic() > deadline:
                raise UsageError(
                    f"This loader shards by the process group, but rank {self._next} has no loader with the same "
                    "dataset, seed, batches and epoch, so samples would be lost. Give a random_split a seeded "
                    "generator, and call set_epoch if one rank makes extra passes. If this rank has its own data or "
                    f"works alone, say so. {_EITHER}"
                )
            time.sleep(_POLL_SECONDS)

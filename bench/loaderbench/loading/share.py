"""Which share of an epoch a loader delivers. Where the user has not said so and it is not plain, we refuse."""

import sys
import time
import zlib
from collections.abc import Mapping
from itertools import islice
from pathlib import PurePath
from typing import Any, NamedTuple

import numpy as np
import torch

from loaderbench.errors import UsageError
from loaderbench.loading.ranks import group_store, launched_rank, this_rank

_EITHER = "Give world_size=1 to have all samples here, or rank= and world_size= to have this rank's share."
_OUTLINE_DEPTH, _OUTLINE_ITEMS, _OUTLINE_CHARACTERS = 5, 8, 200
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


def outline(value: Any, depth: int = _OUTLINE_DEPTH) -> Any:
    """A few of a dataset's attributes, by which ranks can tell that their datasets differ. No item is loaded."""
    if isinstance(value, str | bytes):
        return value[:_OUTLINE_CHARACTERS]
    if isinstance(value, int | float | range | PurePath | np.generic):
        return str(value)
    if isinstance(value, np.ndarray | torch.Tensor) and value.ndim and all(value.shape):
        places = (np.linspace(0, size - 1, _OUTLINE_ITEMS).astype(int).tolist() for size in value.shape)
        return [outline(each, 0) for each in value[tuple(places)].tolist()]
    if depth and isinstance(value, list | tuple):
        return len(value), [outline(each, depth - 1) for each in value[:: len(value) // _OUTLINE_ITEMS + 1]]
    if depth and type(value) is dict:
        return [outline(each, depth - 1) for each in islice(value.values(), _OUTLINE_ITEMS)]
    if depth and isinstance(attributes := getattr(value, "__dict__", None), Mapping) and not callable(value):
        return [outline(each, depth - 1) for each in attributes.values()]
    return type(value).__name__


class Agreement:
    """The check that the next rank shards the same data in the same way. It is no collective, and is made once."""

    STEPS = 32  # by then a rank that trains in step with this one has begun

    def __init__(self, description: Any) -> None:
        rank, size = this_rank()
        self._store = group_store(f"share/{zlib.crc32(ascii(description).encode())}")
        self._store.set(str(rank), "")
        self._next = (rank + 1) % size
        self.is_reached = self._store.check([str(self._next)])

    def insist(self) -> None:
        deadline = time.monotonic() + _WAIT_SECONDS
        while not (self.is_reached or self._store.check([str(self._next)])):
            if time.monotonic() > deadline:
                raise UsageError(
                    f"This loader shards by the process group, but rank {self._next} has no loader with the same "
                    "dataset, seed and batches, so samples would be lost. Make them alike: a random_split needs a "
                    f"seeded generator. If this rank has its own data or works alone, say so. {_EITHER}"
                )
            time.sleep(_POLL_SECONDS)
        self.is_reached = True

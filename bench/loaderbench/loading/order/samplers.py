"""A user's sampler or batch sampler in place of the plan. As under a DataLoader, its indices are drawn as needed."""

import operator
from collections.abc import Callable, Iterable, Iterator
from itertools import chain, cycle, islice
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import BatchSampler

from loaderbench.columns import Array
from loaderbench.columns.ragged import offsets_of
from loaderbench.errors import UsageError
from loaderbench.loading.order.batches import Batches
from loaderbench.loading.order.batching import Batching
from loaderbench.loading.order.generators import OwnGenerators

# Our datasets read ahead, so an epoch's indices are drawn at its start.
# An endless sampler must then be told from a long one.
_MOST_LAPS, _LEAST_LIMIT = 10, 10**6


def _as_draws(indices: Iterable[Any], samples: int) -> Array:
    try:
        rows = np.fromiter(map(operator.index, indices), np.int64)
    except TypeError as error:
        raise TypeError(f"A sampler must give integers, and a batch_sampler lists of them: {error}") from None
    if len(outside := rows[(rows < -samples) | (rows >= samples)]):
        raise IndexError(f"The sampler gave the index {outside[0]}, but the dataset has {samples:,} samples.")
    rows %= max(samples, 1)
    by_row = np.argsort(rows, kind="stable")
    repeats = np.arange(len(rows)) - rows[by_row].searchsorted(rows[by_row])
    rows[by_row] += repeats * samples
    return rows


class Guarded:
    """Calls ``iter`` on a sampler only once a pass. Some, such as Lhotse's, are their own iterator and start over."""

    def __init__(self, sampler: Any) -> None:
        self._sampler = sampler

    def __iter__(self) -> Iterator[Any]:
        for item in self._sampler:  # noqa: UP028
            yield item

    def __len__(self) -> int:
        return len(self._sampler)


class UserSampler(NamedTuple):
    sampler: Any
    gives_batches: bool

    def layers(self) -> list[Any]:
        """The sampler, and the one inside it, as in torch's BatchSampler."""
        return [self.sampler, getattr(self.sampler, "sampler", None)]

    @property
    def knows_its_rank(self) -> bool:
        """Whether the sampler looks as if it shards, which tells a framework not to shard it again."""
        sizes = [getattr(each, name, None) for each in self.layers() for name in ("num_replicas", "world_size")]
        return any(isinstance(size, int) and size > 1 for size in sizes)

    @property
    def generators(self) -> OwnGenerators:
        found = {f"sampler {depth}": getattr(each, "generator", None) for depth, each in enumerate(self.layers())}
        return {name: each for name, each in found.items() if isinstance(each, torch.Generator)}

    def number(self, name: str) -> int | None:
        """An attribute of the sampler, such as its epoch or its seed, if it has one."""
        return next((value for each in self.layers() if isinstance(value := getattr(each, name, None), int)), None)

    def set_epoch(self, epoch: int) -> None:
        for each in self.layers():
            if hasattr(each, "set_epoch"):
                each.set_epoch(epoch)

    def batched(self, batching: Batching) -> Any:
        """The sampler as a batch sampler."""
        if self.gives_batches:
            return self.sampler
        return BatchSampler(Guarded(self.sampler), batching.batch_size or 1, batching.drop_last)

    def listed(self, batches: Iterator[Any], samples: int) -> Batches:
        """All of an epoch's batches, for a dataset of so many samples."""
        most, items = max(_MOST_LAPS * samples, _LEAST_LIMIT), []
        left = float("inf") if hasattr(self.sampler, "__len__") else most
        for batch in batches:
            if not (hasattr(batch, "__len__") and len(batch)):
                raise TypeError("A batch_sampler must give lists of integers, none of them empty.")
            if (left := left - len(batch)) < 0:
                raise UsageError(f"The sampler has no length and gave over {most:,} items. End it with each epoch.")
            items.append(batch)
        starts = offsets_of(np.array([len(batch) for batch in items], np.int64))[:-1]
        return Batches.cut(_as_draws(chain.from_iterable(items), samples), starts)

    def dealt_steps(self, batching: Batching, rank: int) -> int:
        """The number of batches that ``dealt`` gives."""
        batched = self.batched(batching)
        if getattr(batched, "drop_last", False):
            rank = batching.world_size - 1
        elif batching.equal_steps:
            rank = 0
        return len(range(rank, len(batched), batching.world_size))

    def dealt(
        self, batches: Iterator[Any], batching: Batching, rank: int, note_repeats: Callable[[int], object]
    ) -> Iterator[Any]:
        """A rank's batches as accelerate deals them: in turn, with the last step filled up from the first."""
        batched, ranks, first = self.batched(batching), batching.world_size, list[Any]()
        size = batched.batch_size if type(batched) is BatchSampler else None
        while step := list(islice(batches, ranks)):
            first = first or step
            if len(step) == ranks and size in (None, len(step[-1])):
                yield step[rank]
            elif getattr(batched, "drop_last", False):
                return
            elif not batching.equal_steps:
                yield from step[rank : rank + 1]
            elif size:
                note_repeats(min(max((rank + 1) * size - sum(map(len, step)), 0), size))
                yield list(islice(chain(*step, cycle(chain(*first))), rank * size, (rank + 1) * size))
            else:
                batch = next(islice(chain(step, cycle(first)), rank, None))
                note_repeats(len(batch) if rank >= len(step) else 0)
                yield batch

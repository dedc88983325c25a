"""How a shuffled epoch goes through shards: how many of them at once, and in how many lanes.

The shards are lined up in a random order, and the line is cut into equal **strands**. The epoch's order takes a sample
from each strand in turn, so a batch draws on as many shards as there are strands. A rank's stretch of that order is cut
into **lanes**, whose batches take turns, so that each worker can keep to its own shards.

A worker that serves all lanes is in the middle of lanes x strands shards, and holds a unit of each. A row group in
which two lanes meet is read by the workers of both. Those two costs limit the numbers that are chosen here.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from loaderbench.catalog.base import Sharding
from loaderbench.catalog.reader import DEFAULT_CACHE_BYTES
from loaderbench.columns import Array
from loaderbench.loading.order.parts import Corpus

# In this order the first and the second half of the lanes alternate, and so do their quarters, which spreads the turns
# evenly among two workers or four.
TURNS = (0, 4, 2, 6, 1, 5, 3, 7)
_FEWEST_STRANDS, _MOST_STRANDS = 4, 16
_OPEN_BYTES = 2.1 * DEFAULT_CACHE_BYTES  # of the units that are in use: on average, half of each has been delivered
_BUFFER_SAMPLES, _BUFFER_BYTES = 1000, 16 * 2**20  # the most in a lane's shuffle buffer


class Lanes(NamedTuple):
    turns: tuple[int, ...] = (0,)  # the order in which the lanes take turns
    strands: int = 1
    by_corpus: bool = True  # each corpus has that many strands of its own, rather than all corpora together
    buffer: int = 0  # the samples in a lane's shuffle buffer, where shards are read from front to back
    held_samples: int = 0  # a lane's share of the default cache; 0 where a reader holds no samples

    def places(self, batches: int) -> list[Array]:
        """For each lane in order, the places in the epoch that its batches take."""
        return [np.arange(self.turns.index(lane), batches, len(self.turns)) for lane in range(len(self.turns))]

    def ends(self, batches: int) -> Array:
        """Where each lane's stretch of a rank's batches ends."""
        return np.cumsum([len(places) for places in self.places(batches)])


def _unit_bytes(sharding: Sharding) -> float:
    """The size of the unit that a typical sample lies in."""
    if sharding.units is None:
        return 0
    sizes = np.diff(sharding.units).astype(float)
    return float(sizes @ sizes / sizes.sum()) * sharding.sample_bytes


def _row_groups(shardings: list[Sharding]) -> float:
    """How many blocks there would be if all shards were like those whose blocks must be read whole."""
    whole = [each.blocks for each in shardings if each.is_read_whole]
    if not whole:
        return math.inf
    share = sum(blocks[-1] for blocks in whole) / sum(each.blocks[-1] for each in shardings)
    return float(sum(np.count_nonzero(np.diff(blocks)) for blocks in whole) / share)


def lanes_for(corpora: Sequence[Corpus], world_size: int) -> Lanes:
    """The lanes of a shuffled epoch. They depend neither on the number of workers nor on their caches."""
    sharded = [corpus for corpus in corpora if corpus.quota and corpus.shardings]
    if not (shardings := [each for corpus in sharded for each in corpus.shardings]):
        return Lanes()
    unit_bytes = max(1, *map(_unit_bytes, shardings))
    affordable = min(_OPEN_BYTES / unit_bytes, _row_groups(shardings) / world_size) / len(TURNS)
    by_corpus = len(sharded) == 1 or affordable >= _FEWEST_STRANDS * len(sharded)
    lines = len(sharded) if by_corpus else 1
    files = np.concatenate([np.bincount(each.files, np.diff(each.blocks)) for each in shardings])
    # A fifth strand keeps a batch on four files where two strands are in one. More are taken only with room to spare.
    has_fifth = affordable / lines > _FEWEST_STRANDS + 1 or files.max() * _FEWEST_STRANDS > files.sum()
    strands = max(_FEWEST_STRANDS + bool(has_fifth), min(int(affordable / lines / 2), _MOST_STRANDS))
    turns: tuple[int, ...] = TURNS
    while len(turns) > 1 and len(turns) * lines * strands * unit_bytes > _OPEN_BYTES:
        turns = tuple(lane // 2 for lane in turns[: len(turns) // 2])
    streams = [each.sample_bytes for each in shardings if each.in_sequence]
    buffer = max(1, min(_BUFFER_SAMPLES, int(_BUFFER_BYTES / max(streams)))) if streams else 0
    held = [each.sample_bytes for each in shardings if each.units is not None]
    held_samples = math.ceil(DEFAULT_CACHE_BYTES / len(turns) / max(held)) if held else 0
    return Lanes(turns, strands, by_corpus, buffer, held_samples)

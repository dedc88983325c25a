"""How well a case's batches are shuffled: a batch from one shard or folder is mostly one speaker's."""

from statistics import fmean

import numpy as np

from loaderbench.catalog.base import Catalog
from loaderbench.columns import Array
from loaderbench.loading.order.batches import Batches
from loaderbench.results.schema import Mixing

_BATCHES_LOOKED_AT = 200


def _mean_sources(catalog: Catalog, batches: list[Array]) -> float:
    """The mean number of different shards in a batch, or where there are no shards, of different folders."""
    if shards := catalog.sharding:
        return fmean(len(np.unique(shards.files[shards.blocks.searchsorted(rows, "right") - 1])) for rows in batches)
    return fmean(len({catalog.keys[row].rpartition("/")[0] for row in rows.tolist()}) for rows in batches)


def mixing_of(catalog: Catalog, batches: Batches, dataset: Catalog) -> Mixing | None:
    """``batches`` are rows of ``catalog``, a part of ``dataset``. None if all its samples are in one folder."""
    if not (some := list(batches[:: len(batches) // _BATCHES_LOOKED_AT + 1])):
        return None
    random, sizes = np.random.default_rng(0), np.resize([len(rows) for rows in some], _BATCHES_LOOKED_AT)
    true = _mean_sources(dataset, [random.choice(len(dataset), min(size, len(dataset)), False) for size in sizes])
    if true == 1:
        return None
    return Mixing("folders" if catalog.blocks is None else "shards", _mean_sources(catalog, some), true)

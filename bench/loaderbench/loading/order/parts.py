"""A dataset as the plan sees it: corpora, each with its quota of an epoch, and each made of parts."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from loaderbench.catalog.base import Sharding
from loaderbench.columns import Array


class Part(NamedTuple):
    """The samples of a corpus that lie in one catalog."""

    rows: Array  # of the dataset; with shards, in the order in which they are stored
    sharding: Sharding | None = None  # whose blocks and units are places in ``rows``
    leaf: int = 0  # the number of the catalog

    @classmethod
    def of(cls, rows: Array, stored: Array, sharding: Sharding | None, leaf: int) -> "Part":
        """``stored`` has the catalog's row for each of the dataset's ``rows``."""
        if sharding is None:
            return cls(rows, None, leaf)
        by_place = np.argsort(stored, kind="stable")
        places = stored[by_place].searchsorted
        units = None if sharding.units is None else places(sharding.units)
        return cls(rows[by_place], sharding._replace(blocks=places(sharding.blocks), units=units), leaf)


class Corpus(NamedTuple):
    """One dataset of a ConcatDataset, or all of any other dataset."""

    parts: tuple[Part, ...]
    quota: int  # the draws that an epoch has of it: its size, unless there are weights

    @property
    def size(self) -> int:
        return sum(len(part.rows) for part in self.parts)

    @property
    def shardings(self) -> list[Sharding]:
        return [part.sharding for part in self.parts if part.sharding]


def quotas(shares: Sequence[float] | Array, total: int) -> list[int]:
    """Whole numbers in the ratio of ``shares`` that add up to ``total``. A share above zero gets one at least."""
    exact = np.divide(shares, np.sum(shares)) * total
    counts = np.maximum(exact.astype(np.int64), exact > 0)
    while counts.sum() < total:
        counts[np.argmax(exact - counts)] += 1
    while counts.sum() > total:
        counts[np.argmax(counts)] -= 1
    return list(map(int, counts))

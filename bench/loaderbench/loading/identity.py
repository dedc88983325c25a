"""What a saved state knows its dataset by. Saved states hold these values, so they must never change."""

import zlib
from collections.abc import Sequence

import numpy as np

from loaderbench.catalog.base import Catalog
from loaderbench.columns import Array
from loaderbench.io.files import stamps
from loaderbench.loading.stages.pipeline import Pipeline

_SIZES_KEPT = 16  # to tell data apart that has the same keys


def checksum(samples: int, corpora: tuple[int, ...], places: Array | None, pipelines: Sequence[Pipeline]) -> int:
    """A checksum of the keys, the blocks and the nesting. It leaves out where the data is, since that may move."""
    value, arrays = zlib.crc32(ascii((samples, corpora)).encode()), [places]
    for pipeline in pipelines:
        arrays += [*pipeline.catalog.keys.to_buffers(), pipeline.catalog.blocks if pipeline.sharding else None]
    for array in arrays:
        if array is not None:
            value = zlib.crc32(np.ascontiguousarray(array).data, value)
    return value


def sized_items(samples: int) -> Array:
    """The items whose ``file_size`` a state keeps."""
    return np.unique(np.linspace(0, samples - 1, _SIZES_KEPT).astype(np.int64))


def file_size(catalog: Catalog, row: int) -> int:
    """The bytes of a sample's first file, or 0 if it has none."""
    paths = catalog.files(np.array([row]))
    return sum(stamp.size for stamp in stamps(paths[:1]) if stamp)

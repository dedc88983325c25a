"""One index for all ranks, and the check that every machine sees the same files."""

import socket
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch.distributed as dist

from loaderbench.catalog.join import Index
from loaderbench.errors import DataError, describe, printable
from loaderbench.io.local import stamps

_SAMPLES_CHECKED = 128


class View(NamedTuple):
    """The sizes of an even spread of the index's files, as one machine sees them; None where it cannot."""

    host: str
    root: str
    sizes: dict[str, int | None]
    samples: int


def view_of(index: Index, host: str | None = None) -> View:
    source, count = index.source, len(index.source.keys)
    rows = np.unique(np.linspace(0, count - 1, min(count, _SAMPLES_CHECKED)).astype(np.int64))
    paths = source.files(rows)
    sizes = {
        path[len(source.root) + 1 :]: stamp[0] if stamp else None
        for path, stamp in zip(paths, stamps(paths), strict=True)
    }
    return View(host or socket.gethostname(), source.root, sizes, len(rows))


def check_views(views: list[View]) -> None:
    for rank, view in enumerate(views):
        for name, size in view.sizes.items():
            if size != (expected := views[0].sizes[name]):
                path = f"{view.root}/{name}"
                sees = f"cannot see {path}" if size is None else f"sees {size:,} bytes in {path}"
                first = "does not" if expected is None else f"sees {expected:,} bytes"
                raise DataError(
                    printable(f"Rank {rank} on {view.host} {sees}, where rank 0 on {views[0].host} {first}. ")
                    + "Give every machine the same dataset."
                )


def built_by_rank_zero(build: Callable[[], Index]) -> Index:
    """Build the index on rank 0 of the default process group, and hand it, or its error, to all."""
    if not dist.is_initialized():
        return build()
    parcel: list[Any] = [None]
    if dist.get_rank() == 0:
        try:
            parcel = [build()]
        except Exception as error:
            parcel = [describe(error)]
    dist.broadcast_object_list(parcel)
    if not isinstance(parcel[0], Index):
        raise DataError(parcel[0])
    views: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(views, view_of(parcel[0]))
    check_views(views)
    return parcel[0]

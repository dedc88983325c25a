"""One catalog for all ranks, and the check that every machine sees the same files."""

import contextlib
import os
import socket
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, TypeVar, cast

import torch.distributed as dist

from loaderbench.catalog.base import Catalog
from loaderbench.errors import DataError, describe, printable
from loaderbench.io.files import stamps
from loaderbench.system import network

T = TypeVar("T")


class View(NamedTuple):
    """The sizes of an even spread of a catalog's files, as one machine sees them; None where it cannot."""

    host: str
    root: str
    sizes: dict[str, int | None]


def view_of(catalog: Catalog, host: str | None = None) -> View:
    paths = catalog.some_files()
    sizes = {
        path.removeprefix(f"{catalog.folder}/"): stamp.size if stamp else None
        for path, stamp in zip(paths, stamps(paths), strict=True)
    }
    return View(host or socket.gethostname(), catalog.folder, sizes)


def check_views(views: list[View]) -> None:
    for rank, view in enumerate(views):
        for name, size in view.sizes.items():
            if size != (expected := views[0].sizes[name]):
                path = name if "://" in name else os.path.join(view.root, name)
                sees = f"cannot see {path}" if size is None else f"sees {size:,} bytes in {path}"
                first = "does not" if expected is None else f"sees {expected:,} bytes"
                raise DataError(
                    printable(f"Rank {rank} on {view.host} {sees}, where rank 0 on {views[0].host} {first}. ")
                    + "Give every machine the same dataset."
                )


@contextlib.contextmanager
def _gloo_group() -> Iterator[Any]:
    """NCCL would need each rank to have chosen its GPU by now, and would pass the catalog through that GPU's memory."""
    network.choose_interface()
    try:
        group = dist.new_group(backend="gloo")
    except RuntimeError as error:
        raise DataError(f"The ranks cannot share the index ({describe(error)}). {network.ADVICE}") from None
    try:
        yield group
    finally:
        dist.destroy_process_group(group)


def from_rank_zero(work: Callable[[], T]) -> T:
    """Do ``work`` on rank 0 of the default process group, and hand its value, or its error, to all."""
    if not dist.is_initialized():
        return work()
    parcel: list[Any] = [None]
    if dist.get_rank() == 0:
        try:
            parcel = [work()]
        except Exception as error:
            parcel = [DataError(describe(error))]
    with _gloo_group() as group:
        dist.broadcast_object_list(parcel, group=group)
    if isinstance(parcel[0], DataError):
        raise parcel[0]
    return cast(T, parcel[0])


def shared_catalog(build: Callable[[], Catalog]) -> Catalog:
    catalog = from_rank_zero(build)
    if dist.is_initialized():
        views: list[Any] = [None] * dist.get_world_size()
        with _gloo_group() as group:
            dist.all_gather_object(views, view_of(catalog), group)
        check_views(views)
    return catalog

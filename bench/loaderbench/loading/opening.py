"""From what the user names to a catalog: finding the layout, and keeping a saved index up to date."""

import os
from collections.abc import Callable, Sequence
from pathlib import Path

from loaderbench.catalog.annotations import parse
from loaderbench.catalog.base import Catalog, Request, Tick
from loaderbench.catalog.folders import FolderCatalog
from loaderbench.catalog.index_file import DamagedIndex, read_index, write_index
from loaderbench.catalog.summary import gaps
from loaderbench.codecs.registry import codec_of_kind
from loaderbench.errors import DataError, StorageError, printable
from loaderbench.io import remote
from loaderbench.io.files import is_inside
from loaderbench.stores import lookup
from loaderbench.stores import manifest as manifests
from loaderbench.stores.catalog import StoreCatalog

# The first that recognises a dataset takes it. Annotation folders take anything, or say what is wrong with it.
LAYOUTS: list[type[Catalog]] = [StoreCatalog, FolderCatalog]


def is_streamed(root: str | os.PathLike[str]) -> bool:
    """What ``Catalog.streamed`` will be, without indexing."""
    manifest = manifests.read(remote.absolute(root))
    return manifest is not None and lookup(manifest.backend).streamed


def _build(request: Request, tick: Tick) -> Catalog:
    catalog = next(found for layout in LAYOUTS if (found := layout.open(request, tick)) is not None)
    for summary in catalog.annotations.values():
        codec_of_kind(summary.kind)  # a store of a later release may have others
    if request.missing == "fail" and (incomplete := gaps(catalog.annotations)):
        raise DataError(
            f"Some samples are incomplete: {'; '.join(incomplete)}. "
            "Add the files, or use --missing drop or --missing keep."
        )
    return catalog


def _is_current(catalog: Catalog, request: Request) -> bool:
    try:
        return catalog.is_current(request)
    except StorageError:
        raise
    except (OSError, DataError):  # indexing again will say what is wrong
        return False


def _reuse(path: Path, request: Request, warn: Callable[[str], object]) -> Catalog | None:
    try:
        catalog, made_for = read_index(path, LAYOUTS)
    except DamagedIndex:
        problem = "is damaged"
    else:
        if made_for != request:
            problem = "is of other data"
        elif not _is_current(catalog, request):
            problem = "is stale: the dataset has changed"
        else:
            if not catalog.notices_every_change:
                warn(f"The index {printable(path)} was only spot-checked. If objects were added, delete it.")
            return catalog
    warn(f"The index {printable(path)} {problem}. Indexing again.")
    return None


def open_catalog(
    root: str | os.PathLike[str],
    annotations: Sequence[str] | str = (),
    missing: str = "drop",
    index: str | os.PathLike[str] | None = None,
    tick: Tick = lambda files: None,
    warn: Callable[[str], object] = lambda message: None,
) -> Catalog:
    """With an ``index`` file, the catalog in it if that is still right; otherwise a new one, which is saved there."""
    if missing not in ("drop", "fail", "keep"):
        raise ValueError(f"missing must be 'drop', 'fail' or 'keep', not {missing!r}")
    request = Request(remote.absolute(root), parse(annotations), missing)
    if index is None:
        return _build(request, tick)
    path = Path(index)
    if is_inside(path, request.root):
        raise DataError(f"{printable(path)} is inside the dataset, which is never written to. Change --index.")
    if path.is_dir():
        raise DataError(f"{printable(path)} is a folder. Give --index a file name.")
    if path.exists() and (catalog := _reuse(path, request, warn)) is not None:
        return catalog
    write_index(path, _build(request, tick), request)
    return read_index(path, LAYOUTS)[0]

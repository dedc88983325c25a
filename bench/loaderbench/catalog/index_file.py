"""An index saved for reuse. Its arrays are mapped, so all ranks and workers of a host share one copy.

The file is a magic line, the length of a JSON header in 8 bytes, the header, and the arrays at multiples of 64.
"""

import hashlib
import json
import mmap
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from loaderbench.catalog.annotations import folders_of, parse
from loaderbench.catalog.files import FileSource, Locations
from loaderbench.catalog.join import Index, build_index
from loaderbench.columns import StringArray
from loaderbench.columns.buffer import Buffer, MappedBuffer
from loaderbench.errors import DataError, printable
from loaderbench.io import remote
from loaderbench.io.local import stamps, write_atomically
from loaderbench.stores.manifest import read as read_manifest
from loaderbench.tally import Array, Found

FORMAT_VERSION = 1
_MAGIC = b"loaderbench-index\n"
_SPOTS, _NAMES_A_SPOT = 32, 64  # how much of a bucket is looked at again


def _aligned(size: int) -> int:
    return -(-size // 64) * 64


def _save(index: Index, source: FileSource, path: Path, request: list[Any]) -> None:
    folders = StringArray(index.folder_times)
    arrays = [*(buffer.array for strings in (source.keys, folders) for buffer in strings._buffers())]
    arrays.append(np.array(list(index.folder_times.values()), np.int64))
    for field in source.fields.values():
        arrays += [buffer.array for buffer in (field.codes, field.respelled_rows, *field.respelled_names._buffers())]
    header = {
        "format_version": FORMAT_VERSION,
        "request": request,
        "found": msgspec.to_builtins(index.found),
        "fields": {name: [field.kind, field.places] for name, field in source.fields.items()},
        "spots": _spots(source),
        "arrays": [[array.dtype.str, len(array)] for array in arrays],
    }
    text = json.dumps(header).encode()
    parts: list[Any] = []
    for part in (_MAGIC + len(text).to_bytes(8, "little") + text, *(array.view(np.uint8).data for array in arrays)):
        parts += [part, bytes(_aligned(len(part)) - len(part))]
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(path, *parts)
    except OSError as error:
        raise DataError(
            f"Cannot write the index {printable(path)}: {error.strerror}. Give --index another file."
        ) from None


def open_index(path: Path) -> tuple[Index, list[Any], Callable[[], bool]]:
    """The index, what it was built for, and a check of whether its folders have changed since."""
    with path.open("rb") as file:
        if file.read(len(_MAGIC)) != _MAGIC:
            raise DataError(f"{printable(path)} is not an index, and is left as it is. Give --index another file.")
        header = json.loads(file.read(min(int.from_bytes(file.read(8), "little"), path.stat().st_size)))
        if header["format_version"] > FORMAT_VERSION:
            raise DataError(f"The index {printable(path)} is of a newer release. Upgrade loaderbench, or remove it.")
        at, memory = _aligned(file.tell()), mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        identity = (str(path.absolute()), os.fstat(file.fileno()).st_ino)
    buffers: list[Buffer] = []
    for dtype, count in header["arrays"]:
        buffers.append(MappedBuffer(np.frombuffer(memory, dtype, count, at), identity, at))
        at += _aligned(buffers[-1].array.nbytes)
    parts = iter(buffers)

    def strings() -> StringArray:
        column = StringArray()
        column._values, column._offsets = next(parts), next(parts)
        return column

    keys, folders, times = strings(), strings(), next(parts).array
    fields = {
        name: Locations(kind, [(folder, suffix) for folder, suffix in places], next(parts), next(parts), strings())
        for name, (kind, places) in header["fields"].items()
    }
    source = FileSource(header["request"][0], keys, fields)
    index = Index(source, msgspec.convert(header["found"], dict[str, Found]))
    return index, header["request"], lambda: _changed(folders, times) or _spots(source) != header["spots"]


def _spots(source: FileSource) -> str:
    """Objects have no folder whose time would tell of a change, so a digest of some stretches stands in."""
    if not remote.is_url(source.root):
        return ""
    paths = source.files(np.unique(np.linspace(0, len(source.keys) - 1, _SPOTS).astype(int)))
    if source.root.startswith("s3://"):
        tops = sorted({f"{source.root}/{folder}" for field in source.fields.values() for folder, _ in field.places})
        places = [(top[:-1], path[len(top) :]) for top in tops for path in (top, *paths) if path.startswith(top)]
        seen: object = remote.glimpses(places, _NAMES_A_SPOT)
    else:
        seen = list(map(bool, stamps(paths)))
    return hashlib.sha256(ascii(seen).encode()).hexdigest()


def _changed(folders: StringArray, times: Array) -> bool:
    """Adding, removing or renaming a file changes its folder's time."""
    try:
        return any(os.stat(folder).st_mtime_ns != time for folder, time in zip(folders, times.tolist(), strict=True))
    except OSError:
        return True


def saved_index(
    path: Path,
    root: str | os.PathLike[str],
    annotations: Sequence[str] | str,
    missing: str,
    tick: Callable[[int], object] = lambda files: None,
    warn: Callable[[str], object] = lambda message: None,
) -> Index:
    """The index in ``path`` if it is still right; otherwise a new one, which is saved there."""
    root, parsed = remote.absolute(root), parse(annotations)
    if not remote.is_url(root) and Path(os.path.realpath(path)).is_relative_to(os.path.realpath(root)):
        raise DataError(f"{printable(path)} is inside the dataset, which is never written to. Change --index.")
    if path.is_dir():
        raise DataError(f"{printable(path)} is a folder. Give --index a file name.")
    if read_manifest(root):  # a store has its own
        return build_index(root, annotations, missing)
    request = [root, [list(annotation) for annotation in parsed], missing, folders_of(root, parsed)]
    if path.exists():
        try:
            index, built_for, changed = open_index(path)
            if built_for == request and not changed():
                if remote.is_url(root):
                    warn(f"The index {printable(path)} was only spot-checked. If objects were added, delete it.")
                return index
            why = (
                "is stale: files were added, removed or renamed" if built_for[:3] == request[:3] else "is of other data"
            )
        except DataError:
            raise
        except (ValueError, LookupError, TypeError, StopIteration, msgspec.ValidationError):
            why = "is damaged"
        warn(f"The index {printable(path)} {why}. Listing the folders again.")
    index = build_index(root, annotations, missing, tick)
    if isinstance(index.source, FileSource):
        _save(index, index.source, path, request)
    return open_index(path)[0]

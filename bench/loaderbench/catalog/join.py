"""Join the annotations' files into one sorted index of samples."""

import os
import shlex
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np

from loaderbench.catalog.annotations import Annotation, folders_of, parse
from loaderbench.catalog.base import Source
from loaderbench.catalog.files import FileSource, Locations
from loaderbench.catalog.scan import Listing, key_text, scan
from loaderbench.columns import StringArray
from loaderbench.columns.buffer import Buffer
from loaderbench.columns.ragged import offsets_of
from loaderbench.errors import DataError, printable, some
from loaderbench.io import remote
from loaderbench.stores import manifest as manifests
from loaderbench.stores.catalog import open_store
from loaderbench.tally import Array, Found


@dataclass(frozen=True)
class Index:
    source: Source
    found: dict[str, Found]
    folder_times: dict[str, int] = field(default_factory=dict)  # of all that were listed


def _rough_order(keys: Array) -> Array:
    """Sort by one integer made of the first bytes that vary, which leaves the string sort little to do."""
    if keys.dtype == object:
        return np.arange(len(keys))
    letters = keys.view(np.uint8).reshape(len(keys), -1)
    sample = letters[:: len(keys) // 1000 + 1]
    varying = np.flatnonzero((sample != sample[0]).any(axis=0))[:8]
    leading = np.zeros((len(keys), 8), np.uint8)
    leading[:, : len(varying)] = letters.take(varying, axis=1)
    return np.argsort(leading.view(">u8").ravel().astype(np.uint64))


def _sorted(annotation: Annotation, listing: Listing) -> tuple[Array, Array]:
    """The sorted keys, and the position in the listing of each."""
    order = _rough_order(listing.keys)
    order = order[np.argsort(listing.keys[order], kind="stable")]
    keys = listing.keys[order]
    twins = np.flatnonzero(keys[1:] == keys[:-1])
    if len(twins):
        raise _duplicate(annotation, listing, *sorted(order[twins[0] : twins[0] + 2]))
    return keys, order


def _duplicate(annotation: Annotation, listing: Listing, first: int, second: int) -> DataError:
    (folder, suffix), (other_folder, other_suffix) = (listing.places[listing.codes[i] - 1] for i in (first, second))
    name, pattern, wanted = annotation
    if folder != other_folder:
        option = f"{name}={folder.rstrip('/')}" + (f":{wanted}" if wanted else "")
        remedy = f"Pick one folder with -a {shlex.quote(option)}"
    elif suffix.lower() != other_suffix.lower():
        remedy = f"Pick one ending with -a {shlex.quote(name + (f'={pattern}' if pattern else '') + ':' + suffix)}"
    else:
        remedy = "The names differ only in letter case or Unicode form: remove or rename one."
    both = f"{listing.path(first)} and {listing.path(second)}"
    return DataError(printable(f"Two files of '{name}' have the same key: {both}. {remedy}"))


def _strings(keys: Array) -> StringArray:
    if keys.dtype == object:
        lengths = np.fromiter(map(len, keys), np.int64, len(keys))
        values = np.frombuffer(bytearray().join(keys), np.uint8)
    else:
        lengths = np.strings.str_len(keys)
        values = keys.view(np.uint8)
        values = values[values != 0]  # the padding; no file name holds a NUL
    return StringArray.from_buffers(values, offsets_of(lengths))


def _union(columns: list[Array]) -> Array:
    if all(np.array_equal(columns[0], column) for column in columns[1:]):
        return columns[0]
    merged = np.sort(np.concatenate(columns), kind="stable")
    return np.compress(np.append(True, merged[1:] != merged[:-1]), merged)


def _locations(listing: Listing, positions: Array) -> Locations:
    """``positions`` holds each sample's place in the listing, or -1."""
    codes = np.where(positions >= 0, listing.codes[positions], 0).astype(listing.codes.dtype)
    rows = np.flatnonzero(np.isin(positions, list(listing.respelled)))
    names = StringArray(listing.respelled[position] for position in positions[rows].tolist())
    return Locations(listing.kind, listing.places, Buffer(codes), Buffer(rows), names)


def build_index(
    root: str | os.PathLike[str],
    annotations: Sequence[str] | str,
    missing: str = "drop",
    tick: Callable[[int], object] = lambda files: None,
) -> Index:
    """List the folders once, or open a store. ``tick`` hears of every few thousand files."""
    if missing not in ("drop", "fail", "keep"):
        raise ValueError(f"missing must be 'drop', 'fail' or 'keep', not {missing!r}")
    root = remote.absolute(root)
    parsed = parse(annotations)
    if manifest := manifests.read(root):
        index = Index(*open_store(root, manifest, [annotation.name for annotation in parsed], missing))
    else:
        index = _index_folders(root, parsed, missing, tick)
    if missing == "fail" and gaps(index.found):
        raise DataError(
            f"Some samples are incomplete: {'; '.join(gaps(index.found))}. "
            "Add the files, or use --missing drop or --missing keep."
        )
    return index


def _index_folders(root: str, parsed: list[Annotation], missing: str, tick: Callable[[int], object]) -> Index:
    folders = folders_of(root, parsed)
    listings = {a.name: scan(root, a, folders[a.name], tick) for a in parsed}
    columns = {a.name: _sorted(a, listings[a.name]) for a in parsed}
    keys = _union([column for column, _ in columns.values()])
    positions, found = {}, {}
    for name, (column, order) in columns.items():
        positions[name] = np.full(len(keys), -1)
        positions[name][slice(None) if len(column) == len(keys) else np.searchsorted(keys, column)] = order
        lacking, listing = np.flatnonzero(positions[name] < 0), listings[name]
        found[name] = Found(
            kind=listing.kind,
            folders=list(map(printable, folders[name])),
            files=len(column),
            skipped={printable(what): count for what, count in listing.skipped.most_common() if count},
            broken_links=len(listing.broken_links),
            broken_link_examples=list(map(printable, sorted(listing.broken_links)[:5])),
            lacking=len(lacking),
            lacking_examples=[printable(key_text(key)) for key in keys[lacking[:5]]],
        )
    complete = np.logical_and.reduce([rows >= 0 for rows in positions.values()])
    if not complete.any():
        examples = ", ".join(f"'{key_text(column[0])}' in {name}" for name, (column, _) in columns.items())
        raise DataError(
            f"The annotations have no key in common: for example {printable(examples)}. A key is a file's "
            "path below its folder, without the last suffix; -a NAME:SUFFIX leaves out a longer ending."
        )
    kept = complete if missing == "drop" and not complete.all() else slice(None)
    fields = {name: _locations(listings[name], rows[kept]) for name, rows in positions.items()}
    times = {folder: time for listing in listings.values() for folder, time in listing.folder_times.items()}
    return Index(FileSource(root, _strings(keys[kept]), fields), found, times)


def gaps(found: dict[str, Found]) -> list[str]:
    return [
        f"{each.lacking:,} without {printable(name)} ({some(each.lacking_examples, total=each.lacking)})"
        for name, each in found.items()
        if each.lacking
    ]


def concerns(found: dict[str, Found], missing: str) -> list[str]:
    """What the user should hear about an index."""
    fate = "dropped" if missing == "drop" else "kept with an empty field"
    return [f"Samples {fate}: {gap}." for gap in gaps(found)] + [
        f"Links not followed: {some(each.broken_link_examples, total=each.broken_links)}."
        for each in found.values()
        if each.broken_links
    ]

"""List one annotation's files. Names stay bytes, and no file is opened or even stat'ed."""

import os
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from itertools import islice

import numpy as np

from loaderbench.catalog.annotations import Annotation, is_hidden
from loaderbench.codecs.base import last_suffix
from loaderbench.codecs.registry import SUFFIXES, taken_among
from loaderbench.columns import Array
from loaderbench.errors import DataError, printable, some
from loaderbench.io import remote

_NAMES_A_TICK = 8192
_DOT = ord(".")
# Keys of one width sort fastest, but a single long name would multiply their size. So beyond this width, the
# longest may be only so many times the mean.
_CHEAP_WIDTH, _MOST_WASTE = 64, 3


@dataclass
class Listing:
    """One annotation's files, in the order found."""

    annotation: Annotation
    folders: list[str]
    kind: str = ""
    keys: Array = field(default_factory=lambda: np.empty(0, "S1"))  # UTF-8, in NFC
    places: list[tuple[str, str]] = field(default_factory=list)  # (folder, suffix)
    codes: Array = field(default_factory=lambda: np.empty(0, np.uint8))  # 1 + position in places
    respelled: dict[int, str] = field(default_factory=dict)  # position -> the key as spelled on disk
    skipped: Counter[str] = field(default_factory=Counter)  # by suffix
    broken_links: list[str] = field(default_factory=list)
    folder_times: dict[str, int] = field(default_factory=dict)  # as they were before each was listed

    def path(self, position: int) -> str:
        folder, suffix = self.places[int(self.codes[position]) - 1]
        return folder + self.respelled.get(position, key_text(self.keys[position])) + suffix


def key_text(key: bytes) -> str:
    return key.decode("utf-8", "surrogatepass")


def _text(name: bytes) -> str:
    return name.decode("utf-8", "surrogateescape")


def _walk(top: bytes, label: str, listing: Listing) -> Iterator[list[bytes]]:
    """Yield the paths of the files below ``top``, a few thousand at a time."""
    pending: list[tuple[bytes, frozenset[tuple[int, int]]]] = [(b"", frozenset())]
    while pending:
        below, ancestors = pending.pop()
        try:
            status = os.stat(top + below)
            if (identity := (status.st_dev, status.st_ino)) in ancestors and status.st_ino:
                listing.broken_links.append(f"{label}{_text(below[:-1])} (loop)")
                continue
            listing.folder_times[os.fsdecode(top + below)] = status.st_mtime_ns
            with os.scandir(top + below) as entries:
                more = True
                while more:
                    names, more = [], False
                    for entry in islice(entries, _NAMES_A_TICK):
                        name, more = entry.name, True
                        if name[0] == _DOT or name == b"__MACOSX":
                            listing.skipped["hidden"] += 1
                        elif entry.is_file(follow_symlinks=False) or os.path.isfile(entry.path):
                            names.append(below + name)
                        elif os.path.isdir(entry.path):
                            pending.append((below + name + b"/", ancestors | {identity}))
                        elif os.path.exists(entry.path):
                            listing.skipped["not a regular file"] += 1
                        else:
                            listing.broken_links.append(f"{label}{_text(below + name)} (dangling)")
                    yield names
        except OSError as error:
            raise DataError(
                f"Cannot list {printable(_text(top + below))}: {error.strerror}. "
                "Fix its permissions, or pick other folders with -a NAME=GLOB."
            ) from None


def _list_objects(url: str, listing: Listing) -> Iterator[list[bytes]]:
    for page in remote.listing(url, recursive=True):
        names = [name for name, _ in page if not any(map(is_hidden, name.split("/")))]
        listing.skipped["hidden"] += len(page) - len(names)
        yield [name.encode("utf-8", "surrogateescape") for name in names]


def _split(names: list[bytes], suffix: str | None, stems: dict[bytes, list[bytes]], listing: Listing) -> None:
    """File each name's stem under its ending, as that is spelled on disk."""
    if suffix is None:
        for name in names:
            stem, _, ending = name.rpartition(b".")
            stems[ending].append(stem)
        return
    wanted = os.fsencode(suffix).lower()
    cut = -len(wanted)
    for name in names:
        if name[cut:].lower() == wanted and name[cut - 1 : cut] not in (b"", b"/"):
            stems[name[cut:]].append(name[:cut])
        else:
            listing.skipped[last_suffix(os.path.basename(_text(name))) or "no suffix"] += 1


def _as_keys(stems: list[bytes], listing: Listing) -> Array:
    if not all(map(bytes.isascii, stems)):
        for position, stem in enumerate(stems):
            spelled = _text(stem)
            key = unicodedata.normalize("NFC", spelled)
            stems[position] = key.encode("utf-8", "surrogatepass")
            if key != spelled:
                listing.respelled[position] = spelled
    width = max(map(len, stems))
    if width < _CHEAP_WIDTH or width < _MOST_WASTE * sum(map(len, stems)) / len(stems):
        return np.array(stems, f"S{width}")
    return np.array(stems, object)


def scan(
    root: str,
    annotation: Annotation,
    folders: list[str],
    tick: Callable[[int], object],
    own_suffixes: tuple[str, ...] = (),
) -> Listing:
    listing = Listing(annotation, folders)
    found: dict[tuple[str, str], list[bytes]] = {}
    for folder in folders:
        label = "" if folder == "." else _text(os.fsencode(folder)) + "/"
        by_ending: dict[bytes, list[bytes]] = defaultdict(list)
        if remote.is_url(root):
            pages = _list_objects(f"{root}/{folder}".removesuffix("/."), listing)
        else:
            pages = _walk(os.fsencode(f"{root}/{folder}/"), label, listing)
        for names in pages:
            _split(names, annotation.suffix, by_ending, listing)
            tick(len(names))
        for ending, stems in by_ending.items():
            if not annotation.suffix and (b"/" in ending or b"" in stems):  # the name had no dot of its own
                bare = len(stems) if b"/" in ending else stems.count(b"")
                listing.skipped["no suffix"] += bare
                stems = [] if b"/" in ending else [stem for stem in stems if stem]
            if stems:
                found[label, _text(ending if annotation.suffix else b"." + ending)] = stems
    codec, taken = taken_among({suffix for _, suffix in found}, own_suffixes)
    kept: list[bytes] = []
    counts = []
    for place in sorted(found):
        stems = found.pop(place)
        if place[1] in taken:
            listing.places.append(place)
            counts.append(len(stems))
            kept += stems
        else:
            listing.skipped[last_suffix(place[1])] += len(stems)
    if codec is None:
        raise _nothing_to_load(annotation, folders, listing)
    listing.kind, listing.keys = codec.kind, _as_keys(kept, listing)
    listing.codes = np.repeat(np.arange(1, len(counts) + 1, dtype=np.min_scalar_type(len(counts))), counts)
    return listing


def _nothing_to_load(annotation: Annotation, folders: list[str], listing: Listing) -> DataError:
    seen = [f"{count:,} {what}" for what, count in listing.skipped.most_common()]
    seen += listing.broken_links
    return DataError(
        printable(
            f"The annotation '{annotation.name}' has no file to load in {some(folders)} "
            f"(found: {some(seen, 5) or 'nothing'}). Files must end in {annotation.suffix or ' '.join(SUFFIXES)}. "
            "For others, give --codec."
        )
    )

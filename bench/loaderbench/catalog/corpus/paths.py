"""Where the paths of a manifest start from. That is settled once, by looking for a few of its files."""

import os
import posixpath
import shlex
from typing import Any, NamedTuple

import numpy as np
import pyarrow.compute as pc

from loaderbench.catalog.corpus.base import is_absolute
from loaderbench.catalog.corpus.keys import joined
from loaderbench.catalog.corpus.table import Indexing
from loaderbench.codecs.registry import codec_for
from loaderbench.errors import DataError, StorageError, printable
from loaderbench.io import remote
from loaderbench.io.files import exists, stamps

_IMPLIED_FOLDERS = ("clips", "wavs")
_IMPLIED_SUFFIXES = (".wav", ".flac", ".mp3")  # for a manifest that has ids in place of names
_PATHS_TRIED = 8


class Paths(NamedTuple):
    names: Any
    base: str  # for those that are relative
    suffix: str  # to add to each
    rewritten: bool  # the paths are no longer as the manifest has them


def _rebased(names: Any, rule: str) -> Any:
    old, _, new = rule.partition("=")
    old = old.replace("\\", "/").rstrip("/") + "/"
    moved = joined(f"{remote.absolute(new)}/", pc.utf8_slice_codeunits(names, len(old)))
    return pc.if_else(pc.starts_with(names, old), moved, names)


def _is_found(guess: str) -> bool:
    """Whether a guessed path exists. A guess may lead out of the dataset, to where the server denies access."""
    try:
        return exists(guess)
    except StorageError:
        return False


def _not_found(name: str, manifest: str, bases: list[str]) -> DataError:
    parts, way = name.split("/"), "If the manifest was written on another machine, give --rebase OLD=NEW."
    for at in range(1, len(parts)):  # perhaps the end of the path is right
        near = (base for base in (*bases, posixpath.dirname(bases[0])) if _is_found(f"{base}/{'/'.join(parts[at:])}"))
        if (old := "/".join(parts[:at])) and (base := next(near, None)):
            way = f"It is in another place here: give --rebase {shlex.quote(f'{old}={base}')} (rebase= in Python)."
            break
    tried = "" if is_absolute(name) else f" in {', '.join(bases)}"
    return DataError(printable(f"The files that {manifest} names are not there, such as {name}{tried}. {way}"))


def settled(names: Any, manifest: str, indexing: Indexing) -> Paths:
    """The place in which most of a few files are found. Of equal ones, the first."""
    present = names.drop_null()
    rewritten = "\\" in present[0].as_py() and "/" not in present[0].as_py()  # as Windows has them
    if rewritten:
        names = pc.replace_substring(names, "\\", "/")
    if indexing.reading.rebase:
        names, rewritten = _rebased(names, indexing.reading.rebase), True
    present = names.drop_null() if rewritten else present
    tried = present.take(np.unique(np.linspace(0, len(present) - 1, _PATHS_TRIED).astype(int))).to_pylist()
    folder = posixpath.dirname(manifest)
    bases = list(dict.fromkeys([folder, *(f"{folder}/{name}" for name in _IMPLIED_FOLDERS), os.getcwd()]))
    suffixes = ("",) if codec_for(tried[0], indexing.reading.own_suffixes) else ("", *_IMPLIED_SUFFIXES)
    best, most = None, 0
    for base, suffix in ((base, suffix) for base in bases for suffix in suffixes):
        paths = [(name if is_absolute(name) else f"{base}/{name}") + suffix for name in tried]
        found = sum(stamp is not None for stamp in stamps([path for path in paths if "\0" not in path]))
        if found > most:
            best, most = Paths(names, base, suffix, rewritten), found
        if found == len(tried):
            break
    if best is None:
        raise _not_found(tried[0].replace("\0", "?"), manifest, bases)
    return best

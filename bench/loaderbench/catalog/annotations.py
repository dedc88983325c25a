"""What ``-a NAME[=GLOB][:SUFFIX]`` means: which folders, and which files in them."""

import glob
import os
import posixpath
import shlex
from collections.abc import Sequence
from fnmatch import fnmatchcase
from typing import NamedTuple

from loaderbench.codecs.registry import SUFFIXES, codec_for
from loaderbench.errors import DataError, printable, some, suggestion
from loaderbench.io import remote
from loaderbench.io.files import exists, folders_in, sizes_in

_RESERVED = ("key", "shapes")
_FOLDERS_SHOWN = 20


class NoFolder(DataError):
    """The root is not one of these annotation folders. It may be a corpus."""


class Annotation(NamedTuple):
    name: str
    pattern: str | None
    suffix: str | None


def is_hidden(name: str) -> bool:
    return (name.startswith(".") and name not in (".", "..")) or name == "__MACOSX"


def _parse_one(text: str, own_suffixes: tuple[str, ...]) -> Annotation:
    rest, colon, suffix = text.rpartition(":")
    name, equals, pattern = (rest if colon else text).partition("=")
    name = name.rstrip("/")  # as shell completion leaves it
    if not name or (equals and not pattern) or (colon and not suffix):
        raise DataError(f"Cannot read the annotation '{printable(text)}'. Write NAME[=GLOB][:SUFFIX].")
    if name in _RESERVED:
        raise DataError(f"Batches have a field '{name}' of their own. Rename it: -a my_{name}={name}")
    if colon and "." not in suffix:
        suffix = "." + suffix
    if colon and codec_for(suffix, own_suffixes) is None:
        raise DataError(
            f"No decoder reads '{printable(suffix)}' files. Use one of {' '.join(SUFFIXES)}, or give --codec."
        )
    return Annotation(name, pattern or None, suffix if colon else None)


def parse(texts: Sequence[str] | str, own_suffixes: tuple[str, ...] = ()) -> list[Annotation]:
    annotations = [_parse_one(text, own_suffixes) for text in ([texts] if isinstance(texts, str) else texts)]
    names = [annotation.name for annotation in annotations]
    for name in names:
        if names.count(name) > 1:
            raise DataError(f"Two annotations are called '{printable(name)}'. Rename one: -a NAME=FOLDER")
    return annotations


def subfolders(root: str) -> list[str]:
    try:
        return sorted(name for name in folders_in(root) if not is_hidden(name))
    except OSError as error:
        raise DataError(
            f"Cannot list the dataset root {printable(root)}: {error.strerror}. "
            "Give the folder that holds the annotation folders."
        ) from None


def _matching_objects(url: str, pattern: str) -> list[str]:
    found = ["."]
    for part in pattern.split("/"):
        if part not in ("", "."):
            found = [
                posixpath.normpath(f"{folder}/{name}")
                for folder in found
                for name in subfolders(posixpath.join(url, folder).removesuffix("/."))
                if name == part or fnmatchcase(name, part)
            ]
    return found


def _matching(root: str, pattern: str) -> list[str]:
    if remote.is_url(root):
        return _matching_objects(root, pattern)
    if os.path.isabs(pattern):
        pattern = os.path.relpath(pattern, root)
    literal = os.path.isdir(os.path.join(root, pattern))
    found = [pattern] if literal else glob.glob(pattern, root_dir=root)
    return sorted(
        os.path.normpath(folder)
        for folder in found
        if os.path.isdir(os.path.join(root, folder)) and (literal or not any(map(is_hidden, folder.split("/"))))
    )


def _way_out(root: str, name: str) -> str:
    if exists(f"{root}/{name}"):
        return (
            f"That is a file. If it is a manifest, give it as the dataset, without -a: {shlex.quote(f'{root}/{name}')}"
        )
    in_root = f", or the root itself with -a {name}=." if any(map(codec_for, sizes_in(root))) else "."
    return f"Pick folders with -a {name}=GLOB{in_root}"


def folders_of(root: str, annotations: list[Annotation]) -> dict[str, list[str]]:
    """The folders of each annotation, relative to the root."""
    present = subfolders(root)
    if not annotations:
        there = f"The folders there: {some(present, _FOLDERS_SHOWN)}. " if present else "It has no folders. "
        if any(codec.kind == "audio" for codec in filter(None, map(codec_for, sizes_in(root)))):
            there += "For the files in it, give -a 'audio=.' instead. "
        raise DataError(
            f"Name the annotations to load with -a. {there}"
            "Or give a manifest, a shard, Lhotse's cuts or the folder of a corpus, as in docs/corpora.md."
        )
    wanted = {
        name: _matching(root, pattern or name)
        if pattern or "/" in name
        else [folder for folder in present if folder.startswith(name)]
        for name, pattern, _ in annotations
    }
    taken = {}
    for name, pattern, _ in annotations:
        # A folder that starts with two annotations' names, as wavs_clean does, belongs to the longer one.
        claimed = {
            folder
            for other, folders in wanted.items()
            for folder in folders
            if not pattern and len(other) > len(name) and folder != name
        }
        taken[name] = [folder for folder in wanted[name] if folder not in claimed]
        if not taken[name]:
            there = (
                f"The folders there: {some(present, _FOLDERS_SHOWN)}." if present else "It has none: check the path."
            )
            if len(names := name.replace(",", " ").split()) > 1:
                there += f" For several annotations, write -a {' '.join(names)}, or in a workload [{', '.join(names)}]."
                raise NoFolder(printable(f"No folder in {root} is called '{name}'. {there}"))
            missing = f"No folder in {root} matches the annotation '{pattern or name}'. {there}"
            raise NoFolder(printable(f"{missing}{suggestion(name, present)} {_way_out(root, name)}"))
    return taken

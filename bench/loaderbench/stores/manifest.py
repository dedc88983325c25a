"""A store's metadata.json. It is written last, so a folder that has one is complete."""

import json
from pathlib import Path
from typing import Any

import msgspec

from loaderbench.errors import DataError, printable
from loaderbench.io.files import exists, read_bytes

NAME = "metadata.json"
STAGING = ".loaderbench-partial"
KEYS = "keys.utf8"  # each key, then a NUL, which no file name holds
SIZES = "sizes.int64"  # for each annotation of each sample: its source file's bytes, or -1 if it has none
FORMAT_VERSION = 1
_FORMAT = "loaderbench-store"


class Manifest(msgspec.Struct, kw_only=True):
    format: str = _FORMAT
    format_version: int = FORMAT_VERSION
    backend: str
    samples: int
    annotations: dict[str, str]  # the kind of each
    layout: dict[str, Any]  # the backend's own description
    sizes: dict[str, int]  # of the files that are checked on opening
    file_count: int
    bytes: int
    fingerprint: str  # of the source files and the settings
    seconds: float
    sample_rate: int | None = None  # if audio was resampled on the way in
    unreadable: list[str] = []


def damaged(root: object, cause: object) -> DataError:
    return DataError(printable(f"The store {root} is damaged: {cause}. Remove it and convert again."))


def parse(content: bytes | None, root: object, has_keys: bool) -> Manifest | None:
    """None where this is no store: datasets have metadata.json files of their own."""
    try:
        raw = json.loads(content or b"")
    except (ValueError, RecursionError):
        raw = None
    if not isinstance(raw, dict) or raw.get("format") != _FORMAT:
        if has_keys:
            raise damaged(root, f"its {NAME} is missing or cannot be read")
        return None
    if isinstance(version := raw.get("format_version"), int) and version > FORMAT_VERSION:
        raise DataError(
            f"The store {printable(root)} has format version {version}, and this release reads up to "
            f"{FORMAT_VERSION}. Upgrade loaderbench."
        )
    try:
        return msgspec.convert(raw, Manifest)
    except msgspec.ValidationError as error:
        raise damaged(root, f"{NAME}: {error}") from None


def read(root: str | Path) -> Manifest | None:
    try:
        content = read_bytes(f"{root}/{NAME}")
    except OSError:
        content = None
    if content is None and exists(f"{root}/{STAGING}"):
        raise DataError(f"The conversion into {printable(root)} has not finished. Let it end, or run it again.")
    return parse(content, root, exists(f"{root}/{KEYS}"))

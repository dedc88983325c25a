"""What loaderbench has read of a dataset, and when it wrote one. A server's cache may still hold either."""

import contextlib
import hashlib
import os
import time
import zlib
from pathlib import Path

import numpy as np
from filelock import FileLock
from platformdirs import user_cache_path

from loaderbench.catalog.base import Catalog
from loaderbench.columns import Array
from loaderbench.io import remote
from loaderbench.results.schema import JUST_WRITTEN_HOURS

_MARK = np.dtype("<u4")
_NAME_DIGITS = 16


def history_file(root: str) -> Path:
    """The file, in the user's cache folder, that holds the CRC-32 of the key of each sample that has been read."""
    place = root if remote.is_url(root) else os.path.realpath(root)
    return user_cache_path("loaderbench") / "history" / hashlib.sha256(os.fsencode(place)).hexdigest()[:_NAME_DIGITS]


def marks_of(catalog: Catalog, rows: Array) -> Array:
    """Marks go by key, so that they hold when files are added or other annotations are chosen."""
    return np.fromiter((zlib.crc32(key.encode(errors="surrogatepass")) for key in catalog.keys.take(rows)), _MARK)


class History:
    """The samples of one dataset that have been read. Runs at the same time see each other's marks."""

    def __init__(self, root: str) -> None:
        self.path, self.marks = history_file(root), np.empty(0, _MARK)
        self.problem: str | None = None  # why the file could not be written, so that a later run will not know
        self._bytes_seen = 0
        self.refresh()

    def refresh(self) -> None:
        """Take in the marks that other runs have added."""
        with contextlib.suppress(OSError):
            added = np.fromfile(self.path, _MARK, offset=self._bytes_seen)
            self._bytes_seen += added.nbytes
            self.marks = np.union1d(self.marks, added) if len(added) else self.marks

    def has(self, marks: Array) -> Array:
        if not len(self.marks):
            return np.zeros(len(marks), bool)
        return np.asarray(self.marks.take(self.marks.searchsorted(marks), mode="clip") == marks)

    def add(self, marks: Array) -> None:
        try:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            with FileLock(f"{self.path}.lock"), self.path.open("ab") as file:
                file.truncate(file.tell() - file.tell() % _MARK.itemsize)  # a run may have been killed while writing
                self.refresh()
                file.write(marks[~self.has(marks)].tobytes())
            self.refresh()
        except OSError as error:
            self.problem = error.strerror
            self.marks = np.union1d(self.marks, marks)


def note_read(catalog: Catalog, rows: Array | None = None) -> None:
    """Add these rows, or all, to the dataset's history."""
    History(catalog.root).add(marks_of(catalog, np.arange(len(catalog)) if rows is None else rows))


def note_indexed(catalog: Catalog, index: str | None, since: float) -> None:
    """Indexing tars reads through all of them, unless an index that was saved before the time ``since`` served."""
    if catalog.backend == "tars-in-place" and not (index and os.stat(index).st_mtime < since):
        note_read(catalog)


def note_written(root: str) -> None:
    """Keep the time at which a store was written to a URL, whose objects do not tell it."""
    if remote.is_url(root):
        with contextlib.suppress(OSError):
            history_file(root).parent.mkdir(parents=True, exist_ok=True)
            history_file(root).with_suffix(".written").touch()


def is_just_written(catalog: Catalog) -> bool:
    """Whether most of a dataset's files are so new that the storage's cache probably holds them."""
    paths = catalog.some_files() if catalog.is_local else [str(history_file(catalog.root).with_suffix(".written"))]
    times = []
    for path in paths:
        with contextlib.suppress(OSError):
            times.append(os.stat(path).st_mtime)
    return bool(times) and time.time() - float(np.median(times)) < JUST_WRITTEN_HOURS * 3600

"""The annotation folders as they are: one file for each field of each sample."""

import os
from dataclasses import dataclass

import numpy as np

from loaderbench.catalog.base import RandomAccess
from loaderbench.columns import StringArray
from loaderbench.columns.buffer import Buffer
from loaderbench.io.local import read_whole, stamps
from loaderbench.tally import Array, Encoded, Kind, Tally


@dataclass(frozen=True)
class Locations:
    """Where one annotation's files are. A path is folder + key + suffix, so a byte or two a sample do."""

    kind: Kind
    places: list[tuple[str, str]]  # the (folder, suffix) pairs that occur
    codes: Buffer  # for each sample: 1 + its position in places, or 0 if it lacks this annotation
    respelled_rows: Buffer  # the sorted rows whose name on disk differs from their NFC key
    respelled_names: StringArray

    def path(self, row: int, key: str) -> str | None:
        code: int = self.codes.array.item(row)
        if not code:
            return None
        if len(rows := self.respelled_rows.array):
            at = int(np.searchsorted(rows, row))
            if at < len(rows) and rows[at] == row:
                key = self.respelled_names[at]
        folder, suffix = self.places[code - 1]
        return folder + key + suffix


@dataclass(slots=True)
class OpenFiles:
    """A sample's files by annotation, with the descriptors of any that are open already."""

    paths: dict[str, str]
    descriptors: dict[str, int]

    def read(self, limit: int, tally: Tally) -> dict[str, Encoded]:
        fields = {}
        try:
            for name, path in self.paths.items():
                content = read_whole(path, limit, tally, None, self.descriptors.pop(name, None))
                fields[name] = Encoded(content, path)
                tally.bytes_read += len(content)
                tally.bytes_used += len(content)
        except BaseException:
            self.close()
            raise
        return fields

    def close(self) -> None:
        while self.descriptors:
            os.close(self.descriptors.popitem()[1])


class FileSource(RandomAccess):
    backend = "files"
    shared_files = False

    def __init__(self, root: str, keys: StringArray, fields: dict[str, Locations]) -> None:
        self.root, self.keys, self.fields = root, keys, fields
        self.kinds = {name: locations.kind for name, locations in fields.items()}

    @property
    def nbytes(self) -> int:
        return self.keys.nbytes + sum(
            field.codes.array.nbytes + field.respelled_rows.array.nbytes + field.respelled_names.nbytes
            for field in self.fields.values()
        )

    def paths(self, row: int, key: str) -> dict[str, str]:
        """The file of each annotation that the sample has."""
        return {
            name: f"{self.root}/{path if path.isascii() else _native(path)}"
            for name, locations in self.fields.items()
            if (path := locations.path(row, key)) is not None
        }

    def files(self, rows: Array) -> list[str]:
        return [path for row in rows.tolist() for path in self.paths(row, self.keys[row]).values()]

    def sizes(self, rows: Array) -> Array:
        name, sizes = self.leading, np.zeros(len(rows), np.int64)
        paths = {
            at: path for at, row in enumerate(rows.tolist()) if (path := self.paths(row, self.keys[row]).get(name))
        }
        sizes[list(paths)] = [stamp[0] if stamp else 0 for stamp in stamps(list(paths.values()))]
        return sizes

    def open_ahead(self, row: int) -> "OpenFiles | None":
        """Like ``announce``, but the files stay open, so that reading them need not find them again."""
        files = OpenFiles(self.paths(row, self.keys._item(row)), {})
        try:
            for name, path in files.paths.items():
                files.descriptors[name] = os.open(path, os.O_RDONLY)
                os.posix_fadvise(files.descriptors[name], 0, 0, os.POSIX_FADV_WILLNEED)
        except OSError:
            files.close()
            return None  # reading it will say what is wrong
        return files

    def read(self, row: int, key: str, limit: int, tally: Tally) -> dict[str, Encoded]:
        return OpenFiles(self.paths(row, key), {}).read(limit, tally)


def _native(path: str) -> str:
    """The index reads names as UTF-8 on every machine; the system calls use the machine's locale."""
    return os.fsdecode(path.encode("utf-8", "surrogateescape"))

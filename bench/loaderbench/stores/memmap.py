"""The columnar layout as raw files, mapped read-only."""

import contextlib
import os
from functools import partial
from pathlib import Path
from typing import BinaryIO

import numpy as np

from loaderbench.catalog.reader import Announced, Fields
from loaderbench.codecs.base import Codec
from loaderbench.columns import Array
from loaderbench.stores.columnar import ColumnarReader, ColumnarWriter
from loaderbench.system import libc
from loaderbench.tally import Tally


class Writer(ColumnarWriter):
    def __init__(self, folder: Path, codecs: dict[str, Codec], shard_bytes: int) -> None:
        super().__init__(folder, codecs, shard_bytes)
        self._files: dict[str, BinaryIO] = {}
        self._closing = contextlib.ExitStack()

    def extend(self, array: str, values: Array) -> None:
        if array not in self._files:
            self._files[array] = self._closing.enter_context((self.folder / f"{array}.bin").open("wb"))
        self._files[array].write(values.data)

    def close(self) -> None:
        self._closing.close()


class Reader(ColumnarReader):
    announces = True

    def file_names(self, stored: Array) -> list[str]:
        return [f"{name}.bin" for name in self.arrays()]

    def connect(self) -> dict[str, Array]:
        def mapped(path: str, dtype: str) -> Array:
            # As a plain ndarray, which slices several times faster than np.memmap does.
            return np.asarray(np.memmap(path, dtype, "r")) if os.path.getsize(path) else np.empty(0, dtype)

        return {name: mapped(self.catalog.path(f"{name}.bin"), dtype) for name, dtype in self.arrays().items()}

    def read_batch(self, rows: list[int], tally: Tally) -> list[Fields] | None:
        if self.options.check_samples:
            return None
        try:
            return self.views(rows if self.catalog.kept is None else self.catalog.kept[rows].tolist(), tally)
        except (LookupError, ValueError):
            return None  # it is damaged, and reading the samples one by one will say which

    def announce(self, row: int, key: str) -> Announced | None:
        arrays = self.handles()
        try:
            for name, start, count in self.spans(int(self.catalog.stored(row))):
                item_bytes = arrays[name].itemsize
                libc.will_need(arrays[name].ctypes.data + start * item_bytes, count * item_bytes)
        except (LookupError, ValueError, RuntimeError):
            return None  # likewise
        return Announced(partial(self.read, row, key))

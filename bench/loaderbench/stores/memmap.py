"""The columnar layout as raw files, mapped read-only."""

import contextlib
import ctypes
import mmap
import os
from pathlib import Path
from typing import BinaryIO

import numpy as np

from loaderbench.stores.columnar import ColumnarReader, ColumnarWriter
from loaderbench.tally import Array, Kind

_madvise = ctypes.CDLL(None).madvise
_madvise.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]


class Writer(ColumnarWriter):
    def __init__(self, folder: Path, kinds: dict[str, Kind], shard_bytes: int) -> None:
        super().__init__(folder, kinds, shard_bytes)
        self._files: dict[str, BinaryIO] = {}
        self._closing = contextlib.ExitStack()

    def extend(self, array: str, values: Array) -> None:
        if array not in self._files:
            self._files[array] = self._closing.enter_context((self.folder / f"{array}.bin").open("wb"))
        self._files[array].write(values.data)

    def close(self) -> None:
        self._closing.close()


class Reader(ColumnarReader):
    def files(self, rows: Array) -> list[str]:
        return [self.path(f"{name}.bin") for name in self.arrays()]

    def connect(self) -> dict[str, Array]:
        def mapped(path: str, dtype: str) -> Array:
            # As a plain ndarray, which slices several times faster than np.memmap does.
            return np.asarray(np.memmap(path, dtype, "r")) if os.path.getsize(path) else np.empty(0, dtype)

        return {name: mapped(self.path(f"{name}.bin"), dtype) for name, dtype in self.arrays().items()}

    def announce(self, row: int) -> bool:
        arrays = self.open()
        for name, start, count in self.spans(int(self.stored(row))):
            address = arrays[name].ctypes.data + start * arrays[name].itemsize
            inside = address % mmap.PAGESIZE
            _madvise(address - inside, inside + count * arrays[name].itemsize, mmap.MADV_WILLNEED)
        return True

"""A batch of arrays from the columnar layout in compiled calls that find, measure, and copy and pad them."""

import zlib

import numba
import numpy as np
from numba import int64, types

from loaderbench.columns import Array
from loaderbench.system.compiling import entry

# zlib's own table: the checksum of each byte, without the inversions before and after.
_CRC32 = np.array([zlib.crc32(bytes([byte]), 0xFFFFFFFF) ^ 0xFFFFFFFF for byte in range(256)], np.int64)
_NUMBERS = types.Array(int64, 1, "C", readonly=True)
_UNITS = (numba.uint16, numba.uint32, numba.uint64)


@entry(int64(_NUMBERS, _NUMBERS, _NUMBERS, numba.boolean, int64[::1], int64[:, ::1]))
def find(offsets: Array, index: Array, stored: Array, has_checksums: bool, starts: Array, shapes: Array) -> int:
    """Fill ``starts`` and ``shapes``, and give the samples' structure. -1 if they differ in that, or one is damaged."""
    size, structure = 2 + shapes.shape[1], -1
    for at, row in enumerate(stored):
        if not 0 <= row < len(offsets) - 1:
            return -1
        first, end = offsets[row], offsets[row + 1]
        if first < 0 or end > len(index) or end - first != size + has_checksums or (at and index[first] != structure):
            return -1
        crc = (row & 0xFFFFFFFF) ^ 0xFFFFFFFF
        for place in range(first, first + size):
            if index[place] < 0:
                return -1
            for shift in range(0, 64, 8):
                crc = _CRC32[(crc ^ (index[place] >> shift)) & 255] ^ (crc >> 8)
        if has_checksums and index[end - 1] != crc ^ 0xFFFFFFFF:
            return -1
        structure, starts[at] = index[first], index[first + 1]
        for axis in range(shapes.shape[1]):
            shapes[at, axis] = index[first + 2 + axis]
    return structure


@entry(types.UniTuple(int64, 3)(int64[:, ::1]))
def extent(shapes: Array) -> tuple[int, int, int]:
    """The longest first axis, the longest last axis, and the number of values. There are one or two axes."""
    most_first = most_last = values = 0
    for shape in shapes:
        most_first, most_last = max(most_first, shape[0]), max(most_last, shape[-1])
        values += shape[0] * shape[1] if len(shape) == 2 else shape[0]
    return most_first, most_last, values


@entry(
    [numba.boolean(types.Array(u, 1, "C", readonly=True), int64[::1], int64[:, ::1], u, u[:, :, ::1]) for u in _UNITS]
)
def pad(values: Array, starts: Array, shapes: Array, fill: int, batch: Array) -> bool:
    """Arrays of one or two axes into ``batch``, which has three. False if one does not lie within ``values``."""
    for at, start in enumerate(starts):
        lines, length = shapes[at, 0] if shapes.shape[1] == 2 else 1, shapes[at, -1]
        if lines > batch.shape[1] or length > batch.shape[2] or lines * length > len(values) - start:
            return False
        for line in range(batch.shape[1]):
            count, target = length if line < lines else 0, batch[at, line]
            source = values[start + line * length :]
            for place in range(count):
                target[place] = source[place]
            target[count:] = fill
    return True

"""Walking an MP3's frames, and handing them to libsndfile, compiled by numba.

The library reads twice for each frame. Through Python that costs a quarter of the decoding, and through a file a tenth.
"""

import os
from typing import Any

import numba
import numpy as np
from numba import int64, types

from loaderbench.codecs.audio.extent import ID3V1_BYTES
from loaderbench.columns import Array
from loaderbench.system.compiling import callback, entry

_FORMAT_BITS = 0x180C  # the version and the rate, in a header's second and third byte

# A file in memory, for sf_open_virtual, is these three numbers and then its bytes. Its length may be overstated.
_POSITION, _SIZE, _LENGTH = range(3)
_NUMBERS_BYTES = 24
_FILE = types.CPointer(int64)


@entry(
    types.UniTuple(int64, 2)(
        types.Array(numba.uint8, 1, "C", readonly=True), int64, types.Array(int64, 1, "C", readonly=True)
    )
)
def run_of_frames(data: Array, at: int, sizes: Array) -> tuple[int, int]:
    """Where the whole frames of one format end that follow each other from ``at``, and their number.

    ``sizes`` has a frame's size, or 0, for each value of its header's second and third byte.
    """
    count, first_format = 0, -1
    while 0 <= at <= len(data) - 4 and data[at] == 0xFF:
        bits = int64(data[at + 1]) << 8 | data[at + 2]
        format = (bits & _FORMAT_BITS) << 1 | (data[at + 3] >> 6 == 3)
        if not 0 < sizes[bits] <= len(data) - at or (count and format != first_format):
            break
        at, count, first_format = at + sizes[bits], count + 1, format
    return at, count


def in_memory(content: bytearray, length: int) -> Array:
    file = np.empty(_NUMBERS_BYTES + len(content), np.uint8)
    file[:_NUMBERS_BYTES].view(np.int64)[:] = 0, len(content), length
    file[_NUMBERS_BYTES:] = np.frombuffer(content, np.uint8)
    return file


@callback(int64(_FILE))
def get_filelen(file: Any) -> Any:
    return file[_LENGTH]


@callback(int64(_FILE))
def tell(file: Any) -> Any:
    return file[_POSITION]


@callback(int64(int64, types.intc, _FILE))
def seek(offset: int, whence: int, file: Any) -> Any:
    if whence == os.SEEK_CUR:
        offset += file[_POSITION]
    elif whence == os.SEEK_END:
        offset += file[_LENGTH]
    file[_POSITION] = max(offset, 0)
    return file[_POSITION]


@callback(int64(types.voidptr, int64, types.voidptr))
def read(buffer: Any, count: int, address: Any) -> int:
    file, target = numba.carray(address, 3, np.int64), numba.carray(buffer, count, np.uint8)
    if file[_POSITION] == file[_LENGTH] - ID3V1_BYTES >= file[_SIZE]:  # the decoder looks for a closing tag
        target[:] = 0
        return count
    source = numba.carray(address, _NUMBERS_BYTES + file[_SIZE], np.uint8)[_NUMBERS_BYTES + file[_POSITION] :]
    count = min(count, len(source))
    for at in range(count):
        target[at] = source[at]
    file[_POSITION] += count
    return count

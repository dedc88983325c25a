"""Walking an MP3's frames, compiled by numba: in Python it costs a tenth of what decoding them does."""

import numba
from numba import int64, types

from loaderbench.columns import Array
from loaderbench.system.compiling import entry

_FORMAT_BITS = 0x180C  # of a header's second and third byte: its version and its rate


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

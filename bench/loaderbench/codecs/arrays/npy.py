"""NumPy's npy and npz files to tensors."""

import functools
import io
import math
import re
import zipfile
from typing import Any

import numpy as np
import torch

from loaderbench.codecs.options import Options
from loaderbench.codecs.tensors import tensor_dtype, to_tensor
from loaderbench.columns import Array
from loaderbench.errors import Refused, check_size
from loaderbench.observer import current

MAGIC = b"\x93NUMPY"
_PREAMBLE_BYTES = 10  # the magic, the version and the header's length
_LONGEST_PLAIN_HEADER = 256  # np.save writes 128 bytes for any ordinary shape
_PLAIN = {
    dtype.str.encode(): dtype
    for dtype in map(np.dtype, ("?", "i1", "u1", "<i2", "<u2", "<i4", "<u4", "<i8", "<f2", "<f4", "<f8"))
}
_SIZE = rb"(?:0|[1-9]\d{0,11})"
_HEADER = re.compile(
    rb"\{'descr': '(...)', 'fortran_order': False, 'shape': \((|%s,|%s(?:, %s){1,7})\), \} *\n" % (_SIZE, _SIZE, _SIZE)
)


def _decoded_size(shape: tuple[int, ...], dtype: np.dtype[Any]) -> int:
    return math.prod(shape) * tensor_dtype(dtype).itemsize


@functools.lru_cache(4096)
def _plain_layout(header: bytes) -> tuple[np.dtype[Any], tuple[int, ...], int, int] | None:
    """The dtype, shape, stored size and decoded size that a plain npy header states, or None for another header."""
    found = header[:8] == MAGIC + b"\1\0" and _HEADER.fullmatch(header, _PREAMBLE_BYTES)
    if not found or (dtype := _PLAIN.get(found[1])) is None:
        return None
    shape = tuple(map(int, found[2].replace(b",", b" ").split()))
    return dtype, shape, math.prod(shape) * dtype.itemsize, _decoded_size(shape, dtype)


def read_plain(content: bytes, limit: int) -> Array | None:
    """View a little-endian, C-ordered array under the header that np.save writes; else None."""
    start = _PREAMBLE_BYTES + int.from_bytes(content[8:_PREAMBLE_BYTES], "little")
    layout = _plain_layout(content[:start]) if start <= _LONGEST_PLAIN_HEADER else None
    if layout is None:
        return None
    dtype, shape, stored_size, decoded_size = layout
    if not 0 < stored_size == len(content) - start:
        return None
    check_size(decoded_size, limit)
    return np.ndarray(shape, dtype, content, start)


def _checked_size(file: Any, file_size: int) -> int:
    """The decoded size of an npy file, once it is known that the file holds what its header claims."""
    version = np.lib.format.read_magic(file)
    read_header = np.lib.format.read_array_header_1_0 if version[0] == 1 else np.lib.format.read_array_header_2_0
    shape, _, dtype = read_header(file)
    if dtype.hasobject:
        raise Refused("it holds Python objects, which are never unpickled; save it as plain numbers")
    claimed, present = math.prod(shape) * dtype.itemsize, file_size - file.tell()
    if claimed > present or min(shape, default=0) < 0:
        raise Refused(f"it is cut short: shape {shape} needs {claimed:,} bytes and {present:,} are there")
    return _decoded_size(shape, dtype)


def decode(content: bytes, options: Options) -> Any:
    limit = options.max_sample_bytes
    array = read_plain(content, limit)
    if options.decoder == "fast" and array is not None:
        current.tally.files.fast += 1
        return array
    value: Any
    if content.startswith(MAGIC):
        if array is None:  # or stock would parse a plain header twice, and look slower than np.load is
            check_size(_checked_size(io.BytesIO(content), len(content)), limit)
        value = to_tensor(np.lib.format.read_array(io.BytesIO(content)))  # what np.load calls for this magic
    elif content.startswith(b"PK"):
        value = _load_archive(content, limit)
    else:
        raise Refused("it is not an npy or npz file; write it with np.save")
    current.tally.files.library += 1
    return value


def _load_archive(content: bytes, limit: int) -> dict[str, torch.Tensor]:
    with zipfile.ZipFile(io.BytesIO(content)) as archive:
        total = 0
        for member in archive.infolist():
            with archive.open(member) as file:
                total += _checked_size(file, member.file_size)
        check_size(total, limit)
    with np.load(io.BytesIO(content), allow_pickle=False) as arrays:
        return {name: to_tensor(arrays[name]) for name in arrays.files}

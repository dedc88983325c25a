"""NumPy arrays to tensors, by the same rules for every codec."""

import functools
from typing import Any

import numpy as np
import torch

from loaderbench.columns import Array
from loaderbench.errors import Refused

_WIDER = {"u2": "i4", "u4": "i8"}  # torch has few operations for these unsigned types


@functools.cache
def tensor_dtype(dtype: np.dtype[Any]) -> np.dtype[Any]:
    """The dtype that an array of ``dtype`` is delivered in: in this machine's byte order, and perhaps wider."""
    if dtype.kind not in "biufc" or dtype.type in (np.longdouble, np.clongdouble):
        raise Refused(f"no tensor can hold its dtype {dtype}; save it as plain numbers")
    code = dtype.str[1:]
    return np.dtype(_WIDER.get(code, code))


def to_tensor(array: Array) -> torch.Tensor:
    """A contiguous tensor that owns writable memory."""
    return torch.from_numpy(array.astype(tensor_dtype(array.dtype), "C", copy=not array.flags.writeable))

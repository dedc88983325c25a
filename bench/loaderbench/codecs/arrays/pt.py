"""Files from torch.save to tensors, without running any code in them."""

import io
import pickle
import re
import threading
import zipfile
from typing import Any, NamedTuple

import numpy as np
import torch

from loaderbench.codecs.arrays import pt_plain
from loaderbench.codecs.options import Options
from loaderbench.codecs.tensors import to_tensor
from loaderbench.errors import Refused, check_size
from loaderbench.observer import current

_REBUILD_ARRAY = np.empty(0).__reduce__()[0]
_REBUILD_SCALAR = np.int8(0).__reduce__()[0]
# What a pickled array of numbers refers to, under NumPy 1 and 2. The object dtype is left out.
_NUMPY_GLOBALS: list[Any] = [
    np.ndarray,
    np.dtype,
    *{type(np.dtype(code)) for code in "?" + np.typecodes["AllInteger"] + "efdFD"},
    *(
        (function, f"numpy.{core}.multiarray.{name}")
        for name, function in (("_reconstruct", _REBUILD_ARRAY), ("scalar", _REBUILD_SCALAR))
        for core in ("core", "_core")
    ),
]
_ALLOW_LIST_LOCK = threading.Lock()  # torch keeps one allow-list for the whole process
_ITEM_BYTES = 8  # charged for a number or a string
_MOST_DEPTH, _MOST_REPEATED_ITEMS = 100, 1_000_000
_DEFLATE_RATIO = 1032  # the most that a zip member can expand


def _load(content: bytes) -> Any:
    def load() -> Any:
        return torch.load(io.BytesIO(content), map_location="cpu", weights_only=True)

    if b"numpy" not in content:
        return load()
    with _ALLOW_LIST_LOCK:
        allowed = torch.serialization.get_safe_globals()
        with torch.serialization.safe_globals([item for item in _NUMPY_GLOBALS if item not in allowed]):
            return load()


class _Extent(NamedTuple):
    items: int
    nbytes: int


def _extent(value: Any, known: dict[int, _Extent], depth: int = 0) -> _Extent:
    """What ``value`` comes to once each reference is a copy. A container that occurs twice is looked at once."""
    if isinstance(value, torch.Tensor) and (value.layout != torch.strided or value.is_quantized):
        raise Refused("it holds a sparse or quantised tensor; save it as a dense one")
    if not isinstance(value, dict | list | tuple):
        return _Extent(1, getattr(value, "nbytes", _ITEM_BYTES))  # a view that repeats its storage counts in full
    if depth >= _MOST_DEPTH:
        raise Refused(f"its containers are nested over {_MOST_DEPTH} deep; save a flatter structure")
    if id(value) not in known:
        parts = [_extent(item, known, depth + 1) for item in (value.values() if isinstance(value, dict) else value)]
        known[id(value)] = _Extent(1 + sum(part.items for part in parts), sum(part.nbytes for part in parts))
    return known[id(value)]


def tidy(value: Any) -> Any:
    """A value with its tensors detached and contiguous, in plain containers."""
    if isinstance(value, torch.Tensor | np.ndarray | np.generic):
        if isinstance(value, torch.Tensor):
            return value.detach().resolve_conj().resolve_neg().contiguous()
        return to_tensor(np.asarray(value))
    if isinstance(value, dict):
        return {name: tidy(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        items = [tidy(item) for item in value]
        return items if isinstance(value, list) else tuple(items)
    if value is None or isinstance(value, str | bytes | int | float | complex):
        return value
    raise Refused(f"it holds a {type(value).__name__}; save tensors, arrays, numbers and strings only")


def decode(content: bytes, options: Options) -> Any:
    limit = options.max_sample_bytes
    if options.decoder == "fast" and (array := pt_plain.read(content)) is not None:
        check_size(array.nbytes, limit)
        current.tally.files.fast += 1
        return array
    if content.startswith(b"PK") and len(content) * _DEFLATE_RATIO > limit:
        with zipfile.ZipFile(io.BytesIO(content)) as archive:
            check_size(sum(m.file_size for m in archive.infolist() if "/data/" in m.filename), limit)
    if pt_plain.marks_a_folder(content):
        raise Refused("its zip directory is damaged")
    try:
        value = _load(content)
    except pickle.UnpicklingError as error:
        named = re.search(r"GLOBAL (\S+)", str(error))
        cause = f"loading it would run code ({named[1]})" if named else "it cannot be loaded safely"
        raise Refused(f"{cause}; save plain tensors with torch.save's default pickle protocol") from None
    items, size = _extent(value, {})
    check_size(size, limit)
    if items > len(content) + _MOST_REPEATED_ITEMS:  # an item that is no repeat takes a byte at least
        raise Refused(f"its containers repeat each other to over {_MOST_REPEATED_ITEMS:,} items; save each one once")
    current.tally.files.library += 1
    return tidy(value)

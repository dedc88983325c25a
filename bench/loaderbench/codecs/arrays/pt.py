"""Files from torch.save to tensors, without running any code in them."""

import io
import pickle
import re
import threading
import zipfile
from typing import Any

import numpy as np
import torch

from loaderbench.codecs.arrays import pt_plain
from loaderbench.codecs.options import Options
from loaderbench.codecs.tensors import to_tensor
from loaderbench.errors import Refused, check_size
from loaderbench.tally import Tally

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
_ITEM_BYTES = 8  # charged for any item, so that containers that refer to each other many times reach the limit too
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


def _tidy(value: Any, budget: list[int], limit: int) -> Any:
    """Detached, contiguous tensors in plain containers. ``budget`` counts the bytes so far."""
    budget[0] += _ITEM_BYTES
    if isinstance(value, torch.Tensor | np.ndarray | np.generic):
        if isinstance(value, torch.Tensor) and (value.layout != torch.strided or value.is_quantized):
            raise Refused("it holds a sparse or quantised tensor; save it as a dense one")
        budget[0] += value.nbytes - _ITEM_BYTES  # a view that repeats its storage counts in full
        check_size(budget[0], limit)
        if isinstance(value, torch.Tensor):
            return value.detach().resolve_conj().resolve_neg().contiguous()
        return to_tensor(np.asarray(value))
    if isinstance(value, dict):
        return {name: _tidy(item, budget, limit) for name, item in value.items()}
    if isinstance(value, list | tuple):
        check_size(budget[0], limit)
        items = [_tidy(item, budget, limit) for item in value]
        return items if isinstance(value, list) else tuple(items)
    if value is None or isinstance(value, str | bytes | int | float | complex):
        return value
    raise Refused(f"it holds a {type(value).__name__}; save tensors, arrays, numbers and strings only")


def decode(content: bytes, options: Options, tally: Tally) -> Any:
    limit = options.max_sample_bytes
    if options.decoder == "fast" and (array := pt_plain.read(content)) is not None:
        check_size(array.nbytes, limit)
        tally.files.fast += 1
        return array
    if content.startswith(b"PK") and len(content) * _DEFLATE_RATIO > limit:
        with zipfile.ZipFile(io.BytesIO(content)) as archive:
            check_size(sum(m.file_size for m in archive.infolist() if "/data/" in m.filename), limit)
    try:
        value = _tidy(_load(content), [0], limit)
    except pickle.UnpicklingError as error:
        named = re.search(r"GLOBAL (\S+)", str(error))
        cause = f"loading it would run code ({named[1]})" if named else "it cannot be loaded safely"
        raise Refused(f"{cause}; save plain tensors with torch.save's default pickle protocol") from None
    tally.files.library += 1
    return value

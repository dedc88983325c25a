"""Where the tensors of a torch.save file are, so that some of them can be read without the others.

torch.load reads all of a file. Here only its pickle is read, and each tensor in that becomes a ``TensorPlace``.
"""

import codecs
import io
import pickle
import struct
import zipfile
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import torch

from loaderbench.io import remote
from loaderbench.io.ranged import SMALL_REQUEST_BYTES
from loaderbench.observer import current

_STORAGES = {
    "Float": torch.float32, "Double": torch.float64, "Half": torch.float16, "BFloat16": torch.bfloat16,
    "Long": torch.int64, "Int": torch.int32, "Short": torch.int16, "Char": torch.int8, "Byte": torch.uint8,
    "Bool": torch.bool, "ComplexFloat": torch.complex64, "ComplexDouble": torch.complex128, "Untyped": torch.uint8,
}  # fmt: skip
_PLAIN = {
    "collections.OrderedDict": dict, "_codecs.encode": codecs.encode, "__builtin__.bytes": bytes,
    "__builtin__.complex": complex, "builtins.complex": complex,
}  # fmt: skip
_ENTRY_BYTES = 46  # of a member in a zip's directory, beside its name
_LOCAL_HEADER = struct.Struct("<4s22xHH")  # before each member of a zip: a mark, and the sizes of its name and padding


class TensorPlace(NamedTuple):
    member: str
    start: int  # of the member's header in the file
    end: int
    size: int  # of the member's data
    dtype: torch.dtype
    view: tuple[Any, ...] = ()  # its shape, strides and offset

    def tensor(self, content: bytes) -> torch.Tensor:
        """A new tensor from the file's bytes between ``start`` and ``end``."""
        mark, name_size, padding = _LOCAL_HEADER.unpack_from(content)
        data = _LOCAL_HEADER.size + name_size
        if mark != b"PK\3\4" or content[_LOCAL_HEADER.size : data] != self.member.encode():
            raise ValueError(f"{self.member} is not where the zip directory says")
        if not self.size:
            return torch.empty(self.view[0], dtype=self.dtype)
        values = np.frombuffer(content, np.uint8, self.size, data + padding).copy()
        return torch.from_numpy(values).view(self.dtype).as_strided(*self.view)


def _place(storage: TensorPlace, offset: int, shape: Any, strides: Any, *rest: Any) -> TensorPlace:
    """Stands in for torch's functions that rebuild a tensor. That of version 3 is also given the dtype."""
    dtype = next((each for each in rest if isinstance(each, torch.dtype)), storage.dtype)
    return TensorPlace(*storage[:4], dtype, (shape, strides, offset))


class _Unpickler(pickle.Unpickler):
    """Runs no code of the file's choosing."""

    def __init__(self, archive: zipfile.ZipFile) -> None:
        members = sorted(archive.infolist(), key=lambda member: member.header_offset)
        super().__init__(io.BytesIO(archive.read(members[0])))  # which checks the checksum of the keys and shapes
        self._spans = {
            member.filename.partition("/data/")[2]: (member.filename, member.header_offset, after.header_offset)
            for member, after in pairwise(members)
        }

    def persistent_load(self, storage: Any) -> TensorPlace:
        _, dtype, name, _, count = storage
        return TensorPlace(*self._spans[name], count * dtype.itemsize, dtype)

    def find_class(self, module: str, name: str) -> Any:
        if module == "torch._utils" and name in ("_rebuild_tensor_v2", "_rebuild_tensor_v3"):
            return _place
        if module in ("torch", "torch.storage"):
            dtype = _STORAGES.get(name.removesuffix("Storage"), vars(torch).get(name))
            if isinstance(dtype, torch.dtype):
                return dtype
        if (plain := _PLAIN.get(f"{module}.{name}")) is None:
            raise pickle.UnpicklingError(f"it refers to {module}.{name}")
        return plain


class _RemoteZip(remote.RangeReader):
    """An object whose end is fetched once. zipfile goes backwards through that, which would cost a request a step."""

    def __init__(self, url: str, size: int) -> None:
        super().__init__(url, size)
        self._end = remote.read(url, (max(size - SMALL_REQUEST_BYTES, 0), size))

    def readinto(self, buffer: Any, /) -> int:
        if (start := self._at - self._size + len(self._end)) < 0:
            return super().readinto(buffer)
        content = self._end[start : start + len(buffer)]
        buffer[: len(content)] = content
        self._at += len(content)
        return len(content)


def read(path: str, size: int) -> Any:
    """What the file holds, with a TensorPlace for each tensor."""
    file = io.BufferedReader(_RemoteZip(path, size), SMALL_REQUEST_BYTES) if remote.is_url(path) else path
    with zipfile.ZipFile(file) as archive:
        members = archive.infolist()
        current.tally.bytes_read += members[0].file_size + sum(_ENTRY_BYTES + len(each.filename) for each in members)
        return _Unpickler(archive).load()


def places_in(value: Any) -> list[TensorPlace]:
    if isinstance(value, TensorPlace):
        return [value]
    if isinstance(value, dict | list | tuple):
        return [place for item in (value.values() if isinstance(value, dict) else value) for place in places_in(item)]
    return []

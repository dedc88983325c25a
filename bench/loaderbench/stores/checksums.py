"""Checksums of a store's files and of its samples."""

import hashlib
import zlib
from typing import Any

import numpy as np
import torch

from loaderbench.codecs.base import Encoded, last_suffix


def file_digest(file: Any) -> str:
    """The SHA-256 digest of a file that is open for reading."""
    return hashlib.file_digest(file, "sha256").hexdigest()


def value_checksum(value: Any, crc: int = 1) -> int:
    """The CRC-32 of a field as it is stored. An array gives the same as a tensor, since stores may return either."""
    if type(value) is Encoded:
        return zlib.crc32(value.content, value_checksum(last_suffix(value.name), crc))
    if isinstance(value, torch.Tensor | np.ndarray):
        crc = value_checksum(f"{str(value.dtype).removeprefix('torch.')} {list(value.shape)}", crc)
        if isinstance(value, torch.Tensor):
            value = value.flatten().clone(memory_format=torch.contiguous_format).view(torch.uint8).numpy()
        return zlib.crc32(np.ascontiguousarray(value).ravel().view(np.uint8).data, crc)
    if isinstance(value, dict | list | tuple):
        for item in value.items() if isinstance(value, dict) else value:
            crc = value_checksum(item, crc)
        return crc
    return zlib.crc32(ascii(value).encode(), crc)

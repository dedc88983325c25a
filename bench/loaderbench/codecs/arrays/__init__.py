"""Files of arrays to tensors."""

import io
from typing import Any

import torch

from loaderbench.codecs.arrays import npy, pt
from loaderbench.codecs.base import Codec, Encoded, last_suffix
from loaderbench.codecs.options import Options
from loaderbench.errors import Refused, check_size
from loaderbench.observer import current


def _safetensors(content: bytes, options: Options) -> Any:
    from safetensors.torch import load

    check_size(len(content), options.max_sample_bytes)
    current.tally.files.library += 1
    return dict(sorted(load(content).items()))  # the library's order differs from call to call


_DECODERS = {".npy": npy.decode, ".npz": npy.decode, ".pt": pt.decode, ".pth": pt.decode, ".safetensors": _safetensors}


class ArrayCodec(Codec):
    kind = "array"
    suffixes = tuple(_DECODERS)

    def decode(self, file: Encoded, options: Options) -> Any:
        if not file.content:
            raise Refused("it is empty")
        return _DECODERS[last_suffix(file.name)](file.content, options)

    def encode(self, value: Any) -> Encoded:
        content = io.BytesIO()
        torch.save(value, content)
        return Encoded(content.getvalue(), ".pt")


CODEC = ArrayCodec()

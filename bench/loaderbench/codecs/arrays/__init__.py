"""Files of arrays to tensors."""

import io
from typing import Any

import torch

from loaderbench.codecs.arrays import npy, pt
from loaderbench.codecs.base import Codec, Encoded, last_suffix
from loaderbench.codecs.options import Options
from loaderbench.errors import Refused
from loaderbench.tally import Tally

_DECODERS = {".npy": npy.decode, ".npz": npy.decode, ".pt": pt.decode, ".pth": pt.decode}


class ArrayCodec(Codec):
    kind = "array"
    suffixes = tuple(_DECODERS)

    def decode(self, file: Encoded, options: Options, tally: Tally) -> Any:
        if not file.content:
            raise Refused("it is empty")
        return _DECODERS[last_suffix(file.name)](file.content, options, tally)

    def encode(self, value: Any) -> Encoded:
        content = io.BytesIO()
        torch.save(value, content)
        return Encoded(content.getvalue(), ".pt")


CODEC = ArrayCodec()

"""Bytes to values. ``stock`` calls the usual libraries; ``fast`` gives the same values sooner."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from loaderbench.decoders import audio, npy, pt
from loaderbench.decoders.options import Options
from loaderbench.errors import Refused, check_size, describe, unreadable
from loaderbench.payload import SUFFIXES, Encoded, Sound, Tally, last_suffix, to_float
from loaderbench.unicode import decode_text


def _text(content: bytes, options: Options, tally: Tally) -> str:
    check_size(len(content), options.max_sample_bytes)
    return decode_text(content).strip()


DECODERS: dict[str, Callable[[bytes, Options, Tally], Any]] = {
    **dict.fromkeys(SUFFIXES["audio"], audio.decode),
    **dict.fromkeys(SUFFIXES["text"], _text),
    ".npy": npy.decode,
    ".npz": npy.decode,
    ".pt": pt.decode,
    ".pth": pt.decode,
}


def decode(file: Encoded, options: Options, tally: Tally) -> Any:
    """A file's value: a tensor, a container of tensors, or a string."""
    decoder = DECODERS[last_suffix(file.name)]
    try:
        if not file.content and decoder is not _text:
            raise Refused("it is empty")
        value = decoder(file.content, options, tally)
        if not isinstance(value, Sound):
            return value
        tally.files[f"{value.rate} Hz"] += 1
        tally.audio_seconds += value.samples.shape[-1] / value.rate
        return torch.from_numpy(np.ascontiguousarray(to_float(audio.conform(value, options).samples)))
    except Refused as error:
        raise unreadable(file.name, error) from None
    except Exception as error:  # on a damaged file the libraries raise errors of nearly any type
        raise unreadable(file.name, f"it is damaged ({describe(error)[:200]})") from error

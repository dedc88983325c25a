"""Bytes to values. ``stock`` calls the usual libraries; ``fast`` gives the same values sooner."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from loaderbench.codecs.arrays import npy, pt
from loaderbench.codecs.audio import library as audio
from loaderbench.codecs.options import Options
from loaderbench.errors import DataError, Refused, check_size, describe, unreadable
from loaderbench.io.text import decode_text
from loaderbench.tally import SUFFIXES, Encoded, Sound, Tally, last_suffix, to_float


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


def _blamed(error: Exception, name: str) -> DataError:
    """On a damaged file the libraries raise errors of nearly any type."""
    return unreadable(name, error if isinstance(error, Refused) else f"it is damaged ({describe(error)[:200]})")


def _parse_lazily(file: Encoded, options: Options, tally: Tally) -> Any:
    try:
        decoder = DECODERS[last_suffix(file.name)]
        if not file.content and decoder is not _text:
            raise Refused("it is empty")
        return decoder(file.content, options, tally)
    except Exception as error:
        raise _blamed(error, file.name) from error


def parse(file: Encoded, options: Options, tally: Tally) -> Any:
    """What a file holds: a Sound at its own rate, a tensor, a container of tensors, or a string."""
    value = _parse_lazily(file, options, tally)
    return value if isinstance(value, Sound) else finish(value)


def decode_lazily(stored: Any, options: Options, tally: Tally, name: str = "a sample") -> Any:
    """``decode`` short of its last copy: a Sound or a NumPy array may still be a view of what was read."""
    if type(stored) is Encoded:
        stored, name = _parse_lazily(stored, options, tally), stored.name
    if type(stored) is not Sound:
        return stored
    tally.count(f"{stored.rate} Hz")
    tally.audio_seconds += stored.samples.shape[-1] / stored.rate
    try:
        return audio.conform(stored, options)
    except Refused as error:
        raise _blamed(error, name) from None


def finish(value: Any) -> Any:
    if type(value) is Sound:
        return torch.from_numpy(np.require(to_float(value.samples), requirements=("C", "W")))
    return npy.to_tensor(value) if type(value) is np.ndarray else value


def decode(stored: Any, options: Options, tally: Tally, name: str = "a sample") -> Any:
    """The value that a sample gets, from a file or from what a backend stored decoded."""
    return finish(decode_lazily(stored, options, tally, name))

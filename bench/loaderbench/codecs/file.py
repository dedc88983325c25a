"""load_tensor: one file, outside any dataset."""

import os
import warnings
from typing import Any

from loaderbench.codecs.base import DECODERS, decode
from loaderbench.codecs.options import Options
from loaderbench.errors import DataError, printable
from loaderbench.io.local import read_whole
from loaderbench.tally import DEFAULT_SAMPLE_LIMIT, Encoded, Tally, last_suffix


def load_tensor(
    path: str | os.PathLike[str],
    *,
    decoder: str = "fast",
    sample_rate: int | None = None,
    channels: str = "mono",
    max_sample_bytes: int = DEFAULT_SAMPLE_LIMIT,
) -> Any:
    """Load one file as GenericDataset would: a tensor, a container of tensors, or a string."""
    name = os.fspath(path)
    if last_suffix(name) not in DECODERS:
        raise DataError(f"No decoder reads {printable(name)}. Its name must end in {' '.join(DECODERS)}.")
    options, tally = Options(decoder, sample_rate, channels, max_sample_bytes), Tally()
    try:
        value = decode(Encoded(read_whole(name, max_sample_bytes), name), options, tally)
    except DataError as error:
        raise DataError(error.cause) from error.__cause__
    if "repaired" in tally.files:
        warnings.warn(f"{printable(name)} has a wrong data size; the frames present were loaded.", stacklevel=2)
    return value

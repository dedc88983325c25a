"""The codecs that there are."""

from importlib import import_module

from loaderbench.codecs.base import Codec, last_suffix
from loaderbench.errors import DataError, printable

# Each module has a CODEC. An annotation holds the first of these kinds that its folders have.
_MODULES = [
    "audio",
    "arrays",
    "text",
]

CODECS: list[Codec] = [import_module(f"loaderbench.codecs.{name}").CODEC for name in _MODULES]
SUFFIXES = {suffix: codec for codec in CODECS for suffix in codec.suffixes}


def codec_for(file_name: str) -> Codec | None:
    return SUFFIXES.get(last_suffix(file_name))


def codec_of_kind(kind: str) -> Codec:
    for codec in CODECS:
        if codec.kind == kind:
            return codec
    raise DataError(f"This release has no codec for '{printable(kind)}' annotations. Upgrade loaderbench.")

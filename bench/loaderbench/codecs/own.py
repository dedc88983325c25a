"""Files that the user's own function decodes: ``--codec``, or ``codecs=`` in Python."""

from typing import Any

from loaderbench.codecs.arrays.pt import tidy
from loaderbench.codecs.base import Codec, Encoded, last_suffix
from loaderbench.codecs.options import Options
from loaderbench.errors import Refused, UsageError, describe_briefly, printable
from loaderbench.observer import current


class OwnCodec(Codec):
    """The user's suffixes and decoders differ from dataset to dataset, so they are in the options."""

    kind = "custom"
    suffixes = ()

    def decode(self, file: Encoded, options: Options) -> Any:
        suffix = last_suffix(file.name)
        if (function := dict(options.codecs).get(suffix)) is None:
            raise UsageError(
                printable(f"{file.name} needs your own decoder: --codec {suffix}=MOD:FUNC (codecs= in Python).")
            )
        try:
            value = function(file.content)
        except Exception as error:
            raise Refused(f"your decoder for {suffix} raised {describe_briefly(error)}") from error
        if value is None:
            raise Refused(f"your decoder for {suffix} returned None")
        current.tally.files.library += 1
        return tidy(value)


CODEC = OwnCodec()

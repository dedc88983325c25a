"""Text files to strings."""

from loaderbench.codecs.base import Codec, Encoded
from loaderbench.codecs.options import Options
from loaderbench.errors import check_size
from loaderbench.io.text import decode_text
from loaderbench.tally import Tally


class TextCodec(Codec):
    kind = "text"
    suffixes = (".txt", ".lab", ".json")

    def decode(self, file: Encoded, options: Options, tally: Tally) -> str:
        check_size(len(file.content), options.max_sample_bytes)
        return decode_text(file.content).strip()

    def empty(self) -> str:
        return ""

    def encode(self, value: str) -> Encoded:
        # Decoding drops one byte order mark, so a text that starts with one needs a second.
        return Encoded(value.encode("utf-8-sig" if value.startswith("\ufeff") else "utf-8"), ".txt")


CODEC = TextCodec()

"""Text files to strings."""

from loaderbench.codecs.base import Codec, Encoded
from loaderbench.codecs.options import Options
from loaderbench.errors import Refused, check_size
from loaderbench.io.text import decode_text

_VERBATIM = ".utf8"  # in a store: a manifest's text with characters that reading a text file would change or refuse


class TextCodec(Codec):
    kind = "text"
    suffixes = (".txt", ".lab", ".json")

    def decode(self, file: Encoded, options: Options) -> str:
        check_size(len(file.content), options.max_sample_bytes)
        if file.name.endswith(_VERBATIM):
            return file.content.decode()
        try:
            return decode_text(file.content, None if file.is_unicode else options.encoding).strip()
        except Refused as error:
            if options.encoding:
                raise Refused(f"{error}; name another --encoding, or none for UTF-8") from None
            raise Refused(f'{error}; name its encoding, as in --encoding gbk (encoding="gbk" in Python)') from None

    def empty(self) -> str:
        return ""

    def is_changed_by(self, value: str, options: Options) -> bool:
        """A store holds Unicode, so that whoever reads it need not know the encoding."""
        return options.encoding is not None

    def encode(self, value: str) -> Encoded:
        return Encoded(value.encode(), ".txt" if value.isprintable() else _VERBATIM)


CODEC = TextCodec()

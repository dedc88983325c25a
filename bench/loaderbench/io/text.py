"""Text as people save it: with or without a byte order mark, and with any line ends."""

import json
import re

from loaderbench.errors import Refused

# No text has these, but bytes that are read in the wrong encoding often do.
_CONTROL = re.compile("[\x00-\x08\x0e-\x1a\x1c-\x1f]")


def decode_text(content: bytes, encoding: str | None = None) -> str:
    """Decode text. Without an ``encoding`` it is UTF-8, unless its first bytes show UTF-16 or UTF-32."""
    try:
        text = content.decode(encoding or json.detect_encoding(content))
    except UnicodeError:
        raise Refused(f"it is not {encoding or 'UTF-8'} text") from None
    if _CONTROL.search(text):
        raise Refused(f"it holds control characters, or is not {encoding or 'UTF-8'} text")
    return text.removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n")

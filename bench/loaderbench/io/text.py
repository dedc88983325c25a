"""Text as people save it: UTF-8 or UTF-16, with or without a BOM, with any line ends."""

import codecs
import re

from loaderbench.errors import Refused

_CONTROL = re.compile("[\x00-\x08\x0e-\x1a\x1c-\x1f]")


def _try(content: bytes, encoding: str) -> str | None:
    try:
        text = content.decode(encoding)
    except UnicodeDecodeError:
        return None
    return None if _CONTROL.search(text) else text


def _is_east_asian(text: str) -> bool:
    """Whether the text is all everyday Chinese, Japanese or Korean, which chance bytes rarely are."""
    return min(text) >= "\u2000" and any(
        text.encode(charset, "ignore").decode(charset) == text for charset in ("gb2312", "shift_jis", "euc_kr")
    )


def _unmarked_utf16(content: bytes) -> str | None:
    """UTF-16 without a BOM. Bytes that could be a legacy encoding instead are refused, not guessed at."""
    readings = [_try(content, "utf-16-le"), _try(content, "utf-16-be")]
    # In alphabetic scripts nearly every high byte is small, which shows the byte order.
    little, big = (sum(byte < 0x12 for byte in high) for high in (content[1::2], content[::2]))
    if _CONTROL.search(content.decode("latin-1")) and 4 * max(little, big) >= len(content):
        return readings[(big, content[::2].count(0)) > (little, content[1::2].count(0))]
    east_asian = [text for text in readings if text and _is_east_asian(text)]
    mostly_latin = len(re.findall(rb"[a-zA-Z ]", content)) > 0.6 * len(content)
    if len(east_asian) == 1 and not mostly_latin:
        return east_asian[0]
    zeros = content[1::2].count(0) - content[::2].count(0)  # of spaces, digits and line ends
    # UTF-8 with a stray NUL is not UTF-16. Chance bytes are hardly ever valid UTF-8 beyond ASCII.
    stray = mostly_latin or not (_try(content.replace(b"\0", b""), "utf-8") or "").isascii()
    return readings[zeros < 0] if zeros and not stray else None


def decode_text(content: bytes) -> str:
    if content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        text = _try(content, "utf-16")
    elif (text := _try(content, "utf-8-sig")) is None:
        text = _unmarked_utf16(content)
    if text is None:
        raise Refused("it is not UTF-8 or UTF-16 text, or holds control characters; save it as plain UTF-8")
    return text.replace("\r\n", "\n").replace("\r", "\n")

"""Text as people save it: UTF-8 or UTF-16, with or without a BOM, with any line ends."""

import codecs
import re

from loaderbench.errors import Refused

_CONTROL = re.compile("[\x00-\x08\x0e-\x1a\x1c-\x1f]")
_ALPHABETS_END = 0x12  # the high byte of nearly every letter in an alphabetic script is below this
_LATIN_SHARE = 0.6  # of the bytes; in UTF-16, Latin letters make up half at most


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
    as_little, as_big = _try(content, "utf-16-le"), _try(content, "utf-16-be")
    odd, even = content[1::2], content[::2]  # the high bytes, if it is little-endian and if it is big-endian
    little, big = (sum(byte < _ALPHABETS_END for byte in high) for high in (odd, even))
    if _CONTROL.search(content.decode("latin-1")) and max(little, big) >= len(content) / 4:  # half of the high bytes
        return as_big if (big, even.count(0)) > (little, odd.count(0)) else as_little
    east_asian = [text for text in (as_little, as_big) if text and _is_east_asian(text)]
    mostly_latin = len(re.findall(rb"[a-zA-Z ]", content)) > _LATIN_SHARE * len(content)
    if len(east_asian) == 1 and not mostly_latin:
        return east_asian[0]
    # UTF-8 with a stray NUL is not UTF-16. Chance bytes are hardly ever valid UTF-8 beyond ASCII.
    if mostly_latin or not (_try(content.replace(b"\0", b""), "utf-8") or "").isascii():
        return None
    if odd.count(0) == even.count(0):  # spaces, digits and line ends have a high byte of zero
        return None
    return as_little if odd.count(0) > even.count(0) else as_big


def decode_text(content: bytes) -> str:
    if content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        text = _try(content, "utf-16")
    elif (text := _try(content, "utf-8-sig")) is None:
        text = _unmarked_utf16(content)
    if text is None:
        raise Refused("it is not UTF-8 or UTF-16 text, or holds control characters; save it as plain UTF-8")
    return text.replace("\r\n", "\n").replace("\r", "\n")

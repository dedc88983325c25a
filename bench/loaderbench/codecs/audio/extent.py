"""Where a container says that its sound ends. libsndfile stops there, or at the file's end, without a word."""

import re
import struct

from loaderbench.errors import Refused

JOINED = "it holds several recordings joined end to end, and only the first would load; re-encode it as one"

_ID3V1_BYTES = 128
_APE_FOOTER, _APE_HAS_HEADER = struct.Struct("<12xI4xI8x"), 2**31  # the tag's size without a header, and flags
_STRAY_BYTES = 16  # too few to be sound: padding, or a line end that some program added
_TAGS = (b"ID3", b"APETAGEX", b"LYRICSBEGIN")
_UNKNOWN_AU_SIZE = 2**32 - 1
_OGG_PAGE = struct.Struct("<4sxB8xII4xB")  # magic, flags, stream, page number, segments
_OGG_FIRST, _OGG_LAST = 2, 4
_SPHERE_SIZES = (b"sample_count", b"channel_count", b"sample_n_bytes")


def before_tags(content: bytes) -> int:
    """Where the ID3v1 and APE tags at the end of ``content`` begin."""
    end = len(content)
    if end >= _ID3V1_BYTES and content.startswith(b"TAG", end - _ID3V1_BYTES):
        end -= _ID3V1_BYTES
    if end >= _APE_FOOTER.size and content.startswith(b"APETAGEX", end - _APE_FOOTER.size):
        size, flags = _APE_FOOTER.unpack_from(content, end - _APE_FOOTER.size)
        end -= size + (_APE_FOOTER.size if flags & _APE_HAS_HEADER else 0)
    return max(end, 0)


def is_not_sound(tail: bytes) -> bool:
    """Whether bytes beyond the stated end are only padding or tags."""
    tail = tail[: before_tags(tail)].lstrip(b"\0")
    return len(tail) <= _STRAY_BYTES or tail.startswith(_TAGS)


def _sphere_size(content: bytes) -> int | None:
    header = content[: int(content[8:16])]
    found = [re.search(rb"\n%s -\w+ (\d+)" % name, header) for name in _SPHERE_SIZES]
    count, channels, width = (int(match[1]) if match else None for match in found)
    if count is None or width is None or b"shorten" in header:
        return None
    return len(header) + count * (channels or 1) * width


def _caf_size(content: bytes) -> int | None:
    """The end of its last chunk. Each has a name and a size of 8 bytes, which is -1 if it runs to the file's end."""
    at = 8
    while at + 12 <= len(content) and content[at : at + 4].isalpha() and content[at : at + 4] != b"caff":
        if (size := int.from_bytes(content[at + 4 : at + 12], signed=True)) < 0:
            return None
        at += 12 + size
    return at


def _stated_size(content: bytes) -> int | None:
    """The size that the whole file should have, if its header tells."""
    magic = content[:4]
    if magic == b"FORM":  # AIFF
        return 8 + int.from_bytes(content[4:8])
    if magic == b"riff":  # Wave64
        return int.from_bytes(content[16:24], "little")
    if magic == b".snd" and (size := int.from_bytes(content[8:12])) != _UNKNOWN_AU_SIZE:
        return int.from_bytes(content[4:8]) + size
    if magic == b"NIST":
        return _sphere_size(content)
    return _caf_size(content[: before_tags(content)]) if magic == b"caff" else None


def _ogg_is_cut_short(content: bytes) -> bool:
    at, following, ended = 0, dict[int, int](), False  # for each stream, the number of its next page
    while content[at : at + 4] == b"OggS" and at + _OGG_PAGE.size <= len(content):
        _, flags, stream, number, segments = _OGG_PAGE.unpack_from(content, at)
        if flags & _OGG_FIRST and (ended or max(following.values(), default=0) > 1):
            raise Refused(JOINED)
        if following.get(stream, number) != number:
            raise Refused("it is damaged: some of its pages are missing")
        following[stream], ended = number + 1, bool(flags & _OGG_LAST)
        at += _OGG_PAGE.size
        at += segments + sum(content[at : at + segments])
    if content.find(b"OggS", at + 1) > 0:
        raise Refused("it is damaged: its pages do not follow each other")
    return not ended or at > len(content)


def is_cut_short(content: bytes) -> bool:
    """For any container but WAV, FLAC and MP3. It is refused if there is sound that would be left out."""
    if content[:4] == b"OggS":
        return _ogg_is_cut_short(content)
    if (size := _stated_size(content)) is None:
        return False
    if not is_not_sound(content[size:]):
        more = f"it goes on for {len(content) - size:,} bytes past the end that its header states; re-encode it"
        raise Refused(JOINED if content[size : size + _STRAY_BYTES].lstrip(b"\0")[:4] == content[:4] else more)
    return size > len(content)

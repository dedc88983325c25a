"""WAV headers: the fast path for plain files, and the repair of a wrong data size."""

import functools
import io
import struct
from typing import Any, NamedTuple

import numpy as np

from loaderbench.codecs.audio.extent import JOINED, is_not_sound, is_recording
from loaderbench.codecs.audio.sound import FLOAT_BYTES, Sound
from loaderbench.columns import Array
from loaderbench.errors import Refused, check_size

_PCM, _FLOAT, _EXTENSIBLE = 1, 3, 0xFFFE
_DTYPES: dict[tuple[int, int], np.dtype[Any]] = {
    (_PCM, 16): np.dtype("<i2"),
    (_PCM, 32): np.dtype("<i4"),
    (_FLOAT, 32): np.dtype("<f4"),
}
_GUID_TAIL = bytes.fromhex("000000001000800000aa00389b71")
_FORMAT = struct.Struct("<HHIIHH")
_HARMLESS = (b"LIST", b"JUNK", b"PAD ", b"FLLR", b"bext", b"iXML", b"id3 ", b"ID3 ")
_MORE_SOUND = (b"RIFF", b"RIFX", b"RF64", b"data")
_HEAD_BYTES = 4096  # enough for the chunks before the data, or those after it, in nearly every file
_MOST_CHUNKS = 1000  # before the data; real files have a handful
_FORMAT_SIZES = (16, 18, 40)  # plain, with an empty extension, and extensible
_MOST_CHANNELS = 8  # 7.1 surround; more is rare enough to leave to the library


class DataChunk(NamedTuple):
    start: int
    size: int  # the size that the header states
    size_field: struct.Struct
    size_offset: int
    format: bytes  # the body of the one "fmt " chunk; empty unless every chunk before the data is an ordinary one


def find_data(content: bytes) -> DataChunk | None:
    container = content[:4]
    if container not in (b"RIFF", b"RIFX", b"RF64") or content[8:12] != b"WAVE":
        return None
    size_field = struct.Struct(">I" if container == b"RIFX" else "<I")
    position, long_size, ordinary = 12, 0, True
    formats: list[bytes] = []
    for _ in range(_MOST_CHUNKS):
        if position + 8 > len(content):
            break
        name, body = content[position : position + 4], position + 8
        (size,) = size_field.unpack_from(content, position + 4)
        if name == b"data":
            offset = position + 4
            if long_size:
                size_field, offset = struct.Struct("<Q"), long_size
                (size,) = size_field.unpack_from(content, offset)
            return DataChunk(body, size, size_field, offset, formats[0] if ordinary and len(formats) == 1 else b"")
        if name == b"fmt ":
            formats.append(content[body : body + size])
        elif name == b"ds64" and container == b"RF64" and size >= 16:
            long_size = body + 8
        elif name == b"PEAK":
            ordinary &= bool(formats) and size == 8 + 8 * int.from_bytes(formats[0][2:4], "little")
        else:
            ordinary &= name in _HARMLESS or (name, size) == (b"fact", 4)
        position = body + size + size % 2
    return None


def _after_chunks(content: bytes, position: int) -> int:
    """Where the whole chunks end that start at ``position``. More sound among them is refused."""
    order = ">" if content[:4] == b"RIFX" else "<"
    while position + 8 <= len(content):
        name, size = struct.unpack_from(order + "4sI", content, position)
        if name in _MORE_SOUND:
            raise Refused(JOINED)
        if not all(32 <= byte < 127 for byte in name) or position + 8 + size > len(content):
            break
        position += 8 + size + size % 2
    return position


def _sound_goes_on(content: bytes, start: int, size: int) -> bool:
    """Whether more samples follow the stated data, as where a program wrote the header once and then kept appending."""
    for end in {start + size, start + size + size % 2}:  # some programs leave out the byte that makes a size even
        after = _after_chunks(content, end)
        if content.find(b"WAVEfmt ", after) > 0:
            raise Refused(JOINED)
        if after > end or content[end : end + 4] in _HARMLESS:  # then the data chunk was finished
            return False
    if is_not_sound(tail := content[start + size :]):
        return size == 0 and len(tail) > 0
    if size and is_recording(tail):
        raise Refused(JOINED)
    return True


def is_simplest(content: bytes) -> bool:
    """Whether a file is a header of 44 bytes and then the samples that this states, as nearly every WAV is."""
    size = int.from_bytes(content[40:44], "little")
    return content[8:20] == b"WAVEfmt \x10\0\0\0" and content[36:40] == b"data" and size == len(content) - 44


def sole_data(file: Any) -> DataChunk | None:
    """The data chunk of a seekable file, if that has all of its stated size, and then nothing but ordinary chunks."""
    file.seek(0)
    if (data := find_data(file.read(_HEAD_BYTES))) is None or not data.size:
        return None
    end = data.start + data.size
    if (after := file.seek(0, io.SEEK_END) - end) in (0, data.size % 2):
        return data
    if not 0 < after <= _HEAD_BYTES:
        return None
    file.seek(end + data.size % 2)
    tail = file.read(after)
    return data if tail[:4] in _HARMLESS and not any(name in tail for name in _MORE_SOUND) else None


def repaired(content: bytes) -> bytes | None:
    """The file with its true data size, where the header's is zero, a placeholder, too small or past the end."""
    data = find_data(content)
    if data is None:
        return None
    present = len(content) - data.start
    if data.size <= present and not _sound_goes_on(content, data.start, data.size):
        return None
    if content.find(b"WAVEfmt ", data.start) > 0:
        raise Refused(JOINED)
    fixed = bytearray(content)
    data.size_field.pack_into(fixed, data.size_offset, min(present, 256**data.size_field.size - 1))
    if data.size_field.size == 4:
        data.size_field.pack_into(fixed, 4, min(len(content) - 8, 2**32 - 1))
    return bytes(fixed)


def without_tags(content: bytes) -> bytes:
    """Mark a LIST chunk before the data as padding: libsndfile gives up on a file over one damaged tag."""
    data = find_data(content)
    at = content.find(b"LIST", 12, data.start) if data else -1
    return content if at < 0 else content[:at] + b"JUNK" + content[at + 4 :]


@functools.lru_cache(64)
def plain_format(body: bytes) -> tuple[np.dtype[Any], int, int] | None:
    """The dtype, channels and rate of a "fmt " chunk that is consistent, and of a kind that we read."""
    if len(body) not in _FORMAT_SIZES:
        return None
    tag, channels, rate, byte_rate, frame_bytes, bits = _FORMAT.unpack_from(body)
    if tag == _EXTENSIBLE and body[26:] == _GUID_TAIL:
        tag = int.from_bytes(body[24:26], "little")
    dtype = _DTYPES.get((tag, bits))
    if dtype is None or not 0 < channels <= _MOST_CHANNELS or frame_bytes != channels * dtype.itemsize:
        return None
    return (dtype, channels, rate) if 0 < byte_rate == rate * frame_bytes else None


def read_plain(content: bytes, limit: int) -> Sound | None:
    """Read 16-bit, 32-bit or float PCM under a consistent header; leave all else to the library."""
    if is_simplest(content):
        start, size, body = 44, len(content) - 44, content[20:36]
    elif data := find_data(content):
        start, size, body = data.start, data.size, data.format
    else:
        return None
    if content[:4] != b"RIFF" or (found := plain_format(body)) is None:
        return None
    dtype, channels, rate = found
    if not 0 < size <= len(content) - start or size % (channels * dtype.itemsize):
        return None
    if start + size < len(content) and _sound_goes_on(content, start, size):
        return None
    check_size(size // dtype.itemsize * FLOAT_BYTES, limit)
    return sound_of(np.frombuffer(content, dtype, size // dtype.itemsize, start), channels, rate)


def sound_of(samples: Array, channels: int, rate: int) -> Sound | None:
    """A sound from frames as they lie in a file, or None if some samples are not finite."""
    if samples.itemsize == 4:
        is_integer = samples.dtype.kind == "i"
        samples = samples.astype(np.float32)
        if is_integer:
            samples *= np.float32(2**-31)
        elif not np.isfinite(samples).all():
            return None
    return Sound(samples if channels == 1 else samples.reshape(-1, channels).T, rate)

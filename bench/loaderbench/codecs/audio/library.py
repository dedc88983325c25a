"""Audio through libsndfile, with the checks and repairs that keep it from loading a file in part."""

import io
from typing import Any

import numpy as np
import soundfile

from loaderbench.codecs.audio import mp3, wav
from loaderbench.codecs.audio.sound import FLOAT_BYTES, Sound
from loaderbench.codecs.options import Options
from loaderbench.columns import Array
from loaderbench.errors import Refused, check_size
from loaderbench.tally import Tally

_BLOCK_VALUES = 2**20  # a minute of speech, so most files take one read
_UNKNOWN_LENGTH = 2**63 - 1
_FLAC_LENGTH, _FLAC_LENGTH_BITS = slice(21, 26), 36  # the low bits of these bytes of STREAMINFO
_OGG_FIRST_PAGE, _OGG_LAST_PAGE = b"OggS\0\2", b"OggS\0\4"
_CONTAINERS = (b"RIFF", b"RIFX", b"RF64", b"OggS", b"NIST", b"FORM", b"riff", b"caff", b".snd")


class _Reader(soundfile.SoundFile):  # type: ignore[misc]
    """Reads in blocks until the sound ends, so that the header's length sizes no allocation."""

    def __init__(self, file: io.BytesIO, limit: int) -> None:
        super().__init__(file)
        self._limit = limit

    def seekable(self) -> bool:
        return False  # or soundfile seeks after each read, which fails in a FLAC of unknown length

    def read(self, *_: Any, **__: Any) -> Array:
        size = _BLOCK_VALUES // self.channels
        blocks: list[Array] = []
        done = 0
        while not blocks or (len(blocks[-1]) == size and done < self.frames):
            blocks.append(super().read(min(size, self.frames - done), "float32"))
            done += len(blocks[-1])
            check_size(done * self.channels * FLOAT_BYTES, self._limit)
        exact = len(blocks) == 1 and done == self.frames
        samples = blocks[0] if exact else np.concatenate(blocks)  # a short block would keep its spare room
        if self.format == "OGG" and done < self.frames < _UNKNOWN_LENGTH:
            raise Refused(f"it is damaged: only {done:,} of its {self.frames:,} frames decode")
        if self.subtype in ("FLOAT", "DOUBLE") and not np.isfinite(samples).all():
            raise Refused("it holds samples that are NaN or infinite")
        return samples


def _refuse_if_long(file: io.BytesIO, limit: int) -> None:
    """Refuse a sound that really goes on past the limit, without decoding that far."""
    with soundfile.SoundFile(file) as sound:
        last = limit // (FLOAT_BYTES * sound.channels)
        try:
            reached = sound.frames > last and sound.seek(last) == last and len(sound.read(1))
        except soundfile.LibsndfileError:
            reached = False
        if reached:
            check_size((last + 1) * FLOAT_BYTES * sound.channels, limit)


def _read(file: io.BytesIO, options: Options, stated_frames: int | None = None) -> Sound:
    with _Reader(file, options.max_sample_bytes) as reader:
        frames = reader.frames if stated_frames is None else stated_frames
        if frames * reader.channels * FLOAT_BYTES > options.max_sample_bytes and frames != _UNKNOWN_LENGTH:
            _refuse_if_long(io.BytesIO(file.getvalue()), options.max_sample_bytes)
        if options.decoder == "fast":
            return Sound(reader.read().T, reader.samplerate)
        import librosa

        samples, rate = librosa.load(reader, sr=None, mono=options.channels == "mono")
        return Sound(samples, int(rate))


def _read_flac(content: bytes, options: Options) -> Sound:
    """Hide the length in STREAMINFO, or the library would stop there even if more frames follow."""
    field = int.from_bytes(content[_FLAC_LENGTH])
    stated = field % 2**_FLAC_LENGTH_BITS
    hidden = content[: _FLAC_LENGTH.start] + (field - stated).to_bytes(5) + content[_FLAC_LENGTH.stop :]
    try:
        return _read(io.BytesIO(hidden), options, stated)
    except soundfile.LibsndfileError:
        # Tags after the last frame look like damage unless the length says where to stop.
        return _read(io.BytesIO(content), options)


def _is_chained_ogg(content: bytes) -> bool:
    """Whether a stream begins after another has ended."""
    ended = content.find(_OGG_LAST_PAGE)
    return ended > 0 and content.find(_OGG_FIRST_PAGE, ended) > 0


def decode(content: bytes, options: Options, tally: Tally) -> Sound:
    body = content[mp3.after_tags(content) :]
    try:
        if body[:4] == b"fLaC":
            return _read_flac(body, options)
        if body[:4] not in _CONTAINERS:
            return _read(mp3.stream(content) or io.BytesIO(content), options)
        if body[:4] == b"OggS" and _is_chained_ogg(body):
            raise Refused("it chains several Ogg streams, and only the first would load; re-encode it as one")
        fixed = wav.repaired(body)
        sound = _read(io.BytesIO(wav.without_tags(fixed or body)), options)
    except soundfile.LibsndfileError as error:
        reason = error.error_string.strip().rstrip(".") or "the stream is damaged"
        raise Refused(f"libsndfile cannot decode it ({reason}); re-encode it as 16-bit WAV or FLAC") from None
    if fixed:
        tally.files.repaired += 1
    return sound

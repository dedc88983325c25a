"""Decoded audio, and changing its channels and rate."""

import math
from typing import NamedTuple

import numpy as np
import soxr

from loaderbench.codecs.audio import blockwise
from loaderbench.codecs.options import Options
from loaderbench.columns import Array
from loaderbench.errors import Refused, check_size

PCM16_SCALE = np.float32(1 / 32768)
FLOAT_BYTES = 4
_MOST_RATE_CHANGE = 256  # no recording is this far from a model's rate, so its header is wrong


class Sound(NamedTuple):
    """Samples ``[T]`` or ``[C, T]`` and their rate. They are float32, or int16 yet to be scaled by PCM16_SCALE."""

    samples: Array
    rate: int

    @property
    def nbytes(self) -> int:
        return self.samples.nbytes


def to_float(samples: Array) -> Array:
    if samples.dtype == np.int16:
        samples = samples.astype(np.float32)
        samples *= PCM16_SCALE
    return samples


def narrowed(sound: Sound) -> Sound:
    """A sound as int16 where that loses nothing, and otherwise as it is."""
    if sound.samples.dtype == np.int16 or not np.all(np.abs(sound.samples) <= 1):
        return sound
    scaled = sound.samples / PCM16_SCALE
    whole = scaled.clip(max=np.iinfo(np.int16).max).astype(np.int16)
    return Sound(whole, sound.rate) if np.array_equal(whole, scaled) else sound


def with_channels(sound: Sound, channels: str) -> Sound:
    """A sound that has the right channels already stays int16."""
    if channels == "mono" and sound.samples.ndim == 2:
        return Sound(to_float(sound.samples).mean(axis=0), sound.rate)
    if channels == "keep" and sound.samples.ndim == 1:
        return Sound(sound.samples[None], sound.rate)
    return sound


def resampled_length(frames: int, rate: int, target: int) -> int:
    return math.ceil(frames * (target / rate))


def resampled(sound: Sound, target: int, options: Options) -> Sound:
    samples, rate = sound
    length = resampled_length(samples.shape[-1], rate, target)
    check_size(length * FLOAT_BYTES * math.prod(samples.shape[:-1]), options.max_sample_bytes)
    if not 1 / _MOST_RATE_CHANGE <= target / rate <= _MOST_RATE_CHANGE:
        raise Refused(f"its header says {rate} Hz, too far from {target} Hz to resample; check the file")
    if options.decoder == "stock" and length:
        import librosa

        return Sound(np.asarray(librosa.resample(to_float(samples), orig_sr=rate, target_sr=target)), target)
    resampler = blockwise.between(rate, target)
    if not resampler or not resampler.suits(samples.shape[-1]):
        return by_soxr(sound, target)
    result = np.empty((*samples.shape[:-1], length), np.float32)
    # soxr rounds the length by these very operations, which decide a tie. librosa fills that up with a zero.
    made = int(samples.shape[-1] / (rate / target) + 0.5)
    result[..., made:] = 0
    for source, out in zip(np.atleast_2d(samples), np.atleast_2d(result), strict=True):
        resampler.resample(source, float(PCM16_SCALE) if samples.dtype == np.int16 else 1, out[:made])
    return Sound(result, target)


def by_soxr(sound: Sound, target: int) -> Sound:
    """Resample with soxr, which gives exactly librosa's values."""
    samples, length = to_float(sound.samples), resampled_length(sound.samples.shape[-1], sound.rate, target)
    result = np.zeros((*samples.shape[:-1], length), np.float32)
    for source, out in zip(np.atleast_2d(samples), np.atleast_2d(result), strict=True):
        channel = soxr.resample(source, sound.rate, target, quality="HQ")[:length]
        out[: len(channel)] = channel
    return Sound(result, target)

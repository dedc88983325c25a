"""A random window of each sample's leading sound, and the same span of some other fields."""

import io
import math
import warnings
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch.utils._pytree import tree_leaves, tree_map

from loaderbench.catalog.base import Catalog
from loaderbench.catalog.file_reader import Unread
from loaderbench.catalog.reader import Fields, Mapped, Reader
from loaderbench.codecs.audio import seekable
from loaderbench.codecs.audio.seekable import Seekable
from loaderbench.codecs.audio.segment import SLACK_SECONDS, as_asked, span_of
from loaderbench.codecs.audio.sound import Sound, resampled, resampled_length, with_channels
from loaderbench.codecs.base import Encoded
from loaderbench.codecs.options import Options
from loaderbench.columns import Array
from loaderbench.errors import Refused, UsageError, printable, suggestion, unreadable
from loaderbench.io.ranged import RangedFile
from loaderbench.observer import current, enter, lap, observing

_MARGIN_SAMPLES = 512  # at the lower rate, on each side of a window that is resampled: more than soxr's filter reaches
_ODD_STEPS, _RATE_SPREAD = 2, 1.25  # allowed for start and end tokens, and for trimmed silence


@dataclass(frozen=True)
class Crop:
    seconds: float
    together_with: tuple[str, ...] = ()

    @classmethod
    def of(cls, seconds: float | None, together_with: Sequence[str] | str, catalog: Catalog) -> Self | None:
        """From the user's arguments."""
        names = (together_with,) if isinstance(together_with, str) else tuple(together_with)
        if seconds is None:
            if names:
                raise UsageError("crop_with needs crop, the seconds of the window.")
            return None
        if not 0 < seconds < math.inf:
            raise UsageError(f"crop must be a number of seconds above 0, not {seconds}.")
        if not catalog.audio:
            raise UsageError("crop cuts audio, and this dataset has none. Cut tokens in a transform.")
        for name in names:
            if name not in catalog.annotations:
                fields, hint = ", ".join(catalog.annotations), suggestion(name, catalog.annotations)
                raise UsageError(printable(f"crop_with names '{name}', but the fields are {fields}.") + hint)
        return cls(seconds, names)


class _Span(NamedTuple):
    """Where a window lies in a sound of ``frames``, at the rate that is delivered."""

    first: int
    length: int
    frames: int
    rate: int

    def of_array(self, array: Any) -> Any:
        """Its last axis is taken to last as long as the sound."""
        if not _has_time(array):
            return array
        steps = array.shape[-1]
        count = max(1, round(self.length * steps / self.frames))
        first = min(round(self.first * steps / self.frames), steps - count)
        part = array[..., first : first + count]
        return part.clone(memory_format=torch.contiguous_format) if torch.is_tensor(part) else part

    def of_sound(self, sound: Sound) -> Sound:
        first, count = (round(frames * sound.rate / self.rate) for frames in (self.first, self.length))
        return Sound(sound.samples[..., first : first + count].copy(), sound.rate)


def _has_time(value: Any) -> bool:
    return isinstance(value, torch.Tensor | np.ndarray) and value.ndim > 0 and value.shape[-1] > 0


def _stretch_of(recording: Seekable, unread: Unread, options: Options) -> Seekable | None:
    """The part of a file that its manifest asks for. None where the usual reading must decide, or say what is wrong."""
    segment, rate = unread.segment, recording.rate
    first, end = span_of(segment, rate, recording.frames)
    if first >= recording.frames or end > recording.frames + SLACK_SECONDS * rate or segment.rate not in (0, rate):
        return None
    if abs(recording.frames / rate - unread.stated_seconds) > SLACK_SECONDS:
        return None

    def read(start: int, stop: int) -> Sound | None:
        sound = recording.read(first + start, first + stop)
        return sound and as_asked(sound, segment, options)

    return Seekable(min(end, recording.frames) - first, rate, read)


class CroppingReader(Reader):
    """Wraps a reader. A window equals that slice of the whole sample, resampled or not."""

    def __init__(self, reader: Reader, catalog: Catalog, options: Options, crop: Crop) -> None:
        self._reader, self._catalog, self._options, self._crop = reader, catalog, options, crop
        self._as_stored = replace(options, sample_rate=None, channels="keep")
        self.concurrent = reader.concurrent
        self._step_rates: dict[str, tuple[float, float]] = {}  # the steps a second that fit all of a field so far

    def expect(self, rows: Array) -> None:
        self._reader.expect(rows)

    def sibling(self) -> Reader:
        return CroppingReader(self._reader.sibling(), self._catalog, self._options, self._crop)

    def close(self) -> None:
        self._reader.close()

    def read(self, row: int, key: str) -> Fields:
        """A DataLoader seeds torch's generator in each of its workers."""
        return self.read_at(row, key, torch.rand((), dtype=torch.float64).item())

    def read_at(self, row: int, key: str, place: float) -> Fields:
        """``place`` runs from 0 for the first window up to 1 for the last."""
        fields, leading = self._reader.read_for_window(row, key), self._catalog.leading
        if leading not in fields:
            return fields
        names = [name for name in self._crop.together_with if name in fields and name != leading]
        others = {name: self._decoded(name, fields[name], key) for name in names}
        steps = self._fewest_steps(others, key)
        enter(leading)
        try:
            fields[leading], span = self._window(fields[leading], key, place, steps)
        except Refused as error:
            raise unreadable(key, error) from None
        lap("decode")
        for name, value in others.items():
            if span.length == span.frames:
                fields[name] = value
            elif isinstance(value, Sound):
                fields[name] = span.of_sound(self._conformed(value))
            else:
                self._check_that_it_is_timed(name, value, span.frames / span.rate)
                fields[name] = tree_map(span.of_array, value)
        return fields

    def _check_that_it_is_timed(self, name: str, value: Any, seconds: float) -> None:
        """An axis of time has about as many steps a second in every clip."""
        steps = max((leaf.shape[-1] for leaf in tree_leaves(value) if _has_time(leaf)), default=0)
        least, most = self._step_rates.get(name, (0.0, math.inf))
        if not steps or least > most:  # it has been said already
            return
        least = max(least, (steps - _ODD_STEPS) / seconds)
        most = min(most, (steps + _ODD_STEPS) / seconds * _RATE_SPREAD)
        self._step_rates[name] = least, most
        if least > most:
            warnings.warn(
                f"crop_with cuts the last axis of '{name}', but that does not grow with the audio. "
                "If time is another axis, save the arrays with it last.",
                stacklevel=2,
            )

    def _decoded(self, name: str, stored: Any, key: str) -> Any:
        if type(stored) is not Encoded:
            return stored
        enter(name)
        with observing() as counts:
            value = self._catalog.codecs[name].load(stored, self._as_stored, key, finish=False)
        counts.files.rates.clear()  # a sound's rate and seconds are counted when the sample is made
        current.tally.files.add(counts.files)
        lap("decode")
        return Sound(value.samples[0], value.rate) if isinstance(value, Sound) and len(value.samples) == 1 else value

    def _fewest_steps(self, others: Fields, key: str) -> int | None:
        """Those of the coarsest array. A window starts on one of them, so that it and the sound start together."""
        steps = []
        for name, value in others.items():
            if isinstance(value, str):
                raise UsageError(printable(f"crop_with names '{name}', which is text in '{key}'. Name only arrays."))
            if not isinstance(value, Sound):
                steps += [leaf.shape[-1] for leaf in tree_leaves(value) if _has_time(leaf)]
        return min(steps, default=None)

    def _window(self, stored: Any, key: str, place: float, steps: int | None) -> tuple[Sound, _Span]:
        if type(stored) is Mapped:
            sound, span = self._window(stored.sound, key, place, steps)
            size = stored.sound.nbytes * span.length // max(span.frames, 1)
            current.tally.bytes_read += size
            current.tally.bytes_used += size
            return sound, span
        if type(stored) is Unread:
            with RangedFile(stored.path, {}) as file:
                recording = seekable.in_file(file, self._options)
                recording = recording and _stretch_of(recording, stored, self._options)
                if recording and (found := self._cut(recording, place, steps, is_in_file=True)):
                    return found
            stored = stored.whole()
        elif type(stored) is Encoded:
            recording = seekable.in_file(io.BytesIO(stored.content), self._options)
            if recording and (found := self._cut(recording, place, steps, is_in_file=True)):
                return found
        whole = self._decoded(self._catalog.leading, stored, key)
        found = self._cut(seekable.in_memory(whole), place, steps, is_in_file=False)
        assert found is not None
        sound, span = found
        return Sound(sound.samples.copy(), sound.rate), span  # a view would keep all of the recording in memory

    def _cut(
        self, recording: Seekable, place: float, steps: int | None, is_in_file: bool
    ) -> tuple[Sound, _Span] | None:
        rate = self._options.sample_rate or recording.rate
        frames = resampled_length(recording.frames, recording.rate, rate)
        count = max(1, round(self._crop.seconds * rate))
        if frames <= count:  # it stays whole, and a whole file is decoded with all the usual checks
            sound = None if is_in_file else recording.read(0, recording.frames)
            return sound and (sound, _Span(0, frames, frames, rate))
        steps = steps or frames
        step = int(place * ((frames - count) * steps // frames + 1))
        span = _Span(round(step * frames / steps), count, frames, rate)
        if rate == recording.rate:
            sound = recording.read(span.first, span.first + count)
        else:
            sound = self._resampled_window(recording, span)
        return sound and (sound, span)

    def _resampled_window(self, recording: Seekable, span: _Span) -> Sound | None:
        """It is read with margins, from a moment at which both rates have a sample."""
        common = math.gcd(recording.rate, span.rate)
        period, new_period = recording.rate // common, span.rate // common
        margin = math.ceil(_MARGIN_SAMPLES * max(1, span.rate / recording.rate))
        before, after = max(span.first - margin, 0) // new_period, -(-(span.first + span.length + margin) // new_period)
        if (sound := recording.read(before * period, min(after * period, recording.frames))) is None:
            return None
        first = span.first - before * new_period
        return Sound(self._conformed(sound).samples[..., first : first + span.length], span.rate)

    def _conformed(self, sound: Sound) -> Sound:
        if self._options.sample_rate in (None, sound.rate):
            return sound
        return resampled(with_channels(sound, self._options.channels), self._options.sample_rate, self._options)

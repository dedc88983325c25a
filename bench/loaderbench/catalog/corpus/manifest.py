"""The catalog of a manifest: each field is a file, a stretch of a recording, or a value that it holds itself."""

import json
import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from loaderbench.catalog.base import Catalog, Footprint
from loaderbench.catalog.corpus.base import CorpusCatalog, as_value, is_absolute
from loaderbench.catalog.file_reader import FileReader, Unread
from loaderbench.catalog.reader import Fields, Location, Reader, ReadOptions
from loaderbench.codecs.audio import CODEC as AUDIO
from loaderbench.codecs.audio import flac
from loaderbench.codecs.audio import segment as segments
from loaderbench.codecs.audio.header import stated_seconds
from loaderbench.codecs.audio.segment import SLACK_SECONDS, Segment
from loaderbench.codecs.audio.sound import Sound
from loaderbench.codecs.base import Encoded
from loaderbench.codecs.options import Options
from loaderbench.columns import Array
from loaderbench.errors import Refused, unreadable
from loaderbench.io.files import stamps
from loaderbench.io.ranged import RangedFile
from loaderbench.observer import current, enter, lap, observing

_FILES_SIZED = 128


@dataclass(frozen=True, kw_only=True, eq=False)
class ManifestCatalog(CorpusCatalog):
    """The settings list the ``files`` with their base and suffix, and the ``values`` with whether they are JSON.

    A file's name is in its annotation's column, or in its list under the number in that column, or is the key. The
    annotation that is ``cut`` may have the columns /start and /seconds, and /channel and /rate.
    """

    layout = "manifest"
    has_paths = True

    def reader(self, options: ReadOptions) -> Reader:
        return ManifestReader(self, options)

    @cached_property
    def _files(self) -> dict[str, tuple[str, str]]:
        return {name: (self.full(base), suffix) for name, (base, suffix) in self.settings["files"].items()}

    def paths(self, row: int, key: str) -> dict[str, str]:
        paths = {}
        for name, (base, suffix) in self._files.items():
            if name in self.lists:
                stem = self.lists[name]._item(self.numbers(name).item(row))
            else:
                stem = self.text(name, row) if name in self.columns else key
            if self.has(name, row):
                paths[name] = stem + suffix if is_absolute(stem) else base + stem + suffix
        return paths

    def values(self, row: int) -> Fields:
        return {
            name: as_value(json.loads(self.text(name, row))) if is_json else self.text(name, row).strip()
            for name, is_json in self.settings["values"].items()
            if self.has(name, row)
        }

    def segment(self, row: int) -> Segment | None:
        """The stretch of a recording that a row is, or None for a file that is read whole."""
        segment = Segment()
        if "/start" in self.columns and not math.isnan(start := self.numbers("/start").item(row)):
            segment = Segment(start, self.numbers("/seconds").item(row))
        elif "/channel" not in self.columns or not (self.numbers("/channel")[row] or self.numbers("/rate")[row]):
            return None
        if "/channel" in self.columns:
            segment = segment._replace(channel=self.numbers("/channel").item(row), rate=self.numbers("/rate").item(row))
        return segment

    def uncut(self, rows: Array) -> Array:
        return np.array([row for row in rows.tolist() if self.segment(row) is None], np.int64)

    def entry(self, row: int, key: str) -> dict[str, str]:
        entry = self.paths(row, key)
        entry |= {name: self.text(name, row) for name in self.settings["values"] if self.has(name, row)}
        if (segment := self.segment(row)) and not math.isnan(segment.seconds) and self.settings["cut"] in entry:
            entry[self.settings["cut"]] += f" from {segment.start:g} to {segment.start + segment.seconds:g} s"
        return entry

    @property
    def groups(self) -> Array | None:
        return self.runs(self.settings["cut"]) if self.shared_files else None

    def stored_sizes(self, rows: Array) -> Array | None:
        if self.leading not in self._files:
            return np.array([len(self.text(self.leading, row)) for row in rows.tolist()], np.int64)
        return None if "/start" in self.columns else Catalog.sizes(self, rows)

    def footprint(self) -> Footprint:
        size, count = 0, 0
        for name in self._files:
            rows = np.unique(self.numbers(name), return_index=True)[1] if name in self.lists else np.arange(len(self))
            some = rows[:: -(-len(rows) // _FILES_SIZED)].tolist()
            found = stamps([self.paths(row, self.keys[row]).get(name, "") for row in some])
            size += sum(stamp.size for stamp in found if stamp) * len(rows) // len(some)
            count += len(rows)
        return Footprint(size, count)


class ManifestReader(FileReader):
    _catalog: ManifestCatalog

    def __init__(self, catalog: ManifestCatalog, options: ReadOptions) -> None:
        super().__init__(catalog, options.sample_bytes)
        self._options = Options(options.decoder, channels="keep", max_sample_bytes=options.sample_bytes)
        self._cut: str | None = catalog.settings["cut"]
        self._sizes: dict[str, int] = {}  # of objects
        self._can_seek: dict[str, bool] = {}
        self._last: tuple[str, Sound] | None = None  # the recording that last had to be decoded whole

    def __getstate__(self) -> dict[str, object]:
        return self.__dict__ | {"_last": None}

    def close(self) -> None:
        self._last = None

    def locate(self, row: int, key: str) -> list[Location]:
        """A stretch of a recording has no location, since only a decoder can tell where in the file it is."""
        is_whole = self._catalog.segment(row) is None
        return [each for each in super().locate(row, key) if is_whole or each.annotation != self._cut]

    def read_opened(self, row: int, key: str, opened: dict[str, int]) -> Fields:
        paths, segment = self._catalog.paths(row, key), self._catalog.segment(row)
        if segment is None or self._cut not in paths:
            return self._complete(row, self._read(paths, opened))
        path = paths.pop(self._cut)
        fields = self._read(paths, opened) | self._catalog.values(row)
        enter(self._cut)
        try:
            fields[self._cut] = segments.as_asked(self._stretch(path, segment), segment, self._options)
        except Refused as error:
            raise unreadable(path, error) from None
        lap("decode")
        return fields

    def read_for_window(self, row: int, key: str) -> Fields:
        catalog, name = self._catalog, self._catalog.leading
        if name != self._cut:
            return self.read(row, key)
        fields = super().read_for_window(row, key) | catalog.values(row)
        if name in fields:
            segment, stated = catalog.segment(row), math.nan
            if segment is None and catalog.settings["durations_bind"] and catalog.durations is not None:
                stated = catalog.durations.array.item(row)
            fields[name] = Unread(fields[name].path, lambda: self.read(row, key)[name], segment or Segment(), stated)
        return fields

    def _complete(self, row: int, files: Fields) -> Fields:
        durations = self._catalog.durations
        if self._catalog.settings["durations_bind"] and durations is not None and self._cut in files:
            files[self._cut] = self._limited(files[self._cut], durations.array.item(row))
        return files | self._catalog.values(row)

    def _limited(self, file: Encoded, seconds: float) -> Encoded | Sound:
        """NeMo loads no more than a duration says, also without an offset. One that is only rounded changes nothing."""
        try:
            stated = stated_seconds(file.content)
        except Exception:  # the codec will say what is wrong
            return file
        if not seconds > 0 or (stated is not None and abs(stated - seconds) <= SLACK_SECONDS):
            return file
        sound = self._decoded(file)
        lap("decode")
        if abs(sound.samples.shape[-1] / sound.rate - seconds) <= SLACK_SECONDS:
            return sound
        try:
            return segments.cut(sound, Segment(0, seconds))
        except Refused as error:
            raise unreadable(file.name, error) from None

    def _decoded(self, file: Encoded) -> Sound:
        with observing() as counts:
            sound: Sound = AUDIO.load(file, self._options, finish=False)
        counts.files.rates.clear()  # the sound's rate and seconds are counted when the sample is made
        current.tally.files.add(counts.files)
        return Sound(sound.samples[0], sound.rate) if len(sound.samples) == 1 else sound

    def _stretch(self, path: str, segment: Segment) -> Sound:
        if (last := self._last) and last[0] == path:
            return segments.cut(last[1], segment)
        with RangedFile(path, self._sizes) as file:
            if path not in self._can_seek:
                self._can_seek[path] = not flac.is_out_of_order(file)
            sound = segments.seek_and_read(file, segment, self._options) if self._can_seek[path] else None
        if sound is not None:
            return sound
        whole = self._decoded(self._read({self._cut or "": path}, {}).popitem()[1])
        self._last = path, whole
        return segments.cut(whole, segment)

"""How long each sample's sound is, according to its file."""

import io
from collections.abc import Iterator

import numpy as np

from loaderbench.catalog.base import Catalog, Tick
from loaderbench.catalog.reader import ReadOptions
from loaderbench.codecs.audio.segment import SLACK_SECONDS
from loaderbench.codecs.audio.sound import Sound
from loaderbench.codecs.base import Encoded, Header, last_suffix
from loaderbench.codecs.options import Options
from loaderbench.columns import Array
from loaderbench.errors import DataError, StorageError
from loaderbench.io import remote
from loaderbench.io.ranged import RangedFile
from loaderbench.system.threads import in_parallel

_MOST_CONFIRMED = 8  # false durations that are confirmed by reading their samples whole


def _of_sound(sound: Sound, format: str) -> Header:
    return Header(sound.samples.shape[-1] / sound.rate, sound.rate, len(np.atleast_2d(sound.samples)), format)


def headers(catalog: Catalog, rows: Array, as_read: bool = False) -> Iterator[Header | None]:
    """The header of each row's leading sound, or None where that sound is lacking or cannot be read.

    With ``as_read``, each sample is read as a loader reads it, which costs more but includes a manifest's cuts.
    """
    name, reader = catalog.leading, catalog.reader(ReadOptions(cache_bytes=0))
    codec = catalog.codecs[name]

    def header(row: int) -> Header | None:
        key = catalog.keys[row]
        for annotation, path, _, size in () if as_read else reader.locate(row, key):
            if annotation == name and size is None:
                with RangedFile(path, {}) as file:
                    if found := codec.probe(file):
                        return found
        if (stored := reader.read(row, key).get(name)) is None:
            return None
        if type(stored) is not Encoded:
            return _of_sound(stored, last_suffix(catalog.paths(row, key).get(name, ""))[1:].upper() or "decoded")
        return codec.probe(io.BytesIO(stored.content)) or _of_sound(
            codec.load(stored, Options(channels="keep"), key, finish=False),
            last_suffix(stored.name)[1:].upper(),
        )

    def header_or_none(row: int) -> Header | None:
        try:
            return header(row)
        except StorageError:
            raise
        except DataError:
            return None

    reader.expect(rows)
    try:
        if reader.concurrent and not catalog.is_local:
            yield from in_parallel(header_or_none, map(int, rows), remote.THREADS)
        else:
            yield from map(header_or_none, map(int, rows))
    finally:
        reader.close()


def seconds_of(catalog: Catalog, rows: Array, tick: Tick = lambda samples: None) -> Array:
    """The seconds that the catalog states, or else those in the header. A sound that cannot be read has NaN."""
    seconds = np.full(len(rows), np.nan, np.float32) if catalog.durations is None else catalog.durations.array[rows]
    unknown = np.flatnonzero(np.isnan(seconds))
    unknown = unknown[np.argsort(rows[unknown])]  # so that each shard is read once
    for at, header in zip(unknown, headers(catalog, rows[unknown]), strict=True):
        seconds[at] = header.seconds if header else np.nan
        tick(1)
    return seconds


def corrections(catalog: Catalog, rows: Array) -> Array:
    """The true seconds of a few of the sorted ``rows`` whose stated duration is false, and NaN for the other rows."""
    assert catalog.durations is not None
    stated, true = catalog.durations.array[rows], np.full(len(rows), np.nan, np.float32)

    def differing(places: Array, as_read: bool) -> Array:
        true[places] = [each.seconds if each else np.nan for each in headers(catalog, rows[places], as_read)]
        return places[np.abs(true[places] - stated[places]) > SLACK_SECONDS]

    suspects = differing(np.arange(len(rows)), as_read=False)[:_MOST_CONFIRMED]
    # A NeMo manifest's duration cuts a longer file, and so is true of the sample whatever the header says.
    false = differing(suspects, as_read=True) if len(suspects) else suspects
    return np.where(np.isin(np.arange(len(rows)), false), true, np.nan)

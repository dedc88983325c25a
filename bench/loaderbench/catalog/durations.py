"""How long each sample's sound is, where no manifest says so."""

import io
from collections.abc import Iterator

import numpy as np

from loaderbench.catalog.base import Catalog, Tick
from loaderbench.catalog.reader import ReadOptions
from loaderbench.codecs.audio.header import read_header
from loaderbench.codecs.audio.sound import Header, Sound
from loaderbench.codecs.base import Encoded, last_suffix
from loaderbench.codecs.options import Options
from loaderbench.columns import Array
from loaderbench.errors import DataError, StorageError
from loaderbench.io import remote
from loaderbench.io.ranged import RangedFile
from loaderbench.system.threads import in_parallel


def _header_in(file: io.RawIOBase | io.BytesIO) -> Header | None:
    try:
        return read_header(file)
    except Exception:  # decoding it will say what is wrong
        return None


def _of_sound(sound: Sound, format: str) -> Header:
    return Header(sound.samples.shape[-1] / sound.rate, sound.rate, len(np.atleast_2d(sound.samples)), format)


def headers(catalog: Catalog, rows: Array) -> Iterator[Header | None]:
    """Of each row's leading sound; None for one that is lacking or cannot be read."""
    name, reader = catalog.leading, catalog.reader(ReadOptions(cache_bytes=0))

    def header(row: int) -> Header | None:
        key, path = catalog.keys[row], None
        if catalog.has_paths and (path := catalog.paths(row, key).get(name)) and catalog.is_whole_file(row):
            with RangedFile(path, {}) as file:
                if found := _header_in(file):
                    return found
        if (stored := reader.read(row, key).get(name)) is None:
            return None
        if type(stored) is not Encoded:
            return _of_sound(stored, last_suffix(path)[1:].upper() if path else "decoded")
        return _header_in(io.BytesIO(stored.content)) or _of_sound(
            catalog.codecs[name].load(stored, Options(channels="keep"), key, finish=False),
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
    """What the catalog knows, and for the other rows what their headers say. NaN for a sound that cannot be read."""
    seconds = np.full(len(rows), np.nan, np.float32) if catalog.durations is None else catalog.durations.array[rows]
    unknown = np.flatnonzero(np.isnan(seconds))
    unknown = unknown[np.argsort(rows[unknown])]  # so that each shard is read once
    for at, header in zip(unknown, headers(catalog, rows[unknown]), strict=True):
        seconds[at] = header.seconds if header else np.nan
        tick(1)
    return seconds

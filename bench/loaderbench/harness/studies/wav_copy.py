"""A trial copy of some samples with their audio as WAV, to measure what storing them so would gain."""

from collections.abc import Callable
from pathlib import Path

import soundfile

from loaderbench.catalog.files import FileSource
from loaderbench.codecs.audio import library as audio
from loaderbench.codecs.base import parse
from loaderbench.codecs.options import Options
from loaderbench.errors import DataError
from loaderbench.stores.convert import in_parallel, narrowed
from loaderbench.tally import Array, Sound, Tally, last_suffix


def write_as_wav(
    source: FileSource, rows: Array, folder: Path, options: Options, jobs: int, tick: Callable[[], object]
) -> list[str]:
    """Resample too, if ``options`` has a rate. Returns the annotations that read the copy."""

    def write(row: int) -> None:
        key = source.keys[row]
        try:
            files = source.read(row, key, options.max_sample_bytes, Tally())
            sounds = {n: parse(f, options, Tally()) for n, f in files.items() if source.kinds[n] == "audio"}
        except DataError:
            return  # the case that it is compared with skips this sample too, or has failed on it
        for name, file in files.items():
            path = folder / str(list(source.kinds).index(name)) / (key + last_suffix(file.name))
            path.parent.mkdir(parents=True, exist_ok=True)
            if name not in sounds:
                path.write_bytes(file.content)
                continue
            sound: Sound = narrowed(audio.conform(sounds[name], options))
            with path.with_suffix(".wav").open("wb") as out:
                subtype = "PCM_16" if sound.samples.dtype.kind == "i" else "FLOAT"
                soundfile.write(out, sound.samples.T, sound.rate, subtype, format="WAV")

    for _ in in_parallel(write, rows, jobs):
        tick()
    return [f"{name}={number}" for number, name in enumerate(source.kinds)]

"""Indexing each layout at two sizes: python benchmarks/layouts.py [LAYOUT ...]. Each takes up to seven minutes."""

import gzip
import io
import json
import resource
import shutil
import sys
import tarfile
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import numpy as np
import psutil
import pyarrow as pa
import soundfile

from common import SCRATCH, Check, Figure, run_checks
from loaderbench import GenericDataset
from loaderbench.reports import units

_SIZES, _TURNS = (100_000, 1_000_000), 3
_SHARD_ROWS, _RATE, _FRAMES = 10_000, 1600, 200  # a low rate keeps a million recordings small
_SECONDS = _FRAMES / _RATE

Writer = Callable[[Path, int], Path]  # writes a corpus of so many samples into a folder, and gives its name


def _sound(frames: int = _FRAMES) -> bytes:
    soundfile.write(file := io.BytesIO(), np.zeros(frames, np.int16), _RATE, format="WAV")
    return file.getvalue()


def _text(row: int) -> str:
    return "the quick brown fox " * (1 + row % 7) + str(row)


def _files(folder: Path, frames: int = _FRAMES) -> Callable[[int], str]:
    """The name of each row's recording. The folder links to itself under many names, so that a thousand files do."""
    for number in range(1000):
        (folder / f"utterance{number:03d}.wav").write_bytes(_sound(frames))
        (folder / f"speaker{number:03d}").symlink_to(".")
    return lambda row: f"speaker{row // 1000:03d}/utterance{row % 1000:03d}.wav"


def _lines(path: Path, lines: Iterable[object]) -> Path:
    with gzip.open(path, "wt", 1) if path.suffix == ".gz" else path.open("w") as file:
        file.writelines(f"{line if isinstance(line, str) else json.dumps(line)}\n" for line in lines)
    return path


def _tar(path: Path, members: Iterable[tuple[str, bytes]]) -> None:
    with path.open("wb") as file:
        for name, content in members:
            info = tarfile.TarInfo(name)
            info.size = len(content)
            file.write(info.tobuf() + content + bytes(-len(content) % tarfile.BLOCKSIZE))
        file.write(bytes(2 * tarfile.BLOCKSIZE))


def _shards(count: int) -> Iterator[tuple[int, range]]:
    return enumerate(range(first, min(first + _SHARD_ROWS, count)) for first in range(0, count, _SHARD_ROWS))


def _recording(row: int, type: str, source: str) -> dict[str, Any]:
    sources = [{"type": type, "channels": [0], "source": source}]
    return {"id": f"r{row}", "sources": sources, "sampling_rate": _RATE, "num_samples": _FRAMES, "duration": _SECONDS}


def _supervision(row: int) -> dict[str, Any]:
    return {
        "id": f"s{row}",
        "recording_id": f"r{row}",
        "start": 0,
        "duration": _SECONDS,
        "channel": 0,
        "text": _text(row),
    }


def save_to_disk(folder: Path, count: int) -> Path:
    sound = _sound()
    for number, rows in _shards(count):
        table = pa.table(
            {"audio": [{"bytes": sound, "path": f"{row}.wav"} for row in rows], "text": list(map(_text, rows))}
        )
        with pa.ipc.new_stream(str(folder / f"data-{number:05d}.arrow"), table.schema) as stream:
            stream.write_table(table, max_chunksize=100)
    _lines(folder / "state.json", [{"_data_files": [{"filename": path.name} for path in sorted(folder.iterdir())]}])
    return folder


def nemo_tarred(folder: Path, count: int) -> Path:
    sound = _sound()
    for number, rows in _shards(count):
        _tar(folder / f"audio_{number}.tar", ((f"_data_{row}.wav", sound) for row in rows))
    records = (
        {"audio_filepath": f"_data_{row}.wav", "duration": _SECONDS, "text": _text(row), "shard_id": row // _SHARD_ROWS}
        for row in range(count)
    )
    _lines(folder / "tarred_audio_manifest.json", records)
    return folder


def lhotse_supervisions(folder: Path, count: int) -> Path:
    name = _files(folder)
    _lines(folder / "recordings.jsonl.gz", (_recording(row, "file", name(row)) for row in range(count)))
    return _lines(folder / "supervisions.jsonl.gz", map(_supervision, range(count)))


def lhotse_shar(folder: Path, count: int) -> Path:
    sound = _sound()
    for number, rows in _shards(count):
        whole = {"start": 0, "duration": _SECONDS, "channel": 0, "type": "MonoCut"}
        cuts = [
            {"id": f"c{row}", **whole, "supervisions": [_supervision(row)], "recording": _recording(row, "shar", "")}
            for row in rows
        ]
        _lines(folder / f"cuts.{number:06d}.jsonl.gz", cuts)
        members = (
            member
            for cut in cuts
            for member in ((f"{cut['id']}.wav", sound), (f"{cut['id']}.json", json.dumps(cut["recording"]).encode()))
        )
        _tar(folder / f"recording.{number:06d}.tar", members)
    return folder


def ark(folder: Path, count: int) -> Path:
    entry = b"u0000000 " + _sound()
    for number, rows in _shards(count):
        (folder / f"{number}.ark").write_bytes(entry * len(rows))
    _lines(
        folder / "wav.scp",
        (f"u{row} {row // _SHARD_ROWS}.ark:{9 + row % _SHARD_ROWS * len(entry)}" for row in range(count)),
    )
    _lines(folder / "text", (f"u{row} {_text(row)}" for row in range(count)))
    return folder


def _fairseq(folder: Path, places: Iterable[str]) -> Path:
    rows = (f"u{row}\t{place}\t{_FRAMES}\t{_text(row)}" for row, place in enumerate(places))
    return _lines(folder / "train.tsv", ["id\taudio\tn_frames\ttgt_text", *rows])


def fairseq_zip(folder: Path, count: int) -> Path:
    (folder / "wav.zip").write_bytes((sound := _sound()) * count)
    return _fairseq(folder, (f"wav.zip:{row * len(sound)}:{len(sound)}" for row in range(count)))


def fairseq_frames(folder: Path, count: int) -> Path:
    name = _files(folder, 10 * _FRAMES)
    return _fairseq(folder, (f"{name(row // 10)}:{row % 10 * _FRAMES}:{_FRAMES}" for row in range(count)))


def fairseq_words(folder: Path, count: int) -> Path:
    name = _files(folder)
    _lines(folder / "train.wrd", map(_text, range(count)))
    return _lines(folder / "train.tsv", [".", *(f"{name(row)}\t{_FRAMES}" for row in range(count))])


def speechbrain_json(folder: Path, count: int) -> Path:
    name = _files(folder)
    records = {
        f"u{row}": {"wav": f"{{data_root}}/{name(row)}", "length": _SECONDS, "wrd": _text(row)} for row in range(count)
    }
    return _lines(folder / "train.json", [json.dumps(records, indent=2)])


def _speechbrain_csv(folder: Path, count: int, quote: str) -> Path:
    name = _files(folder, 10 * _FRAMES)
    rows = (
        f"u{row},{_SECONDS},{name(row // 10)},{row % 10 * _FRAMES},{(row % 10 + 1) * _FRAMES},"
        f"{quote}{_text(row)}{quote}"
        for row in range(count)
    )
    return _lines(folder / "train.csv", ["ID,duration,wav,start,stop,wrd", *rows])


def speechbrain_csv(folder: Path, count: int) -> Path:
    return _speechbrain_csv(folder, count, "")


def speechbrain_quoted_csv(folder: Path, count: int) -> Path:
    return _speechbrain_csv(folder, count, '"')


def tts_list(folder: Path, count: int) -> Path:
    name = _files(folder)
    return _lines(folder / "train.list", (f"{name(row)}|voice{row % 9}|EN|{_text(row)}" for row in range(count)))


def _cost(path: Path, warm_up: Path, count: int) -> tuple[float, int]:
    """The seconds that indexing takes, and the most memory that it adds to a new process."""
    GenericDataset(warm_up)
    before, began = psutil.Process().memory_info().rss, time.perf_counter()
    dataset = GenericDataset(path)
    seconds, peak = time.perf_counter() - began, 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    if len(dataset) != count or len(dataset[-1]["audio"]) != _FRAMES or dataset[-1]["text"] != _text(count - 1):
        raise AssertionError(f"{path} gives other samples")
    return seconds, peak - before


def _in_new_process(call: Callable[..., Any], *arguments: Any) -> Any:
    with ProcessPoolExecutor(1, get_context("forkserver")) as process:
        return process.submit(call, *arguments).result()


def _check(what: str, write: Writer) -> Check:
    def check() -> Iterator[Figure]:
        root, paths = SCRATCH / "layouts", []
        shutil.rmtree(root, ignore_errors=True)
        for count in (1000, *_SIZES):
            (root / str(count)).mkdir(parents=True)
            paths.append(_in_new_process(write, root / str(count), count))
        sized = list(zip(paths[1:], _SIZES, strict=True))
        turns = [[_in_new_process(_cost, path, paths[0], count) for path, count in sized] for _ in range(_TURNS)]
        costs = np.median(turns, axis=0)
        shutil.rmtree(root)
        small, large = (f"{units.duration(seconds)} and {units.size(size)}" for seconds, size in costs)
        growth = np.divide(costs[1], costs[0])
        measured = f"{small}; {large} ({growth[0]:.1f}x and {growth[1]:.1f}x)"
        yield Figure(what, "at most 12x", measured, bool((growth <= 12).all()))

    check.__name__ = write.__name__
    return check


_LAYOUTS: dict[str, Writer] = {
    "Hugging Face `save_to_disk`": save_to_disk,
    "NeMo, tarred": nemo_tarred,
    "Lhotse recordings and supervisions": lhotse_supervisions,
    "Lhotse Shar": lhotse_shar,
    "ESPnet arks": ark,
    "fairseq, bytes of a zip": fairseq_zip,
    "fairseq, ranges of frames": fairseq_frames,
    "fairseq with `.wrd`": fairseq_words,
    "SpeechBrain JSON": speechbrain_json,
    "SpeechBrain CSV": speechbrain_csv,
    "The same CSV with quoted texts": speechbrain_quoted_csv,
    "TTS file list": tts_list,
}

if __name__ == "__main__":
    sys.exit(run_checks("layouts", [_check(*each) for each in _LAYOUTS.items()]))

"""Manifests, segments, tars in place and JPEG: python benchmarks/corpora.py [CHECK ...]"""

import gc
import io
import json
import sys
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import numpy as np
import psutil
import soundfile
import torch
import webdataset as wds
from lhotse import CutSet, Recording
from lhotse.dataset import SimpleCutSampler
from PIL import Image
from torch.utils.data import DataLoader, Dataset

from common import SCRATCH, Figure, at_least, corpus, race, run_checks, seconds
from loaderbench import DirectLoader, GenericDataset, autocollate
from loaderbench.reports import units
from loaderbench.results import stats

_WORKERS = (0, 1, 2)
_SEGMENT_SECONDS, _RECORDING_SECONDS, _RECORDINGS = 5, 600, 8
_SHARDS = 8


def _manifest(lines: int) -> Path:
    """A large manifest, whose folder links to itself under many names so that every path is a file."""
    path = SCRATCH / f"manifest/{lines}.json"
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        for number in range(1000):
            (path.parent / f"utterance{number:03d}.wav").touch()
            if not (link := path.parent / f"speaker{number:03d}").exists():
                link.symlink_to(".")
        random = np.random.default_rng(0)
        with path.open("w") as file:
            for number in random.permutation(lines).tolist():
                name = f"speaker{number // 1000:03d}/utterance{number % 1000:03d}.wav"
                text = "the quick brown fox " * int(random.integers(1, 8)) + str(number)
                print(
                    json.dumps({"audio_filepath": name, "duration": 1 + number % 1100 / 100, "text": text}), file=file
                )
    return path


def _dicts(path: Path) -> list[Any]:
    with path.open() as file:
        return [json.loads(line) for line in file]


def _bytes_held(load: Callable[[Path], object], path: Path) -> int:
    load(_manifest(100))  # for its imports
    before = psutil.Process().memory_info().rss
    held = load(path)
    gc.collect()
    grown = psutil.Process().memory_info().rss - before
    del held
    return grown


def manifests() -> Iterator[Figure]:
    small, large = _manifest(100_000), _manifest(1_000_000)
    works = (partial(GenericDataset, small), partial(GenericDataset, large), partial(_dicts, large))
    _warm_up, *turns = ([seconds(work) for work in works] for _ in range(8))
    tenth, ours, theirs = map(list, zip(*turns, strict=True))
    yield at_least("Indexing a million lines, against `json.loads` into a list of dicts", 2.5, ours, theirs)
    held = []
    for load in (GenericDataset, _dicts):
        with ProcessPoolExecutor(1, get_context("spawn")) as process:
            held.append(process.submit(_bytes_held, load, large).result())
    measured = f"{held[0] / held[1]:.2f}x ({units.size(held[0])} against {units.size(held[1])})"
    yield Figure("The memory that holds them", "under 0.33x", measured, 3 * held[0] < held[1])
    growth = stats.ratio(ours, tenth, paired=True)
    yield Figure("Index time for ten times the lines", "at most 12x", units.times(growth), growth.value <= 12)


def _direct(*arguments: Any) -> list[Iterable[Any]]:
    return [DirectLoader(GenericDataset(*arguments), 8, shuffle=True, num_workers=count) for count in _WORKERS]


def _dataloaders(dataset: Any, **options: Any) -> list[Iterable[Any]]:
    return [DataLoader(dataset, num_workers=count, persistent_workers=count > 0, **options) for count in _WORKERS]


def _require_equal(rivals: dict[str, list[Iterable[Any]]], field: str) -> None:
    def values(loader: Iterable[Any]) -> dict[str, int]:
        return {
            key: hash(batch[field][row][tuple(map(slice, batch["shapes"][field][row]))].numpy().tobytes())
            for batch in loader
            for row, key in enumerate(batch["key"])
        }

    first, *others = (values(settings[0]) for settings in rivals.values())
    if any(other != first for other in others):
        raise AssertionError(f"{' and '.join(rivals)} give other tensors")


class _Cuts(Dataset[Any]):
    def __getitem__(self, cuts: Any) -> Any:
        return autocollate([{"key": cut.id, "audio": torch.from_numpy(cut.load_audio()[0])} for cut in cuts])


def segments() -> Iterator[Figure]:
    lengths = {"min_seconds": _RECORDING_SECONDS, "max_seconds": _RECORDING_SECONDS}
    root = corpus("recordings", samples=_RECORDINGS, annotations={"long": "flac"}, **lengths)
    recordings = [Recording.from_file(path) for path in sorted(root.glob("long/*.flac"))]
    cuts = CutSet.from_cuts(each.to_cut() for each in recordings).cut_into_windows(_SEGMENT_SECONDS).to_eager()
    cuts.to_file(root / "cuts.jsonl.gz")
    (root / "audio").mkdir(exist_ok=True)
    for cut in cuts:
        soundfile.write(root / f"audio/{cut.id}.flac", cut.load_audio()[0], cut.sampling_rate)
    sampler = SimpleCutSampler(cuts, max_cuts=8, shuffle=True)
    rivals = {
        "segments": _direct(root / "cuts.jsonl.gz"),
        "clips": _direct(root, ["audio"]),
        "Lhotse": _dataloaders(_Cuts(), sampler=sampler, batch_size=None),
    }
    _require_equal(rivals, "audio")
    times = race(rivals)
    what = "5 s segments of ten-minute FLAC files, against"
    yield at_least(f"{what} the same clips as files", 0.7, times["segments"], times["clips"])
    yield at_least(f"{what} Lhotse on the same cuts", 1.5, times["segments"], times["Lhotse"])


def _decoded(sample: dict[str, Any]) -> dict[str, Any]:
    sound = torch.from_numpy(soundfile.read(io.BytesIO(sample["wav"]), dtype="float32")[0])
    return {"key": sample["__key__"], "audio": sound, "text": sample["txt"].decode().strip()}


def tars() -> Iterator[Figure]:
    root = corpus("wav-txt", annotations={"wavs": "wav", "texts": "txt"})
    files, shards = sorted(root.glob("wavs/*")), [f"{root}/shard-{number}.tar" for number in range(_SHARDS)]
    for number, shard in enumerate(shards):
        with wds.TarWriter(shard, encoder=False) as tar:
            for file in files[number::_SHARDS]:
                text = root / f"texts/{file.stem}.txt"
                tar.write({"__key__": file.stem, "wav": file.read_bytes(), "txt": text.read_bytes()})
    theirs = wds.WebDataset(shards, shardshuffle=_SHARDS).shuffle(100).map(_decoded).batched(8, autocollate)
    rivals = {"ours": _direct(root / "shard-*.tar"), "webdataset": _dataloaders(theirs, batch_size=None)}
    _require_equal(rivals, "audio")
    yield at_least("Tars of WAV read in place, against the webdataset library", 2, *race(rivals).values())


class _Pictures(Dataset[Any]):
    def __init__(self, folder: Path) -> None:
        self._paths = sorted(folder.iterdir())

    def __len__(self) -> int:
        return len(self._paths)

    def __getitem__(self, row: int) -> Any:
        pixels = torch.from_numpy(np.array(Image.open(self._paths[row])))
        return {"key": self._paths[row].stem, "frames": pixels.permute(2, 0, 1)}


def jpeg() -> Iterator[Figure]:
    root = corpus("jpeg", samples=1500, annotations={"frames": "jpg"})
    theirs = _dataloaders(_Pictures(root / "frames"), batch_size=8, shuffle=True, collate_fn=autocollate)
    rivals = {"ours": _direct(root, ["frames"]), "Pillow": theirs}
    _require_equal(rivals, "frames")
    yield at_least("JPEG of 224 to 512 pixels a side, against a DataLoader with Pillow", 1, *race(rivals).values())


if __name__ == "__main__":
    torch.set_num_threads(1)
    sys.exit(run_checks("corpora", [manifests, segments, tars, jpeg]))

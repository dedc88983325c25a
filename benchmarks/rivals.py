"""What DirectLoader is measured against, besides other projects' loaders."""

import os
import random
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import soundfile
import soxr
import torch
from torch.utils.data import DataLoader, Dataset

from loaderbench import autocollate


class _Clips(Dataset[Any]):
    def __init__(self, root: Path, rate: int | None, crop: float | None, seeks: bool) -> None:
        self._paths, self._rate, self._crop, self._seeks = sorted((root / "wavs").iterdir()), rate, crop, seeks

    def __len__(self) -> int:
        return len(self._paths)

    def __getitem__(self, row: int) -> Any:
        with soundfile.SoundFile(self._paths[row]) as file:
            rate = file.samplerate
            length = min(round(self._crop * rate), file.frames) if self._crop else file.frames
            start = random.randint(0, file.frames - length)
            if self._seeks:
                file.seek(start)
                samples = file.read(length, "float32")
            else:
                samples = file.read(dtype="float32")[start : start + length]
        if self._rate:
            samples = soxr.resample(samples, rate, self._rate, "HQ")
        return {"key": self._paths[row].stem, "wavs": torch.from_numpy(samples)}


def stock(root: Path, workers: int, rate: int | None = None, crop: float | None = None, seeks: bool = False) -> Any:
    """soundfile and soxr under a DataLoader, with none of librosa's overhead and none of our checks."""
    clips = _Clips(root, rate, crop, seeks)
    return DataLoader(clips, 8, True, num_workers=workers, collate_fn=autocollate, persistent_workers=workers > 0)


def _read(paths: list[str]) -> dict[str, Any]:
    for path in paths:
        descriptor = os.open(path, os.O_RDONLY)
        os.read(descriptor, os.fstat(descriptor).st_size)
        os.close(descriptor)
    return {}


class PlainReads:
    """Threads that read the files in a random order, and do nothing with them."""

    def __init__(self, paths: list[str], threads: int) -> None:
        self._paths, self._threads = paths, threads

    def __iter__(self) -> Iterator[dict[str, Any]]:
        paths = random.sample(self._paths, len(self._paths))
        with ThreadPoolExecutor(self._threads) as pool:
            yield from pool.map(_read, (paths[start : start + 8] for start in range(0, len(paths), 8)))

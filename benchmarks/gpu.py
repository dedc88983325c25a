"""Feeding a real GPU from many cores: python benchmarks/gpu.py [CHECK ...]"""

import os
import sys
import time
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import torch

import rivals
import speech
from common import Figure, run_checks
from loaderbench import DirectLoader, GenericDataset
from loaderbench.reports import units
from loaderbench.results import stats

_WORKERS, _TURNS, _TURN_SECONDS = (2, 4, 8, 14), 5, 0.5
_CLIPS, _REPEATS = 1000, 4  # an epoch names each file so often, to be long beside its start


def _turn(loader: Iterable[dict[str, Any]]) -> tuple[float, float]:
    """Samples a second until the GPU has them, and this thread's CPU time for a batch."""
    samples, batches, began, cpu = 0, 0, time.perf_counter(), time.thread_time()
    while time.perf_counter() - began < _TURN_SECONDS:
        for batch in loader:
            samples, batches = samples + len(batch["wavs"].to("cuda", non_blocking=True)), batches + 1
    torch.cuda.synchronize()
    return samples / (time.perf_counter() - began), (time.thread_time() - cpu) / batches


def _linked(root: Path) -> Path:
    many = root.with_name(f"{root.name}-linked")
    if not many.exists():
        (many / "wavs").mkdir(parents=True)
        for path in (root / "wavs").iterdir():
            for number in range(_REPEATS):
                os.link(path, many / f"wavs/{number}-{path.name}")
    return many


def _scaling(format: str) -> Iterator[Figure]:
    root = _linked(speech.clips(format, _CLIPS))
    for workers in _WORKERS:
        stock = rivals.stock(root, workers, pin_memory=True)
        with DirectLoader(GenericDataset(root, "wavs"), 8, True, num_workers=workers, device="cuda") as direct:
            turns = [(*_turn(direct), _turn(stock)[0]) for _ in range(_TURNS + 1)][1:]
        ours, serial, theirs = map(list, zip(*turns, strict=True))
        measured = (
            f"{units.number(stats.mean(ours).value)} samples/s, {units.times(stats.ratio(ours, theirs, paired=True))} "
            f"stock; {units.duration(stats.mean(serial).value)} a batch in the training process"
        )
        yield Figure(f"{format.upper()} to one {torch.cuda.get_device_name()}, {workers} workers", "", measured, True)


def flac() -> Iterator[Figure]:
    yield from _scaling("flac")


def wav() -> Iterator[Figure]:
    yield from _scaling("wav")


if __name__ == "__main__":
    torch.set_num_threads(1)
    sys.exit(run_checks("gpu", [flac, wav]))

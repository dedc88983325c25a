"""Resuming, batches by duration and a user's collate function: python benchmarks/training.py [CHECK ...]"""

import json
import sys
import time
from collections.abc import Iterable, Iterator
from typing import Any

import accelerate
import numpy as np
import soundfile
import torch
from lhotse import CutSet, Recording
from lhotse.dataset import DynamicBucketingSampler
from lhotse.dataset.collation import collate_audio
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader, Dataset

from common import SCRATCH, Figure, at_least, corpus, loaderbench, race, run_checks, summary
from loaderbench import DirectLoader, GenericDataset

_WORKERS = (0, 1, 2)
_SAMPLES, _BUDGET = 10_000_000, 100


def _clips() -> GenericDataset:
    return GenericDataset(corpus("speech-2000", samples=2000), "wavs")


def _huge_dataset() -> GenericDataset:
    """A manifest of ten million lines, each a segment of the same recording."""
    folder = SCRATCH / "ten-million"
    if not (folder / "train.jsonl").exists():
        folder.mkdir(parents=True, exist_ok=True)
        soundfile.write(folder / "a.wav", np.zeros(16000 * 12, np.int16), 16000)
        with (folder / "train.jsonl").open("w") as file:
            for number in range(_SAMPLES):
                seconds = 1 + number * 7919 % 1100 / 100
                file.write(f'{{"id":"utterance{number:08}","audio":"a.wav","offset":0,"duration":{seconds:.2f}}}\n')
    return GenericDataset(folder / "train.jsonl", "audio", index=SCRATCH / "ten-million.index")


def resume() -> Iterator[Figure]:
    batchings: list[dict[str, Any]] = [{"batch_size": 8}, {"batch_seconds": _BUDGET}]
    for batching in batchings:
        options = {"shuffle": True, "equal_steps": True, "rank": 0, "num_workers": 1, **batching}
        loader = DirectLoader(_huge_dataset(), world_size=2, **options)
        next(iter(accelerate.skip_first_batches(loader, len(loader) * 9 // 10)))
        state = json.dumps(loader.state_dict())
        for ranks in (2, 3):
            dataset, began = _huge_dataset(), time.perf_counter()
            with DirectLoader(dataset, world_size=ranks, **options) as resumed:
                resumed.load_state_dict(json.loads(state))
                next(iter(resumed))
                seconds = time.perf_counter() - began
            ((name, size),) = batching.items()
            yield Figure(
                f"Resuming 90% into 10 million samples, `{name}={size}`, from 2 ranks on {ranks}",
                "under 3 s and 10 kB",
                f"{seconds:.2f} s, {len(state)} bytes",
                seconds < 3 and len(state) < 10_000,
            )


class _LhotseAudio(Dataset[Any]):
    def __getitem__(self, cuts: Any) -> Any:
        return {"wavs": collate_audio(cuts)[0]}


def _statistics(epochs: list[list[list[str]]], seconds: dict[str, float]) -> tuple[float, float, float]:
    """The padding, the fullness and the share of new neighbours."""
    padded = [len(batch) * max(seconds[key] for key in batch) for batch in epochs[1]]
    before = {key: set(batch) for batch in epochs[0] for key in batch}
    new = [len(set(batch) - before[key]) / (len(batch) - 1) for batch in epochs[1] if batch[1:] for key in batch]
    return 1 - sum(seconds.values()) / sum(padded), float(np.mean(padded)) / _BUDGET, float(np.mean(new))


def budget() -> Iterator[Figure]:
    dataset = _clips()
    paths = sorted((SCRATCH / "speech-2000/wavs").iterdir())
    cuts = CutSet.from_cuts(Recording.from_file(path).to_cut() for path in paths)
    seconds = {cut.recording_id: cut.duration for cut in cuts}

    def sampler(epoch: int = 0) -> Any:
        made = DynamicBucketingSampler(cuts, max_duration=_BUDGET, num_buckets=30, shuffle=True)
        made.set_epoch(epoch)
        return made

    ours = [DirectLoader(dataset, shuffle=True, batch_seconds=_BUDGET, num_workers=workers) for workers in _WORKERS]
    found = _statistics([[batch["key"] for batch in ours[0]] for _ in range(2)], seconds)
    theirs = _statistics([[[c.recording_id for c in batch] for batch in sampler(epoch)] for epoch in (0, 1)], seconds)
    verdicts = [("Padding", "under 8%", found[0] < 0.08), ("Fullness", "at least 85%", found[1] >= 0.85)]
    for (what, target, met), own, other in zip([*verdicts, ("New neighbours", "", True)], found, theirs, strict=True):
        yield Figure(f"{what} at `batch_seconds=100`", target, f"{own:.1%}; Lhotse {other:.1%}", met)
    rivals: dict[str, list[Iterable[Any]]] = {
        "ours": [*ours],
        "Lhotse": [
            DataLoader(_LhotseAudio(), None, sampler=sampler(), num_workers=workers, persistent_workers=workers > 0)
            for workers in _WORKERS
        ],
    }
    yield at_least("Their speed, against Lhotse's", 1, *race(rivals, turns=5).values())


def trained() -> Iterator[Figure]:
    flags = (SCRATCH / "speech-2000", "-a", "wavs", "--engine", "direct", "--step-time", 0.02, "--step-size", _BUDGET)
    _clips()
    by_count, by_seconds = (
        summary(loaderbench(*flags, "--epochs", 3, "--max-seconds", 0, *size).cases[0]).audio_seconds_per_s
        for size in (("--batch-size", 8), ("--batch-seconds", _BUDGET))
    )
    what = "Audio trained a second at 20 ms for 100 padded seconds: `--batch-seconds 100` against `--batch-size 8`"
    yield Figure(what, "more", f"{by_seconds:,.0f} s against {by_count:,.0f} s", by_seconds > by_count)


def _padded(samples: list[dict[str, Any]]) -> dict[str, Any]:
    wavs = [sample["wavs"] for sample in samples]
    return {"wavs": pad_sequence(wavs, batch_first=True), "lengths": torch.tensor([len(each) for each in wavs])}


def collate() -> Iterator[Figure]:
    dataset = _clips()
    rivals: dict[str, list[Iterable[Any]]] = {
        kind.__name__: [
            kind(dataset, 8, True, collate_fn=_padded, num_workers=workers, persistent_workers=workers > 0)
            for workers in range(5)
        ]
        for kind in (DirectLoader, DataLoader)
    }
    what = "A `collate_fn` that pads, against a DataLoader with the same dataset and function"
    yield at_least(what, 1.5, *race(rivals, turns=15).values())


if __name__ == "__main__":
    torch.set_num_threads(1)
    sys.exit(run_checks("training", [resume, budget, trained, collate]))

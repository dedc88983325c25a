"""Accuracy, loop overhead, indexing and decoding: python benchmarks/core.py [CHECK ...]"""

import itertools
import os
import subprocess
import sys
from collections.abc import Iterable, Iterator
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

import librosa
import numpy as np
import torch
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader

from common import BOTH, ROOT, SCRATCH, Figure, consume, corpus, loaderbench, run_checks, seconds, summary, tiny_corpus
from loaderbench import DirectLoader, GenericDataset, autocollate
from loaderbench.harness.measure.consume import Consumer
from loaderbench.harness.measure.loop import LoopSettings, time_epoch
from loaderbench.loading.opening import open_catalog
from loaderbench.observer import Delivery, Tally
from loaderbench.reports import units
from loaderbench.results import stats
from loaderbench.results.summary import rates
from planted import delay

_EPOCH_START = """
import time
from loaderbench import DirectLoader
def kilobytes(name):
    return int(open("/proc/self/status").read().split(name)[1].split()[0])
loader = DirectLoader(range(10_000_000), 8, True, num_workers=2)
before, began = kilobytes("VmRSS:"), time.perf_counter()
next(epoch := iter(loader))
print(time.perf_counter() - began, (kilobytes("VmHWM:") - before) * 1024)
"""


def accuracy() -> Iterator[Figure]:
    """The truth is what a bare loop takes to read a file and sit out the delay."""
    files = sorted(tiny_corpus(200).glob("speech_tokens/*"))
    each = seconds(lambda: [delay(file.read_bytes()) for file in files]) / len(files)
    for name, samples, workers, flags in [
        ("no workers, whole epochs", 96, 0, ["--max-seconds", "0"]),
        ("no workers, capped at 1 s", 2000, 0, ["--max-seconds", "1"]),
        ("4 workers, whole epochs", 200, 4, ["--max-seconds", "0"]),
        ("4 workers, capped at 1 s", 2000, 4, ["--max-seconds", "1"]),
        ("4 workers, prefetch 8, capped at 100 samples", 2000, 4, ["--max-samples", "100", "--prefetch-factor", "8"]),
        ("2 spawned workers, capped at 1 s", 2000, 2, ["--max-seconds", "1", "--start-method", "spawn"]),
        ("2 workers that start slowly", 2000, 2, ["--transform", "planted:delay_after_slow_start"]),
        ("4 workers that must take turns", 2000, 4, ["--transform", "planted:delay_in_turn", "--prefetch-factor", "4"]),
        ("2 workers and a 50 ms step", 2000, 2, ["--step-time", "0.05"]),
        ("2 ranks of 2 workers, capped at 1 s", 2000, 2, ["--max-seconds", "1", "--ranks", "2"]),
    ]:
        common = ("-a", "speech_tokens", "--decoder", "fast", "--epochs", 3, "--transform", "planted:delay")
        result = loaderbench(tiny_corpus(samples), *common, "--num-workers", workers, *flags)
        truth = result.environment.world_size * (1 if "planted:delay_in_turn" in flags else max(workers, 1)) / each
        error = summary(result.cases[0]).samples_per_s / truth - 1
        yield Figure(f"Error at 20 ms a sample: {name}", "within 3%", f"{error:+.1%}", abs(error) <= 0.03)


def overhead() -> Iterator[Figure]:
    batch = autocollate([{"key": "a", "wavs": torch.ones(1), "speech_tokens": torch.ones(1)}] * 8)
    for name, item in (("an empty loader", {}), ("a ready batch of four tensors", Delivery(batch, Tally(8)))):

        def loop(item: object = item) -> object:
            return time_epoch(
                itertools.repeat(item, 20_000), Consumer(torch.device("cpu")), LoopSettings(max_seconds=60)
            )

        cost = median(seconds(loop) for _ in range(5)) / 20_000
        yield Figure(f"The loop's cost for a batch: {name}", "at most 25 µs", units.duration(cost), cost <= 25e-6)


def empty_files(samples: int) -> Path:
    root = SCRATCH / f"empty-{samples}"
    if not (root / "done").exists():
        for folder, suffix in (("wavs", "wav"), ("speech_tokens", "npy")):
            (root / folder).mkdir(parents=True, exist_ok=True)
            for i in range(samples):
                os.close(os.open(f"{root}/{folder}/speaker{i % 997:03d}_utt{i:08d}.{suffix}", os.O_CREAT, 0o644))
        (root / "done").touch()
    return root


def dict_of_dicts(root: Path) -> dict[str, dict[str, Path]]:
    samples: dict[str, dict[str, Path]] = {}
    for name in BOTH[1:]:
        for path in (root / name).iterdir():
            samples.setdefault(path.stem, {})[name] = path
    return {key: samples[key] for key in sorted(samples) if len(samples[key]) == 2}


def index() -> Iterator[Figure]:
    small, large = empty_files(50_000), empty_files(500_000)
    source = open_catalog(large, BOTH[1:])
    works = (lambda: open_catalog(small, BOTH[1:]), lambda: open_catalog(large, BOTH[1:]), lambda: dict_of_dicts(large))
    tenth, ours, theirs = map(median, zip(*([seconds(work) for work in works] for _ in range(5)), strict=True))
    measured = f"{theirs / ours:.1f}x ({ours:.2f} s against {theirs:.2f} s)"
    yield Figure(
        "Index of 500,000 x 2 files against a pathlib dict of dicts", "at least 4x", measured, theirs >= 4 * ours
    )
    extra = (source.nbytes - sum(map(len, source.keys))) / len(source.keys)
    yield Figure("Index bytes a sample, beyond its key", "at most 32", f"{extra:.0f}", extra <= 32)
    yield Figure("Index time for ten times the files", "at most 13x", f"{ours / tenth:.1f}x", ours <= 13 * tenth)


def decoders() -> Iterator[Figure]:
    root = corpus("wav-npy")
    for ours, theirs in zip(*(GenericDataset(root, BOTH[1:], decoder=name) for name in ("fast", "stock")), strict=True):
        if not all(torch.equal(ours[name], theirs[name]) for name in BOTH[1:]):
            raise AssertionError(f"the decoders differ on {ours['key']}")
    flags = ("--decoder", "stock", "fast", "--engine", "torch", "--loader", "loaderbench.peers:plain")
    stock, plain, fast = loaderbench(root, *BOTH, *flags, "--num-workers", 0, "--max-seconds", 0, "--epochs", 9).cases
    for name, baseline in (("`stock`", stock), ("the `plain` peer", plain)):
        gain = stats.ratio(rates(fast), rates(baseline), paired=True)
        yield Figure(
            f"`fast` against {name}, no workers, equal output", "at least 2x", units.times(gain), gain.value >= 2
        )

    pairs = list(zip(*(sorted((root / name).iterdir()) for name in BOTH[1:]), strict=True))[:1000]
    dataset = GenericDataset(root, BOTH[1:], decoder="stock")

    def plain_calls(rows: range) -> None:
        for row in rows:
            wav, npy = pairs[row]
            torch.from_numpy(librosa.load(wav, sr=None)[0]), torch.from_numpy(np.load(npy))

    def guarded(rows: range) -> None:
        for row in rows:
            dataset[row]

    def one_round() -> float:
        """Short turns, so that drift hits both alike. Each finds its files outside the CPU's caches."""
        turns = [range(start, start + 100) for start in range(0, len(pairs), 100)]
        times = [
            (seconds(partial(guarded, ours)), seconds(partial(plain_calls, theirs)))
            for ours, theirs in zip(turns, turns[5:] + turns[:5], strict=True)
        ]
        return sum(ours for ours, _ in times) / sum(theirs for _, theirs in times)

    _warm_up, *rounds = (one_round() for _ in range(11))
    cost = stats.mean(rounds)
    yield Figure(
        "Time of `stock` against bare librosa.load and np.load", "at most 1.05x", units.times(cost), cost.value <= 1.05
    )


class _ByHand(torch.utils.data.Dataset[dict[str, torch.Tensor]]):
    """A dataset as people write it, with nothing of ours in it."""

    def __init__(self, root: Path) -> None:
        self._pairs = list(zip(*(sorted((root / name).iterdir()) for name in BOTH[1:]), strict=True))

    def __len__(self) -> int:
        return len(self._pairs)

    def __getitem__(self, row: int) -> dict[str, torch.Tensor]:
        wav, npy = self._pairs[row]
        return {"wavs": torch.from_numpy(librosa.load(wav, sr=None)[0]), "tokens": torch.from_numpy(np.load(npy)).T}


def _pad(samples: list[dict[str, torch.Tensor]]) -> dict[str, torch.Tensor]:
    return {name: pad_sequence([sample[name] for sample in samples], batch_first=True) for name in samples[0]}


def stopwatch() -> Iterator[Figure]:
    root = corpus("wav-npy")
    torch.set_num_threads(1)
    stock, _, direct = loaderbench(root, *BOTH).cases
    reported = summary(direct).samples_per_s / summary(stock).samples_per_s
    by_hand, dataset = _ByHand(root), GenericDataset(root, BOTH[1:])
    loaders: list[Iterable[dict[str, Any]]] = []
    for workers in range(4):
        options: dict[str, Any] = {"shuffle": True, "num_workers": workers}
        loaders.append(DataLoader(by_hand, 8, collate_fn=_pad, persistent_workers=workers > 0, **options))
        loaders.append(DirectLoader(dataset, 8, **options))
    _warm_up, *turns = ([seconds(partial(consume, loader)) for loader in loaders] for _ in range(6))
    medians = [median(times) for times in zip(*turns, strict=True)]
    truth = min(medians[::2]) / min(medians[1::2])
    measured = f"{reported:.2f}x against {truth:.2f}x ({reported / truth - 1:+.0%})"
    what = "The default table's `direct` to `stock` ratio, against a stopwatch with both at their best"
    yield Figure(what, "within 15%", measured, abs(reported / truth - 1) <= 0.15)


def default_run() -> Iterator[Figure]:
    root = tiny_corpus(100_000)
    took = seconds(lambda: loaderbench(root, *BOTH))
    yield Figure("A run with no options on 100,000 samples, start to exit", "under 60 s", f"{took:.0f} s", took < 60)


def epoch_start() -> Iterator[Figure]:
    environment = os.environ | {"PYTHONPATH": f"{ROOT}/bench", "OMP_NUM_THREADS": "1"}
    runs = [subprocess.check_output([sys.executable, "-c", _EPOCH_START], env=environment).split() for _ in range(3)]
    took, size = (median(map(float, column)) for column in zip(*runs, strict=True))
    what = "To the first batch of 10 million shuffled samples: time, and added peak memory"
    yield Figure(
        what, "under 1.5 s, 200 MB", f"{units.duration(took)}, {units.size(size)}", took < 1.5 and size < 200e6
    )


if __name__ == "__main__":
    sys.exit(run_checks("core", [accuracy, overhead, index, decoders, stopwatch, default_run, epoch_start]))

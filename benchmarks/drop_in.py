"""DirectLoader in a DataLoader's place, on a user's own datasets and with the same arguments.

    python benchmarks/drop_in.py

Each epoch is timed from ``iter`` to its end, so starting the workers counts. The two loaders take turns.
"""

import statistics
import time
from typing import Any

import torch
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader

from loaderbench import DirectLoader

_TURNS = 7


class Tiny:
    """Sixteen floats and a label."""

    def __init__(self, samples: int) -> None:
        self._features = torch.rand(samples, 16)

    def __len__(self) -> int:
        return len(self._features)

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        return self._features[index], index % 10


class Waveforms:
    """From 2 to 12 s at 16 kHz, held in memory as 16-bit integers."""

    def __init__(self) -> None:
        self._sound = torch.randint(-3000, 3000, (12 * 16000,), dtype=torch.int16)

    def __len__(self) -> int:
        return 6000

    def __getitem__(self, index: int) -> dict[str, Any]:
        return {"audio": self._sound[: 32000 + index * 7919 % 160000] / 32768, "text": f"clip {index}"}


def padded(samples: list[dict[str, Any]]) -> tuple[torch.Tensor, torch.Tensor, list[str]]:
    sounds = [sample["audio"] for sample in samples]
    lengths = torch.tensor([len(sound) for sound in sounds])
    return pad_sequence(sounds, batch_first=True), lengths, [sample["text"] for sample in samples]


def epoch_seconds(loader: Any) -> float:
    began = time.perf_counter()
    for batch in loader:
        batch[0].view(-1)[::1024].sum()  # which touches every page
    return time.perf_counter() - began


def main() -> None:
    torch.set_num_threads(1)
    jobs: dict[str, tuple[Any, dict[str, Any]]] = {
        "tiny samples, 8 a batch": (Tiny(20_000), {"batch_size": 8}),
        "tiny samples, 256 a batch": (Tiny(200_000), {"batch_size": 256}),
        "waveforms with a `collate_fn`, 16 a batch": (Waveforms(), {"batch_size": 16, "collate_fn": padded}),
    }
    print(
        "| dataset | workers | DataLoader, samples/s | DirectLoader | ratio (range) |\n| --- | --- | --- | --- | --- |"
    )
    for name, (dataset, options) in jobs.items():
        for workers in (0, 1, 2):
            loaders = [
                kind(dataset, shuffle=True, num_workers=workers, **options) for kind in (DataLoader, DirectLoader)
            ]
            turns = [[len(dataset) / epoch_seconds(loader) for loader in loaders] for _ in range(_TURNS)]
            theirs, ours = (statistics.median(rates) for rates in zip(*turns, strict=True))
            ratios = [new / old for old, new in turns]
            spread = f"{statistics.median(ratios):.2f}x ({min(ratios):.2f}-{max(ratios):.2f})"
            print(f"| {name} | {workers} | {theirs:,.0f} | {ours:,.0f} | {spread} |", flush=True)


if __name__ == "__main__":
    main()

"""DirectLoader in a DataLoader's place, on a user's own datasets: python benchmarks/drop_in.py [CHECK ...]"""

import sys
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader

from common import Figure, at_least, race, run_checks
from loaderbench import DirectLoader


class Tiny:
    """Sixteen floats and a label."""

    def __init__(self, samples: int) -> None:
        self._features = torch.rand(samples, 16)

    def __len__(self) -> int:
        return len(self._features)

    def __getitem__(self, index: int) -> dict[str, Any]:
        return {"features": self._features[index], "label": index % 10}


class Waveforms:
    """From 2 to 12 s at 16 kHz, held in memory as 16-bit integers."""

    def __init__(self) -> None:
        self._sound = torch.randint(-3000, 3000, (12 * 16000,), dtype=torch.int16)

    def __len__(self) -> int:
        return 4000

    def __getitem__(self, index: int) -> dict[str, Any]:
        return {"audio": self._sound[: 32000 + index * 7919 % 160000] / 32768, "text": f"clip {index}"}


def _padded(samples: list[dict[str, Any]]) -> dict[str, Any]:
    sounds = [sample["audio"] for sample in samples]
    return {
        "audio": pad_sequence(sounds, batch_first=True),
        "lengths": torch.tensor([len(sound) for sound in sounds]),
        "text": [sample["text"] for sample in samples],
    }


def _against_a_dataloader(what: str, floor: float, workers: int, dataset: Any, **options: Any) -> Figure:
    rivals: dict[str, list[Iterable[Any]]] = {
        kind.__name__: [kind(dataset, shuffle=True, num_workers=workers, **options)]
        for kind in (DirectLoader, DataLoader)
    }
    return at_least(f"{what}, `num_workers={workers}`", floor, *race(rivals).values())


def tiny() -> Iterator[Figure]:
    for size, samples in ((8, 16_000), (256, 200_000)):
        for workers in (0, 1, 2):
            yield _against_a_dataloader(f"Tiny samples, {size} a batch", 0.95, workers, Tiny(samples), batch_size=size)


def waveforms() -> Iterator[Figure]:
    for workers, floor in ((0, 0.95), (1, 1.4), (2, 1.4)):
        what = "Waveforms with a `collate_fn` that pads, 16 a batch"
        yield _against_a_dataloader(what, floor, workers, Waveforms(), batch_size=16, collate_fn=_padded)


if __name__ == "__main__":
    torch.set_num_threads(1)
    sys.exit(run_checks("drop-in", [tiny, waveforms]))

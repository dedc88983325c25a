"""The loader and the small model that the ``direct_*.py`` scripts train. For data: loaderbench synth DATA"""

import argparse
import hashlib
import os
import signal
from pathlib import Path

import torch
from torch.nn.utils.rnn import pad_sequence

from loaderbench import DirectLoader, GenericDataset

FRAME = 160


def arguments():
    parser = argparse.ArgumentParser()
    parser.add_argument("data", help="a folder with wavs/")
    parser.add_argument("checkpoints", type=Path, help="a run goes on from the last one in this folder")
    parser.add_argument("--epochs", type=int, default=2)
    parser.add_argument("--batch-seconds", type=float, default=60)
    parser.add_argument("--crop", type=float, default=8)
    parser.add_argument("--save-every", type=int, default=3, help="steps")
    parser.add_argument("--workers", type=int, default=1)
    parser.add_argument("--ranks", type=int, default=1, help="for Lightning, which starts them itself")
    parser.add_argument("--die-after", type=int, help="steps, to try resuming")
    options = parser.parse_args()
    options.checkpoints.mkdir(parents=True, exist_ok=True)
    return options


def add_noise(sample):
    return sample | {"wavs": sample["wavs"] + 0.01 * torch.randn_like(sample["wavs"])}


def collate(samples):
    audio = pad_sequence([sample["wavs"] for sample in samples], batch_first=True)
    return {"audio": audio, "keys": [sample["key"] for sample in samples]}


def training_loader(options, device=None):
    return DirectLoader(
        GenericDataset(options.data, ["wavs"], crop=options.crop, transform=add_noise),
        shuffle=True,
        batch_seconds=options.batch_seconds,
        collate_fn=collate,
        num_workers=options.workers,
        device=device,
    )


class Model(torch.nn.Module):
    """It predicts each frame from the one before, and logs the keys that it has seen."""

    def __init__(self, options):
        super().__init__()
        torch.manual_seed(0)
        torch.set_num_threads(1)
        self.layer, self.options, self.steps = torch.nn.Linear(FRAME, FRAME), options, 0

    def forward(self, audio, keys):
        if self.steps == self.options.die_after:
            if torch.distributed.is_initialized():
                torch.distributed.barrier()
            os.kill(os.getpid(), signal.SIGKILL)
        self.steps += 1
        rank = torch.distributed.get_rank() if torch.distributed.is_initialized() else 0
        with open(self.options.checkpoints / f"keys-{rank}.log", "a") as log:
            print(*keys, file=log)
        frames = audio.unfold(1, FRAME, FRAME)
        return {"loss": torch.nn.functional.mse_loss(self.layer(frames[:, :-1]), frames[:, 1:])}

    def digest(self):
        return "weights " + hashlib.sha256(self.layer.weight.detach().cpu().numpy().tobytes()).hexdigest()[:16]

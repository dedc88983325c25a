"""The data and the small model that the example scripts train, with faults that can be planted by --slow."""

import argparse
import hashlib
import os
import time

import torch
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader, Dataset, DistributedSampler

FAULTS = ("none", "collate", "getitem", "storage", "sampler", "rank", "restart")
BATCH_SIZE, FRAME = 4, 160
WORDS = ("zero", "one", "two", "three")


def arguments():
    parser = argparse.ArgumentParser()
    parser.add_argument("--slow", choices=FAULTS, default="none", help="the fault to plant")
    parser.add_argument("--steps", type=int, default=96, help="for each rank")
    parser.add_argument("--step-time", type=float, default=0.05, help="a sleep that stands in for a GPU's work")
    parser.add_argument("--workers", type=int, default=1)
    parser.add_argument("--persistent", action="store_true")
    parser.add_argument("--ready", action="store_true", help="make one batch beforehand, and load nothing")
    parser.add_argument("--start-method", choices=("fork", "spawn", "forkserver"))
    parser.add_argument("--ranks", type=int, default=1, help="for Lightning, which starts them itself")
    found = parser.parse_args()
    found.epochs = found.steps // 8 if found.slow == "restart" else 1
    return found


def read_clip(number, slow):
    if slow == "storage" or (slow == "rank" and os.environ.get("LOCAL_RANK") == "1"):
        time.sleep(0.03)
    return torch.sin(torch.arange(FRAME * (5 + number % 7)) * (0.1 + 0.2 * (number % len(WORDS))))


def augment(clip, slow):
    end = time.thread_time() + (0.03 if slow == "getitem" else 0)
    while time.thread_time() < end:
        sum(range(200))
    return clip + 0.01 * torch.randn_like(clip)


def tokenise(word, slow):
    end = time.thread_time() + (0.03 if slow == "collate" else 0)
    while time.thread_time() < end:
        sum(range(200))
    return WORDS.index(word)


def load_vocabulary(worker):
    time.sleep(0.5)


class Clips(Dataset):
    def __init__(self, count, slow):
        self.count, self.slow = count, slow

    def __len__(self):
        return self.count

    def __getitem__(self, number):
        return augment(read_clip(number, self.slow), self.slow), WORDS[number % len(WORDS)]


class Collator:
    def __init__(self, slow):
        self.slow = slow

    def __call__(self, samples):
        audio = pad_sequence([clip for clip, _ in samples], batch_first=True)
        return {"audio": audio, "labels": torch.tensor([tokenise(word, self.slow) for _, word in samples])}


class BalancedSampler(DistributedSampler):
    def __init__(self, dataset, slow, rank=0, ranks=1):
        super().__init__(dataset, ranks, rank)
        self.slow = slow

    def __iter__(self):
        for number in super().__iter__():
            end = time.thread_time() + (0.015 if self.slow == "sampler" else 0)
            while time.thread_time() < end:
                sum(range(200))
            yield number


def training_loader(options, rank=0, ranks=1, sharded_later=1):
    """``sharded_later`` is the number of ranks, where a framework will share the batches out."""
    clips = Clips(BATCH_SIZE * options.steps // options.epochs * ranks * sharded_later, options.slow)
    if options.ready:
        batch, numbers = Collator("none")([clips[number] for number in range(BATCH_SIZE)]), range(len(clips))
        sampler = BalancedSampler(numbers, "none", rank, ranks)
        return DataLoader(numbers, BATCH_SIZE, sampler=sampler, collate_fn=lambda _: dict(batch))
    return DataLoader(
        clips,
        BATCH_SIZE,
        sampler=BalancedSampler(clips, options.slow, rank, ranks),
        collate_fn=Collator(options.slow),
        num_workers=options.workers,
        persistent_workers=options.persistent,
        multiprocessing_context=options.start_method,
        worker_init_fn=load_vocabulary if options.slow == "restart" else None,
    )


def validation_loader():
    return DataLoader(Clips(4 * BATCH_SIZE, "none"), BATCH_SIZE, collate_fn=Collator("none"))


class Model(torch.nn.Module):
    """A model that keeps its own account of its steps, so that watching can be checked against it."""

    def __init__(self, step_time):
        super().__init__()
        torch.manual_seed(0)
        torch.set_num_threads(1)
        self.layers = torch.nn.Sequential(
            torch.nn.Linear(FRAME, 16), torch.nn.ReLU(), torch.nn.Dropout(0.1), torch.nn.Linear(16, len(WORDS))
        )
        self.step_time, self.times, self.losses = step_time, [], []

    def forward(self, audio, labels):
        loss = torch.nn.functional.cross_entropy(self.layers(audio.unflatten(1, (-1, FRAME))).mean(1), labels)
        if self.training:
            self.times.append(time.perf_counter())
            self.losses.append(loss.item())
            time.sleep(self.step_time)
        return {"loss": loss}

    def account(self):
        """The first step is left out, as start-up."""
        period = (self.times[-1] - self.times[1]) / (len(self.times) - 2)
        return f"{period * 1e3:.3f} ms a step; losses {hashlib.sha256(repr(self.losses).encode()).hexdigest()[:16]}"

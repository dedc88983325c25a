"""Functions that the tests name with --transform."""

import hashlib
import itertools
import multiprocessing
import os
import random
import signal
import time

import numpy as np
import torch


def _rank():
    return int(os.environ.get("RANK", 0))


def record(sample):
    with open("delivered.log", "a") as log:
        log.write(f"{_rank()} {sample['key']}\n")
    return sample


def slow(sample):
    time.sleep(0.01)
    return sample


def slower(sample):
    """For batches of one, since passing a batch from a worker can itself take 10 ms."""
    time.sleep(0.03)
    return sample


def busy_for_10_ms(sample):
    end = time.thread_time() + 0.01
    while time.thread_time() < end:
        pass
    return sample


_calls = itertools.count()


def slow_in_every_other_epoch(sample):
    """For epochs of 21 samples, without workers."""
    time.sleep(0.02 * (next(_calls) // 21 % 2))
    return sample


def slow_at_the_first_sample(sample):
    time.sleep(1 if sample["key"] == "0000000" else 0)
    return sample


def slow_on_rank_one(sample):
    time.sleep(0.02 if _rank() == 1 else 0.001)
    return sample


def many_tensors(sample):
    return sample | {f"extra{i}": torch.ones(2) for i in range(20)}


def broken(sample):
    raise KeyError("no such field")


def forgetful(sample):
    pass


def stuck(sample):
    time.sleep(600)


def kill_worker(sample):
    if multiprocessing.parent_process() and sample["key"] == "0000013":
        os.kill(os.getpid(), signal.SIGKILL)
    return sample


def digest(sample):
    """Log all of a sample's content, and deliver only what is sure to collate."""
    torch.set_printoptions(threshold=10**9, precision=9)
    with open("digests.log", "a") as log:
        log.write(hashlib.sha256(ascii(sample).encode()).hexdigest() + "\n")
    return {"key": sample["key"]}


def large(sample):
    return sample | {"big": torch.ones(2**16)}


def lagging(sample):
    """The first worker dawdles, so that the others' batches pile up in the main process."""
    if (worker := torch.utils.data.get_worker_info()) and worker.id == 0:
        time.sleep(0.1)
    return sample


_leaked = []


def leak(sample):
    _leaked.append(b"x" * 2**22)
    return sample


def loader(case, rank, world_size):
    data = torch.utils.data.TensorDataset(torch.arange(400)[rank::world_size])
    prefetch = case.prefetch_factor if case.num_workers else None
    return torch.utils.data.DataLoader(data, case.batch_size, num_workers=case.num_workers, prefetch_factor=prefetch)


def fixed_loader(case, rank, world_size):
    return torch.utils.data.DataLoader(torch.arange(40), num_workers=1)


def dataset(case, rank, world_size):
    return torch.utils.data.TensorDataset(torch.ones(4, 100))


def generator(case, rank, world_size):
    yield from [{"x": torch.ones(3, 2)}] * 10


def fault(sample):
    """Once the file "armed" exists, do on one rank what FAULT names."""
    rank, name = os.environ["FAULT"].split()
    if _rank() == int(rank) and os.path.exists("armed"):
        if name == "kill":
            os.kill(os.getpid(), signal.SIGKILL)
        elif name == "freeze":
            os.kill(os.getpid(), signal.SIGSTOP)
    time.sleep(0.005)
    return sample


def slow_after_a_lucky_start(sample):
    return slow(sample) if next(_calls) > 12 or multiprocessing.parent_process() else sample


def busy(sample):
    end = time.process_time() + 0.01
    while time.process_time() < end:
        pass
    return sample


def cut_store(sample):
    os.truncate("store/0_values0.bin", 0)
    return sample


def plant_stall():
    """Every third child that is forked never returns from the fork."""
    forks = []

    def stall():
        if len(forks) % 3 == 1:
            with open("stalls", "a") as log:
                log.write("!")
            time.sleep(600)

    os.register_at_fork(before=lambda: forks.append(None), after_in_child=stall)


def slow_in_workers(sample):
    return slow(sample) if multiprocessing.parent_process() else sample


def noisy(sample):
    drawn = torch.tensor([random.random(), np.random.rand(), torch.rand(1).item()])
    return sample | {"drawn": drawn}


def process_id(samples):
    return os.getpid()

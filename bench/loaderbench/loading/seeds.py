"""The random numbers that a transform draws. Each sample has its own, whichever worker loads it."""

import contextlib
import random
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch


class SampleSeeds(NamedTuple):
    global_seed: int  # of torch.manual_seed, which a DataLoader's workers follow too
    seed: int
    epoch: int

    def apply(self, row: int) -> None:
        """Seed the global generators of Python, NumPy and torch for this sample."""
        for_python, for_numpy, for_torch = np.random.SeedSequence([*self, row]).generate_state(3).tolist()
        random.seed(for_python)
        np.random.seed(for_numpy)
        torch.default_generator.manual_seed(for_torch)


@contextlib.contextmanager
def random_state_kept() -> Iterator[None]:
    """Without workers, samples are loaded in the training process, whose own random numbers must not change."""
    of_python, of_numpy, of_torch = random.getstate(), np.random.get_state(), torch.get_rng_state()
    try:
        yield
    finally:
        random.setstate(of_python)
        np.random.set_state(of_numpy)
        torch.set_rng_state(of_torch)

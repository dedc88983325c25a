"""The random numbers of transforms and crops. Each sample has its own, whichever worker loads it."""

import contextlib
import random
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch

from loaderbench.columns import Array

_OF_CROPS, _OF_BATCHES, _OF_SAMPLERS = 1, 2, 3  # keys that keep these random numbers apart from the transforms'


def global_seed() -> int:
    """What the program gave to ``torch.manual_seed``, or 0. A seed that torch picked for itself is far larger."""
    return torch.initial_seed() if torch.initial_seed() < 2**32 else 0


def seed_all(sequence: np.random.SeedSequence) -> None:
    """The global generators of Python, NumPy and torch."""
    for_python, for_numpy, for_torch = sequence.generate_state(3).tolist()
    random.seed(for_python)
    np.random.seed(for_numpy)
    torch.default_generator.manual_seed(for_torch)


class SampleSeeds(NamedTuple):
    global_seed: int
    seed: int
    epoch: int

    def apply(self, draw: int) -> None:
        seed_all(np.random.SeedSequence([*self, draw]))

    def apply_to_batch(self, first_draw: int) -> None:
        seed_all(np.random.SeedSequence([*self, first_draw], spawn_key=[_OF_BATCHES]))

    def apply_to_sampler(self) -> None:
        seed_all(np.random.SeedSequence(list(self), spawn_key=[_OF_SAMPLERS]))

    def crop_places(self, draws: Array) -> Array:
        """A number from 0 up to 1 for each. It is the SplitMix64 hash, since a generator for each would take 20 µs."""
        key = np.random.SeedSequence([self.seed, self.epoch], spawn_key=[_OF_CROPS]).generate_state(1, np.uint64)
        bits = key + draws.astype(np.uint64) * 0x9E3779B97F4A7C15
        bits = (bits ^ bits >> 30) * 0xBF58476D1CE4E5B9
        bits = (bits ^ bits >> 27) * 0x94D049BB133111EB
        return np.asarray(((bits ^ bits >> 31) >> 11) / 2**53)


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

"""The generators that a user's sampler, or a DataLoader's shuffle, draws from in the training process.

We never reseed them. To make an epoch again, a loader's state keeps them as they were.
"""

import contextlib
import random
import zlib
from collections.abc import Iterator

import numpy as np
import torch

from loaderbench.loading.order.seeds import random_state_kept
from loaderbench.loading.order.state import GeneratorStates

_GLOBAL = ("torch", "python", "numpy")
OwnGenerators = dict[str, torch.Generator]  # the loader's and its sampler's, by name


def _states(own: OwnGenerators) -> GeneratorStates:
    states = {name: each.get_state().numpy().tobytes() for name, each in (own | _torch()).items()}
    states["python"] = np.array(random.getstate()[1], "<u4").tobytes()
    if (numpy_state := np.random.get_state(legacy=False))["bit_generator"] == "MT19937":
        states["numpy"] = np.append(numpy_state["state"]["key"], numpy_state["state"]["pos"]).astype("<u4").tobytes()
    return {name: zlib.compress(state, 1) for name, state in states.items()}


def _torch() -> OwnGenerators:
    return {"torch": torch.default_generator}


def restore(states: GeneratorStates, own: OwnGenerators) -> None:
    for name, packed in states.items():
        state = zlib.decompress(packed)
        words = np.frombuffer(state, "<u4")
        if name == "python":
            random.setstate((random.getstate()[0], tuple(words.tolist()), None))
        elif name == "numpy":
            np.random.set_state(("MT19937", words[:-1].astype(np.uint32), int(words[-1]), 0, 0.0))
        elif generator := (own | _torch()).get(name):
            generator.set_state(torch.frombuffer(bytearray(state), dtype=torch.uint8))


def restore_own(states: GeneratorStates, own: OwnGenerators) -> None:
    """Restore the loader's and the sampler's generators, and leave the global ones alone."""
    restore({name: state for name, state in states.items() if name not in _GLOBAL}, own)


def initial_seeds(states: GeneratorStates, own: OwnGenerators) -> list[int]:
    """What these generators were seeded with here. Programs seed Python's and NumPy's along with torch's."""
    return [own.get(name, torch.default_generator).initial_seed() for name in sorted(states)]


class Generators:
    """Knows which generators a loader draws from, and lets a resumed loader draw what the unbroken one would have.

    Loading a state leaves the program's global generators alone. Unless the program has restored them itself, the
    loader goes on with private copies of them, the stand-ins.
    """

    def __init__(self) -> None:
        self._used: set[str] = set()
        self._stand_ins: GeneratorStates = {}

    @contextlib.contextmanager
    def drawing(self, own: OwnGenerators, matters: bool = True) -> Iterator[GeneratorStates]:
        """Give a dict that, after the block, holds the earlier states of the generators that the block drew from.

        If what the block draws ``matters`` to the batches, later states will keep those generators.
        """
        moved: GeneratorStates = {}
        with random_state_kept() if self._stand_ins else contextlib.nullcontext():
            restore(self._stand_ins, own)
            before = _states(own)
            yield moved
            after = _states(own)
        moved.update({name: state for name, state in before.items() if after[name] != state})
        self._used.update(moved if matters else ())
        self._stand_ins = {name: after[name] for name in self._stand_ins}

    def saved(self, own: OwnGenerators) -> GeneratorStates:
        states = _states(own) | self._stand_ins if self._used else {}
        return {name: states[name] for name in sorted(self._used) if name in states}

    def load(self, saved: GeneratorStates, own: OwnGenerators) -> None:
        self._used, self._stand_ins = set(saved), {name: saved[name] for name in _GLOBAL if name in saved}
        restore_own(saved, own)

    def drop_stand_ins(self, only_if_restored: bool) -> None:
        if self._stand_ins and (not only_if_restored or self._stand_ins.items() <= _states({}).items()):
            self._stand_ins = {}

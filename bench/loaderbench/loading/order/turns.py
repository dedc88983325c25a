"""Whole batches that go to the ranks in turn: the dealings "batches" and "filled" of ``Batching``."""

from typing import NamedTuple

import numpy as np

from loaderbench.columns import Array
from loaderbench.loading.order.batches import Batches


class InTurn(NamedTuple):
    batch_size: int
    world_size: int
    drop_last: bool
    equal_steps: bool
    fills: bool  # an incomplete last step has whole batches as far as they go, rather than being split evenly

    def steps(self, samples: int, rank: int) -> int:
        whole, rest = divmod(samples, self.batch_size * self.world_size)
        before = 0 if self.equal_steps else rank * (self.batch_size if self.fills else 1)
        return whole + (rest > before and not self.drop_last)

    def batches(self, order: Array, rank: int) -> Batches:
        size, step, repeats = self.batch_size, self.batch_size * self.world_size, 0
        whole, rest = np.split(order, [len(order) - len(order) % step])
        if len(rest) and self.equal_steps and not self.drop_last:
            repeats = min(max((rank + 1) * size - len(rest), 0), size) if self.fills else int(rank >= len(rest))
        if self.drop_last:
            last = rest[:0]
        elif self.fills:
            filled = np.append(rest, np.resize(order[:step], step)) if repeats else rest
            last = filled[rank * size : (rank + 1) * size]
        else:
            last = order[:1] if repeats else np.array_split(rest, self.world_size)[rank]
        rows = np.append(whole.reshape(-1, self.world_size, size)[:, rank], last)
        return Batches.cut(rows, np.arange(0, len(rows), size), repeats)

"""The stand-in for a pool where batches need not leave the process that makes them."""

import math
import mmap
import weakref

import numpy as np
import torch

from loaderbench.columns import Array
from loaderbench.loading.transport.packing import allocate_privately, as_tensor, numpy_dtype
from loaderbench.loading.transport.source import Arrival, Assignment, BatchSource, Gap
from loaderbench.observer import Observer, observing

_LARGE_BYTES = 16 * 2**20  # the allocator reuses smaller blocks itself, but would have the kernel clear larger ones
_MOST_BLOCKS, _GROWTH, _OVERSIZE = 4, 1.25, 4


class _Recycler:
    """Allocates tensors, and uses the memory of a large one again once no view of it is left."""

    def __init__(self) -> None:
        self._blocks: list[tuple[mmap.mmap, weakref.ref[Array]]] = []

    def allocate(self, shape: tuple[int, ...], dtype: torch.dtype) -> tuple[Array, torch.Tensor]:
        if (size := math.prod(shape) * dtype.itemsize) < _LARGE_BYTES:
            return allocate_privately(shape, dtype)
        fitting = (each for each, lease in self._blocks if lease() is None and size <= len(each) <= _OVERSIZE * size)
        block = next(fitting, None) or mmap.mmap(-1, int(size * _GROWTH), mmap.MAP_PRIVATE)
        lease = np.frombuffer(block, np.uint8)
        others = [each for each in self._blocks if each[0] is not block]
        self._blocks = [(block, weakref.ref(lease)), *others][:_MOST_BLOCKS]
        array = np.ndarray(shape, numpy_dtype(dtype), lease)
        return array, as_tensor(array, dtype)


class Unbuffered:
    """Makes each batch when it is asked for, and hands over the very object that the collate function returned."""

    is_waiting = False

    def __init__(self, source: BatchSource, observer: Observer) -> None:
        self._source, self._observer, self._allocate = source, observer, _Recycler().allocate
        self.is_usable, self.is_drained = True, False

    def begin(self, assignment: Assignment) -> None:
        self._requests, self.is_drained = assignment.requests, False
        self._ahead: Arrival | None = None
        self._observer.run("sampler", self._source.begin, assignment.tasks[0])

    def take(self) -> Arrival | None:
        self.has_more()
        arrival, self._ahead = self._ahead, None
        return arrival

    def has_more(self) -> bool:
        if not self.is_usable:
            raise RuntimeError("This pass cannot go on: the loader was closed or interrupted. Start a new one.")
        if self._ahead is None and not self.is_drained:
            self._ahead = self._make()
            self.is_drained = self._ahead is None
        return self._ahead is not None

    def _make(self) -> Arrival | None:
        if (drawn := next(self._requests, None)) is None:
            return None
        step, request = drawn
        with observing() as tally:
            try:
                batch = self._observer.run("dataset", self._source.make, request, self._allocate, bool)
            except Exception as error:
                return Arrival(step, None, tally, error)
        return None if batch is Gap.END else Arrival(step, batch, tally)

    def cancel(self) -> None:
        self._source.rest(release=False)

    def close(self, waits: bool = True) -> None:
        self.is_usable = False
        self._source.rest(release=True)

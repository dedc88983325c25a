"""A buffer for one batch, which a worker fills and the training process reads in place."""

import contextlib
import io
import math
import mmap
import os
import pickle
import warnings
import weakref
from functools import partial
from multiprocessing import reduction
from typing import Any, NamedTuple

import numpy as np
import torch

from loaderbench.columns import Array
from loaderbench.system import libc

_ALIGNMENT = 64  # of each tensor: a cache line, as torch's own allocator gives
_GROWTH = 1.25  # so that slightly larger batches need no new mapping


class Place(NamedTuple):
    """Where a tensor lies in a slot."""

    offset: int
    shape: tuple[int, ...]
    dtype: torch.dtype


class Slot:
    """Anonymous shared memory: it takes nothing from /dev/shm, and is gone when its last user is."""

    def __init__(self, descriptor: Any = None) -> None:
        self._descriptor: int = libc.anonymous_file(b"loaderbench") if descriptor is None else descriptor.detach()
        self._close = weakref.finalize(self, os.close, self._descriptor)
        self._map: mmap.mmap | None = None
        self._size = 0
        self._lease: weakref.ref[Array] | None = None
        self._pinned: int | None = None  # the address that is pinned, or 0 where pinning failed
        self._copied: Any = None  # a CUDA event that follows every copy from the last batch
        self.used = 0

    def __reduce__(self) -> tuple[Any, ...]:
        return Slot, (reduction.DupFd(self._descriptor),)

    def _remap(self, size: int) -> None:
        """Views of the old mapping stay valid: it is the same memory."""
        self._unpin()
        self._map, self._size = mmap.mmap(self._descriptor, size), size

    def take(self, size: int) -> tuple[Any, int]:
        """In the worker: room for ``size`` more bytes, as the buffer and an offset."""
        offset = self.used
        self.used += -(-size // _ALIGNMENT) * _ALIGNMENT
        if self.used > self._size or self._map is None:
            os.ftruncate(self._descriptor, int(self.used * _GROWTH) + mmap.PAGESIZE)
            self._remap(os.fstat(self._descriptor).st_size)
        return self._map, offset

    def open(self, description: bytes, used: int, lend: bool, pin: bool) -> Any:
        """In the training process: the batch that ``description`` describes, as views if ``lend``, or as copies."""
        if used > self._size:
            self._remap(os.fstat(self._descriptor).st_size)
        if pin and self._pinned is None and self._map:
            self._pin()
        # Every tensor refers to this one array, so it lives exactly as long as any view of the batch does.
        lease = np.frombuffer(self._map or bytearray(), np.uint8)
        self._lease = weakref.ref(lease) if lend else None
        unpickler = _Unpickler(io.BytesIO(description))
        unpickler.memory, unpickler.lend = lease, lend
        return unpickler.load()

    def is_free(self, wait: bool = False) -> bool:
        """Whether the caller has let go of the batch, and a GPU has finished copying it; ``wait`` waits for that."""
        if self._lease is not None and self._lease() is not None:
            return False
        if self._pinned and self._lease is not None:
            self._copied = torch.cuda.current_stream().record_event()
        self._lease = None
        if wait and self._copied is not None:
            self._copied.synchronize()
        return self._copied is None or bool(self._copied.query())

    def _pin(self) -> None:
        address = np.frombuffer(self._map or b"", np.uint8).ctypes.data
        failed = int(torch.cuda.cudart().cudaHostRegister(address, self._size, 0))
        self._pinned = 0 if failed else address
        if failed:
            # CUDA reports the error again at the next kernel launch, which must not be the user's.
            with contextlib.suppress(RuntimeError):
                torch.ones(1, device="cuda")
            warnings.warn(f"A batch buffer could not be pinned (CUDA error {failed}).", stacklevel=2)

    def _unpin(self) -> None:
        if self._pinned:
            torch.cuda.synchronize()
            torch.cuda.cudart().cudaHostUnregister(self._pinned)
        self._pinned = None

    def close(self) -> None:
        """A batch that the caller still holds keeps its mapping."""
        self._unpin()
        self._map = None
        self._close()


class _Unpickler(pickle.Unpickler):
    memory: Array
    lend: bool

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == (__name__, "Place"):
            return partial(_tensor_at, self.memory, self.lend)
        return super().find_class(module, name)


def _tensor_at(memory: Array, lend: bool, offset: int, shape: tuple[int, ...], dtype_name: str) -> torch.Tensor:
    dtype, count = getattr(torch, dtype_name), math.prod(shape)
    if not count:
        return torch.empty(shape, dtype=dtype)
    tensor = torch.frombuffer(memory, dtype=dtype, count=count, offset=offset).view(shape)
    return tensor if lend else tensor.clone()

"""A buffer for one batch or a few small ones, which a worker fills and the training process reads in place."""

import contextlib
import io
import math
import mmap
import os
import pickle
import warnings
import weakref
from collections.abc import Callable
from functools import partial
from multiprocessing import reduction
from typing import Any, NamedTuple

import numpy as np
import torch

from loaderbench.columns import Array
from loaderbench.loading.transport.device import Convert
from loaderbench.system import libc

_ALIGNMENT = 64  # of each tensor: a cache line, as torch's own allocator gives
SMALL_BYTES = 4 * 2**20  # a slot of up to this size is never given back
_IN_NUMPY = {name: np.dtype(name) for name in ("float32", "float16", "int64", "int32", "int16", "uint8")}
_GROWTH = 1.25  # so that slightly larger batches need no new mapping

NO_BATCH = object()  # where a collate_fn would have had no samples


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
        self._pinned_for: torch.device | None = None
        self.used = 0

    def __reduce__(self) -> tuple[Any, ...]:
        return Slot, (reduction.DupFd(self._descriptor),)

    def _remap(self, size: int) -> None:
        """Views of the old mapping stay valid: it is the same memory."""
        self._unpin()
        self._map, self._size = mmap.mmap(self._descriptor, size), size

    def empty(self) -> None:
        """In the worker, before filling it."""
        self.used = 0
        if self._size > SMALL_BYTES and os.fstat(self._descriptor).st_size < self._size:  # see give_back
            self._map, self._size = None, 0

    def take(self, size: int) -> tuple[Any, int]:
        """In the worker: room for ``size`` more bytes, as the buffer and an offset."""
        offset = self.used
        self.used += -(-size // _ALIGNMENT) * _ALIGNMENT
        if self.used > self._size or self._map is None:
            os.ftruncate(self._descriptor, int(self.used * _GROWTH) + mmap.PAGESIZE)
            self._remap(os.fstat(self._descriptor).st_size)
        return self._map, offset

    def open(
        self, descriptions: list[bytes], used: int, lend: bool, pin_for: torch.device | None, convert: Convert | None
    ) -> list[Any]:
        """In the training process: its batches, as views if ``lend``, or as copies."""
        if used > self._size:
            self._remap(os.fstat(self._descriptor).st_size)
        if pin_for and self._pinned is None and self._map:
            self._pin(pin_for)
        # Every tensor refers to this one array, so it lives exactly as long as any view of a batch does.
        lease = np.frombuffer(self._map or bytearray(), np.uint8, used)
        if lend:
            self._lease = _leases[id(lease)] = weakref.ref(lease, partial(_leases.pop, id(lease)))
        tensor_at, batches = partial(_tensor_at, lease, lend, convert), []
        for description in descriptions:
            unpickler = _Unpickler(io.BytesIO(description))
            unpickler.tensor_at = tensor_at
            batches.append(unpickler.load() if description else NO_BATCH)
        return batches

    def is_free(self) -> bool:
        """Whether the caller has let go of its batches."""
        return self._lease is None or self._lease() is None

    @property
    def size(self) -> int:
        return self._size

    def give_back(self) -> None:
        """In the training process: return the memory of a free slot to the system. It grows again as needed."""
        self._unpin()
        self._map, self._size = None, 0
        os.ftruncate(self._descriptor, 0)

    def _pin(self, device: torch.device) -> None:
        address = np.frombuffer(self._map or b"", np.uint8).ctypes.data
        with torch.cuda.device(device):  # or every rank would make a context on the first GPU
            failed = int(torch.cuda.cudart().cudaHostRegister(address, self._size, 0))
        self._pinned, self._pinned_for = 0 if failed else address, device
        if failed:
            # CUDA reports the error again at the next kernel launch, which must not be the user's.
            with contextlib.suppress(RuntimeError):
                torch.ones(1, device=device)
            warnings.warn(f"A batch buffer could not be pinned (CUDA error {failed}).", stacklevel=2)

    def _unpin(self) -> None:
        """No copy from it is under way: it is free, or its ring has waited for them."""
        if self._pinned:
            with torch.cuda.device(self._pinned_for):
                torch.cuda.cudart().cudaHostUnregister(self._pinned)
        self._pinned = None

    def close(self) -> None:
        """A batch that the caller still holds keeps its mapping."""
        self._unpin()
        self._map = None
        self._close()


class _Unpickler(pickle.Unpickler):
    tensor_at: Callable[..., torch.Tensor]

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == (__name__, "Place"):
            return self.tensor_at
        return super().find_class(module, name)


def _tensor_at(
    memory: Array, lend: bool, convert: Convert | None, offset: int, shape: tuple[int, ...], dtype_name: str
) -> torch.Tensor:
    if 0 in shape:
        tensor = torch.empty(shape, dtype=getattr(torch, dtype_name))
    elif dtype_name in _IN_NUMPY:  # which takes a third of the time
        tensor = torch.from_numpy(np.ndarray(shape, _IN_NUMPY[dtype_name], memory, offset))
    else:
        tensor = torch.frombuffer(memory, dtype=getattr(torch, dtype_name), count=math.prod(shape), offset=offset)
        tensor = tensor.view(shape)
    if not lend:
        tensor = tensor.clone()
    return convert(tensor) if convert else tensor


# A forked child would share the batches that it inherits with its parent, whose workers go on to overwrite them.
# So each batch that is held at a fork is copied, and in the child the copy takes its place.
_leases: "dict[int, weakref.ref[Array]]" = {}
_copies_for_child: list[tuple[Array, bytes]] = []


def _copy_held_batches() -> None:
    held = [reference() for reference in list(_leases.values())]
    _copies_for_child.extend((lease, lease.tobytes()) for lease in held if lease is not None and len(lease))


def _use_the_copies() -> None:
    while _copies_for_child:
        lease, content = _copies_for_child.pop()
        libc.make_private(lease.ctypes.data, content)
    _leases.clear()


os.register_at_fork(before=_copy_held_batches, after_in_parent=_copies_for_child.clear, after_in_child=_use_the_copies)

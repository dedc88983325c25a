"""Memory that a worker fills with one batch or a few small ones, and that the training process reads in place."""

import contextlib
import mmap
import os
import warnings
import weakref
from functools import partial
from multiprocessing import reduction
from typing import Any

import numpy as np
import torch

from loaderbench.columns import Array
from loaderbench.system import libc

_ALIGNMENT = 64  # of each tensor: a cache line, as torch's own allocator gives
SMALL_BYTES = 4 * 2**20  # a buffer of up to this size is never given back
_GROWTH = 1.25  # so that slightly larger batches need no new mapping


class SharedBuffer:
    """Anonymous shared memory, which takes nothing from /dev/shm and is gone when its last user is.

    Requests and answers travel in the buffer too, so that neither process ever waits for room in a socket.
    """

    def __init__(self, descriptor: Any = None) -> None:
        self._descriptor: int = libc.anonymous_file(b"loaderbench") if descriptor is None else descriptor.detach()
        self._close = weakref.finalize(self, os.close, self._descriptor)
        self._map: mmap.mmap | None = None
        self._lease: weakref.ref[Array] | None = None
        self._pinned: int | None = None  # the address that is pinned, or 0 where pinning failed
        self._pinned_for: torch.device | None = None
        self.size = self.used = 0

    def __reduce__(self) -> tuple[Any, ...]:
        return SharedBuffer, (reduction.DupFd(self._descriptor),)

    def _remap(self) -> None:
        """Map the whole buffer. Views of the old mapping stay valid, since it is the same memory."""
        self._unpin()
        self.size = os.fstat(self._descriptor).st_size
        self._map = mmap.mmap(self._descriptor, self.size)

    # In the worker.

    def read_request(self, length: int) -> bytes:
        """The request that ``write_request`` has left. The buffer is then empty."""
        self.used = 0
        if self.size > SMALL_BYTES and os.fstat(self._descriptor).st_size < self.size:  # see give_back
            self._map, self.size = None, 0
        memory, _ = self.take(length)
        self.used = 0
        return bytes(memory[:length])

    def take(self, size: int) -> tuple[mmap.mmap, int]:
        """Room for ``size`` more bytes, as the mapping and an offset in it."""
        offset = self.used
        self.used += -(-size // _ALIGNMENT) * _ALIGNMENT
        if self.used > self.size or self._map is None:
            if os.fstat(self._descriptor).st_size <= self.used:
                os.ftruncate(self._descriptor, int(self.used * _GROWTH) + mmap.PAGESIZE)
            self._remap()
        assert self._map is not None
        return self._map, offset

    # In the training process.

    def write_request(self, request: bytes) -> None:
        if self._map is not None and len(request) <= self.size:
            self._map[: len(request)] = request
            return
        with open(self._descriptor, "wb", closefd=False) as file:
            file.seek(0)
            file.write(request)

    def content(self, used: int, pin_for: torch.device | None) -> Array:
        """The bytes that the worker has filled, pinned for a device if one is given."""
        if used > self.size:
            self._remap()
        if pin_for and self._pinned is None:
            self._pin(pin_for)
        return np.frombuffer(self._map or b"", np.uint8, used)

    def lend(self, content: Array) -> None:
        """Note that batches are views of ``content``, which so lives exactly as long as any view of a batch does."""
        self._lease = _leases[id(content)] = weakref.ref(content, partial(_leases.pop, id(content)))

    def is_free(self) -> bool:
        """Whether the caller has let go of the batches that were lent."""
        return self._lease is None or self._lease() is None

    def give_back(self) -> None:
        """Return the memory of a free buffer to the system. The buffer grows again as needed."""
        self._unpin()
        self._map, self.size = None, 0
        os.ftruncate(self._descriptor, 0)

    def _pin(self, device: torch.device) -> None:
        address = np.frombuffer(self._map or b"", np.uint8).ctypes.data
        with torch.cuda.device(device):  # or every rank would make a context on the first GPU
            failed = int(torch.cuda.cudart().cudaHostRegister(address, self.size, 0))
        self._pinned, self._pinned_for = 0 if failed else address, device
        if failed:
            # CUDA reports the error again at the next kernel launch, which must not be the user's.
            with contextlib.suppress(RuntimeError):
                torch.ones(1, device=device)
            warnings.warn(f"A batch buffer could not be pinned (CUDA error {failed}).", stacklevel=2)

    def _unpin(self) -> None:
        """Unpin a buffer from which no copy is under way: either it is free, or its pool has waited for the copies."""
        if self._pinned:
            with torch.cuda.device(self._pinned_for):
                torch.cuda.cudart().cudaHostUnregister(self._pinned)
        self._pinned = None

    def close(self) -> None:
        """Close the buffer. A batch that the caller still holds keeps its mapping."""
        self._unpin()
        self._map = None
        self._close()


class SharedFlag:
    """A flag that the training process sets, and that a worker can test before each sample at next to no cost."""

    def __init__(self, buffer: SharedBuffer | None = None) -> None:
        self._buffer = buffer or SharedBuffer()
        self._memory, _ = self._buffer.take(1)
        self.is_set = partial(self._memory.__getitem__, 0)

    def __reduce__(self) -> tuple[Any, ...]:
        return SharedFlag, (self._buffer,)

    def set(self, value: bool) -> None:
        self._memory[0] = value

    def close(self) -> None:
        self._memory.close()
        self._buffer.close()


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

"""A growable flat array that workers share under every start method."""

import os
from multiprocessing.context import get_spawning_popen
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]

_WORTH_SHARING = 2**20  # sharing costs a descriptor in each process, so smaller buffers are copied


class Buffer:
    def __init__(self, array: Array) -> None:
        self._room = array
        self._shared: Any = None
        self.array = array  # the part of the room that is in use

    def extend(self, values: Any) -> None:
        used = len(self.array)
        end = used + len(values)
        if end > len(self._room):
            room = np.empty(max(end, used + used // 2), self.array.dtype)
            room[:used] = self.array
            self._room, self._shared = room, None
        if end > used:
            self._room[used:end] = values
            self.array = self._room[:end]

    def truncate(self, length: int) -> None:
        self.array = self.array[:length]

    def trim(self) -> None:
        """Give back the room kept for appending."""
        if len(self._room) > len(self.array):
            self._room = self.array = self.array.copy()

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle by value, except for a spawned worker, which maps the parent's memory."""
        if get_spawning_popen() is None or self.array.nbytes < _WORTH_SHARING:
            return Buffer, (self.array,)
        if self._shared is None:
            import torch.multiprocessing

            try:
                self._shared = torch.from_numpy(self.array.view(np.uint8)).share_memory_()
            except RuntimeError:  # /dev/shm is too small; a copy works as well
                return Buffer, (self.array,)
            self._room = self.array = self._shared.numpy().view(self.array.dtype)
        return _attach, (self._shared, self.array.dtype)


def _attach(shared: Any, dtype: np.dtype[Any]) -> Buffer:
    return Buffer(shared.numpy().view(dtype))


class MappedBuffer(Buffer):
    """A buffer that is part of a file, which a spawned worker maps too. ``identity`` is the file's path and inode."""

    def __init__(self, array: Array, identity: tuple[str, int], offset: int) -> None:
        super().__init__(array)
        self._where = identity, offset

    def __reduce__(self) -> tuple[Any, ...]:
        (path, inode), offset = self._where
        if get_spawning_popen() is None or not os.path.exists(path) or os.stat(path).st_ino != inode:
            return Buffer, (self.array,)
        return _map, (path, offset, self.array.dtype, len(self.array))


def _map(path: str, offset: int, dtype: np.dtype[Any], count: int) -> Buffer:
    return Buffer(np.asarray(np.memmap(path, dtype, "r", offset, (count,))) if count else np.empty(0, dtype))

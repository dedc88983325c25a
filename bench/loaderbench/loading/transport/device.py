"""How a batch's tensors get from a buffer to the caller: as views, or as copies on a device.

A buffer is pinned only where we make the copy ourselves. torch guards no other pinned memory than its own against
reuse, so a caller's copy on another stream or to another device could read what a worker has overwritten.
"""

import functools
from collections import deque
from collections.abc import Callable
from typing import Any

import torch

from loaderbench.loading.transport.packing import Move

_MOST_COPIES = 2  # batches whose copy may still be under way, each with its buffer


def _moved(value: Any, device: torch.device) -> Any:
    moved = value.to(device)
    return value if moved is None else moved  # some objects move in place


class Destination:
    """Lends views of the buffer. Copying from those is safe on any stream, since CUDA reads unpinned memory at once."""

    pins_for: torch.device | None = None  # the device whose context pins the buffers
    works_ahead = False

    def receive(self, unpack: Callable[[Move | None], Any]) -> tuple[Any, Callable[[], object] | None]:
        """A buffer's batches, and what must be called just before the caller gets each."""
        return unpack(None), None

    def settle(self, wait: bool = False) -> None:
        """Let go of the buffers whose copies are done, or with ``wait`` of all buffers."""


class OtherDevice(Destination):
    """Makes copies that are complete when they return."""

    def __init__(self, device: torch.device) -> None:
        self._device = device

    def receive(self, unpack: Callable[[Move | None], Any]) -> tuple[Any, None]:
        return unpack(lambda value: _moved(value, self._device)), None


@functools.cache
def _copying_stream(new_stream: Callable[[torch.device], Any], device: torch.device) -> Any:
    """One stream for all epochs, since torch keeps freed memory apart for each stream."""
    return new_stream(device)


class Gpu(Destination):
    """Copies on a stream of its own, which the caller's stream waits for when the caller gets the batch."""

    works_ahead = True

    def __init__(self, device: torch.device, pin: bool) -> None:
        if not torch.cuda.is_available():
            raise ValueError(f"device is {device}, but torch sees no GPU. Leave it out.")
        device = torch.device("cuda", torch.cuda.current_device()) if device.index is None else device
        self._device, self._stream = device, _copying_stream(torch.cuda.Stream, device)
        self.pins_for = device if pin else None
        self._copying: deque[tuple[Any, list[Any]]] = deque()  # holding a buffer's tensors keeps it from reuse

    def receive(self, unpack: Callable[[Move | None], Any]) -> tuple[Any, Callable[[], None]]:
        sources, copies = [], []
        callers_stream = torch.cuda.current_stream(self._device)

        def copy(value: Any) -> Any:
            if not isinstance(value, torch.Tensor):  # its tensors are out of sight, so they must be the caller's own
                with torch.cuda.stream(callers_stream):
                    value = _moved(value, self._device)
                callers_stream.synchronize()
                return value
            sources.append(value)
            copies.append(value.to(self._device, non_blocking=True))
            return copies[-1]

        with torch.cuda.stream(self._stream):
            batches = unpack(copy)
        copied = self._stream.record_event()
        self._copying.append((copied, sources))

        def hand_over() -> None:
            stream = torch.cuda.current_stream(self._device)
            stream.wait_event(copied)
            for tensor in copies:  # or its memory could go to our next copy while the step still reads it
                tensor.record_stream(stream)

        return batches, hand_over

    def settle(self, wait: bool = False) -> None:
        while self._copying and (wait or len(self._copying) > _MOST_COPIES or self._copying[0][0].query()):
            self._copying[0][0].synchronize()
            self._copying.popleft()


def destination_for(device: torch.device | None, pin: bool) -> Destination:
    if device is None:
        return Destination()
    return Gpu(device, pin) if device.type == "cuda" else OtherDevice(device)

"""How a batch's tensors get from a slot to the caller: as views, in pinned memory, or on a device.

A slot is pinned only where we make the copy ourselves. torch guards no other pinned memory than its own against
reuse, so a caller's copy on another stream or to another device could read what a worker has overwritten.
"""

from collections import deque
from collections.abc import Callable
from typing import Any

import torch

Convert = Callable[[torch.Tensor], torch.Tensor]

_MOST_COPIES = 2  # batches whose copy may still be under way, each with its slot


class Landing:
    """It lends views of the slot. Copying from those is safe on any stream: CUDA reads unpinned memory at once."""

    pins_slots: torch.device | None = None  # the device whose context pins them
    works_ahead = False

    def receive(self, unpack: Callable[[Convert | None], Any]) -> tuple[Any, Callable[[], object] | None]:
        """A slot's batches, and what must be called just before the caller gets each."""
        return unpack(None), None

    def settle(self, wait: bool = False) -> None:
        """Let go of the slots whose copies are done; with ``wait``, of all."""


class Converted(Landing):
    """By a copy that is complete when it returns."""

    def __init__(self, convert: Convert) -> None:
        self._convert = convert

    def receive(self, unpack: Callable[[Convert | None], Any]) -> tuple[Any, None]:
        return unpack(self._convert), None


class OnGpu(Landing):
    """By a copy on a stream of its own, which the caller's stream waits for when it gets the batch."""

    works_ahead = True

    def __init__(self, device: torch.device, pin: bool) -> None:
        self._device, self._stream = device, torch.cuda.Stream(device)
        self.pins_slots = device if pin else None
        self._copying: deque[tuple[Any, list[torch.Tensor]]] = deque()  # holding a slot's tensors keeps it from reuse

    def receive(self, unpack: Callable[[Convert | None], Any]) -> tuple[Any, Callable[[], None]]:
        sources, copies = [], []

        def copy(tensor: torch.Tensor) -> torch.Tensor:
            sources.append(tensor)
            copies.append(tensor.to(self._device, non_blocking=True))
            return copies[-1]

        with torch.cuda.stream(self._stream):
            batch = unpack(copy)
        copied = self._stream.record_event()
        self._copying.append((copied, sources))

        def hand_over() -> None:
            stream = torch.cuda.current_stream(self._device)
            stream.wait_event(copied)
            for tensor in copies:  # or its memory could go to our next copy while the step still reads it
                tensor.record_stream(stream)

        return batch, hand_over

    def settle(self, wait: bool = False) -> None:
        while self._copying and (wait or len(self._copying) > _MOST_COPIES or self._copying[0][0].query()):
            self._copying[0][0].synchronize()
            self._copying.popleft()


def landing_for(device: torch.device | None, pin: bool) -> Landing:
    if device is None or device.type == "cpu":
        return Converted(torch.Tensor.pin_memory) if pin else Landing()
    if device.type == "cuda":
        return OnGpu(device, pin)
    return Converted(lambda tensor: tensor.to(device))

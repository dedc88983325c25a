"""What the loop does with each batch, whatever made it: move it to the device, or touch every page."""

import mmap
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch


def arrays_in(batch: Any) -> Iterator[Any]:
    if isinstance(batch, torch.Tensor | np.ndarray):
        yield batch
    elif isinstance(batch, list | tuple):
        for item in batch:
            if not isinstance(item, str | int | float):
                yield from arrays_in(item)
    elif isinstance(batch, Mapping):
        for item in batch.values():
            yield from arrays_in(item)


def _touch(array: Any) -> None:
    if isinstance(array, torch.Tensor):
        try:
            array = array.numpy()
        except (TypeError, RuntimeError):  # bfloat16, requiring grad, or on a device already
            if array.is_cpu and array.layout == torch.strided:
                array.detach().reshape(-1)[:: mmap.PAGESIZE // array.element_size()].clone()
            return
    flat = array.ravel("K")
    flat[:: mmap.PAGESIZE // flat.itemsize or 1].copy()
    flat[-1:].copy()


class Consumer:
    def __init__(self, device: torch.device, non_blocking: bool = True) -> None:
        self._device, self._non_blocking = device, non_blocking
        self._copies = device.type != "cpu"

    def __call__(self, batch: Any) -> None:
        for array in arrays_in(batch):
            if self._copies and (isinstance(array, torch.Tensor) or array.dtype.kind in "biufc"):
                torch.as_tensor(array).to(self._device, non_blocking=self._non_blocking)
            else:
                _touch(array)

    def finish(self) -> None:
        """Wait for copies that are still under way."""
        if self._device.type == "cuda":
            torch.cuda.synchronize(self._device)

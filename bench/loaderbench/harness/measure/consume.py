"""What the loop does with each batch, whatever made it: move it to the device, or touch every page."""

import mmap
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

_ARRAYS, _SEQUENCES, _PLAIN = (torch.Tensor, np.ndarray), (list, tuple), {str, int, float}


def arrays_in(batch: Any) -> list[Any]:
    """Return the tensors and arrays of a batch, in order.

    This runs for every batch, so it avoids generators and asks the slow questions last.
    """
    if type(batch) is dict:
        batch = batch.values()
    elif not isinstance(batch, _SEQUENCES):
        if isinstance(batch, _ARRAYS):
            return [batch]
        return arrays_in(dict(batch)) if isinstance(batch, Mapping) else []
    found = []
    for item in batch:
        if type(item) is torch.Tensor:
            found.append(item)
        elif type(item) not in _PLAIN:
            found += arrays_in(item)
    return found


def _touch(array: Any) -> None:
    if isinstance(array, torch.Tensor):
        try:
            array = array.numpy()
        except (TypeError, RuntimeError):  # bfloat16, requiring grad, or on a device already
            if array.is_cpu and array.layout == torch.strided:
                array.detach().reshape(-1)[:: mmap.PAGESIZE // array.element_size()].clone()
            return
    if array.nbytes <= mmap.PAGESIZE:
        array.tobytes()
    else:
        flat = array.ravel("K")
        flat[:: mmap.PAGESIZE // flat.itemsize or 1].copy()
        flat.item(-1)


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

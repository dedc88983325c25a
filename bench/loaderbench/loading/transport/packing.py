"""A batch as a small pickle, whose tensors lie in a shared buffer."""

import functools
import io
import math
import pickle
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch

from loaderbench.columns import Array
from loaderbench.loading.transport.buffer import SharedBuffer

# Gives room for a tensor of a shape and a dtype: an array to write to, and what stands for the tensor in the batch.
Allocate = Callable[[tuple[int, ...], torch.dtype], tuple[Array, Any]]
Move = Callable[[Any], Any]  # brings a tensor, or an object that has a ``to`` method, to a device
_DTYPES = {str(dtype): dtype for dtype in vars(torch).values() if isinstance(dtype, torch.dtype)}
_NAMES = {dtype: name for name, dtype in _DTYPES.items()}


class BufferedTensor(NamedTuple):
    """Where a tensor lies in a buffer."""

    offset: int
    shape: tuple[int, ...]
    dtype: torch.dtype


@functools.cache
def numpy_dtype(dtype: torch.dtype) -> np.dtype[Any]:
    """A torch dtype in NumPy. For one that NumPy lacks, such as bfloat16, the integer that has its bits."""
    try:
        return torch.empty(0, dtype=dtype, device="cpu").numpy().dtype
    except TypeError:
        return np.dtype(f"i{dtype.itemsize}")


@functools.cache
def torch_dtype(dtype: np.dtype[Any]) -> torch.dtype:
    return torch.from_numpy(np.empty(0, dtype)).dtype


def as_tensor(array: Array, dtype: torch.dtype) -> torch.Tensor:
    """A view of an array whose dtype is ``numpy_dtype(dtype)``."""
    tensor = torch.from_numpy(array)
    return tensor if tensor.dtype == dtype else tensor.view(dtype)


def as_array(tensor: torch.Tensor) -> Array:
    """A tensor as an array of its ``numpy_dtype``, which is a view if the tensor is a plain one on the CPU."""
    dtype = torch_dtype(numpy_dtype(tensor.dtype))
    return (tensor if tensor.dtype == dtype else tensor.detach().view(dtype)).numpy(force=True)


def allocate_privately(shape: tuple[int, ...], dtype: torch.dtype) -> tuple[Array, torch.Tensor]:
    tensor = torch.empty(shape, dtype=dtype, device="cpu")
    return as_array(tensor), tensor


def allocate_in(buffer: SharedBuffer, shape: tuple[int, ...], dtype: torch.dtype) -> tuple[Array, BufferedTensor]:
    memory, offset = buffer.take(math.prod(shape) * dtype.itemsize)
    return np.ndarray(shape, numpy_dtype(dtype), memory, offset), BufferedTensor(offset, shape, dtype)


def _is_plain(tensor: torch.Tensor) -> bool:
    """Whether a tensor is no more than its values and their layout. Any other is pickled as torch pickles it."""
    is_special = tensor.requires_grad or tensor.is_nested or tensor.is_quantized
    return tensor.is_cpu and tensor.layout == torch.strided and not is_special


class _Packer(pickle.Pickler):
    buffer: SharedBuffer
    is_moved: bool

    def reducer_override(self, value: Any) -> Any:
        """Replace a tensor by its place. Unlike ``persistent_id``, this is not called for each string and number."""
        if type(value) is BufferedTensor:
            return BufferedTensor, (value.offset, value.shape, _NAMES[value.dtype])
        if type(value) is torch.Tensor and _is_plain(value):
            return self._copied(value)
        if self.is_moved and callable(getattr(type(value), "to", None)):
            return _MovesItself, (pack(value, self.buffer, is_moved=False),)
        return NotImplemented

    def _copied(self, tensor: torch.Tensor) -> Any:
        if not tensor.is_contiguous():  # a transposed or channels-last tensor keeps its strides
            axes = sorted(range(tensor.ndim), key=lambda axis: -tensor.stride()[axis])
            if (dense := tensor.permute(axes)).is_contiguous():
                return torch.permute, (dense, np.argsort(axes).tolist())
        array, place = allocate_in(self.buffer, tuple(tensor.shape), tensor.dtype)
        array[...] = as_array(tensor)
        return self.reducer_override(place)


class _MovesItself:
    """Marks an object whose ``to`` method knows which of its tensors belong on a device, as a PackedSequence does."""


def pack(batch: Any, buffer: SharedBuffer, is_moved: bool) -> bytes:
    """Copy a batch's tensors into the buffer, and describe the batch. ``is_moved`` if it is bound for a device."""
    description = io.BytesIO()
    packer = _Packer(description)
    packer.buffer, packer.is_moved = buffer, is_moved
    packer.dump(batch)
    return description.getvalue()


class Contents(NamedTuple):
    """A filled buffer, from which batches are unpacked."""

    memory: Array
    copies: bool  # or else the tensors are views of the memory
    move: Move | None

    def unpack(self, description: bytes) -> Any:
        unpacker = _Unpacker(io.BytesIO(description))
        unpacker.contents = self
        return unpacker.load()

    def tensor(self, offset: int, shape: tuple[int, ...], dtype_name: str) -> Any:
        dtype = _DTYPES[dtype_name]
        if 0 in shape:
            tensor = torch.empty(shape, dtype=dtype, device="cpu")
        else:
            tensor = as_tensor(np.ndarray(shape, numpy_dtype(dtype), self.memory, offset), dtype)
        if self.copies:
            tensor = tensor.clone()
        return self.move(tensor) if self.move else tensor

    def moved_object(self, description: bytes) -> Any:
        assert self.move is not None
        return self.move(self._replace(move=None).unpack(description))


class _Unpacker(pickle.Unpickler):
    contents: Contents

    def find_class(self, module: str, name: str) -> Any:
        if module == __name__:
            return self.contents.tensor if name == "BufferedTensor" else self.contents.moved_object
        return super().find_class(module, name)

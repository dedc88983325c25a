"""Samples into a slot, as the batch that ``autocollate`` would make of them."""

import functools
import io
import math
import pickle
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from loaderbench.catalog.reader import Gathered
from loaderbench.codecs.audio.sound import PCM16_SCALE, Sound
from loaderbench.codecs.base import Codec
from loaderbench.codecs.tensors import tensor_dtype
from loaderbench.columns import Array
from loaderbench.loading.stages.collate import Collator, is_absent
from loaderbench.loading.transport.slot import Place, Slot
from loaderbench.observer import current
from loaderbench.system.compiling import kernels

_SMALL_BYTES = 2**19  # filling all of such a batch costs less than finding the padding of each row
_MOST_GATHERED_BYTES = 2**30  # a damaged shape in an old store must not size a buffer
_FLOAT32, _INT16, _INT64 = np.dtype("f4"), np.dtype("i2"), np.dtype("i8")
_NO_SAMPLES = np.empty(0, _INT16)


class Declined(Exception):
    """A batch cannot be gathered in one piece. The usual way must make it, or refuse it."""


def load_kernel() -> Any:
    return kernels("loaderbench.loading.stages.kernel")


@functools.cache
def _torch_dtype(dtype: np.dtype[Any]) -> torch.dtype:
    return torch.from_numpy(np.empty(0, dtype)).dtype


@functools.cache
def _name_of(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def _copied(source: torch.Tensor, target: torch.Tensor) -> torch.Tensor:
    is_plain = source.is_cpu and not (source.is_conj() or source.is_neg())
    if is_plain and source.nbytes > _SMALL_BYTES and source.is_contiguous() and (kernel := load_kernel()):
        kernel.copy(*(each.view(-1).view(torch.uint8).numpy() for each in (source, target)))
        return target
    return target.copy_(source)


@dataclass
class SlotCollator(Collator):
    """A field of sounds, or of arrays that are alike, goes from the files' bytes into the slot in one pass.

    Any other field takes autocollate's own way, with its tensors allocated in the slot.
    """

    unfinished: dict[str, Codec] | None = None  # the codecs, if the pipeline has left their last copy to us

    def fill(self, slot: Slot, collate_fn: Callable[[Any], Any] | None = None) -> bytes:
        """Write the batch, and return a description of it for ``Slot.open``."""
        self._begin(slot)
        return self._described(collate_fn(self.samples) if collate_fn else self.batch())

    def fill_gathered(self, slot: Slot, keys: list[str], fields: Mapping[str, Gathered | list[Any]]) -> bytes:
        """The same for a batch whose fields write themselves, or are lists of unfinished values."""
        if "shapes" in fields or (isinstance(self.pad_value, Mapping) and not self.pad_value.keys() <= fields.keys()):
            raise Declined
        self._begin(slot)
        self.samples, current.tally.samples = keys, len(keys)
        batch: dict[str, Any] = {"key": keys}
        shapes = {}
        for name, field in fields.items():
            if isinstance(field, Gathered):
                batch[name], field_shapes = self._pad_gathered(name, field)
            else:
                batch[name], field_shapes = self.join(field, (name,))
            if field_shapes is not None:
                shapes[name] = field_shapes
        return self._described(batch | {"shapes": shapes})

    def _pad_gathered(self, name: str, field: Gathered) -> tuple[Place, Place]:
        dtype, shapes, full, values, pad_into = field
        if not 0 < len(shapes) * math.prod(full) * dtype.itemsize <= _MOST_GATHERED_BYTES:
            raise Declined
        array, place = self._array((len(shapes), *full), dtype)
        is_filled = self.pad_value and values < array.size
        if not pad_into(array, self.fill_value((name,), place.dtype) if is_filled else 0):
            raise Declined
        sizes, sizes_place = self._array(shapes.shape, _INT64)
        sizes[...] = shapes
        current.tally.payload_bytes += values * dtype.itemsize
        current.tally.padded_bytes += array.nbytes
        return place, sizes_place

    def _begin(self, slot: Slot) -> None:
        self._slot = slot
        self._places: dict[int, tuple[torch.Tensor, Place]] = {}

    def _described(self, batch: Any) -> bytes:
        description = io.BytesIO()
        pickler = _Pickler(description, pickle.HIGHEST_PROTOCOL)
        pickler.collator = self
        pickler.dump(batch)
        return description.getvalue()

    def allocate(self, shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
        count = math.prod(shape)
        memory, offset = self._slot.take(count * dtype.itemsize)
        flat = (
            torch.frombuffer(memory, dtype=dtype, count=count, offset=offset) if count else torch.empty(0, dtype=dtype)
        )
        tensor = flat.view(shape)
        self._places[id(tensor)] = tensor, Place(offset, shape, dtype)
        return tensor

    def place_of(self, tensor: torch.Tensor) -> Place:
        """A tensor that collation left alone, such as one in a list, is copied into the slot now."""
        if id(tensor) not in self._places:
            tensor = _copied(tensor.detach(), self.allocate(tuple(tensor.shape), tensor.dtype))
        return self._places[id(tensor)][1]

    def _array(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> tuple[Array, Place]:
        memory, offset = self._slot.take(math.prod(shape) * dtype.itemsize)
        return np.ndarray(shape, dtype, memory, offset), Place(offset, shape, _torch_dtype(dtype))

    def join(self, values: Sequence[Any], path: tuple[Any, ...]) -> tuple[Any, Any]:
        if self.unfinished is None or len(path) > 1 or (path and path[0] not in self.unfinished):
            return super().join(values, path)
        if not path:  # the pipeline's samples are dicts with the same fields, so nothing needs checking
            return self.join_fields({name: [sample[name] for sample in values] for name in values[0]}, path)
        kinds = set(map(type, values))
        if kinds == {str}:
            return list(values), None
        if kinds == {Sound}:  # conform has given all of them the same rank
            return self._pad_arrays([value.samples for value in values], _FLOAT32, path, scale=True)
        if kinds == {np.ndarray} and len({(array.dtype, array.ndim) for array in values}) == 1:
            return self._pad_arrays(values, tensor_dtype(values[0].dtype), path, scale=False)
        finish = self.unfinished[path[0]].finish
        return super().join([value if is_absent(value) else finish(value) for value in values], path)

    def _pad_arrays(
        self, arrays: Sequence[Array], dtype: np.dtype[Any], path: tuple[Any, ...], scale: bool
    ) -> tuple[Place, Place]:
        shapes = [array.shape for array in arrays]
        full = tuple(map(max, zip(*shapes, strict=True)))
        fill = self.fill_value(path, _torch_dtype(dtype)) if len(set(shapes)) > 1 else 0
        batch, place = self._array((len(arrays), *full), dtype)
        suits_kernel = scale and len(full) == 1 and not fill and not self.left and load_kernel()
        prefilled = batch.nbytes <= _SMALL_BYTES and not suits_kernel and not self.left
        if prefilled:
            batch.fill(fill)
        for row, array in enumerate(arrays):
            if suits_kernel and array.dtype == _INT16 and array.flags.c_contiguous:
                load_kernel().scale_and_pad(array, batch[row])
                continue
            if suits_kernel and array.dtype == dtype and array.flags.c_contiguous:
                load_kernel().copy(array.view(np.uint8), batch[row, : len(array)].view(np.uint8))
                load_kernel().scale_and_pad(_NO_SAMPLES, batch[row, len(array) :])
                continue
            shape = array.shape
            room: Any = (row, *map(slice, shape)) if prefilled else self.pad_row(batch, row, shape, full, fill)
            if scale and array.dtype == _INT16:
                np.multiply(array, PCM16_SCALE, batch[room])
            else:
                batch[room] = array
        sizes, sizes_place = self._array((len(arrays), len(full)), _INT64)
        sizes[...] = shapes
        current.tally.payload_bytes += sum(array.size for array in arrays) * dtype.itemsize
        current.tally.padded_bytes += batch.nbytes
        return place, sizes_place


class _Pickler(pickle.Pickler):
    collator: SlotCollator

    def reducer_override(self, value: Any) -> Any:
        """Unlike ``persistent_id``, this is not called for each string and number."""
        if type(value) is Place:
            return Place, (value.offset, value.shape, _name_of(value.dtype))
        if (
            type(value) is torch.Tensor
            and value.layout == torch.strided
            and not (value.is_nested or value.is_quantized)
        ):
            return self.reducer_override(self.collator.place_of(value))
        return NotImplemented

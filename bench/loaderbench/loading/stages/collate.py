"""Samples to padded batches."""

import functools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch.utils.data import get_worker_info

from loaderbench.errors import DataError, printable
from loaderbench.observer import current
from loaderbench.system import workers

_NUMBERS = (bool, int, float, complex, np.number, np.bool_)
_NOT_IN_NUMPY = (torch.bfloat16, torch.complex32, torch.float8_e4m3fn, torch.float8_e5m2)


def pad_or_trim(x: Any, length: int, dim: int = -1, left: bool = False, value: float = 0) -> Any:
    """Bring ``x``, a tensor or a NumPy array, to ``length`` along ``dim``.

    Padding is added and excess is cut on the right, or with ``left`` on the left.

    Example:
        pad_or_trim(torch.tensor([1, 2, 3]), 5)  # [1, 2, 3, 0, 0]
    """
    if length < 0:
        raise ValueError(f"length must not be negative, but is {length}")
    if isinstance(x, np.ndarray):
        return pad_or_trim(torch.from_numpy(x.copy()), length, dim, left, value).numpy()
    shape = list(x.shape)
    excess = x.size(dim) - length
    if excess >= 0:
        return x.narrow(dim, excess if left else 0, length)
    shape[dim] = -excess
    padding = x.new_full(shape, value)
    return torch.cat((padding, x) if left else (x, padding), dim)


def autocollate(samples: Sequence[Any], pad_value: float | Mapping[str, float] = 0, left: bool = False) -> Any:
    """Join samples into a batch, padding every dimension that differs.

    ``batch["shapes"]`` mirrors the batch's arrays with each sample's shape before padding, as int64
    ``[B, ndim]``. What is not an array or a number stays a list. ``pad_value`` is one number, or a dict
    from field to number; ``left`` pads on the left. Samples that are None are left out.

    Example:
        DataLoader(dataset, 8, collate_fn=functools.partial(autocollate, pad_value={"speech_tokens": -1}))
    """
    return Collator(samples, pad_value, left).batch()


def is_absent(value: Any) -> bool:
    """Whether this is the empty field of a sample that lacks an annotation, which fits with any other."""
    return value is None or (isinstance(value, torch.Tensor) and value.shape == (0,))


def _sends_through_shared_memory() -> bool:
    """Whether this is a DataLoader's worker. Those of a DirectLoader have buffers of their own."""
    return get_worker_info() is not None and not workers.is_direct_worker


def _as_tensor(value: Any) -> torch.Tensor:
    if isinstance(value, torch.Tensor):
        return value
    array = np.asarray(value)
    return torch.from_numpy(array.astype(array.dtype.str[1:], "C", copy=not array.flags.writeable))


def _common_dtype(dtypes: set[torch.dtype]) -> torch.dtype:
    """By NumPy's rules, which widen where torch's would round (int64 with float16 gives float16 there)."""
    stand_ins = [np.float32 if d in _NOT_IN_NUMPY else torch.empty(0, dtype=d).numpy().dtype for d in dtypes]
    return torch.from_numpy(np.empty(0, functools.reduce(np.promote_types, stand_ins))).dtype


@dataclass
class Collator:
    """Makes one batch. A ``path`` names a field, with a key or a position for each level of nesting."""

    samples: Sequence[Any]
    pad_value: float | Mapping[str, float]
    left: bool

    def batch(self) -> Any:
        samples = self.samples = [sample for sample in self.samples if sample is not None]
        if not samples:
            return {"key": [], "shapes": {}}
        batch, shapes = self.join(samples, ())
        if isinstance(batch, dict):
            if "shapes" in batch:
                raise DataError("A sample has a field 'shapes', which batches use themselves. Rename it.")
            if isinstance(self.pad_value, Mapping) and (
                unknown := [f for f in self.pad_value if f.split(".")[0] not in batch and f not in batch]
            ):
                raise DataError(f"pad_value names '{unknown[0]}', but the fields are {', '.join(map(str, batch))}.")
            batch["shapes"] = shapes
        return batch

    def allocate(self, shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
        if not _sends_through_shared_memory() or 0 in shape:
            return torch.empty(shape, dtype=dtype)
        # As default_collate does: built in shared memory, the batch leaves the worker without another copy.
        storage = torch.UntypedStorage._new_shared(math.prod(shape) * dtype.itemsize)
        return torch.empty(0, dtype=dtype).set_(storage).view(shape)

    def pad_row(self, batch: Any, row: int, shape: Sequence[int], full: Sequence[int], fill: float) -> tuple[Any, ...]:
        """Write the padding around a sample of ``shape``, and return the index of the room left for it."""
        region: tuple[Any, ...] = (row,)
        for size, most in zip(shape, full, strict=True):
            if size < most:
                batch[(*region, slice(most - size) if self.left else slice(size, None))] = fill
            region += (slice(most - size, None) if self.left else slice(size),)
        return region

    def join(self, values: Sequence[Any], path: tuple[Any, ...]) -> tuple[Any, Any]:
        """One field of all samples, joined, and its shapes (None where it holds no array)."""
        present = [value for value in values if not is_absent(value)]
        if all(isinstance(value, torch.Tensor) or _is_numeric(value) for value in present):
            if not present and all(value is None for value in values):
                return list(values), None
            return self._pad(values, path)
        if all(isinstance(value, Mapping) for value in present):
            names = dict.fromkeys(name for value in present for name in value)
            columns = {name: [None if is_absent(value) else value.get(name) for value in values] for name in names}
            return self.join_fields(columns, path)
        if all(isinstance(value, tuple) and len(value) == len(present[0]) for value in present):
            parts = [
                self.join([None if is_absent(v) else v[i] for v in values], (*path, i)) for i in range(len(present[0]))
            ]
            make = getattr(present[0], "_make", tuple)
            return make(part[0] for part in parts), make(part[1] for part in parts)
        if any(isinstance(value, torch.Tensor | Mapping | tuple) for value in present):
            kinds = [f"tuple of {len(v)}" if isinstance(v, tuple) else type(v).__name__ for v in values]
            raise self._mismatch(path, "structures", kinds)
        return list(values), None

    def join_fields(self, columns: dict[Any, list[Any]], path: tuple[Any, ...]) -> tuple[Any, Any]:
        """``join`` for dicts, given as a list of values for each field."""
        batch, shapes = {}, {}
        for name, values in columns.items():
            batch[name], field_shapes = self.join(values, (*path, name))
            if field_shapes is not None:
                shapes[name] = field_shapes
        return batch, shapes

    def _pad(self, values: Sequence[Any], path: tuple[Any, ...]) -> tuple[torch.Tensor, torch.Tensor]:
        rows = {row: _as_tensor(value) for row, value in enumerate(values) if not is_absent(value)}
        rows = rows or {row: value for row, value in enumerate(values) if value is not None}
        shapes = [tensor.shape for tensor in rows.values()]
        if len(set(map(len, shapes))) > 1:
            raise self._mismatch(path, "ranks", [list(getattr(value, "shape", ())) for value in values])
        dtypes = {tensor.dtype for tensor in rows.values()}
        dtype = next(iter(dtypes)) if len(dtypes) == 1 else _common_dtype(dtypes)
        if len(dtypes) > 1:
            rows = self._promoted(rows, dtype, values, path)
        full = tuple(map(max, zip(*shapes, strict=True)))
        ragged = len(rows) < len(values) or any(shape != full for shape in shapes)
        fill = self.fill_value(path, dtype) if ragged else 0
        batch = self.allocate((len(values), *full), dtype)
        # NumPy's slicing is several times cheaper than torch's, and starts no threads.
        plain = dtype not in _NOT_IN_NUMPY
        target: Any = batch.numpy() if plain else batch
        sizes = np.zeros((len(values), len(full)), np.int64)
        for row in range(len(values)):
            if row not in rows:
                target[row] = fill
                continue
            tensor = rows[row]
            region = self.pad_row(target, row, tensor.shape, full, fill)
            target[region] = tensor.numpy(force=True) if plain else tensor.detach()
            sizes[row] = tensor.shape
        current.tally.payload_bytes += sum(map(math.prod, shapes)) * dtype.itemsize
        current.tally.padded_bytes += batch.nbytes
        return batch, torch.from_numpy(sizes)

    def _promoted(
        self, rows: dict[int, torch.Tensor], dtype: torch.dtype, values: Sequence[Any], path: tuple[Any, ...]
    ) -> dict[int, torch.Tensor]:
        promoted = {row: tensor.to(dtype) for row, tensor in rows.items()}
        for row, tensor in rows.items():
            # Only 64-bit integers have no wider type to go to.
            if (
                tensor.dtype in (torch.int64, torch.uint64)
                and tensor.flatten().tolist() != promoted[row].flatten().tolist()
            ):
                kinds = [getattr(value, "dtype", type(value).__name__) for value in values]
                raise self._mismatch(path, "dtypes, and no one dtype holds all their values", kinds)
        return promoted

    def fill_value(self, path: tuple[Any, ...], dtype: torch.dtype) -> float:
        fill = self.pad_value
        if isinstance(fill, Mapping):
            fill = fill.get(_dotted(path), fill.get(path[0], 0) if path else 0)
        if fill and not (dtype.is_floating_point or dtype.is_complex):
            low, high = (0, 1) if dtype == torch.bool else (torch.iinfo(dtype).min, torch.iinfo(dtype).max)
            if not low <= fill <= high or fill != int(fill):
                raise DataError(
                    f"The pad value {fill} does not fit '{_dotted(path)}', which is {dtype}. "
                    "Give each field its own: pad_value={field: value}."
                )
        return fill

    def _mismatch(self, path: tuple[Any, ...], what: str, kinds: Sequence[Any]) -> DataError:
        first_of_each: dict[str, str] = {}
        for row, (sample, kind) in enumerate(zip(self.samples, kinds, strict=True)):
            key = sample.get("key") if isinstance(sample, Mapping) else None
            first_of_each.setdefault(str(kind), f"sample {row}" if key is None else f"'{key}'")
        listed = ", ".join(f"{key} has {kind}" for kind, key in first_of_each.items())
        return DataError(
            printable(f"Cannot batch '{_dotted(path)}': the samples have different {what}: {listed}. ")
            + "Save them alike, or make them alike in a transform."
        )


def _is_numeric(value: Any) -> bool:
    if isinstance(value, np.ndarray):
        return value.dtype.kind in "biufc"
    return isinstance(value, _NUMBERS) and not (isinstance(value, int) and not -(2**63) <= value < 2**64)


def _dotted(path: tuple[Any, ...]) -> str:
    return ".".join(map(str, path))

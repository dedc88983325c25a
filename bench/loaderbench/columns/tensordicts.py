"""Records to and from a TensorDict, which needs the ``tensordict`` extra."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from tensordict import NonTensorData, TensorDict, TensorDictBase, lazy_stack

_WIDEST = {float: torch.float64, complex: torch.complex128, list: torch.int64}


def _entry(value: Any) -> Any:
    if isinstance(value, dict):
        return TensorDict({name: _entry(item) for name, item in value.items()}, [])
    return NonTensorData(value) if isinstance(value, str) else torch.as_tensor(value, dtype=_WIDEST.get(type(value)))


def to_tensordict(records: Sequence[dict[str, Any]]) -> Any:
    if not records:
        return TensorDict({}, [0])
    rows = [_entry(record) for record in records]
    layouts = {tuple((leaf.shape, leaf.dtype) for leaf in row.values(True, True)) for row in rows}
    return torch.stack(rows) if len(layouts) == 1 else lazy_stack(rows)


def _value(entry: Any) -> Any:
    if isinstance(entry, torch.Tensor):
        return entry if entry.ndim else entry.item()
    if isinstance(entry, NonTensorData):
        return entry.data
    return {name: _value(item) for name, item in entry.items()} if isinstance(entry, TensorDictBase) else entry


def records_of(tensordict: Any) -> Iterator[dict[str, Any]]:
    if not tensordict.batch_dims:
        raise ValueError("The TensorDict needs a batch dimension, whose entries become the records.")
    return (_value(tensordict[row]) for row in range(tensordict.shape[0]))

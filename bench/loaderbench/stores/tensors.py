"""Decoded samples as plain containers of tensors, for the backends that use torch.save."""

import io
from collections.abc import Callable
from typing import Any

import torch

from loaderbench.catalog.base import Fields
from loaderbench.tally import Kind, Sound


def mapped(value: Any, change: Callable[[torch.Tensor], Any]) -> Any:
    if isinstance(value, torch.Tensor):
        return change(value)
    if isinstance(value, dict):
        return {name: mapped(item, change) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return type(value)(mapped(item, change) for item in value)
    return value


def size_of(value: Any) -> int:
    """The bytes of the sound, tensors and text in a value."""
    if isinstance(value, Sound):
        return value.samples.nbytes
    if isinstance(value, dict | list | tuple):
        return sum(map(size_of, value.values() if isinstance(value, dict) else value))
    if isinstance(value, str | bytes):
        return len(value)
    return int(getattr(value, "nbytes", 8))


def to_record(key: str, fields: Fields) -> dict[str, Any]:
    """Tensors are copied, since torch.save would write the whole storage behind a view."""
    return {"key": key} | {
        name: {"samples": torch.tensor(value.samples), "rate": value.rate}
        if isinstance(value, Sound)
        else mapped(value, torch.clone)
        for name, value in fields.items()
    }


def from_record(record: dict[str, Any], kinds: dict[str, Kind]) -> Fields:
    return {
        name: Sound(record[name]["samples"].numpy(), record[name]["rate"]) if kind == "audio" else record[name]
        for name, kind in kinds.items()
        if name in record
    }


def load(file: str | io.BytesIO) -> Any:
    return torch.load(file, map_location="cpu", weights_only=True)

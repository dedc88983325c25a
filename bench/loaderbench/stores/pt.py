"""One torch.save file for each sample."""

import io
import sys
from pathlib import Path
from typing import Any

import torch

from loaderbench.catalog.base import Fields
from loaderbench.io.local import read_whole
from loaderbench.stores import tensors
from loaderbench.stores.base import IndexedStore, StoreWriter
from loaderbench.tally import Array, Kind, Tally


def _name(row: int) -> str:
    return f"samples/{row // 1000:06d}/{row:09d}.pt"


class Writer(StoreWriter):
    def __init__(self, folder: Path, kinds: dict[str, Kind], shard_bytes: int) -> None:
        super().__init__(folder, kinds, shard_bytes)
        self._count = 0

    def add(self, key: str, fields: Fields) -> None:
        path = self.folder / _name(self._count)
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("wb") as file:
            torch.save(tensors.to_record(key, fields), file)
        self._count += 1

    def finish(self) -> dict[str, Any]:
        return {}


class Reader(IndexedStore):
    shared_files = False

    def files(self, rows: Array) -> list[str]:
        return [self.path(_name(row)) for row in self.stored(rows).tolist()]

    def fetch(self, row: int, key: str, tally: Tally) -> Fields:
        content = read_whole(self.path(_name(row)), sys.maxsize, tally)
        fields = tensors.from_record(tensors.load(io.BytesIO(content)), self.kinds)
        tally.bytes_read += len(content)
        tally.bytes_used += tensors.size_of(fields)
        return fields

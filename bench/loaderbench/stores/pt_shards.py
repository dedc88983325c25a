"""Many samples in each torch.save file."""

import io
from pathlib import Path
from typing import Any

import torch

from loaderbench.catalog.reader import Fields
from loaderbench.codecs.base import Codec
from loaderbench.io import remote
from loaderbench.observer import current
from loaderbench.stores import tensors
from loaderbench.stores.base import StoreWriter
from loaderbench.stores.blocks import BlockReader

_MOST_SAMPLES = 10_000  # tiny samples cost more as Python objects than their bytes suggest


class Writer(StoreWriter):
    def __init__(self, folder: Path, codecs: dict[str, Codec], shard_bytes: int) -> None:
        super().__init__(folder, codecs, shard_bytes)
        self._shards: list[dict[str, Any]] = []
        self._records: list[dict[str, Any]] = []
        self._size = 0

    def add(self, key: str, fields: Fields) -> None:
        self._records.append(tensors.to_record(key, fields, self.codecs))
        self._size += tensors.size_of(fields)
        if self._size >= self.shard_bytes or len(self._records) >= _MOST_SAMPLES:
            self._flush()

    def _flush(self) -> None:
        path = self.folder / f"shard-{len(self._shards):06d}.pt"
        with path.open("wb") as file:
            torch.save(self._records, file)
        self._shards.append({"file": path.name, "samples": len(self._records), "bytes": path.stat().st_size})
        self._records, self._size = [], 0

    def finish(self) -> dict[str, Any]:
        if self._records:
            self._flush()
        return {"shards": self._shards}


class Reader(BlockReader):
    def load_block(self, shard: dict[str, Any]) -> Any:
        path = self.catalog.path(shard["file"])
        current.tally.bytes_read += shard["bytes"]
        return tensors.load(path if self.catalog.is_local else io.BytesIO(remote.read(path)))

    def fetch(self, stored: int, key: str) -> Fields:
        records, at = self.block_of(stored)
        # Copies: a sample must neither keep an evicted shard alive nor let a transform change a cached one.
        wanted = {name: tensors.cloned(records[at][name]) for name in ("key", *self.numbers) if name in records[at]}
        fields = tensors.from_record(key, wanted, self.catalog.codecs)
        current.tally.bytes_used += tensors.size_of(fields)
        return fields

"""Other people's Parquet files, as Hugging Face datasets writes them: indexed once, and then read by row group."""

import posixpath
import re
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from loaderbench.catalog.base import Footprint, Sharding
from loaderbench.catalog.corpus.base import CorpusCatalog
from loaderbench.catalog.corpus.keys import joined, made_unique, strings_of, without_suffix
from loaderbench.catalog.corpus.names import ROLE_OF, is_wanted, normal, pick, with_role
from loaderbench.catalog.corpus.table import TEXT, Indexing, Table, as_numpy, column_of
from loaderbench.catalog.parquet_reader import FileCell, ParquetReader, RowGroup, column_chunks, is_file, open_parquet
from loaderbench.catalog.reader import Reader, ReadOptions
from loaderbench.catalog.summary import AnnotationSummary
from loaderbench.codecs.base import Encoded, last_suffix
from loaderbench.codecs.registry import codec_for
from loaderbench.columns import Array, StringArray
from loaderbench.columns.buffer import Buffer
from loaderbench.errors import DataError, printable
from loaderbench.io import remote
from loaderbench.io.files import stamps
from loaderbench.system.threads import in_parallel

# For bytes that come without a name. Any others are taken for audio, whose decoder goes by the content.
_MAGIC = {
    ".flac": rb"fLaC",
    ".ogg": rb"OggS",
    ".mp3": rb"ID3|\xff[\xe2-\xfb]",
    ".m4a": rb".{4}ftyp",
    ".jpg": rb"\xff\xd8",
    ".png": rb"\x89PNG",
    ".webp": rb"RIFF.{4}WEBP",
    ".npy": rb"\x93NUMPY",
    ".pt": rb"PK",
}


def _is_text(type: Any) -> bool:
    type = type.value_type if pa.types.is_dictionary(type) else type
    return bool(pa.types.is_string(type) or pa.types.is_large_string(type))


def _holds_bytes(file: Any, column: str) -> bool:
    groups = map(file.metadata.row_group, range(file.num_row_groups))
    chunks = (chunk for group in groups for chunk in column_chunks(group, {f"{column}.bytes"}))
    is_struct = pa.types.is_struct(file.schema_arrow.field(column).type)
    return not is_struct or any(not each.statistics or each.statistics.null_count < each.num_values for each in chunks)


def holds_files(path: str, indexing: Indexing) -> bool:
    """Whether a Parquet file holds its samples' files. One that does not is a manifest."""
    with open_parquet(path) as file:
        columns = pick(file.schema_arrow.names, indexing.annotations, path).values()
        return any(is_file(file.schema_arrow.field(name).type) and _holds_bytes(file, name) for name in columns)


def as_manifest(path: str, indexing: Indexing) -> Table:
    indexing.files.append(path)
    with open_parquet(path) as file:
        schema, columns = file.schema_arrow, {}
        for name in (name for name in schema.names if is_wanted(name, indexing.annotations)):
            if is_file(type := schema.field(name).type):
                if pa.types.is_struct(type):
                    columns[name] = _paths(file, name)
            else:
                values = file.read([name])[name].combine_chunks()
                columns[name] = values.cast(TEXT) if _is_text(type) else column_of(values.to_pylist())
        others, rows = [name for name in schema.names if name not in columns], np.arange(file.metadata.num_rows) + 1
        return Table(path, columns, rows, others, "Parquet manifest", "row")


def _paths(file: Any, column: str) -> Any:
    return pc.struct_field(file.read([f"{column}.path"])[column].combine_chunks(), "path").cast(TEXT)


def _suffix_of(content: bytes | None, path: str | None, own: tuple[str, ...]) -> str:
    if path and codec_for(path, own):
        return last_suffix(path)
    return next((suffix for suffix, magic in _MAGIC.items() if re.match(magic, content or b"", re.DOTALL)), ".wav")


def _kinds(path: str, indexing: Indexing) -> tuple[dict[str, str], dict[str, str]]:
    """The column and the kind of each annotation, by the first file."""
    with open_parquet(path) as file:
        picked, kinds = pick(file.schema_arrow.names, indexing.annotations, path), {}
        if start := with_role("start", file.schema_arrow.names):
            indexing.remarks.append(
                f"Audio inside Parquet is taken to be cut already, so the column '{start}' is not used."
            )
        for name, column in picked.items():
            type = file.schema_arrow.field(column).type
            kinds[name] = "text" if _is_text(type) or ROLE_OF.get(normal(column)) == "text" else "array"
            if is_file(type):
                values = (batch[0][0].as_py() for batch in file.iter_batches(1, columns=[column]))
                value = next(filter(None, values), b"")
                content, named = (value["bytes"], value["path"]) if isinstance(value, dict) else (value, None)
                own = indexing.reading.own_suffixes
                codec = codec_for(_suffix_of(content, named, own), own)
                kinds[name] = codec.kind if codec else "audio"
    return picked, kinds


class _Shard(NamedTuple):
    keys: Any
    groups: list[tuple[int, int]]  # the rows of each, and the bytes of its picked columns
    present: dict[str, Array]
    seconds: Array
    size: int


def _index(path: str, picked: dict[str, str], indexing: Indexing) -> _Shard:
    """Index one Parquet file, reading only its footer and its small columns."""
    size = stamp.size if (stamp := stamps([path])[0]) else 0
    with open_parquet(path, size) as file:
        schema, count = file.schema_arrow, file.metadata.num_rows
        if absent := [column for column in picked.values() if column not in schema.names]:
            raise DataError(printable(f"{path} has no column '{absent[0]}', as the first file has. Leave it out."))
        rows = pc.utf8_lpad(pa.array(np.arange(count)).cast(TEXT), len(str(count)), "0")
        keys, present = joined(f"{posixpath.basename(path).rpartition('.')[0]}/", rows), {}
        for name, column in reversed(picked.items()):
            type, present[name] = schema.field(column).type, np.ones(count, bool)
            if is_file(type) and pa.types.is_struct(type):
                named = file.read([f"{column}.path"])[column].combine_chunks()
                present[name] = as_numpy(named.is_valid())
                keys = pc.coalesce(without_suffix(pc.struct_field(named, "path").cast(TEXT)), keys)
            elif not is_file(type) and not pa.types.is_nested(type):
                present[name] = as_numpy(file.read([column])[column].combine_chunks().is_valid())
        if (ids := with_role("id", schema.names)) and not pa.types.is_nested(schema.field(ids).type):
            keys = pc.coalesce(file.read([ids])[ids].combine_chunks().cast(TEXT), keys)
        seconds = np.full(count, np.nan)
        if (timed := with_role("duration", schema.names)) and pa.types.is_floating(schema.field(timed).type):
            seconds = as_numpy(file.read([timed])[timed].combine_chunks().cast(pa.float64()))
        groups = [
            (group.num_rows, sum(chunk.total_compressed_size for chunk in column_chunks(group, set(picked.values()))))
            for group in map(file.metadata.row_group, range(file.num_row_groups))
        ]
    indexing.tick(count)
    return _Shard(keys, groups, present, seconds, size)


@dataclass(frozen=True, kw_only=True, eq=False)
class ParquetCatalog(CorpusCatalog):
    """Samples are in the files' order. Each of the settings' ``blocks`` is [file, row group, rows, bytes]."""

    layout = "parquet"

    def reader(self, options: ReadOptions) -> Reader:
        texts = [name for name, each in self.annotations.items() if each.kind == "text"]
        return ParquetReader(self, self.sharding.blocks, self.settings["picked"], texts, options)

    def place(self, rows: Array) -> tuple[RowGroup, Array]:
        block = self.numbers("/block").item(rows[0])
        shard, group, count, _ = self.settings["blocks"][block]
        size = self.settings["sizes"][shard]
        return RowGroup(self.shard(block), size, group, count, self.is_on_disk), self.numbers("/row")[rows]

    def has_cell(self, name: str, row: int, cell: Any) -> bool:
        return self.has(name, row)

    def file(self, cell: FileCell, key: str, label: str) -> Encoded:
        return Encoded(cell.content or b"", label + _suffix_of(*cell, tuple(self.settings["own_suffixes"])))

    def shard(self, block: int) -> str:
        return self.full(self.lists["shards"][self.settings["blocks"][block][0]])

    def entry(self, row: int, key: str) -> dict[str, str]:
        return dict.fromkeys(self.annotations, self.shard(self.numbers("/block").item(row)))

    @cached_property
    def sharding(self) -> Sharding:
        """A sample's bytes are those of all columns, so that the order does not depend on which are picked."""
        blocks, (files, _, rows, _) = self.runs("/block"), np.array(self.settings["blocks"]).T
        sample_bytes = sum(self.settings["sizes"]) / rows.sum()
        return Sharding(blocks, files[self.numbers("/block")[blocks[:-1]]], blocks, sample_bytes)

    def files(self, rows: Array) -> list[str]:
        return list(dict.fromkeys(map(self.shard, np.unique(self.numbers("/block")[rows]).tolist())))

    def footprint(self) -> Footprint:
        _, _, rows, sizes = np.array(self.settings["blocks"]).T
        size = (sizes / rows.clip(1))[self.numbers("/block")].sum()
        return Footprint(int(size), len(self.files(np.arange(len(self)))))


def catalog_of(paths: list[str], indexing: Indexing, missing: str, **common: Any) -> ParquetCatalog:
    indexing.files += paths
    picked, kinds = _kinds(paths[0], indexing)
    shards = list(in_parallel(lambda path: _index(path, picked, indexing), paths, remote.THREADS))
    blocks = [[at, group, *each] for at, shard in enumerate(shards) for group, each in enumerate(shard.groups)]
    counts = [block[2] for block in blocks]
    keys, warnings = made_unique(pa.concat_arrays([shard.keys for shard in shards]))
    seconds = np.concatenate([shard.seconds for shard in shards])
    catalog = ParquetCatalog(
        **common,
        keys=strings_of(keys),
        annotations={name: AnnotationSummary(kinds[name], [], 0, column=printable(picked[name])) for name in picked},
        columns={
            "/block": Buffer(np.repeat(np.arange(len(blocks), dtype=np.int32), counts)),
            "/row": Buffer(np.concatenate([np.arange(count, dtype=np.int32) for count in [0, *counts]])),
        },
        durations=None if np.isnan(seconds).all() else Buffer(seconds),
        description="Parquet shards",
        backend="parquet-in-place",
        shared_files=True,
        settings={
            "blocks": blocks,
            "sizes": [shard.size for shard in shards],
            "picked": picked,
            "own_suffixes": list(indexing.reading.own_suffixes),
        },
    )
    catalog.lists["shards"] = StringArray(path.removeprefix(f"{catalog.folder}/") for path in paths)
    present = {name: np.concatenate([shard.present[name] for shard in shards]) for name in picked}
    return catalog.completed(present, missing, indexing.warnings() + warnings)

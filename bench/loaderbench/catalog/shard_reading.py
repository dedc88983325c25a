"""The one way in which tars, Parquet files and ranges of shards are read, whether we wrote them or someone else did."""

import contextlib
import tarfile
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import Any, BinaryIO, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from loaderbench.catalog.block_cache import Held
from loaderbench.columns import Array
from loaderbench.errors import StorageError, describe_briefly, lacks_descriptors, printable, unreadable
from loaderbench.io import remote
from loaderbench.io.files import library_input, stamps
from loaderbench.io.ranged import read_range
from loaderbench.observer import current
from loaderbench.system.threads import in_parallel

SMALL_REQUEST_BYTES = 2**16  # merges the small reads of a Parquet footer or a zip directory
_WASTED_SHARE = 0.75  # of the bytes that are needed: so many more may be fetched from a server, to save requests


def read_spans(path: str, starts: Array, ends: Array) -> list[bytes]:
    """The bytes of each span of a file. Spans that adjoin are one read, and a server is spared the shortest gaps."""
    if not len(starts):
        return []
    order, is_url = np.argsort(starts, kind="stable"), remote.is_url(path)
    firsts, reach = starts[order], np.maximum.accumulate(ends[order])
    gaps = (firsts[1:] - reach[:-1]).clip(0)
    by_size = np.argsort(gaps, kind="stable")
    allowed = _WASTED_SHARE * (ends - starts).sum() if is_url else 0
    breaks = np.sort(by_size[gaps[by_size].cumsum() > allowed]) + 1
    runs = list(pairwise([0, *breaks.tolist(), len(order)]))

    def read(run: tuple[int, int]) -> bytes:
        return read_range(path, firsts.item(run[0]), reach.item(run[1] - 1) - firsts.item(run[0]))

    contents, jobs = [b""] * len(order), min(len(runs), remote.THREADS) if is_url else 1
    for (first, last), content in zip(runs, in_parallel(read, runs, jobs), strict=True):
        for at in order[first:last].tolist():
            contents[at] = content[starts.item(at) - firsts.item(first) : ends.item(at) - firsts.item(first)]
    return contents


def open_tar(file: BinaryIO) -> tarfile.TarFile:
    return tarfile.open(fileobj=file, mode="r:", errors="backslashreplace", encoding="utf-8")


@contextlib.contextmanager
def open_parquet(path: str, size: int | None = None) -> Iterator[Any]:
    try:
        if size is None:
            size = stamp.size if (stamp := stamps([path])[0]) else 0
        source = library_input(path, size, SMALL_REQUEST_BYTES)
        with pq.ParquetFile(source, pre_buffer=False, page_checksum_verification=True) as file:
            yield file
    except (pa.ArrowException, OSError, UnicodeError) as error:
        if lacks_descriptors(error):
            raise
        raise unreadable(path, f"it is damaged, or not a whole Parquet file ({describe_briefly(error)})") from None


def is_file(type: Any) -> bool:
    """Whether a Parquet column holds files: as bytes, or as a struct of ``bytes`` and ``path``."""
    is_struct = pa.types.is_struct(type) and {"bytes", "path"} <= {each.name for each in type}
    return bool(is_struct or pa.types.is_binary(type) or pa.types.is_large_binary(type))


def column_chunks(group: Any, columns: set[str]) -> Iterator[Any]:
    """The metadata of a row group's chunks that belong to these columns."""
    for chunk in map(group.column, range(group.num_columns)):
        if {(name := chunk.path_in_schema), name.partition(".")[0], name.rpartition(".")[0]} & columns:
            yield chunk


class FileCell(NamedTuple):
    """A cell of a Parquet column that holds files. Either part may be null."""

    content: bytes | None
    path: str | None


def _cells(column: Any, rows: list[int]) -> list[Held]:
    """A column's cells as copies, so that the row group can be freed: FileCells, or else pyarrow's scalars."""
    if not is_file(column.type):
        copies = [pa.concat_arrays(column.slice(row, 1).chunks) for row in rows]
        return [(copy[0], copy.get_total_buffer_size()) for copy in copies]
    paths: list[Any] = [None] * len(column)
    if pa.types.is_struct(column.type):
        paths = pc.struct_field(column, "path").cast(pa.large_binary()).to_pylist()
        column = pc.struct_field(column, "bytes")
    files = [FileCell(column[row].as_py(), paths[row] and paths[row].decode(errors="replace")) for row in rows]
    return [(file, len(file.content or b"")) for file in files]


def read_row_group(path: str, size: int, group: int, count: int, columns: Sequence[str], rows: Array) -> list[Held]:
    """The cells by column of some ``rows`` of a row group that has ``count`` rows."""
    with open_parquet(path, size) as file:
        table = file.read_row_group(group, list(set(columns)), use_threads=False)
        chunks = column_chunks(file.metadata.row_group(group), set(columns))
        current.tally.bytes_read += sum(chunk.total_compressed_size for chunk in chunks)
    if len(table) != count:
        raise StorageError(f"{printable(path)} has changed since it was indexed. Run again.")
    names = list(set(columns))
    by_row = zip(*(_cells(table[name], rows.tolist()) for name in names), strict=True)
    return [(dict(zip(names, (cell for cell, _ in cells), strict=True)), sum(n for _, n in cells)) for cells in by_row]

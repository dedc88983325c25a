"""Manifests of JSON: a record on each line, or one list of records."""

import contextlib
import json
from collections.abc import Iterator
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.json

from loaderbench.catalog.corpus.names import ROLE_OF, TIMES, asked_for, is_wanted, normal
from loaderbench.catalog.corpus.table import MOST_LINE_BYTES, TEXT, TOO_LONG, Indexing, Table, column_of
from loaderbench.errors import DataError, printable

Record = dict[str, Any]

_MOST_DEPTH = 100
_LINES_A_TICK = 8192
_PIECE_BYTES = 2**18  # fits the CPU's cache


def _is_too_deep(value: Any, depth: int = 0) -> bool:
    if not isinstance(value, dict | list):
        return False
    items = value.values() if isinstance(value, dict) else value
    return depth >= _MOST_DEPTH or any(_is_too_deep(item, depth + 1) for item in items)


def parse(content: bytes) -> Any:
    """The value of some JSON. Bad JSON raises ValueError with the cause."""
    try:
        try:
            value = msgspec.json.decode(content)
        except msgspec.DecodeError:
            value = json.loads(content)  # which knows the NaN that Python writes, and says where an error is
            json.dumps(value, ensure_ascii=False).encode()  # half a surrogate pair is no text
        if content.count(b"[") + content.count(b"{") <= _MOST_DEPTH or not _is_too_deep(value):
            return value
    except RecursionError:
        pass
    raise ValueError(f"it is nested over {_MOST_DEPTH} deep")


def _cause(error: ValueError) -> str:
    if isinstance(error, json.JSONDecodeError):
        return f"it is not JSON ({error.msg.removesuffix(' at')} at column {error.colno})"
    return "it holds half of a surrogate pair" if isinstance(error, UnicodeError) else str(error)


def is_list(content: bytes) -> bool:
    return content[:100].lstrip().startswith(b"[")


def records(content: bytes, path: str, indexing: Indexing) -> Iterator[tuple[int, Record]]:
    """A file's records, each with the number of its line or of its place in the list."""
    if is_list(content):
        try:
            items = parse(content)
        except ValueError as error:
            where = f"{path}, line {getattr(error, 'lineno', 1)}"
            raise DataError(printable(f"{where}: {_cause(error)}. Mend it.")) from None
        for number, item in enumerate(items, 1):
            if isinstance(item, dict):
                yield number, item
            else:
                indexing.broken(path, number, "it is not a JSON object", "item")
        return
    for number, line in enumerate(content.split(b"\n"), 1):
        if number % _LINES_A_TICK == 0:
            indexing.tick(0)
        if not line.strip():
            continue
        try:
            if len(line) > MOST_LINE_BYTES:
                raise ValueError(TOO_LONG)
            if not isinstance(record := parse(line), dict):
                raise ValueError("it is not a JSON object")
        except ValueError as error:
            indexing.broken(path, number, _cause(error))
        else:
            yield number, record


def table_of(numbered: Iterator[tuple[int, Record]], path: str, indexing: Indexing, unit: str = "line") -> Table:
    lines: list[int] = []
    columns: dict[str, list[Any]] = {}
    spelling: dict[str, str | None] = {}  # the column that each name stands for, if that is wanted
    for number, record in numbered:
        for name, value in record.items():
            if name not in spelling:
                same = (column for column in columns if normal(column) == normal(name))
                spelling[name] = next(same, name) if is_wanted(name, indexing.annotations) else None
            if (column := spelling[name]) is not None:
                values = columns.setdefault(column, [])
                values[len(lines) :] = [*[None] * (len(lines) - len(values)), value]
        lines.append(number)
    filled = {name: column_of(values + [None] * (len(lines) - len(values))) for name, values in columns.items()}
    others = [name for name, column in spelling.items() if column is None]
    return Table(path, filled, np.array(lines, np.int64), others, "JSON manifest", unit)


def _line_count(content: bytes) -> int:
    """The number of lines, found three times faster than by ``bytes.count``."""
    pieces = np.array_split(np.frombuffer(content, np.uint8), len(content) // _PIECE_BYTES + 1)
    return sum(int(np.count_nonzero(piece == ord("\n"))) for piece in pieces) + (not content.endswith(b"\n"))


def _by_arrow(content: bytes, path: str, indexing: Indexing, optional: dict[str, Any]) -> Table | None:
    """Parse the usual manifest several times faster: each line has the first one's names, and ``optional`` ones."""
    first = parse(content[: content.find(b"\n") + 1 or None])
    if not isinstance(first, dict):
        return None
    first = optional | first
    names = [name for name in first if is_wanted(name, indexing.annotations)]
    is_time = {name: ROLE_OF.get(normal(name)) in TIMES for name in names}
    if len(set(map(normal, names))) < len(names):
        return None
    if any(is_time[name] and normal(name) in asked_for(indexing.annotations) for name in names):
        return None  # the column is to be delivered, and an integer must stay one
    types = {name: pa.float64() if type(value) is int else pa.scalar(value).type for name, value in first.items()}
    schema = pa.schema(types | {name: pa.float64() if is_time[name] else TEXT for name in names})
    table = pyarrow.json.read_json(
        pa.BufferReader(content),
        pyarrow.json.ReadOptions(block_size=MOST_LINE_BYTES),
        pyarrow.json.ParseOptions(explicit_schema=schema, unexpected_field_behavior="error"),
    )
    if len(table) != _line_count(content):
        return None
    columns = {name: table[name].combine_chunks() for name in names if table[name].null_count < len(table)}
    if any(is_time[name] and pc.any(pc.is_nan(columns[name])).as_py() for name in columns):
        return None
    others = [name for name in first if name not in columns and name not in optional]
    return Table(path, columns, np.arange(1, len(table) + 1), others, "JSON manifest")


def read(content: bytes, path: str, indexing: Indexing) -> Table:
    for optional in () if is_list(content) else ({}, {"offset": 0.0}):  # NeMo leaves that out where it is 0
        with contextlib.suppress(
            ValueError, OverflowError, pa.ArrowException
        ):  # the slow way will say what is wrong, and where
            if (table := _by_arrow(content, path, indexing, optional)) is not None:
                return table
    return table_of(records(content, path, indexing), path, indexing, "item" if is_list(content) else "line")

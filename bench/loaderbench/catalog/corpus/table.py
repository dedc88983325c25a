"""A manifest's rows as Arrow columns, and what happens to its broken lines."""

import gzip
import io
import json
import math
import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from loaderbench.catalog.base import Request
from loaderbench.columns import Array
from loaderbench.errors import DataError, printable
from loaderbench.io.files import read_bytes

TEXT, JSON = pa.large_string(), pa.large_binary()  # a column of anything but strings holds each value as JSON
MOST_LINE_BYTES = 4 * 2**20
TOO_LONG = f"it is over the limit of {MOST_LINE_BYTES // 2**20} MiB for a line"
_MOST_UNPACKED_BYTES = 8 * 2**30


class Indexing:
    """The reading of one corpus: what was asked for, and the lines that were skipped."""

    def __init__(self, request: Request, tick: Callable[[int], object]) -> None:
        self.annotations, self.reading, self.tick = request.annotations, request.reading, tick
        self.skipped, self._first = 0, ""
        self.remarks: list[str] = []  # for the user
        self.files: list[str] = []  # all that the catalog was made from

    def broken(self, path: str, line: int, cause: str, unit: str = "line") -> None:
        message = printable(f"{path}, {unit} {line}: {cause}.")
        if not self.reading.skip_broken:
            raise DataError(f'{message} Mend it, or leave it out with --on-error skip (on_error="skip" in Python).')
        self.skipped, self._first = self.skipped + 1, self._first or message

    def warnings(self) -> list[str]:
        skipped = [f"Broken lines skipped: {self.skipped:,}. The first is {self._first}"] if self.skipped else []
        return skipped + [printable(remark) for remark in dict.fromkeys(self.remarks)]

    def read(self, path: str) -> bytes:
        """A text file as UTF-8 with Unix line ends, however it was saved."""
        self.files.append(path)
        try:
            content = read_bytes(path)
            if content.startswith(b"\x1f\x8b"):
                content = _unpacked(content, path)
        except (OSError, EOFError, zlib.error) as error:
            cause = getattr(error, "strerror", None) or f"its compression is damaged ({error})"
            raise DataError(printable(f"Cannot read {path}: {cause}. Check the path and the file.")) from None
        encoding = self.reading.encoding or json.detect_encoding(content)
        try:
            if encoding == "utf-8":
                as_one_string(content).validate(full=True)
            else:
                content = content.decode(encoding).removeprefix("\ufeff").encode()
        except (UnicodeError, pa.ArrowInvalid):
            content = self._decoded_by_line(content, encoding, path)
        if b"\r" not in content:
            return content
        return content.replace(b"\r\n", b"\n") if b"\n" in content else content.replace(b"\r", b"\n")

    def _decoded_by_line(self, content: bytes, encoding: str, path: str) -> bytes:
        lines = content.split(b"\n")
        for at, line in enumerate(lines):
            try:
                lines[at] = line.decode(encoding).encode()
            except UnicodeError:
                lines[at] = b""
                self.broken(path, at + 1, f"it is not {encoding} text; if it is another, name that with --encoding")
        return b"\n".join(lines)


def as_one_string(content: bytes) -> Any:
    """An Arrow array with that one item, made without a copy."""
    return pa.Array.from_buffers(TEXT, 1, [None, pa.py_buffer(np.array([0, len(content)])), pa.py_buffer(content)])


def _unpacked(packed: bytes, path: str) -> bytes:
    content = io.BytesIO()
    with gzip.GzipFile(fileobj=io.BytesIO(packed)) as file:
        while piece := file.read(MOST_LINE_BYTES):
            content.write(piece)
            is_text = len(piece) < MOST_LINE_BYTES or b"\n" in piece or b"{" in piece
            if content.tell() > _MOST_UNPACKED_BYTES or not is_text:
                raise DataError(
                    f"{printable(path)} unpacks to over {_MOST_UNPACKED_BYTES // 2**30} GiB, or has a line of over "
                    f"{MOST_LINE_BYTES // 2**20} MiB. Split it, and give the parts as a pattern."
                )
    return content.getvalue()


def as_numpy(column: Any) -> Array:
    return np.asarray(column.to_numpy(zero_copy_only=False))


def column_of(values: Sequence[Any]) -> Any:
    """An Arrow column of Python values, in which None is a value that is lacking."""
    if all(value is None or type(value) is str for value in values):
        return pa.array(values, TEXT)
    return pa.array([None if value is None else json.dumps(value, default=str).encode() for value in values], JSON)


def as_text(column: Any) -> Any:
    """A column as text, with numbers and the like as they are written."""
    if column.type != JSON:
        return column.cast(TEXT)
    texts = [value and (json.loads(value) if value[:1] == b'"' else value.decode()) for value in column.to_pylist()]
    return pa.array(texts, TEXT)


def _number(text: str | None) -> float:
    if text is None or not text.strip():
        return math.nan
    try:
        number = float(text.replace(",", "."))
    except ValueError:
        return math.inf
    return math.inf if math.isnan(number) or "_" in text else number


def as_seconds(column: Any) -> Array:
    """A column as seconds: NaN for an empty value, and infinity for one that is no number."""
    if column.type == pa.float64():
        return as_numpy(column)
    return np.array([_number(text) for text in as_text(column).to_pylist()], np.float64)


@dataclass(frozen=True)
class Table:
    path: str  # of the manifest
    columns: dict[str, Any]  # only the columns that may be wanted
    lines: Array  # where each row is in the manifest
    names: list[str] = field(default_factory=list)  # of the other columns
    layout: str = "manifest"
    unit: str = "line"
    path_columns: tuple[str, ...] = ()  # the columns that hold paths whatever their names
    may_lack_audio: bool = False  # a row without audio is an incomplete sample, not a broken line
    empty_start: float = 0.0  # for a row without one: NaN makes it a whole file, and infinity a broken line
    # What the manifest asks to be done to each row's audio; see Segment.
    channels: Array | None = None
    rates: Array | None = None

    def __len__(self) -> int:
        return len(self.lines)

    def take(self, rows: Any) -> Self:
        """The table of only these ``rows``, which is an array of numbers."""
        channels, rates = (None if each is None else each[rows] for each in (self.channels, self.rates))
        columns = {name: column.take(rows) for name, column in self.columns.items()}
        return replace(self, columns=columns, lines=self.lines[rows], channels=channels, rates=rates)

    def without(self, bad: Array, cause: Callable[[int], str], indexing: Indexing) -> Self:
        """The table without its ``bad`` rows, each of which is reported as a broken line."""
        if not bad.any():
            return self
        for row in np.flatnonzero(bad).tolist():
            indexing.broken(self.path, int(self.lines[row]), cause(row), self.unit)
        return self.take(np.flatnonzero(~bad))


def looked_up(values: Any, keys: Any, wanted: Any) -> Any:
    """The value beside each of ``wanted`` in ``keys``, or null."""
    return values.take(pc.index_in(wanted, value_set=keys))

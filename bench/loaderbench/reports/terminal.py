"""A document as text for a terminal."""

import io
import re
import shutil
import textwrap
from collections.abc import Sequence
from typing import NamedTuple

import rich.table
from rich.cells import cell_len
from rich.console import Console
from rich.text import Text

from loaderbench.errors import printable
from loaderbench.reports.document import Block, Code, Heading, Notes, ReportTable, Verdict

UNLIMITED_WIDTH = 10_000
_TABLE_WIDTH = 100
_LEAST_FOLDED_WIDTH = 16


class _TextColumn(NamedTuple):
    header: str
    cells: list[str]

    @property
    def width(self) -> int:
        return max(map(cell_len, "\n".join([self.header, *self.cells]).split("\n")))

    @property
    def has_figures(self) -> bool:
        return any(re.match(r"~?-?\d", cell) for cell in self.cells)


def _fits(columns: list[_TextColumn], gap: int, width: int) -> bool:
    return sum(column.width + gap for column in columns) - gap <= width


def _grid(columns: list[_TextColumn], gap: int) -> str:
    grid = rich.table.Table(box=None, pad_edge=False, padding=(0, gap, 0, 0))
    for column in columns:
        grid.add_column(Text(column.header), justify="right" if grid.columns and column.has_figures else "left")
    grid.add_row(*("-" * column.width for column in columns))
    for row in zip(*(column.cells for column in columns), strict=True):
        grid.add_row(*map(Text, row))  # as Text, so that a name is never taken for markup
    text = io.StringIO()
    Console(file=text, width=UNLIMITED_WIDTH, height=1, color_system=None, force_jupyter=False).print(grid)
    return "\n".join(line.rstrip() for line in text.getvalue().splitlines())


def _narrowed(columns: list[_TextColumn], optional: Sequence[str], width: int) -> list[_TextColumn]:
    """Leave out optional columns, and then fold long texts, until the table fits. No figure is folded."""
    for header in optional:
        if not _fits(columns, 1, width):
            columns = [column for column in columns if column.header != header]
    for limit in range(width, _LEAST_FOLDED_WIDTH - 1, -1):
        if sum(min(column.width, limit) + 1 for column in columns) - 1 <= width:
            return [
                _TextColumn(header, ["\n".join(_lines(cell, limit)) for cell in cells]) for header, cells in columns
            ]
    return columns


def _lines(cell: str, width: int) -> list[str]:
    return [cell] if cell_len(cell) <= width else [line.plain for line in Text(cell).wrap(Console(), width)]


def _table(table: ReportTable, width: int) -> str:
    """Render a table. One that is too wide for the terminal continues below itself, so that no figure is cut."""
    if not table.headers:
        return ""
    columns = [
        _TextColumn(header, list(map(printable, cells)))
        for header, *cells in zip(table.headers, *table.rows, strict=True)
    ]
    first, *others = _narrowed(columns, table.optional, min(width, _TABLE_WIDTH))
    parts = [[first]]
    for column in others:
        if len(parts[-1]) > 1 and not _fits([*parts[-1], column], 1, width):
            parts.append([first])
        parts[-1].append(column)
    return (
        printable(table.title)
        + "\n"
        + "\n\n".join(_grid(part, 2 if _fits(part, 2, min(width, _TABLE_WIDTH)) else 1) for part in parts)
    )


def render(blocks: list[Block], width: int | None = None) -> str:
    """Render a document as text. Where there is no terminal, lines are left whole for whatever reads them."""
    width = width or shutil.get_terminal_size((UNLIMITED_WIDTH, 0)).columns

    def wrapped(text: str, lead: str = "") -> str:
        return textwrap.fill(
            printable(text),
            width,
            initial_indent=lead,
            subsequent_indent=" " * len(lead),
            break_long_words=False,
            break_on_hyphens=False,
        )

    parts = []
    for block in (part for each in blocks for part in (each.parts if isinstance(each, Verdict) else [each])):
        if isinstance(block, ReportTable):
            parts.append(_table(block, width))
        elif isinstance(block, Notes):
            parts.append("\n".join(wrapped(line, "- ") for line in block.lines))
        elif isinstance(block, Heading):
            parts.append(wrapped(f"== {block.text}"))
        elif isinstance(block, Code):
            parts.append("\n".join(f"    {printable(line)}".rstrip() for line in block.lines))
        elif isinstance(block, str):
            parts.append(wrapped(block))
    return "\n\n".join(filter(None, parts)) + "\n"

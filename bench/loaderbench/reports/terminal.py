"""A document as text for a terminal."""

import re
import shutil
import textwrap

from rich.cells import cell_len

from loaderbench.errors import printable
from loaderbench.reports.document import Block, Code, Heading, Notes, Table


def _grid(columns: list[list[str]], header_lines: int, gap: str) -> str:
    widths = [max(map(cell_len, column)) for column in columns]
    # Figures align on the right, words on the left.
    words = [
        at == 0 or not any(re.match(r"~?-?\d", cell) for cell in column[header_lines:])
        for at, column in enumerate(columns)
    ]
    lines = []
    for cells in zip(*columns, strict=True):
        padding = [" " * (width - cell_len(cell)) for cell, width in zip(cells, widths, strict=True)]
        aligned = [cell + pad if left else pad + cell for cell, pad, left in zip(cells, padding, words, strict=True)]
        lines.append(gap.join(aligned).rstrip())
    lines.insert(header_lines, gap.join("-" * width for width in widths))
    return "\n".join(line for line in lines if line)


def _table(table: Table, width: int) -> str:
    """A table too wide for the terminal continues below itself, so that no figure is cut or wrapped."""
    if not table.headers:
        return ""
    height = max(header.count("\n") for header in table.headers) + 1
    columns = [
        [*[""] * (height - 1 - header.count("\n")), *header.split("\n"), *map(printable, cells)]
        for header, *cells in zip(table.headers, *table.rows, strict=True)
    ]

    def fits(part: list[list[str]], gap: int) -> bool:
        return sum(max(map(cell_len, column)) + gap for column in part) - gap <= width

    parts = [[columns[0]]]
    for column in columns[1:]:
        if len(parts[-1]) > 1 and not fits([*parts[-1], column], 1):
            parts.append([columns[0]])
        parts[-1].append(column)
    return table.title + "\n" + "\n\n".join(_grid(part, height, "  " if fits(part, 2) else " ") for part in parts)


def render(blocks: list[Block], width: int | None = None) -> str:
    """Where there is no terminal, lines are left whole for whatever reads them."""
    width = width or shutil.get_terminal_size((10_000, 0)).columns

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
    for block in blocks:
        if isinstance(block, Table):
            parts.append(_table(block, width))
        elif isinstance(block, Notes):
            parts.append("\n".join(wrapped(line, "- ") for line in block.lines))
        elif isinstance(block, Heading):
            parts.append(wrapped(f"== {block.text}"))
        elif isinstance(block, Code):
            parts.append("\n".join(f"    {printable(line)}" for line in block.lines))
        elif isinstance(block, str):
            parts.append(wrapped(block))
    return "\n\n".join(filter(None, parts)) + "\n"

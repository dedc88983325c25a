"""A report before it has a format: tables, sentences and charts of plain text and numbers."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

from loaderbench.reports.units import NONE

T = TypeVar("T")


@dataclass(frozen=True)
class ReportTable:
    title: str
    headers: list[str]  # a line break marks where a narrow view may wrap
    rows: list[list[str]]
    optional: Sequence[str] = ()  # columns that a terminal may leave out to fit, the first of them first


@dataclass(frozen=True)
class Notes:
    lines: list[str]


@dataclass(frozen=True)
class Heading:
    text: str


@dataclass(frozen=True)
class Code:
    """Lines to paste, which are never wrapped."""

    lines: list[str]


@dataclass(frozen=True)
class Verdict:
    """What a report comes down to, and the next step. It ends the text, and leads the page."""

    parts: list[str | Code]


class Point(NamedTuple):
    x: float
    y: float
    interval: tuple[float, float] | None = None


@dataclass(frozen=True)
class BarChart:
    title: str
    unit: str
    bars: list[tuple[str, Point]]
    pale: Sequence[str] = ()  # the labels of those that are drawn in a second colour


@dataclass(frozen=True)
class LineChart:
    title: str
    x: str
    y: str
    series: dict[str, list[Point]]
    small: bool = False
    doubling: bool = False  # each x is twice the one before


Block = ReportTable | Notes | Heading | Code | Verdict | BarChart | LineChart | str  # only HTML draws the charts


def tabulate(
    title: str, items: Sequence[T], columns: dict[str, Callable[[T], str]], optional: Sequence[str] = ()
) -> ReportTable:
    """Make a table with a row for each item. A column with nothing in it is left out."""
    cells = {header: [cell(item) for item in items] for header, cell in columns.items()}
    cells = {header: column for header, column in cells.items() if any(cell != NONE for cell in column)}
    return ReportTable(title, list(cells), [list(row) for row in zip(*cells.values(), strict=True)], optional)

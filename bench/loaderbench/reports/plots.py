"""Charts as SVG."""

import io
import warnings
from typing import Any

import matplotlib
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, StrMethodFormatter

from loaderbench.errors import printable
from loaderbench.reports.document import BarChart, LineChart, Point

_STYLE: Any = {
    "svg.fonttype": "none",  # text stays text, which the browser draws in any script
    "text.parse_math": False,
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.axisbelow": True,
    "grid.color": "#e4e4e4",
}
_MOST_IN_LEGEND = 12
_MOST_MARKERS = 19  # on one line
_LONGEST_LABEL, _LABEL_START = 48, 16  # a longer label keeps its start, and more of its end


def _label(text: str) -> str:
    text = printable(text)
    return text if len(text) <= _LONGEST_LABEL else f"{text[:_LABEL_START]}…{text[_LABEL_START + 1 - _LONGEST_LABEL :]}"


def _errors(points: list[Point]) -> list[list[float]]:
    return [[abs(point.interval[side] - point.y) if point.interval else 0 for point in points] for side in (0, 1)]


def _bars(chart: BarChart) -> Figure:
    figure = Figure((9, 0.7 + 0.27 * len(chart.bars)), layout="constrained")
    axes, points = figure.add_subplot(), [point for _, point in chart.bars]
    colours = ["#b9c4d0" if name in chart.pale else "#6c9bd2" for name, _ in chart.bars]
    axes.barh(range(len(points)), [point.y for point in points], xerr=_errors(points), color=colours, capsize=3)
    axes.set_yticks(range(len(points)), [_label(name) for name, _ in chart.bars])
    axes.set(xlabel=chart.unit, xlim=(0, None), ylim=(len(points) - 0.4, -0.6))
    axes.xaxis.set_major_formatter(StrMethodFormatter("{x:,.10g}"))
    axes.grid(axis="x")
    return figure


def _lines(chart: LineChart) -> Figure:
    figure = Figure((4.4, 2.2) if chart.small else (9, 3.4), layout="constrained")
    axes = figure.add_subplot()
    drawn: list[Any] = [
        axes.errorbar(
            [point.x for point in points],
            [point.y for point in points],
            _errors(points) if any(point.interval for point in points) else None,
            marker="o" if len(points) <= _MOST_MARKERS else None,
            markersize=4,
            linewidth=1.2,
            capsize=3,
        )
        for points in chart.series.values()
    ]
    axes.set(xlabel=chart.x, ylabel=chart.y, ylim=(0, 1.05 * axes.get_ylim()[1]))
    whole = all(float(point.x).is_integer() for points in chart.series.values() for point in points)
    axes.xaxis.set_major_locator(MaxNLocator(6, integer=whole))
    if chart.doubling:
        axes.set_xscale("log", base=2)
        axes.xaxis.set_major_formatter(StrMethodFormatter("{x:,.10g}"))
    axes.yaxis.set_major_formatter(StrMethodFormatter("{x:,.10g}"))
    axes.grid(axis="y")
    if len(drawn) <= _MOST_IN_LEGEND:
        axes.legend(drawn, list(map(_label, chart.series)), loc="upper left", bbox_to_anchor=(1, 1), frameon=False)
    return figure


def svg(chart: BarChart | LineChart) -> str:
    text = io.StringIO()
    with matplotlib.rc_context(_STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")  # matplotlib only measures the text
        figure = _bars(chart) if isinstance(chart, BarChart) else _lines(chart)
        figure.savefig(text, format="svg", metadata=dict.fromkeys(("Creator", "Date", "Format", "Type")))
    return text.getvalue()[text.getvalue().index("<svg") :]

"""Render saved results. With several, the first is the baseline that the others are compared with.

loaderbench report before.json after.json --fail-below 0.9"""

import argparse
import os
import sys
from pathlib import Path

from loaderbench.cli import complain
from loaderbench.errors import UsageError
from loaderbench.io.files import write_atomically
from loaderbench.reports import csv, markdown, terminal, trace
from loaderbench.reports.compare import Named, regressions
from loaderbench.reports.report import full_document
from loaderbench.results import merging
from loaderbench.results.schema import Result
from loaderbench.results.storage import load_result

USAGE = "A.json [B.json ...] [options]"
_FORMATS = ("table", "md", "csv", "html", "trace")


def declare(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("results", nargs="+", metavar="RESULT", help="JSON files that runs saved")
    add("--format", choices=_FORMATS, help="(default: by the suffix of -o, else table)")
    add("-o", "--output", type=Path, metavar="FILE", help="(default: stdout)")
    add("--wide", action="store_true", help="also show each rank, CPU use and memory")
    add("--fail-below", type=float, metavar="RATIO", help="exit with 1 if a case is under this share of its baseline")
    add("--significant", action="store_true", help="with --fail-below: only if the drop is beyond the noise")


def _render(results: list[Named], format: str, wide: bool, to_file: bool) -> str:
    if format == "csv":
        return csv.render(results)
    if format == "trace":
        return trace.render(results[0].result)
    blocks = full_document(results, wide or format == "html", verdict_first=format == "html")
    if format == "html":
        from loaderbench.reports import html

        return html.render(blocks)
    return (
        markdown.render(blocks)
        if format == "md"
        else terminal.render(blocks, terminal.UNLIMITED_WIDTH if to_file else None)
    )


def _loaded(names: list[str], paths: list[str]) -> list[Named]:
    """The files of one watched launch become one result, with those of its ranks that lie beside them."""
    launches: dict[int, list[Result]] = {}  # by the place of its first file
    for at, path in enumerate(paths):
        result = load_result(path)
        first = next((other for other, each in launches.items() if merging.of_one_launch(each[0], result)), at)
        launches.setdefault(first, []).extend([result, *merging.neighbours(result, Path(path)).values()])
    return [Named(names[at], merging.merge(each) if each[1:] else each[0]) for at, each in launches.items()]


def execute(parsed: argparse.Namespace) -> int:
    output, floor = parsed.output, parsed.fail_below
    if floor is not None and (len(parsed.results) < 2 or not floor > 0):
        raise UsageError("--fail-below needs a ratio above 0 and two results: the baseline, then the new one.")
    if parsed.significant and floor is None:
        raise UsageError("--significant goes with --fail-below. For any significant drop, add --fail-below 1.")
    short = [os.path.basename(path) for path in parsed.results]
    names = short if len(set(short)) == len(short) else parsed.results
    results = _loaded(names, parsed.results)
    if output and output.exists() and any(output.samefile(path) for path in parsed.results):
        raise UsageError(f"{output} is one of the results. Give -o another file.")
    by_suffix = output.suffix[1:].lower() if output else ""
    if not parsed.format and by_suffix not in (*_FORMATS, "", "txt"):
        raise UsageError(f"There is no '{by_suffix}' format. Give --format {{{','.join(_FORMATS)}}}.")
    text = _render(
        results, parsed.format or (by_suffix if by_suffix in _FORMATS else "table"), parsed.wide, bool(output)
    )
    try:
        if output:
            output.parent.mkdir(parents=True, exist_ok=True)
            write_atomically(output, text.encode())
    except OSError as error:
        raise UsageError(f"Cannot write {output}: {error.strerror}. Give -o another file.") from None
    sys.stdout.write("" if output else text)
    failures = regressions(results, floor, parsed.significant) if floor else []
    for failure in failures:
        complain(failure)
    return int(bool(failures))

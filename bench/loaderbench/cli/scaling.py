"""``--ranks`` with several values: a launch for each, all adding to one result."""

import argparse
from pathlib import Path

from loaderbench.harness.measure.launch import run_ranks
from loaderbench.harness.runner.console import Console
from loaderbench.reports.report import document
from loaderbench.reports.terminal import render
from loaderbench.results.storage import load_result, save_result

PART = "LOADERBENCH_PART"  # set in such a launch: "new" if it starts the result, "more" if it adds to it


def scale(parsed: argparse.Namespace, counts: list[int], output: Path) -> int:
    status, saved = 0, False
    for count in sorted(counts):  # the largest last, so that the result describes all its ranks
        part = "more" if saved or parsed.resume else "new"
        before = output.stat().st_mtime_ns if output.exists() else None
        ended = run_ranks(count, [*parsed.arguments, "-o", str(output)], {PART: part})
        saved |= output.exists() and output.stat().st_mtime_ns != before
        status = max(status, ended)
        if ended > 1:
            break
    if saved and output.is_file():
        result = load_result(output)
        result.complete &= status <= 1
        save_result(result, output)
        print("\n" + render(document(result, parsed.wide)), end="", flush=True)
        Console().remark(f"Saved {output}")
    return status

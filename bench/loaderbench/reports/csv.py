"""Results as CSV: a line for each case, with unrounded numbers in seconds and bytes."""

import csv
import io
from typing import Any

import msgspec

from loaderbench.errors import printable
from loaderbench.reports.compare import Named, pairs
from loaderbench.reports.tables import baseline_of, ratio, rows_of
from loaderbench.results.stats import Estimate

_NOT_ONE_NUMBER = ("samples_per_s_ci95", "decoded", "ranks")


def _cell(value: Any) -> Any:
    """Return a value as a cell. Text that starts like a formula is quoted, since a spreadsheet would run it."""
    if isinstance(value, tuple):
        value = " ".join(value)
    if not isinstance(value, str):
        return value
    return f"'{printable(value)}" if value.lstrip().startswith(("=", "+", "-", "@")) else printable(value)


def _estimate(name: str, estimate: Estimate | None) -> dict[str, float | None]:
    low, high = (estimate and estimate.interval) or (None, None)
    return {name: estimate.value if estimate else None, f"{name}_low": low, f"{name}_high": high}


def _lines(named: Named, baseline: Named | None) -> list[dict[str, Any]]:
    if study := named.result.memory:
        return [
            {"result": named.name, "index": index.name, "rank": rank, "epoch_share": sample.share}
            | {"process": f"worker {number - 1}" if number else "main", "pss_bytes": each.pss, "uss_bytes": each.uss}
            for index in study.indexes
            for rank, samples in enumerate(index.ranks)
            for sample in samples
            for number, each in enumerate([sample.main, *sample.workers])
        ]
    if found := named.result.capacity:
        answer = {"result": named.name, "limit": found.limit, "gpus_fed": found.gpus_fed, "ending": found.ending}
        answer |= {f"need_{name}": value for name, value in msgspec.structs.asdict(found.need).items()}
        return [answer | msgspec.structs.asdict(load) for load in found.curve]
    if named.result.command == "watch" and (watch := named.result.watch):
        return [
            {"result": named.name, "loader": loader.name, "role": loader.role}
            | {
                name: value
                for name, value in msgspec.structs.asdict(rank).items()
                if isinstance(value, int | float | None)
            }
            for loader in watch.loaders
            for rank in loader.ranks
        ]
    rows = rows_of(named.result)
    against = {id(pair.after): pair.ratio for pair in pairs(baseline, named)} if baseline else {}
    lines = []
    for row in rows:
        case, summary = row.case, row.case.summary
        figures = msgspec.structs.asdict(summary) if summary else {}
        storage = msgspec.structs.asdict(case.storage) if case.storage else {}
        lines.append(
            {"result": named.name, "case": row.label, "stage": case.stage, "status": case.status, "error": case.error}
            | _estimate(
                "samples_per_s", Estimate(summary.samples_per_s, summary.samples_per_s_ci95) if summary else None
            )
            | _estimate("vs_first", ratio(row, baseline_of(row, rows)) if summary else None)
            | (_estimate("vs_baseline", against.get(id(case))) if baseline else {})
            | {name: value for name, value in figures.items() if name not in _NOT_ONE_NUMBER}
            | {f"storage_{name}": value for name, value in storage.items()}
            | msgspec.structs.asdict(case.config)
        )
    return lines


def render(results: list[Named]) -> str:
    lines = [line for named in results for line in _lines(named, results[0] if len(results) > 1 else None)]
    text = io.StringIO()
    names = dict.fromkeys(name for line in sorted(lines, key=len, reverse=True) for name in line)
    writer = csv.DictWriter(text, list(names), lineterminator="\n")
    writer.writeheader()
    writer.writerows({name: _cell(value) for name, value in line.items()} for line in lines)
    return text.getvalue()

"""What to plot for a result, as plain numbers."""

from collections import defaultdict

from loaderbench.harness.case import Case, changed
from loaderbench.reports.document import BarChart, Block, LineChart, Point
from loaderbench.reports.labels import labels
from loaderbench.reports.tables import CaseRow


def _point(x: float, row: CaseRow) -> Point:
    summary = row.case.summary
    return Point(x, summary.samples_per_s, summary.samples_per_s_ci95) if summary else Point(x, 0)


def against_workers(rows: list[CaseRow]) -> list[Block]:
    groups = defaultdict(list)
    for row in filter(lambda row: row.case.summary, rows):
        groups[changed(row.case.config, num_workers=0)].append(_point(row.case.config.num_workers or 0, row))
    if all(len({point.x for point in points}) < 2 for points in groups.values()):
        return []
    series = dict(
        zip(labels(list(groups)), (sorted(points, key=lambda p: p.x) for points in groups.values()), strict=True)
    )
    return [LineChart("Throughput against workers", "workers a rank", "samples/s", series)]


def _waits(row: CaseRow) -> LineChart:
    series = {
        f"rank {run.rank}": [Point(time, wait * 1e3) for time, wait in run.wait_timeline]
        for run in row.case.timed[-1].ranks
        if run.wait_timeline
    }
    return LineChart(f"Batch waits: {row.label}", "seconds into the last epoch", "longest wait, ms", series, small=True)


def waits(rows: list[CaseRow]) -> list[Block]:
    return [chart for row in rows if row.case.summary and (chart := _waits(row)).series]


def _but_for_the_cache(row: CaseRow) -> Case:
    """Return what a warm row and its cold one have in common. Each may have been given its own engine and workers."""
    config = changed(row.case.config, cache="auto")
    config = changed(config, num_workers=None) if row.case.worker_probes else config
    return changed(config, engine="torch") if row.case.engine_probes else config


def throughput_bars(rows: list[CaseRow]) -> list[Block]:
    """Chart the rows' rates, the fastest first, with each cold row beside its warm one."""
    groups = defaultdict(list)
    for row in filter(lambda row: row.case.summary, rows):
        groups[_but_for_the_cache(row)].append(row)
    ordered = [
        row
        for group in sorted(groups.values(), key=lambda group: -max(_point(0, row).y for row in group))
        for row in sorted(group, key=lambda row: row.case.cache == "cold")
    ]
    bars, cold = (
        [(row.label, _point(0, row)) for row in ordered],
        [row.label for row in ordered if row.case.cache == "cold"],
    )
    return [BarChart("Throughput with 95% intervals", "samples/s", bars, cold)] if bars else []

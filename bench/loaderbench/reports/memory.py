"""The report of ``memory``."""

from statistics import fmean

from loaderbench.reports import units
from loaderbench.reports.document import Block, LineChart, Notes, Point, ReportTable, Verdict
from loaderbench.results.schema import MemoryStudy

_TELLING_BYTES = 2**20


def _processes(study: MemoryStudy) -> ReportTable:
    rows = []
    for index in study.indexes:
        for rank, (start, *_, end) in enumerate(index.ranks):
            names = ["main", *(f"worker {number}" for number in range(len(start.workers)))]
            for name, first, last in zip(names, [start.main, *start.workers], [end.main, *end.workers], strict=True):
                sizes = (first.pss, last.pss, first.uss, last.uss, last.uss - first.uss)
                process = f"rank {rank} {name}" if len(index.ranks) > 1 else name
                rows.append([index.name, process, *(f"{size / 1e6:,.1f}" for size in sizes)])
    headers = ["index", "process", "PSS\nstart", "PSS\nend", "USS\nstart", "USS\nend", "USS\ngrowth"]
    return ReportTable(
        f"Memory over one shuffled epoch of {study.samples:,} samples, MB ({study.start_method})", headers, rows
    )


def _curve(study: MemoryStudy, measure: str) -> LineChart:
    series = {}
    for index in study.indexes:
        samples = index.ranks[0]
        series[f"{index.name}, main"] = [Point(100 * s.share, getattr(s.main, measure) / 1e6) for s in samples]
        series[f"{index.name}, a worker"] = [
            Point(100 * s.share, fmean(getattr(worker, measure) for worker in s.workers) / 1e6) for s in samples
        ]
    return LineChart(f"{measure.upper()} over the epoch", "% of the epoch", "MB", series)


def _verdict(study: MemoryStudy) -> Verdict:
    columnar, dicts = study.indexes
    size = f"{units.counted(study.projected_ranks, 'rank')} of {units.counted(study.projected_workers, 'worker')}"
    growth = (
        f"Over the epoch a worker grows by up to {units.size(max(columnar.worker_growth_bytes, 0))} with the columnar "
        f"index, and {units.size(max(dicts.worker_growth_bytes, 0))} with a list of dicts."
    )
    projection = (
        f"Projection for {size}, Python and torch included: {units.size(columnar.projected_bytes)} columnar, "
        f"{units.size(dicts.projected_bytes)} with a list of dicts after one epoch. With persistent workers the list "
        f"goes on to {units.size(dicts.projected_persistent_bytes)} or more."
    )
    step = "Next, if your own dataset keeps its samples in a list, put them in a loaderbench.DictArray instead."
    if dicts.worker_growth_bytes < max(columnar.worker_growth_bytes, _TELLING_BYTES):
        step = "That is too little to tell them apart. Next, try --samples 1000000 in place of the dataset."
    return Verdict([growth, projection, step])


def memory(study: MemoryStudy) -> list[Block]:
    return [
        _processes(study),
        _curve(study, "uss"),
        _curve(study, "pss"),
        Notes(
            [
                "USS is memory that a process has to itself; PSS adds its share of the rest. No file is opened.",
                "The projection allows for each of many workers reading, and so copying, less of the index.",
            ]
        ),
        _verdict(study),
    ]

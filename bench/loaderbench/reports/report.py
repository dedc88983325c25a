"""A result as a document."""

from loaderbench.errors import some
from loaderbench.harness.case import Case
from loaderbench.reports import charts, tables, units
from loaderbench.reports.compare import Named, comparison
from loaderbench.reports.diagnosis import diagnosis
from loaderbench.reports.document import Block, Heading, Notes
from loaderbench.reports.memory import memory
from loaderbench.reports.notes import notes, verdicts
from loaderbench.reports.tuning import tuning
from loaderbench.results.schema import DatasetInfo, Machine, Result


def describe_dataset(dataset: DatasetInfo) -> list[str]:
    lines = [
        f"{dataset.data}: {units.counted(dataset.samples, 'sample')}, about {units.size(dataset.estimated_bytes)} "
        f"on {dataset.file_system}, indexed in {units.duration(dataset.index_seconds)}"
    ]
    for name, found in dataset.annotations.items():
        skipped = some([f"{count:,} {what}" for what, count in found.skipped.items()], 5) or "none"
        folders = some([folder + "/" for folder in found.folders], 8) or f"a {dataset.backend} store"
        lines.append(f"  {name}: {units.counted(found.files, found.kind + ' file')} in {folders}; skipped {skipped}")
    return lines


def describe_setup(machines: list[Machine], configs: list[Case], command: str) -> str:
    hosts = {machine.host for machine in machines}
    devices = some(list(dict.fromkeys(machine.device for machine in machines)))

    def listed(values: list[int]) -> str:
        return "/".join(map(str, dict.fromkeys(values)))

    by_engine = {c.engine: listed([d.num_workers or 0 for d in configs if d.engine == c.engine]) for c in configs}
    differ = len(set(by_engine.values())) > 1
    workers = ", ".join(dict.fromkeys(f"{counts} ({name})" if differ else counts for name, counts in by_engine.items()))
    line = (
        f"{units.counted(len(machines), 'rank')} on {units.counted(len(hosts), 'host')}, device {devices}; "
        f"batch size {listed([c.batch_size for c in configs])} a rank, "
        f"{listed([c.batch_size * (c.ranks or 1) for c in configs])} in total"
    )
    return line if command == "tune" else f"{line}; workers a rank: {workers}"


def _sweep(result: Result, wide: bool) -> list[Block]:
    rows = tables.rows_of(result)
    blocks: list[Block] = [tables.throughput(rows), *charts.throughput_bars(rows), *charts.against_workers(rows)]
    if len(result.datasets) > 1 or any(row.case.config.backend != "files" for row in rows):
        blocks.append(tables.storage(rows))
    if len({row.case.config.ranks for row in rows}) > 1:
        blocks.append(tables.scaling(rows))
    if len({machine.host for machine in result.environment.ranks}) > 1:
        blocks.append(tables.hosts(rows, result))
    if wide and any(row.case.summary for row in rows):
        blocks += [tables.ranks(rows, result), tables.decoding(rows)]
    return [*blocks, Notes(notes(rows, result)), *verdicts(rows), *charts.waits(rows)]


def document(result: Result, wide: bool = False) -> list[Block]:
    if result.memory:
        return memory(result.memory)
    if result.command not in ("tune", "diagnose"):
        return _sweep(result, wide)
    blocks = tuning(result) if result.command == "tune" else diagnosis(result)
    if wide:
        blocks.insert(
            0, tables.ranks(tables.rows_of(result, "confirm" if result.command == "tune" else "given"), result)
        )
    return blocks


def _context(result: Result) -> Notes:
    environment = result.environment
    lines = [line.strip() for dataset in result.datasets for line in describe_dataset(dataset)]
    if result.cases:
        lines.append(describe_setup(environment.ranks, [case.config for case in result.cases], result.command))
    lines.append(f"{result.created}, {environment.cpu_model}, torch {environment.versions.get('torch')}")
    lines += result.warnings
    if not result.complete:
        lines.append("The run did not finish.")
    return Notes(lines)


def full_document(results: list[Named], wide: bool) -> list[Block]:
    """Each result with what it ran on, then the comparison."""
    blocks: list[Block] = []
    for name, result in results:
        blocks += [Heading(name), _context(result), *document(result, wide)]
    if len(results) > 1 and results[0].result.cases:
        blocks += [Heading("Comparison"), *comparison(results)]
    return blocks

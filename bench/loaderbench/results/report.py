"""A result as a document."""

from loaderbench.errors import some
from loaderbench.results import tables, units
from loaderbench.results.document import Block, Notes
from loaderbench.results.notes import notes, verdict
from loaderbench.results.schema import DatasetInfo, Result


def describe_dataset(dataset: DatasetInfo) -> list[str]:
    lines = [
        f"{dataset.data}: {units.counted(dataset.samples, 'sample')}, about {units.size(dataset.estimated_bytes)} "
        f"on {dataset.file_system}, indexed in {units.duration(dataset.index_seconds)}"
    ]
    for name, found in dataset.annotations.items():
        skipped = some([f"{count:,} {what}" for what, count in found.skipped.items()], 5) or "none"
        folders = some([folder + "/" for folder in found.folders], 8)
        lines.append(f"  {name}: {units.counted(found.files, found.kind + ' file')} in {folders}; skipped {skipped}")
    return lines


def describe_setup(result: Result) -> str:
    environment = result.environment
    hosts = {machine.host for machine in environment.ranks}
    devices = some(list(dict.fromkeys(machine.device for machine in environment.ranks)))
    configs = [case.config for case in result.cases]

    def listed(values: list[int]) -> str:
        return "/".join(map(str, dict.fromkeys(values)))

    return (
        f"{units.counted(environment.world_size, 'rank')} on {units.counted(len(hosts), 'host')}, device {devices}; "
        f"batch size {listed([c.batch_size for c in configs])} a rank, "
        f"{listed([c.batch_size * (c.ranks or 1) for c in configs])} in total; "
        f"workers a rank: {listed([c.num_workers or 0 for c in configs])}"
    )


def document(result: Result, wide: bool = False) -> list[Block]:
    rows = tables.rows_of(result)
    blocks: list[Block] = [tables.throughput(rows)]
    if wide and any(row.case.summary for row in rows):
        blocks += [tables.ranks(rows, result), tables.decoding(rows)]
    blocks.append(Notes(notes(rows, result)))
    if sentence := verdict(rows):
        blocks.append(sentence)
    return blocks

"""Repack a whole dataset for training. GenericDataset and run open the result directly.

  loaderbench convert /data -a wavs speech_tokens --backend memmap --to /nvme/packed

With --sample-rate, audio is stored resampled."""

import argparse
import shlex

from loaderbench.cli import complain, options
from loaderbench.cli.workload import settings_of
from loaderbench.errors import DataError, UsageError, WriteError
from loaderbench.harness.measure.launch import launched_ranks
from loaderbench.harness.runner.sweep import single
from loaderbench.io import remote
from loaderbench.stores import BACKENDS, implementation

USAGE = "DATA -a NAME [NAME ...] --backend NAME --to DIR [options]"
_TAKEN = (
    "data",
    "annotations",
    "index",
    "missing",
    "on_error",
    "sample_rate",
    "channels",
    "encoding",
    "max_sample_bytes",
    "shard_bytes",
)
_STORES = [name for name in BACKENDS if name != "files"]


def declare(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--backend", metavar="NAME", default=argparse.SUPPRESS, help=", ".join(_STORES))
    parser.add_argument("--to", required=True, metavar="DIR", help="a new or empty folder, or a URL")
    parser.add_argument("--verify", action="store_true", help="read every sample back and compare it with its source")
    parser.add_argument("--jobs", type=int, metavar="N", help="threads that read and decode (default: the CPUs)")
    options.declare(parser, without=[name for name in options.OPTIONS if name not in _TAKEN], sweeps=False)


def execute(parsed: argparse.Namespace) -> int:
    case = single(settings_of(parsed), "convert")
    if case.backend == "files":
        raise UsageError(f"Choose what to convert to: --backend {{{','.join(_STORES)}}}")
    if parsed.jobs is not None and parsed.jobs < 1:
        raise UsageError("--jobs must be 1 or more.")
    if launched_ranks() > 1:
        raise UsageError("convert is one process with --jobs threads. Start it without a launcher.")
    implementation(case.backend)

    from loaderbench.harness.runner.console import Console
    from loaderbench.harness.runner.repack import convert_all, open_source
    from loaderbench.reports import units
    from loaderbench.stores.catalog import repair_warnings

    console = Console()
    source = open_source(case, console)
    try:
        manifest = convert_all(source, case, remote.absolute(parsed.to), parsed.jobs, parsed.verify, console)
    except (DataError, WriteError) as error:
        complain(error)
        return 1
    for warning in repair_warnings(manifest):
        console.remark(f"Warning: {warning}")
    if manifest.unreadable:
        skipped = units.counted(len(manifest.unreadable), "unreadable file")
        console.remark(f"Warning: left out {skipped}, listed in metadata.json. {manifest.unreadable[0]}")
    console.say(
        f"{parsed.to}: {units.counted(manifest.samples, 'sample')} as {case.backend}, {units.size(manifest.bytes)} in "
        f"{units.counted(manifest.file_count, 'file')}, converted in {units.duration(manifest.seconds)}"
        + (", verified" if parsed.verify else "")
    )
    console.say(
        f"Next, train from it with GenericDataset({parsed.to!r}), or measure it: loaderbench {shlex.quote(parsed.to)}"
    )
    return 0

"""Show how workers' memory grows over an epoch, with a list of dicts and with the columnar index.

loaderbench memory /data -a wavs speech_tokens
loaderbench memory --samples 2000000 --project-ranks 8 --project-workers 12"""

import argparse
from typing import TYPE_CHECKING

from loaderbench.cli import options, study
from loaderbench.cli.workload import settings_of
from loaderbench.errors import UsageError
from loaderbench.harness.runner.sweep import single

if TYPE_CHECKING:
    from loaderbench.harness.runner.session import Session

USAGE = "(DATA [-a NAME ...] | --samples N) [options]"
_TAKEN = (
    "data",
    "annotations",
    "index",
    "missing",
    "num_workers",
    "start_method",
    "seed",
    "ranks",
    "device",
    "timeout",
)
_USUAL = {"num_workers": 4}


def declare(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--samples", type=int, metavar="N", help="use this many synthetic paths in place of a dataset")
    add("--project-ranks", type=int, default=8, metavar="N", help="project to this many ranks (default: 8)")
    add("--project-workers", type=int, default=8, metavar="N", help="and this many workers a rank (default: 8)")
    options.declare(parser, without=set(options.OPTIONS) - set(_TAKEN), sweeps=False, defaults=_USUAL)
    study.declare(parser)


def execute(parsed: argparse.Namespace) -> int:
    settings = {"num_workers": [_USUAL["num_workers"]]} | settings_of(parsed)
    if ("data" in settings) == (parsed.samples is not None):
        raise UsageError("Give either a dataset with its annotations, or --samples N.")
    case = single({"data": [""]} | settings, "memory")
    if min(parsed.project_ranks, parsed.project_workers, case.num_workers or 0) < 1 or (
        parsed.samples is not None and parsed.samples < 1
    ):
        raise UsageError("--samples, --num-workers, --project-ranks and --project-workers must be 1 or more.")

    def work(session: "Session", _: object) -> None:
        from loaderbench.harness.studies.memory import study_memory

        study_memory(session, case, parsed.samples, parsed.project_ranks, parsed.project_workers)

    return study.conduct(parsed, [case], work)

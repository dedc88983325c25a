"""Find the cheapest num_workers and prefetch_factor that are fast enough, and the limits that they need.

loaderbench tune /data -a wavs speech_tokens --step-time 0.15"""

import argparse
from pathlib import Path
from typing import TYPE_CHECKING

from loaderbench.cli import options, study
from loaderbench.cli.workload import settings_of, write_workload
from loaderbench.errors import UsageError
from loaderbench.harness.runner.sweep import single

if TYPE_CHECKING:
    from loaderbench.harness.runner.session import Session

USAGE = "DATA [-a NAME ...] [options]"
_LONGEST_BUDGET = 1e6  # seconds; the bound keeps out infinity


def declare(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--budget", type=float, default=60, metavar="SECONDS", help="the time to take after indexing (default: 60)")
    add("--utilization", type=float, default=0.9, metavar="SHARE", help="the aim, with --step-time (default: 0.9)")
    add("--max-workers", type=int, metavar="N", help="the most to try (default: 64, or twice the CPUs if that is more)")
    add("--workload", type=Path, metavar="FILE", help="where the setting is saved (default: beside the result)")
    options.declare(parser, without=("num_workers", "prefetch_factor"), sweeps=False)
    study.declare(parser)


def execute(parsed: argparse.Namespace) -> int:
    settings = {k: v for k, v in settings_of(parsed).items() if k not in ("num_workers", "prefetch_factor")}
    case = single(settings, "tune")
    if not 0 < parsed.budget < _LONGEST_BUDGET or not 0 < parsed.utilization <= 1 or (parsed.max_workers or 0) < 0:
        raise UsageError(
            "Give --budget in seconds, --utilization as a share such as 0.9, and --max-workers of 0 or more."
        )

    def work(session: "Session", _: object) -> None:
        from loaderbench.harness.studies.tune import tune

        tune(session, case, parsed.budget, parsed.utilization, parsed.max_workers)
        if (advice := session.result.recommendation) and session.output:
            path = parsed.workload or session.output.with_suffix(".tuned.yaml")
            tuned = settings | {"num_workers": advice.num_workers, "prefetch_factor": advice.prefetch_factor}
            tuned["decoder"] = case.decoder
            if session.ranks.device.type == "cuda":
                tuned["pin_memory"] = advice.pin_memory
            session.ranks.first("saving the workload", lambda: write_workload(path, tuned))
            advice.workload = str(path)

    return study.conduct(parsed, [case], work)

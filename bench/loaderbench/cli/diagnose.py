"""Say why loading is slow, and measure what each remedy would gain.

loaderbench diagnose /data -a wavs speech_tokens --num-workers 4 --step-time 0.15
loaderbench diagnose --loader mine.py:build"""

import argparse
from typing import TYPE_CHECKING

from loaderbench.cli import options, study
from loaderbench.cli.workload import settings_of
from loaderbench.errors import UsageError
from loaderbench.harness.runner.sweep import single

if TYPE_CHECKING:
    from loaderbench.harness.runner.session import Session

USAGE = "(DATA [-a NAME ...] | --loader MOD:FUNC) [options]"
_BUDGET = 45.0
_EPOCHS_IN_BUDGET = 75  # diagnose measures about eleven cases four times, and each takes time to start
_EPOCHS_OF_A_LOADER = 6  # diagnose --loader has half as many cases
_SHORTEST_EPOCH, _LONGEST_EPOCH = 0.2, 2.0


def _defaults(budget: float) -> dict[str, float]:
    seconds = min(max(budget / _EPOCHS_IN_BUDGET, _SHORTEST_EPOCH), _LONGEST_EPOCH)
    return {"epochs": 3, "max_seconds": round(seconds, 2)}


def declare(parser: argparse.ArgumentParser) -> None:
    text = f"the time to take after indexing (default: {_BUDGET:g})"
    parser.add_argument("--budget", type=float, default=_BUDGET, metavar="SECONDS", help=text)
    options.declare(parser, without=("engine",), sweeps=False, defaults=_defaults(_BUDGET))
    study.declare(parser)


def execute(parsed: argparse.Namespace) -> int:
    if not parsed.budget > 0:
        raise UsageError("Give --budget in seconds, such as 45.")
    settings = settings_of(parsed)
    more = {"epochs": _EPOCHS_OF_A_LOADER} if "loader" in settings else {}
    case = single(_defaults(parsed.budget) | more | settings, "diagnose")
    if case.engine not in ("torch", "loader"):
        raise UsageError("diagnose chooses its own engines. Remove engine from the workload.")

    def work(session: "Session", _: object) -> None:
        from loaderbench.harness.studies.diagnose import diagnose
        from loaderbench.harness.studies.diagnose_loader import diagnose_loader

        (diagnose_loader if case.is_users_loader else diagnose)(session, case, parsed.budget)

    return study.conduct(parsed, [case], work)

"""Say why loading is slow, and measure what each remedy would gain.

loaderbench diagnose /data -a wavs speech_tokens --num-workers 4 --step-time 0.15"""

import argparse
from typing import TYPE_CHECKING

from loaderbench.cli import options, study
from loaderbench.cli.workload import settings_of
from loaderbench.errors import UsageError
from loaderbench.harness.runner.sweep import single

if TYPE_CHECKING:
    from loaderbench.harness.runner.session import Session

USAGE = "DATA [-a NAME ...] [options]"
_SHORTER = {"epochs": 3, "max_seconds": 1.0}  # it measures about ten cases


def declare(parser: argparse.ArgumentParser) -> None:
    options.declare(parser, without=("loader", "engine"), sweeps=False, defaults=_SHORTER)
    study.declare(parser)


def execute(parsed: argparse.Namespace) -> int:
    case = single(_SHORTER | settings_of(parsed), "diagnose")
    if case.engine != "torch":
        raise UsageError("diagnose chooses its own engines. Remove loader and engine from the workload.")

    def work(session: "Session", _: object) -> None:
        from loaderbench.harness.studies.diagnose import diagnose

        diagnose(session, case)

    return study.conduct(parsed, [case], work)

"""Measure how fast a dataset of annotation folders can feed your GPUs.

  accelerate launch bench/run.py /data -a wavs speech_tokens

Several roots, or several values of an option, make a sweep."""

import argparse
from typing import Any

from loaderbench.cli import options, study
from loaderbench.cli.workload import settings_of
from loaderbench.harness.runner.sweep import expand

USAGE = "DATA [DATA ...] -a NAME [NAME ...] [options]"


def declare(parser: argparse.ArgumentParser) -> None:
    options.declare(parser)
    study.declare(parser)
    parser.add_argument("--resume", action="store_true", help="finish the interrupted run that -o names")


def execute(parsed: argparse.Namespace) -> int:
    return sweep(parsed, settings_of(parsed))


def sweep(parsed: argparse.Namespace, settings: dict[str, Any]) -> int:
    cases = expand(settings)

    def measure(session: Any, cases: Any) -> None:
        from loaderbench.harness.runner import runner

        runner.compare(session, cases)

    return study.conduct(parsed, cases, measure)

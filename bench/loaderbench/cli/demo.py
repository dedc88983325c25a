"""Make a synthetic corpus in the work folder, and benchmark it. Takes the options of run."""

import argparse

from filelock import FileLock
from platformdirs import user_cache_path

from loaderbench.cli import options, run, study, synth
from loaderbench.cli.workload import settings_of
from loaderbench.harness.runner.console import Console
from loaderbench.harness.synth import Recipe

USAGE = "[options]"


def declare(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--samples", type=int, default=1000, metavar="N", help="(default: %(default)s, 220 MB)")
    options.declare(parser, without=("data", "annotations"))
    study.declare(parser)


def execute(parsed: argparse.Namespace) -> int:
    settings = settings_of(parsed)
    recipe = Recipe(parsed.samples)
    folder = user_cache_path("loaderbench") / f"demo-{recipe.samples}"
    with FileLock(f"{folder}.lock"):  # under a launcher, one rank writes and the others find it done
        synth.write(folder, recipe, Console(not folder.exists()))
    return run.sweep(parsed, settings | {"data": [str(folder)], "annotations": tuple(recipe.annotations)})

"""Make a seeded, speech-like corpus of variable length."""

import argparse
import shlex
from pathlib import Path

from loaderbench.harness.runner.console import Console
from loaderbench.harness.synth import FORMATS, Recipe, synthesize

USAGE = "DIR [options]"
_USUAL = Recipe()


def declare(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("folder", type=Path, metavar="DIR", help="a new or empty folder")
    add("--samples", type=int, default=_USUAL.samples, metavar="N", help="(default: %(default)s)")
    add(
        "-a",
        "--annotations",
        nargs="+",
        action="extend",
        metavar="FOLDER:FORMAT",
        help=f"formats: {', '.join(FORMATS)} (default: wavs:wav speech_tokens:npy)",
    )
    add("--sample-rate", type=int, default=_USUAL.sample_rate, metavar="HZ", help="(default: %(default)s)")
    add(
        "--seconds",
        type=float,
        nargs=2,
        default=(_USUAL.min_seconds, _USUAL.max_seconds),
        metavar=("MIN", "MAX"),
        help="the range of lengths (default: 1 12)",
    )
    add("--seed", type=int, default=_USUAL.seed, metavar="N", help="(default: %(default)s)")


def write(folder: Path, recipe: Recipe, console: Console) -> None:
    with console.bar("Writing the corpus", recipe.samples, "samples") as bar:
        synthesize(folder, recipe, bar.update)


def execute(parsed: argparse.Namespace) -> int:
    pairs = [text.partition(":") for text in parsed.annotations or _USUAL.annotations]
    annotations = {name: kind.lstrip(".") or _USUAL.annotations.get(name, "") for name, _, kind in pairs}
    console = Console()
    shortest, longest = parsed.seconds
    write(
        parsed.folder, Recipe(parsed.samples, annotations, parsed.sample_rate, shortest, longest, parsed.seed), console
    )
    console.say(f"Wrote {parsed.samples:,} samples of {', '.join(annotations)} to {parsed.folder}")
    console.say(f"Next, measure it: {shlex.join(['loaderbench', str(parsed.folder), '-a', *annotations])}")
    return 0

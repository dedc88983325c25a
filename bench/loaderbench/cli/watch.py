"""Run a training script, unedited, and say why it waits for its batches.

  loaderbench watch train.py --config big.yaml
  accelerate launch -m loaderbench watch --steps 200 train.py

The report goes to stderr when the script ends. The result is saved as it grows."""

import argparse
import os
import signal
import sys
from pathlib import Path

from loaderbench.cli import complain
from loaderbench.cli.study import writable
from loaderbench.errors import UsageError
from loaderbench.harness.measure.launch import speaks_for_host
from loaderbench.harness.watch.settings import WatchSettings, default_output

USAGE = "[options] (SCRIPT | -m MODULE) [ARGS ...]"
_STEPS_BEFORE_REPLAY = 100


def declare(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--steps", type=int, metavar="N", help="stop the script after this many training batches")
    add("--replay", action="store_true", help="then feed it old batches, to measure the ceiling; spoils the training")
    add("-o", "--output", type=Path, metavar="FILE", help="the JSON result (default: results/watch-TIME-ID.json)")
    add("-m", dest="is_module", action="store_true", help="SCRIPT is a module, as for python -m")
    add("script", nargs=argparse.REMAINDER, metavar="SCRIPT", help="the script, and its own arguments")


def execute(parsed: argparse.Namespace) -> int:
    """Replace this process with the script's, so that the script's signals, output and exit status are its own."""
    words = parsed.script[1:] if parsed.script[:1] == ["--"] else parsed.script
    if not words:
        raise UsageError("Name the script to watch, as in: loaderbench watch train.py --config big.yaml")
    if not parsed.is_module and not os.path.exists(words[0]):
        way = "Leave out the launcher, or put it first: torchrun -m loaderbench watch train.py."
        is_launcher = words[0].startswith(("python", "torchrun", "accelerate"))
        raise UsageError(f"There is no script {words[0]}. {way if is_launcher else 'For a module, give -m.'}")
    if parsed.steps is not None and parsed.steps < 3:
        raise UsageError("--steps must be 3 or more, since the first batch is start-up.")
    steps = parsed.steps or (_STEPS_BEFORE_REPLAY if parsed.replay else None)
    if parsed.replay and speaks_for_host():
        complain(f"--replay changes the training after {steps} batches, and then stops the script.")
    settings = WatchSettings(os.path.abspath(writable(parsed.output or default_output())), steps, parsed.replay)
    for number in (signal.SIGPIPE, signal.SIGXFSZ):  # which Python ignores, and a new program would inherit so
        signal.signal(number, signal.SIG_DFL)
    os.execve(sys.executable, [sys.executable, *["-m"] * parsed.is_module, *words], settings.environment())

"""What every measuring command does around its study: start the ranks, run it, print and save."""

import argparse
import gc
import os
import secrets
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

from loaderbench.cli import complain, scaling
from loaderbench.errors import DataError, Skipped, UsageError, WriteError
from loaderbench.harness.case import Case
from loaderbench.harness.measure.launch import INTERRUPTED, RENDEZVOUS, launched_ranks, run_ranks
from loaderbench.io import remote
from loaderbench.results.storage import load_result

if TYPE_CHECKING:
    from loaderbench.harness.runner.session import Session
    from loaderbench.results.schema import Result

_THREAD_POOLS = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS")


def declare(parser: argparse.ArgumentParser) -> None:
    parser.set_defaults(resume=False)
    parser.add_argument(
        "-o", "--output", type=Path, metavar="FILE", help="the JSON result (default: results/run-TIME-ID.json)"
    )
    parser.add_argument("--wide", action="store_true", help="also show each rank, CPU use and memory")


def _output(given: Path | None, cases: list[Case]) -> Path:
    """The result's path, once it is known that it can be written."""
    path = given
    if path is None:
        in_dataset = any(Path.cwd().is_relative_to(os.path.realpath(case.data)) for case in cases if case.data)
        folder = Path(tempfile.mkdtemp(prefix="loaderbench-")) if in_dataset else Path("results")
        path = folder / f"run-{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(2)}.json"  # jobs start together
    return writable(path)


def writable(path: Path) -> Path:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        if path.is_dir():
            raise UsageError(f"{path} is a folder. Give -o a file name.")
        if path.is_file() or not path.exists():
            tempfile.TemporaryFile(dir=path.parent).close()
    except OSError as error:
        raise UsageError(f"Cannot write {path}: {error.strerror}. Choose another file with -o.") from None
    return path


def _show(session: "Session", wide: bool) -> None:
    from loaderbench.reports.report import document
    from loaderbench.reports.terminal import render

    if (
        session.ranks.rank == 0
        and scaling.PART not in os.environ
        and (session.result.complete or any(case.summary for case in session.result.cases))
    ):
        print("\n" + render(document(session.result, wide)), end="", flush=True)
        session.console.remark(f"Saved {session.output}")


def _status(result: "Result") -> int:
    statuses = {case.status for case in result.cases}
    answers = {"tune": result.recommendation, "diagnose": result.diagnosis, "capacity": result.capacity}
    answered = answers.get(result.command, statuses != {"skipped"})
    return int("failed" in statuses or not answered)


def conduct(parsed: argparse.Namespace, cases: list[Case], study: Callable[["Session", list[Case]], object]) -> int:
    """Run ``study`` on every rank, and return the exit status."""
    counts, part = list(dict.fromkeys(case.ranks or 1 for case in cases)), os.environ.get(scaling.PART)
    if parsed.resume and not (parsed.output and parsed.output.is_file()):
        raise UsageError("--resume needs -o with the result that the interrupted run saved, and that run's options.")
    if part:
        cases = [case for case in cases if case.ranks == launched_ranks()]
    elif len(counts) > 1 and launched_ranks() > 1:
        raise UsageError("Several values of --ranks need a launch each. Start loaderbench without a launcher.")
    elif len(counts) > 1:
        return scaling.scale(parsed, counts, _output(parsed.output, cases))
    elif counts[0] > 1 and launched_ranks() == 1 and RENDEZVOUS not in os.environ:
        return run_ranks(counts[0], parsed.arguments)
    os.environ[remote.PATIENCE] = str(cases[0].timeout)
    for name in _THREAD_POOLS:  # as torchrun does, so that one rank and many are measured alike
        os.environ.setdefault(name, os.environ.get(_THREAD_POOLS[0], "1"))

    gc.disable()  # collections take a fifth of the time that importing torch does
    from loaderbench.harness.measure.ranks import Failure, RankLost, join
    from loaderbench.harness.measure.watchdog import Stalled, abandon
    from loaderbench.harness.runner.resume import resume
    from loaderbench.harness.runner.session import Session

    gc.enable()
    session = None
    try:
        ranks = join(cases[0].device, cases[0].timeout)
        try:
            output = ranks.first("checking the output file", lambda: _output(parsed.output, cases))
            session = Session(ranks, output, parsed.command)
            if part == "more" or parsed.resume:
                resume(session, ranks.first("opening the result", lambda: load_result(output)))
            study(session, cases)
            session.result.complete = True
            session.save()
            status = _status(session.result)
            _show(session, parsed.wide)
        except (Failure, Skipped, WriteError, DataError, UsageError) as error:
            status = 1 if isinstance(error, WriteError | Skipped) or not getattr(error, "bad_input", True) else 2
            if session:
                _show(session, parsed.wide)
            if ranks.leads_host:
                complain(error)
        ranks.close()
        return status
    except (RankLost, Stalled, KeyboardInterrupt) as error:
        if session:
            _show(session, parsed.wide)
        if isinstance(error, KeyboardInterrupt) and launched_ranks() == 1:
            raise
        # An orderly exit would wait for a collective that can never finish.
        sys.stdout.flush()
        if isinstance(error, KeyboardInterrupt):
            abandon(f"Interrupted ({error})." if os.environ.get("LOCAL_RANK", "0") == "0" else "", INTERRUPTED)
        abandon(str(error), 1)

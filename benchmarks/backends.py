"""Backends, cold caches, false alarms and conversion: python benchmarks/backends.py [CHECK ...]"""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from statistics import median

from common import BOTH, SCRATCH, Figure, corpus, loaderbench, publish, run_checks, summary
from loaderbench import GenericDataset
from loaderbench.cli import main
from loaderbench.reports import markdown, tables, units
from loaderbench.reports.document import Verdict
from loaderbench.reports.verdict import verdict, verdicts
from loaderbench.results import stats
from loaderbench.stores import BACKENDS


def table() -> Iterator[Figure]:
    roots = {"the synthetic corpus": corpus("wav-npy")}
    if public := os.environ.get("LOADERBENCH_TEST_DATA"):
        roots["the spoken digits"] = Path(public, "digits")
    for name, root in roots.items():
        with tempfile.TemporaryDirectory(dir=SCRATCH) as work:
            flags: tuple[object, ...] = ("--backend", "all", "--cache", "warm", "cold", "--max-samples", 1200)
            flags += ("--engine", "torch", "--num-workers", 0)
            result = loaderbench(root, *BOTH, *flags, "--max-seconds", 0, "--epochs", 4, "--work-dir", work)
        worst = max(summary(case).resident_share or 0 for case in result.cases if case.cache == "cold")
        what = f"Most resident before a cold epoch, nine backends, {name}"
        yield Figure(what, "under 5%", f"{worst:.1%}", worst < 0.05)
        if root == corpus("wav-npy"):
            rows = tables.rows_of(result)
            publish(
                "backend-table",
                markdown.render(
                    [tables.throughput(rows), tables.storage(rows), Verdict(verdict(rows, result).parts[:2])]
                ),
            )


def _seconds_to_read(dataset: GenericDataset) -> float:
    began = time.perf_counter()
    for row in range(len(dataset)):
        dataset[row]
    return time.perf_counter() - began


def checksums() -> Iterator[Figure]:
    for backend in ("memmap", "lmdb"):
        with tempfile.TemporaryDirectory(dir=SCRATCH) as store:
            main(["convert", str(corpus("wav-npy")), *BOTH, "--backend", backend, "--to", store])
            plain, checked = (GenericDataset(store, BOTH[1:], check_samples=check) for check in (False, True))
            _warm_up, *turns = ((_seconds_to_read(plain), _seconds_to_read(checked)) for _ in range(8))
            cost = stats.mean([slow / fast for fast, slow in turns])
            each = median(slow - fast for fast, slow in turns) / len(plain)
            measured = f"{units.times(cost)}, or {units.duration(each)} more a sample"
        yield Figure(
            f"Time to read a sample from {backend} with `--check-samples`", "under 1 ms more", measured, each < 1e-3
        )


def false_alarms() -> Iterator[Figure]:
    copies = [corpus(f"copy-{name}", samples=300) for name in "ab"]
    sentences = [verdicts(tables.rows_of(loaderbench(*copies, *BOTH, "--num-workers", 0)))[0] for _ in range(20)]
    ties = sum("no detectable difference" in sentence for sentence in sentences)
    what = "Runs that find no detectable difference between two copies of a dataset"
    yield Figure(what, "18 of 20 runs", f"{ties} of 20", ties >= 18)


# The peak is read in the child: getrusage would start from the size of the process that forked it.
_REPORTING_PEAK = """
import sys
from loaderbench.cli import main
assert main(sys.argv[1:]) == 0
print(open("/proc/self/status").read().split("VmHWM:")[1].split()[0])
"""


def _convert(root: Path, backend: str) -> tuple[float, float]:
    """Seconds from start to exit, and peak memory."""
    with tempfile.TemporaryDirectory(dir=SCRATCH) as target:
        command = [
            sys.executable,
            "-c",
            _REPORTING_PEAK,
            "convert",
            str(root),
            *BOTH,
            "--backend",
            backend,
            "--to",
            target,
        ]
        began = time.perf_counter()
        output = subprocess.run(command, capture_output=True, check=True).stdout
        return time.perf_counter() - began, int(output.split()[-1])


def conversion() -> Iterator[Figure]:
    small, large = corpus("wav-npy-200", samples=200), corpus("wav-npy")
    for backend in list(BACKENDS)[1:]:
        (seconds, memory), (more_seconds, more_memory) = _convert(small, backend), _convert(large, backend)
        measured = f"{more_memory / memory:.2f}x, {more_seconds / seconds:.1f}x"
        met = more_memory <= 1.5 * memory and more_seconds <= 12 * seconds
        yield Figure(f"Converting 2,000 against 200 samples to {backend}: memory, time", "1.5x, 12x", measured, met)


if __name__ == "__main__":
    sys.exit(run_checks("backends", [table, checksums, false_alarms, conversion]))

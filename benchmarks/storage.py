"""Whether the figures hold on a file server and on a busy machine: python benchmarks/storage.py [CHECK ...]

LOADERBENCH_FILE_SERVER may name another script with the flags of tests/file_server.py.
"""

import contextlib
import importlib
import math
import os
import shlex
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from statistics import geometric_mean
from typing import Any

from common import BOTH, ROOT, SCRATCH, Figure, corpus, loaderbench, run_checks, summary, tiny_corpus
from loaderbench.reports import snippets, tables, units
from loaderbench.reports.verdict import verdicts
from loaderbench.results import stats
from loaderbench.results.schema import CaseResult, Result

sys.path.append(str(ROOT / "tests"))

_JOB = ("--gpus", 64, "--gpus-per-node", 8, "--batch-size", 32, "--step-time", 0.15)
_SAMPLES_A_GPU = 32 / 0.15
_CLIP_BYTES = 128_044
_TURNS = 3

# It stands in for the training step of a printed script. It times whole epochs after the first, with their starts, or
# where an epoch would take too long, whole rounds of batches after the first three.
_STOPWATCH = """
import time
class Stopwatch:
    def __init__(self):
        self.batches, self.samples, self.began = 0, 0, None
    def __call__(self, batch):
        for name in ("wavs", "speech_tokens"):
            if name in batch:
                batch[name].numpy().reshape(-1)[:: 4096 // batch[name].itemsize].copy()
        self.batches, self.samples = self.batches + 1, self.samples + len(batch["key"])
        if self.batches == {untimed}:
            self.samples, self.began = 0, time.perf_counter()
        elif self.began and self.batches % {period} == 0 and time.perf_counter() - self.began > {seconds}:
            print(self.samples / (time.perf_counter() - self.began))
            raise SystemExit
stopwatch = Stopwatch()
"""


@contextlib.contextmanager
def _file_server(**options: float) -> Iterator[Path]:
    server = importlib.import_module("file_server")
    script = os.environ.get("LOADERBENCH_FILE_SERVER", server.__file__)
    with tempfile.TemporaryDirectory() as folder, server.mounted(Path(folder), script, files=400_000, **options):
        yield Path(folder)


@contextlib.contextmanager
def _new_user() -> Iterator[dict[str, str]]:
    """Settings under which runs know each other's history, and no earlier one."""
    with tempfile.TemporaryDirectory(dir=SCRATCH) as folder:
        yield {"XDG_CACHE_HOME": folder}


def _script_rate(record: CaseResult, seconds: float, root: Path) -> float:
    """The rate of a row's printed script, in a process of its own. ``root`` is the dataset or store to read."""
    script = "\n".join(snippets.loader(record).lines).replace("range(2)", "range(10**6)")
    script = script.replace("...  # your training step", "stopwatch(batch)")
    script = script.replace(record.config.data, str(root)).replace("NEW_FOLDER", str(root))
    untimed = period = math.ceil((record.dataset_samples or 0) / record.config.batch_size)
    if record.cache == "cold":
        period = max(record.config.num_workers or 0, 1)
        untimed = 3 * period
    stopwatch = _STOPWATCH.format(untimed=untimed, period=period, seconds=seconds)
    return float(subprocess.check_output([sys.executable, "-W", "ignore", "-c", stopwatch + script]))


def first_reads() -> Iterator[Figure]:
    with _new_user() as user, _file_server(miss_ms=20) as root:
        runs = {name: loaderbench(root, "-a", "wavs", env=user) for name in ("first run", "second run")}
        runs["a sweep"] = loaderbench(
            root, "-a", "wavs", "--num-workers", 0, 2, "--engine", "torch", "direct", env=user
        )
    for name, result in runs.items():
        for label, record in tables.rows_of(result):
            with _file_server(miss_ms=20) as root:  # a new server has read nothing
                true = _script_rate(record, 10, root)
            rate = summary(record).samples_per_s
            what = f"File server, {name}, {label}: the row against a stopwatch on never-read samples"
            measured = f"{rate / true:.2f}x ({units.number(rate)} and {units.number(true)} samples/s)"
            yield Figure(what, "within 15%", measured, abs(rate / true - 1) <= 0.15)


def _judged(what: str, result: Result, limit: str, samples_per_s: float) -> Figure:
    assert result.capacity
    found, true = result.capacity, samples_per_s / _SAMPLES_A_GPU
    measured = f"names {found.limit}; {units.number(found.gpus_fed)} GPUs fed, and truly {units.number(true)}"
    is_right = found.limit == limit and abs(found.gpus_fed / true - 1) <= 0.15
    return Figure(f"capacity, {what}", f"{limit}, within 15%", measured, is_right)


def capacity() -> Iterator[Figure]:
    planted: list[tuple[str, dict[str, float], str, float]] = [
        ("400 opens/s", {"opens_per_s": 400}, "requests", 400),
        ("30 MB/s", {"mb_per_s": 30}, "bandwidth", 30e6 / _CLIP_BYTES),
        ("400 opens/s and 60 MB/s", {"opens_per_s": 400, "mb_per_s": 60}, "requests", 400),
        ("400 opens/s and 35 MB/s", {"opens_per_s": 400, "mb_per_s": 35}, "bandwidth", 35e6 / _CLIP_BYTES),
    ]
    for name, limits, limit, rate in planted:
        with _new_user() as user, _file_server(miss_ms=10, **limits) as root:
            yield _judged(
                f"a file server of {name}", loaderbench("capacity", root, "-a", "wavs", *_JOB, env=user), limit, rate
            )


def capacity_on_s3() -> Iterator[Figure]:
    store: Any = importlib.import_module("object_store")
    root = corpus("wav-npy-short-8000", samples=8000, min_seconds=1, max_seconds=2)
    size = sum(path.stat().st_size for path in root.glob("*/*")) / 8000
    planted = [
        ("300 requests/s", {"per_s": 300}, "requests", 150),
        ("8 MB/s", {"mb_per_s": 8}, "bandwidth", 8e6 / size),
    ]
    with tempfile.TemporaryDirectory(dir=SCRATCH) as folder, store.server(Path(folder)) as (port, filer):
        store.store_as_they_are(filer, root, "raw")
        os.sync()
        for name, limits, limit, rate in planted:
            with _new_user() as user, store.proxy(port, delay=0.01, **limits) as (throttled, _):
                result = loaderbench("capacity", "s3://bucket/raw", *BOTH, *_JOB, env=user | store.settings(throttled))
            yield _judged(f"S3 throttled to {name}", result, limit, rate)


def _against_scripts(name: str, root: Path, *flags: object) -> Iterator[Figure]:
    """The run and the scripts take turns, since the machine's speed drifts. Stores are made as the run advises."""
    ratios: dict[str, list[float]] = {}
    with tempfile.TemporaryDirectory(dir=SCRATCH) as folder:
        for _ in range(_TURNS):
            result = loaderbench(root, *BOTH, *flags, "--work-dir", f"{folder}/work")
            for label, record in tables.rows_of(result):
                data = Path(folder, record.config.backend) if snippets.is_repacked(record) else root
                if not data.exists():
                    words = shlex.split(snippets.convert(record).lines[0])[:-1]
                    subprocess.run([sys.executable, "-m", *words, data], check=True, capture_output=True)
                    os.sync()
                ratios.setdefault(label, []).append(summary(record).samples_per_s / _script_rate(record, 3, data))
    for label, each in ratios.items():
        is_close = abs(geometric_mean(each) - 1) <= 0.1
        yield Figure(
            f"{name}, {label}: the row against its script", "within 10%", units.times(stats.mean(each)), is_close
        )


def scripts() -> Iterator[Figure]:
    yield from _against_scripts("WAV and tokens", corpus("wav-npy-12000", samples=12_000))
    yield from _against_scripts("Clips of 30 ms", tiny_corpus(10_000))


def scripts_of_backends() -> Iterator[Figure]:
    """The corpus is several times the cache of shards, as a real one is."""
    flags = ("--backend", "memmap", "parquet", "pt-shards", "webdataset", "--engine", "torch", "direct")
    yield from _against_scripts("Stores", corpus("wav-npy-12000", samples=12_000), *flags)


def false_winners() -> Iterator[Figure]:
    """Two links to one folder are the same case under two names."""
    burn = "import random, time\nwhile True:\n end = time.time() + random.expovariate(2)\n"
    burn += " while time.time() < end: pass\n time.sleep(random.expovariate(2))"
    root = corpus("wav-npy-2000", samples=2000)
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        for _ in range(2 * (os.cpu_count() or 1)):
            stack.callback(stack.enter_context(subprocess.Popen([sys.executable, "-c", burn])).kill)
        links = [Path(folder, name) for name in "ab"]
        for link in links:
            link.symlink_to(root)
        flags = ("--engine", "direct", "--num-workers", 1, "--max-seconds", 0.3)
        found = [verdicts(tables.rows_of(loaderbench(*links, *BOTH, *flags)))[0] for _ in range(20)]
    winners = sum(" wins" in sentence for sentence in found)
    what = "Runs that name a winner between identical cases, on a machine that is busy in bursts"
    yield Figure(what, "at most 1 of 20", f"{winners} of {len(found)}", winners <= len(found) / 20)


if __name__ == "__main__":
    checks = [first_reads, capacity, capacity_on_s3, scripts, scripts_of_backends, false_winners]
    sys.exit(run_checks("storage", checks))

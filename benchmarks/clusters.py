"""Slow object storage, and an index of five million samples: python benchmarks/clusters.py [CHECK ...]"""

import importlib
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from common import BOTH, ROOT, SCRATCH, Figure, corpus, loaderbench, run_checks
from core import empty_files
from loaderbench.io import remote
from loaderbench.reports import units
from loaderbench.results import stats
from loaderbench.results.summary import rates

_INDEXING = """
import sys, time
from loaderbench.loading.opening import open_catalog
began = time.perf_counter()
catalog = open_catalog(sys.argv[2], ["wavs", "speech_tokens"], index=sys.argv[1])
assert len(catalog) == 5_000_000
print(time.perf_counter() - began, open("/proc/self/status").read().split("VmHWM:")[1].split()[0])
"""


def _direct_against_stock(what: str, prefix: str, settings: dict[str, str]) -> Figure:
    flags = ("--engine", "torch", "direct", "--decoder", "stock", "fast", "--num-workers", 4, "--max-seconds", 3)
    stock, _, _, direct = loaderbench(f"s3://bucket/{prefix}", *BOTH, *flags, env=settings).cases
    gain = stats.ratio(rates(direct), rates(stock), paired=True)
    return Figure(f"20 ms a request, direct against stock: {what}", "at least 5x", units.times(gain), gain.value >= 5)


def _cpu_seconds(get: Callable[[str], object]) -> float:
    paths = [f"bucket/raw/speech_tokens/{number:07d}.npy" for number in range(300)]
    get(paths[0])
    began = time.process_time()
    for path in paths:
        get(path)
    return (time.process_time() - began) / len(paths)


def objects() -> Iterator[Figure]:
    sys.path.append(str(ROOT / "tests"))
    store, root = importlib.import_module("object_store"), corpus("wav-npy-1200", samples=1200)
    with tempfile.TemporaryDirectory(dir=SCRATCH) as folder, store.server(Path(folder)) as (port, filer):

        def put(local: Path, prefix: str) -> str:
            files = {str(file): f"bucket/{prefix}/{file.relative_to(local)}" for file in local.glob("*/*")}
            store.client(port).put(list(files), list(files.values()), batch_size=8)
            return prefix

        store.store_as_they_are(filer, root, "raw")
        prefixes = {"the synthetic corpus": "raw", "the same, gzipped at rest by the server": put(root, "gzipped")}
        if public := os.environ.get("LOADERBENCH_TEST_DATA"):
            prefixes["the spoken digits"] = put(Path(public, "digits"), "digits")
        os.sync()
        with store.proxy(port, delay=0.02) as (slow, _):
            for what, prefix in prefixes.items():
                yield _direct_against_stock(what, prefix, store.settings(slow))
        os.environ.update(store.settings(port))
        ours, theirs = map(_cpu_seconds, (lambda path: remote.read(f"s3://{path}"), store.client(port).cat_file))
    measured = f"{units.duration(ours)} against {units.duration(theirs)}"
    yield Figure("The client's CPU time for a GET, against s3fs", "less", measured, ours < theirs)


def index() -> Iterator[Figure]:
    with tempfile.TemporaryDirectory(dir=SCRATCH) as folder:
        for name in BOTH[1:]:
            Path(folder, "data", name).mkdir(parents=True)
            for number in range(10):
                Path(folder, "data", name, f"part{number}").symlink_to(empty_files(500_000) / name)
        command = [sys.executable, "-c", _INDEXING, f"{folder}/index", f"{folder}/data"]
        (built, peak), (reopened, _) = (map(float, subprocess.check_output(command).split()) for _ in range(2))
    measured = f"{units.size(peak * 1024)}, in {built:.0f} s"
    yield Figure("Peak memory to index 5 million samples", "under 2 GB", measured, peak * 1024 < 2e9)
    yield Figure("Reopening that index", "under 1 s", units.duration(reopened), reopened < 1)


if __name__ == "__main__":
    sys.exit(run_checks("clusters", [objects, index]))

"""Slow object storage, and an index of five million samples: python benchmarks/clusters.py [CHECK ...]"""

import importlib
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from common import BOTH, ROOT, SCRATCH, Figure, corpus, loaderbench, run_checks
from core import empty_files
from loaderbench.results import stats, units
from loaderbench.results.summary import rates

_INDEXING = """
import sys, time
from pathlib import Path
from loaderbench.data.index_file import saved_index
began = time.perf_counter()
index = saved_index(Path(sys.argv[1]), sys.argv[2], ["wavs", "speech_tokens"], "drop")
assert len(index.source.keys) == 5_000_000
print(time.perf_counter() - began, open("/proc/self/status").read().split("VmHWM:")[1].split()[0])
"""


def objects() -> Iterator[Figure]:
    sys.path.append(str(ROOT / "tests"))
    store, root = importlib.import_module("object_store"), corpus("wav-npy-1200", samples=1200)
    with tempfile.TemporaryDirectory(dir=SCRATCH) as folder, store.server(Path(folder)) as port:
        files = sorted(root.glob("*/*"))
        store.client(port).put(list(map(str, files)), [f"bucket/d/{f.relative_to(root)}" for f in files], batch_size=8)
        with store.proxy(port, delay=0.02) as (slow, _):
            flags = ("--engine", "torch", "direct", "--decoder", "stock", "fast", "--num-workers", 4, "--epochs", 3)
            stock, _, _, direct = loaderbench(
                "s3://bucket/d", *BOTH, *flags, "--max-seconds", 1, env=store.settings(slow)
            ).cases
    gain = stats.ratio(rates(direct), rates(stock), paired=True)
    what = "Loose objects at 20 ms a request: direct against stock, 4 workers each"
    yield Figure(what, "at least 5x", units.times(gain), gain.value >= 5)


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

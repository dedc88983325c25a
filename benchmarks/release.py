"""A guard against slowing DirectLoader down, in a git checkout: python benchmarks/release.py [CHECK ...]

It races today's code against the commit RELEASE, each in a process of its own, warm and shuffled, with two workers and
batches of 8. It prints the ratios and sets the exit status, and saves and publishes nothing.
"""

import contextlib
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

from common import BOTH, ROOT, SCRATCH, Figure, corpus, exit_status, measure
from loaderbench.reports import units
from loaderbench.results import stats

RELEASE = "79ae527"
_STARTS = 12  # of both processes: one can be several percent faster than the next for as long as it lives

# It first loads ten epochs, since a worker needs about seven to have every shard in its cache.
# Then, for each line that it is sent, it loads whole epochs for half a second and answers with the rate.
_EPOCHS = """
import sys, time
from loaderbench import DirectLoader, GenericDataset
loader = DirectLoader(GenericDataset(sys.argv[1], sys.argv[2:]), 8, True, num_workers=2)
for _ in range(10):
    for batch in loader:
        pass
for _ in sys.stdin:
    began, samples = time.perf_counter(), 0
    while time.perf_counter() - began < 0.5:
        for batch in loader:
            samples += len(batch["key"])
            batch[sys.argv[2]].numpy().ravel()[::512].sum()
    print(samples / (time.perf_counter() - began), flush=True)
"""


@contextlib.contextmanager
def _both_versions() -> Iterator[list[dict[str, str]]]:
    """The environments that run today's code, and the release's."""
    with tempfile.TemporaryDirectory() as folder:
        archive = subprocess.check_output(["git", "archive", RELEASE, "bench"], cwd=ROOT)
        subprocess.run(["tar", "-x", "-C", folder], input=archive, check=True)
        yield [os.environ | {"PYTHONPATH": f"{root}/bench", "OMP_NUM_THREADS": "1"} for root in (ROOT, folder)]


@contextlib.contextmanager
def _loader(environment: dict[str, str], arguments: list[str]) -> Iterator[Callable[[], float]]:
    command = [sys.executable, "-c", _EPOCHS, *arguments]
    with subprocess.Popen(
        command, env=environment, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
    ) as process:

        def rate() -> float:
            assert process.stdin and process.stdout
            print(file=process.stdin, flush=True)
            return float(process.stdout.readline())

        rate()  # to warm up
        yield rate


def _against_release(what: str, root: Path, *annotations: str, floor: float = 0.95) -> Figure:
    ratios, arguments = [], [str(root), *annotations]
    with _both_versions() as (today, release):
        for _ in range(_STARTS):
            with _loader(today, arguments) as ours, _loader(release, arguments) as old:
                first, second, third, fourth = ours(), old(), old(), ours()
                ratios.append((first + fourth) / (second + third))
    ratio = stats.mean(ratios)
    what = f"DirectLoader against that of {RELEASE}: {what}"
    return Figure(what, f"at least {floor:g}x", units.times(ratio), ratio.value >= floor)


def files() -> Iterator[Figure]:
    yield _against_release("WAV + npy", corpus("wav-npy"), *BOTH[1:])


@contextlib.contextmanager
def _store(backend: str) -> Iterator[Path]:
    """Written by the release, so that both versions can read it."""
    with tempfile.TemporaryDirectory(dir=SCRATCH) as store, _both_versions() as (_, release):
        flags = ["--backend", backend, "--to", store, "--shard-bytes", str(8 * 2**20)]
        command = [sys.executable, "-m", "loaderbench", "convert", str(corpus("wav-npy")), *BOTH, *flags]
        subprocess.run(command, check=True, capture_output=True, env=release)
        yield Path(store)


def stores() -> Iterator[Figure]:
    for backend in ("memmap", "parquet", "webdataset"):
        with _store(backend) as store:
            yield _against_release(f"the same from {backend}", store, *BOTH[1:])


def tokens() -> Iterator[Figure]:
    with _store("memmap") as store:
        yield _against_release("tokens from memmap", store, "speech_tokens", floor=2)


if __name__ == "__main__":
    sys.exit(exit_status(measure([files, stores, tokens])))

"""The direct engine beside its peers and the machine's limits: python benchmarks/engines.py [CHECK ...]"""

import json
import os
import socket
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from importlib.util import find_spec
from pathlib import Path

import msgspec
import psutil

from common import BOTH, ROOT, SCRATCH, Figure, corpus, earlier, hardware, markdown, publish, run_checks, summary
from loaderbench import DirectLoader, GenericDataset, autocollate, load_result, peers
from loaderbench.harness.case import Case, changed
from loaderbench.harness.measure.usage import footprint
from loaderbench.reports import units
from loaderbench.results import stats
from loaderbench.results.schema import CaseResult
from loaderbench.results.summary import rates
from loaderbench.stores.verify import identical

_LIBRARIES = {"plain": "librosa", "huggingface": "datasets", "nodes": "torchdata"}
_READ_LOOSE_FILES = ("spdl", "lhotse", "nodes")
_STOCK = ("stock", "plain")
_NOT_LOADERS = ("copying", "plain reads")
_ROWS = ROOT / "results/engine-rows.json"

Rows = dict[tuple[str, str], CaseResult]  # by name and cache


def _check_tensors(case: Case, names: list[str]) -> None:
    dataset = GenericDataset(case.data, case.annotations, decoder="stock", sample_rate=case.sample_rate)
    rows = {key: row for row, key in enumerate(dataset.keys)}
    loaders = {name: getattr(peers, name)(changed(case, num_workers=0), 0, 1) for name in names}
    ours = GenericDataset(case.data, case.annotations, sample_rate=case.sample_rate)
    for name, loader in (loaders | {"direct": DirectLoader(ours, 8, True)}).items():
        for _, batch in zip(range(12), loader, strict=False):
            if not identical(batch, autocollate([dataset[rows[key]] for key in batch["key"]])):
                raise AssertionError(f"{name} delivers other tensors than the stock decoder")


def _contest(case: Case, names: list[str], ranks: int) -> Rows:
    with tempfile.TemporaryDirectory() as folder, socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        launcher = ["-m", "torch.distributed.run", f"--nproc-per-node={ranks}", "--master-addr=127.0.0.1"]
        launcher.append(f"--master-port={probe.getsockname()[1]}")
        probe.close()
        script = [
            str(ROOT / "benchmarks/contest.py"),
            f"{folder}/result.json",
            msgspec.json.encode(case).decode(),
            *names,
        ]
        environment = os.environ | {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo", "PYTHONWARNINGS": "ignore"}
        subprocess.run([sys.executable, *(launcher if ranks > 1 else []), *script], env=environment, check=True)
        cases = load_result(f"{folder}/result.json").cases
    return {(each.stage, each.config.cache): each for each in cases if each.stage != "search"}


def _table(columns: dict[str, dict[str, list[float]]]) -> str:
    names = dict.fromkeys(name for cells in columns.values() for name in cells)
    lines = [["loader", *columns]]
    for name in names:
        lines.append([name])
        for cells in columns.values():
            rate, low, high, workers = cells.get(name, [0, 0, 0, 0])
            fastest = max(cell[0] for other, cell in cells.items() if other not in _NOT_LOADERS)
            mark = "**" if rate == fastest else ""
            lines[-1].append(
                f"{mark}{units.number(rate)}{mark} ±{(high - low) / 2 / rate:.0%} ({workers})" if rate else ""
            )
    return markdown(lines)


def _measure(workload: str, data: Path, annotations: tuple[str, ...] = BOTH[1:], rate: int | None = None) -> Rows:
    """Publish the workload's table, and return its rows on one rank."""
    work = str(SCRATCH / "work")
    case = Case(data=str(data), annotations=annotations, sample_rate=rate, epochs=5, max_seconds=0.2, work_dir=work)
    names = [name for name in peers.NAMES if find_spec(_LIBRARIES.get(name, name))]
    names = [name for name in names if name != "lhotse" or "wavs" in annotations]
    _check_tensors(case, names)
    by_ranks = {ranks: _contest(case, names, ranks) for ranks in (1, 2)}
    columns: dict[str, dict[str, list[float]]] = {}
    for ranks, rows in by_ranks.items():
        for (name, cache), row in rows.items():
            found = summary(row)
            if name not in _NOT_LOADERS[:1] and found.cache_state != cache:
                print(f"{name} was {found.cache_state}, so it is left out of the {cache} column")
                continue
            cell = [found.samples_per_s, *(found.samples_per_s_ci95 or ()), row.config.num_workers or 0]
            columns.setdefault(f"{cache}, {units.counted(ranks, 'rank')}", {})[name] = [round(x) for x in cell]
    kept = earlier(_ROWS, "workloads") | {workload: columns}
    cell_names = ["samples/s", "low", "high", "workers"]
    _ROWS.write_text(json.dumps({"version": 1, "hardware": hardware(), "cell": cell_names, "workloads": kept}) + "\n")
    publish("engine-tables", "\n\n".join(f"### {name}\n\n{_table(table)}" for name, table in kept.items()))
    return by_ranks[1]


def _against(what: str, floor: float, ours: CaseResult, theirs: CaseResult) -> Figure:
    ratio = stats.ratio(rates(ours), rates(theirs), paired=ours.cache == theirs.cache)
    return Figure(what.format(theirs.stage), f"at least {floor:g}x", units.times(ratio), ratio.value >= floor)


def _fastest(rows: Rows, names: tuple[str, ...]) -> CaseResult:
    return max((rows[name, "warm"] for name in names if (name, "warm") in rows), key=lambda r: summary(r).samples_per_s)


def wav() -> Iterator[Figure]:
    rows = _measure("WAV + npy", corpus("wav-npy-1200", samples=1200))
    direct = rows["direct", "warm"]
    yield _against("WAV + npy, warm: direct against the best stock DataLoader ({})", 4, direct, _fastest(rows, _STOCK))
    yield _against(
        "The same against the fastest peer on those files ({})", 2, direct, _fastest(rows, _READ_LOOSE_FILES)
    )
    yield _against(
        "From memmap, against one core copying", 0.6, rows["direct from memmap", "warm"], rows["copying", "warm"]
    )
    lower = min(rows["plain reads", "cold"], direct, key=lambda row: summary(row).samples_per_s)
    yield _against(
        "Cold loose files, against the lower of plain reads and warm direct ({})", 0.7, rows["direct", "cold"], lower
    )


def flac() -> Iterator[Figure]:
    rows = _measure(
        "FLAC + pt", corpus("flac-pt-400", samples=400, annotations={"wavs": "flac", "speech_tokens": "pt"})
    )
    direct = rows["direct", "warm"]
    yield _against("FLAC + pt: direct on two cores against one", 1.6, direct, rows["direct on one core", "warm"])
    yield _against("The same against the fastest peer ({})", 1, direct, _fastest(rows, peers.NAMES))


def tokens() -> Iterator[Figure]:
    rows = _measure(
        "Tokens only, from .pt files",
        corpus("tokens-2000", samples=2000, annotations={"speech_tokens": "pt"}),
        ("speech_tokens",),
    )
    yield _against(
        "Tokens only, from .pt files: direct against stock ({})", 3, rows["direct", "warm"], _fastest(rows, _STOCK)
    )


def resampled() -> Iterator[Figure]:
    _measure("WAV resampled from 16 to 24 kHz", corpus("copy-a", samples=300), rate=24000)
    yield from ()


def digits() -> Iterator[Figure]:
    if public := os.environ.get("LOADERBENCH_TEST_DATA"):
        _measure("Free Spoken Digit Dataset (600 recordings)", Path(public, "digits"))
    yield from ()


def flat() -> Iterator[Figure]:
    this, seen = psutil.Process(), []
    with DirectLoader(GenericDataset(corpus("copy-a", samples=300), BOTH[1:]), 8, True) as loader:
        for _ in range(100):
            for batch in loader:
                batch["wavs"].numpy()[:, ::1024].sum()
            family = [this, *this.children()]
            seen.append((sum(f.pss for p in family if (f := footprint(p.pid))), sum(p.num_fds() for p in family)))
    (pss, files), (later_pss, later_files) = seen[9], seen[-1]
    measured = f"{units.size(pss)} to {units.size(later_pss)}; {files} to {later_files}"
    yield Figure(
        "PSS and descriptors, epoch 10 to 100", "flat", measured, later_pss < 1.02 * pss and later_files == files
    )


if __name__ == "__main__":
    sys.exit(run_checks("engines", [wav, flac, tokens, resampled, digits, flat]))

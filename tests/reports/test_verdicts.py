"""Each command ends in a decision, and what it prints runs as pasted."""

import itertools
import json
import re
import shlex
import subprocess
from collections import Counter
from pathlib import Path

import pytest

from helpers import BOTH, QUICK, corpus, pasted, scripts_in, two_ranks
from loaderbench import load_result
from loaderbench.cli import main
from loaderbench.harness.case import changed
from loaderbench.reports import snippets, terminal
from loaderbench.reports.document import BarChart, Verdict
from loaderbench.reports.report import document
from loaderbench.results.summary import summarize


def commands_in(output):
    return [shlex.split(line) for line in re.findall(r"^    loaderbench (.*)", output, re.M)]


@pytest.mark.slow
def test_each_engine_gets_its_best_workers_and_the_row_shows_them(run, tmp_path):
    flags = (corpus(tmp_path / "d", 40), *BOTH, "--batch-size", 1, "--epochs", 2, "--max-seconds", 0.1)
    _, result, output = run(*flags, "--transform", "transforms:slower")
    for name, case in zip(("stock", "fast", "direct"), result["cases"], strict=True):
        workers = case["config"]["num_workers"]
        assert workers >= 2 and case["worker_probes"][str(workers)] > 1.5 / 0.03
        assert re.search(rf"^{name} +{workers} ", output, re.M)
    assert "Zero workers" not in output and "Next, " in output
    assert main([*map(str, flags), "--transform", "transforms:slower", "-o", "result.json", "--resume"]) == 0
    assert json.loads(Path("result.json").read_text())["cases"] == result["cases"]


@pytest.mark.slow
def test_a_peer_beside_our_engine_gets_its_best_workers_too(run, data):
    flags = ("--engine", "direct", "--loader", "loaderbench.peers:plain", "--batch-size", 1, "--epochs", 1)
    cases = run(data, *BOTH, *flags)[1]["cases"]
    assert [len(case["worker_probes"]) > 1 for case in cases] == [True, True]


def test_it_says_when_zero_workers_wins_for_want_of_a_step(run, data):
    flags = (data, *BOTH, "--decoder", "stock", "fast", "--epochs", 1, "--transform", "transforms:slow_in_workers")
    assert "Zero workers wins only because" in run(*flags)[2]


@pytest.fixture(scope="module")
def backends(tmp_path_factory):
    folder = tmp_path_factory.mktemp("backends")
    data = corpus(folder / "a folder with a rather long name", 40)
    flags = ["--backend", "files", "pt-shards", "memmap", "lmdb", "webdataset", "--cache", "warm", "cold"]
    flags += ["--engine", "torch"]
    flags += ["--num-workers", "0", "--epochs", "3", "--work-dir", str(folder / "work"), "-o", str(folder / "r.json")]
    assert main([str(data), *BOTH, "--batch-size", "2", "--step-time", "0.0001", "--bucket", *flags]) == 0
    return folder / "r.json"


def with_rates(path, warm, cold):
    result = load_result(path)
    for number, (case, rate) in enumerate(zip(result.cases, [*warm, *cold], strict=True)):
        for epoch, noise in zip(
            case.timed, itertools.islice(itertools.cycle([0.98, 1, 1.02]), number, None), strict=False
        ):
            epoch.ranks[0].seconds = epoch.samples / (rate * noise)
            epoch.draw, case.storage.just_written = 0 if case.cache == "cold" else None, False  # as if a first read
        case.summary = summarize(case)
    return result


def test_a_backend_is_not_chosen_for_having_a_wide_interval(backends):
    result = with_rates(backends, warm=[100, 50, 90, 300, 80], cold=[20, 20, 10, 10, 20])
    memmap = result.cases[2]
    for epoch, factor in zip(memmap.timed, [0.3, 1, 3.3], strict=True):
        epoch.ranks[0].seconds *= factor
    memmap.summary = summarize(memmap)
    assert "With a warm cache, choose lmdb" in terminal.render(document(result), width=1000)


def test_a_faster_row_that_is_passed_over_is_named(backends):
    result = with_rates(backends, warm=[100, 50, 310, 300, 80], cold=[20, 20, 10, 10, 20])
    memmap = result.cases[2]
    for epoch, factor in zip(memmap.timed, [0.6, 1, 1 / 0.6], strict=True):
        epoch.ranks[0].seconds *= factor
    memmap.summary = summarize(memmap)
    text = terminal.render(document(result), width=1000)
    assert re.search("choose lmdb.* memmap warm is not detectably faster than it, nor than files warm", text)


def test_the_simplest_of_the_tied_backends_is_chosen_for_each_cache_state(backends):
    result = with_rates(backends, warm=[100, 50, 300, 303, 80], cold=[20, 20, 10, 10, 20])
    text = terminal.render(document(result), width=1000)
    assert re.search(r"With a warm cache, choose memmap, about [\d.]+ kB on disk. It is 3.00x", text)
    assert "With a cold cache, keep files" in text and re.search(r"^memmap cold .* 0.50x ", text, re.M)
    assert len(re.findall(r"^lmdb ", text.split("Storage")[1], re.M)) == 1
    (convert,) = commands_in(text)
    assert convert[-4:] == ["--backend", "memmap", "--to", "NEW_FOLDER"] and main(convert) == 0
    assert "lmdb warm is not detectably faster, and memmap is simpler" in text and len(pasted(text)[0]["dataset"]) == 40
    bars = next(block for block in document(result) if isinstance(block, BarChart)).bars
    assert [name for name, _ in bars][:4] == ["lmdb warm", "lmdb cold", "memmap warm", "memmap cold"]


@pytest.mark.parametrize("command", ["run", "demo", "tune", "diagnose", "memory", "backends"])
def test_every_report_ends_on_a_verdict_and_each_table_fits_one_block(backends, command):
    path = (
        backends if command == "backends" else Path(__file__).parent.parent / f"released/0.1.0/results/{command}.json"
    )
    blocks = document(load_result(path))
    assert isinstance(blocks[-1], Verdict) and re.search("Next, |To settle it", terminal.render(blocks[-1:], 1000))
    for block in blocks:
        if hasattr(block, "headers"):
            text = terminal.render([block], width=200)
            assert "\n\n" not in text and max(map(len, text.splitlines())) <= 100
    assert not re.search(r"\bhop\b|replayed", terminal.render(blocks))


def test_a_run_picks_shards_that_suit_its_subset(run, tmp_path):
    data = corpus(tmp_path / "d", 40, min_seconds=10, max_seconds=11)
    _, result, output = run(data, *QUICK, "--backend", "webdataset", "--num-workers", 1)
    assert result["cases"][0]["storage"]["shards"] >= 8 and "too little data" not in output
    record = load_result("result.json").cases[0]
    assert f"--shard-bytes {record.config.shard_bytes} " in snippets.convert(record).lines[0]
    record.dataset_samples *= 1000
    assert "--shard-bytes" not in snippets.convert(record).lines[0]


def test_backends_are_probed_apart_and_each_is_compared_by_its_fastest_row(run, data):
    flags = ("--backend", "files", "memmap", "--engine", "torch", "direct", "--epochs", 2, "--batch-size", 2)
    _, result, output = run(data, *BOTH, *flags)
    assert len({str(case["worker_probes"]) for case in result["cases"]}) == 4
    assert "Each backend is compared by its fastest row" in output


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("backend", range(5))
def test_every_printed_loader_runs_and_delivers_each_sample_once_an_epoch(backends, backend):
    record = load_result(backends).cases[backend]
    if backend:
        assert main(shlex.split(snippets.convert(record).lines[0])[1:]) == 0
    Path("my-work.py").write_text(Path(__file__).parent.parent.joinpath("transforms.py").read_text())
    base = changed(record.config, transform="my-work.py:record", start_method="fork", sample_rate=8000, seed=3)
    for engine, workers, bucket, shuffle in itertools.product(
        ("torch", "direct"), (0, 1), (False, True), (True, False)
    ):
        record.config = changed(base, engine=engine, num_workers=workers, bucket=bucket, shuffle=shuffle)
        code = snippets.direct_loader(record) if engine == "direct" else snippets.data_loader(record)
        (names,) = pasted(terminal.render([code]))
        keys = Path("delivered.log").read_text().split()[1::2]
        Path("delivered.log").unlink()
        assert set(Counter(keys).values()) == {2} and len(keys) == 80, code
        assert (keys[:40] != keys[40:]) == shuffle or backend == 1, code
        assert names["dataset"].options.sample_rate == 8000 and names["loader"].num_workers == workers


@pytest.mark.slow
def test_printed_loaders_shard_over_two_ranks(backends):
    files, shards, _, _, stream = load_result(backends).cases[:5]
    scripts = []
    for record, changes in [
        (files, {"bucket": False}),
        (files, {"bucket": False, "engine": "accelerate"}),
        (files, {"engine": "direct", "num_workers": 1, "start_method": "spawn"}),
        (shards, {}),
        (stream, {}),
    ]:
        base = record.config
        record.config = changed(base, **{"ranks": 2, "transform": "transforms:record"} | changes)
        code = snippets.direct_loader(record) if changes.get("engine") == "direct" else snippets.data_loader(record)
        (script,) = scripts_in(terminal.render([code]))
        scripts.append(script.replace("NEW_FOLDER", record.storage.path))
        record.config = base
    Path("train.py").write_text(
        "\n".join(s if "__main__" in s else f"if __name__ == '__main__': exec({s!r})" for s in scripts)
    )
    subprocess.run([*map(str, two_ranks()), "train.py"], check=True, timeout=100)
    lines = [line.split() for line in Path("delivered.log").read_text().splitlines()]
    assert list(Counter(key for _, key in lines).values()) == [10] * 40
    assert Counter(rank for rank, _ in lines) == {"0": 200, "1": 200}


@pytest.mark.slow
def test_the_next_command_of_a_run_works_and_a_users_loader_gets_only_its_arguments(run, data):
    slow = ("--transform", "transforms:slow", "--step-time", 0.001, "--batch-size", 2)
    (diagnose,) = commands_in(run(data, *QUICK, *slow)[2])
    assert run(*diagnose, "--epochs", 1, "--max-seconds", 0.02)[1]["diagnosis"]["bottleneck"] == "transform"
    (tune,) = commands_in(run("--loader", "transforms:loader", "--epochs", 2)[2])
    output = run(*tune, "--max-workers", 1, "--max-seconds", 0.05)[2]
    assert re.search(r"^    num_workers=\d, prefetch_factor=\w+$", output, re.M) and not scripts_in(output)

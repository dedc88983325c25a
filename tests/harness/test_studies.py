"""tune, diagnose, memory and the user's own loader. Planted costs are large enough that noise cannot flip them."""

import json
import os
import re
import shlex
import time
from pathlib import Path

import pytest
import torch
from torch.utils.data import DataLoader

import loaderbench
from helpers import BOTH, LOADERBENCH, QUICK, corpus, launch, pasted, two_ranks
from loaderbench.cli import main
from loaderbench.cli.workload import read_workload
from loaderbench.results.summary import summarize

SHORT = (*BOTH, "--batch-size", 2, "--epochs", 2, "--max-seconds", 0.1)


@pytest.fixture(scope="module")
def many(tmp_path_factory):
    return corpus(tmp_path_factory.mktemp("many"), 200, max_seconds=0.06)


def renders(name="result.json"):
    assert all(main(["report", name, name, "-o", f"out.{kind}"]) == 0 for kind in ("md", "csv", "html"))
    return Path("out.html").read_text()


@pytest.mark.slow
def test_tune_goes_past_the_cpus_for_latency_and_writes_a_workload(run, many):
    status, result, output = run("tune", many, *SHORT, "--transform", "transforms:slow", "--max-workers", 4)
    advice = result["recommendation"]
    assert status == 0 and advice["num_workers"] >= 3 and f"num_workers={advice['num_workers']}," in output
    assert f"ulimit -n {advice['open_files']}" in output and "--shm-size=64m" in output
    assert {case["stage"] for case in result["cases"]} == {"search", "confirm"} and "against workers" in renders()
    loader = pasted(output)[0]["loader"]
    assert loader.num_workers == advice["num_workers"] and len(next(iter(loader))["key"]) == 2
    assert "<td>recommended</td>" in renders()
    assert read_workload(Path(advice["workload"]))["num_workers"] == [advice["num_workers"]]
    assert run("--config", advice["workload"])[1]["cases"][0]["config"]["transform"] == "transforms:slow"


def test_tune_stops_at_the_cheapest_setting_that_feeds_the_step_or_says_that_none_does(run, many):
    advice = run("tune", many, *SHORT, "--step-time", 0.05, "--utilization", 0.5)[1]["recommendation"]
    assert (advice["num_workers"], advice["meets_target"]) == (0, True)
    _, result, output = run(
        "tune", many, *SHORT, "--step-time", 0.001, "--transform", "transforms:slow", "--max-workers", 1
    )
    assert result["recommendation"]["meets_target"] is False and "No setting keeps utilization at 90%" in output


@pytest.mark.slow
def test_tune_does_not_stop_at_one_lucky_probe(run, many):
    flags = ("--step-time", 0.04, "--transform", "transforms:slow_after_a_lucky_start", "--utilization", 0.75)
    advice = run("tune", many, *SHORT, *flags)[1]["recommendation"]
    assert advice["num_workers"] and advice["meets_target"]


def test_what_was_tuned_on_a_repacked_copy_is_pasted_with_its_conversion(run, data):
    output = run("tune", data, *SHORT, "--backend", "memmap", "--engine", "direct", "--max-workers", 0)[2]
    assert "--backend memmap --to NEW_FOLDER" in output and "GenericDataset('NEW_FOLDER'" in output


def test_a_budget_that_is_spent_ends_the_search_and_the_check_early(run, many):
    status, result, output = run("tune", many, *BOTH, "--transform", "transforms:slow", "--budget", 0.01)
    assert status == 0 and "More workers might do better" in output and "Only 2 of" not in output
    assert [(case["stage"], len(case["epochs"])) for case in result["cases"]] == [
        ("search", 1),
        ("search", 1),
        ("confirm", 3),
    ]
    assert re.search(r"Give --budget \d+0\.", output)


@pytest.mark.slow
def test_tune_takes_a_users_loader_on_two_ranks():
    status, result, output = launch(
        *two_ranks(), "-m", "loaderbench", "tune", "--loader", "transforms:loader", "--budget", 4, "--epochs", 2
    )
    assert status == 0 and result["recommendation"]["open_files"] > 16, output


@pytest.mark.parametrize(
    ("cause", "flags"),
    [
        ("transform", ("--transform", "transforms:slow")),
        ("none", ("--step-time", 0.15)),
        ("storage", ("--step-time", 0.002)),
    ],
)
def test_diagnose_names_the_planted_cause(run, data, monkeypatch, cause, flags):
    def slow_open(path, *arguments, real=os.open):
        time.sleep(0.005 * str(path).endswith(".wav"))
        return real(path, *arguments)

    if cause == "storage":
        monkeypatch.setattr(
            os, "open", lambda *arguments, real=os.open, **k: real(*arguments, **k) if k else slow_open(*arguments)
        )
    status, result, output = run("diagnose", data, *SHORT, "--epochs", 1, "--num-workers", 0, *flags)
    assert status == 0 and result["diagnosis"]["bottleneck"] == cause and f"Bottleneck: {cause}" in output
    assert ("loaderbench capacity" in output) == (cause != "transform") and "What a sample costs" in renders()


@pytest.mark.slow
def test_diagnose_tries_every_remedy_for_heavy_decoding_on_two_ranks(tmp_path):
    data = corpus(
        tmp_path / "d", 32, annotations={"wavs": "flac", "speech_tokens": "npy"}, min_seconds=8, max_seconds=9
    )
    flags = ("--decoder", "stock", "--sample-rate", 12000, "--ranks", 2, "--work-dir", "work", "--num-workers", 0)
    status, result, output = launch(*LOADERBENCH, "diagnose", data, *SHORT, *flags, "--epochs", 1, "--budget", 999)
    found = result["diagnosis"]
    assert status == 0 and found["bottleneck"] == "decode", output
    assert {"fast decoder", "repacking", "storing WAV", "storing at 12000 Hz"} < {r["name"] for r in found["remedies"]}
    assert [r["gain"] for r in found["remedies"]] == sorted((r["gain"] for r in found["remedies"]), reverse=True)
    assert {(s["name"], s["annotation"]) for s in found["stages"]} > {
        ("open", "wavs"),
        ("resample", "wavs"),
        ("hop", ""),
    }
    given, *others = (case["config"] for case in result["cases"] if case["role"] in ("given", "remedy"))
    assert all(sum(config[name] != given[name] for name in given) <= 1 for config in others)
    assert not list(Path("work").glob("wav-*"))
    next(remedy for remedy in found["remedies"] if remedy["name"] == "repacking").update(gain=3, gain_ci95=[2, 4])
    found["remedies"].sort(key=lambda remedy: remedy["name"] != "repacking")
    Path("helped.json").write_text(json.dumps(result))
    assert main(["report", "helped.json", "-o", "helped.txt"]) == 0
    command = re.search(r"^    loaderbench (convert .*)", Path("helped.txt").read_text(), re.M)[1]
    assert main(shlex.split(command)) == 0 and len(loaderbench.GenericDataset("NEW_FOLDER")) == 32


def test_memory_measures_both_indexes(run, data):
    status, result, output = run("memory", "--samples", 50_000, "--num-workers", 2)
    columnar, dicts = result["memory"]["indexes"]
    assert status == 0 and dicts["worker_growth_bytes"] > columnar["worker_growth_bytes"]
    assert len(dicts["ranks"][0][-1]["workers"]) == 2 and "Projection for 8 ranks" in output and "USS over" in renders()
    assert run("memory", data, *BOTH, "--num-workers", 1)[1]["memory"]["samples"] == 21


def test_run_warns_of_workers_that_keep_growing(run, data):
    flags = (data, *QUICK, "--num-workers", 1, "--batch-size", 1)
    assert "kept growing" in run(*flags, "--transform", "transforms:leak")[2] and "kept growing" not in run(*flags)[2]
    case = loaderbench.load_result("result.json").cases[0]
    for megabytes, is_leak in ([223, 224, 307, 308], True), ([223, 307, 307, 308], False):
        for epoch in case.epochs:
            epoch.ranks[0].worker_heaps = [each * 10**6 for each in megabytes]
        assert bool(summarize(case).worker_growth_bytes) == is_leak


@pytest.mark.slow
def test_a_users_loader_needs_no_folders_and_sits_beside_an_engine(run, data):
    _, result, _ = run("--loader", "transforms:loader", "transforms:generator", "--num-workers", 0, 2, "--epochs", 2)
    assert [case["epochs"][2]["samples"] for case in result["cases"]] == [400, 30, 400, 30]
    assert result["cases"][0]["summary"]["cache_state"] == "unknown"
    status, result, output = run(data, *QUICK, "--engine", "torch", "--loader", "transforms:loader")
    assert status == 0 and "\ntransforms:loader " in output and result["cases"][1]["summary"]["cache_state"] == "warm"


@pytest.mark.parametrize(
    ("command", "name", "status", "message"),
    [
        ("tune", "fixed_loader", 1, "num_workers=1, not with case.num_workers. Pass that on"),
        ("run", "dataset", 1, "Give an iterable of batches"),
        ("run", "slow", 1, "(case, rank, world_size)"),
    ],
)
def test_a_loader_function_that_would_give_a_wrong_figure(run, command, name, status, message):
    ended, result, output = run(command, "--loader", f"transforms:{name}")
    assert ended == status and message in output and result["recommendation"] is None


def test_benchmark_from_python(capsys):
    result = loaderbench.benchmark(DataLoader(torch.ones(100, 2), 7, num_workers=1), epochs=2)
    assert [epoch.samples for epoch in result.cases[0].epochs] == [100] * 3 and "samples/s" in capsys.readouterr().out
    once = loaderbench.benchmark(iter([torch.ones(4)] * 5), quiet=True).cases[0]
    assert [epoch.samples for epoch in once.epochs] == [20] and capsys.readouterr().out == ""
    with pytest.raises(RuntimeError, match="ZeroDivisionError"):
        loaderbench.benchmark(1 / n for n in (1, 0))

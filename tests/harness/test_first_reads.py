"""Cold means never read. The file server's own log says what was read, and how often."""

import json
import os
import re
import shlex
import time
from collections import Counter
from pathlib import Path

import numpy as np
import pytest

from helpers import BOTH, LOADERBENCH, QUICK, corpus, launch, require_disk, two_machines
from loaderbench import GenericDataset, load_result
from loaderbench.cli import main
from loaderbench.harness.runner.history import History
from loaderbench.reports import report, terminal

COLD = ("-a", "wavs", "--cache", "cold", "--batch-size", 2, "--epochs", 2, "--max-seconds", 0.15)


def logged(kind):
    return [line.split("/")[-1] for line in Path("server.log").read_text().splitlines() if line.startswith(kind)]


def drawn(result):
    return [row for draw in result["draws"] for row in draw["rows"]]


def delivered():
    return Path("delivered.log").read_text().split()[1::2]


def aged(root):
    for path in root.rglob("*"):
        os.utime(path, (time.time() - 86400,) * 2)
    return root


def assert_first_reads(results):
    """No sample is in two draws, and each timed epoch of ours has one that is at least as large as it."""
    rows = [row for result in results for row in drawn(result)]
    assert len(rows) == len(set(rows))
    for result in results:
        cases = [case for case in result["cases"] if case["cache"] == "cold" and case["summary"]]
        cases = [case for case in cases if not case["storage"]["copy"]]
        assert cases and {case["summary"]["freshness"] for case in cases} == {"first read"}
        for epoch in (epoch for case in cases for epoch in case["epochs"]):
            assert 0 < epoch["samples"] <= len(result["draws"][epoch["draw"]]["rows"])


@pytest.mark.slow
def test_each_epoch_probe_and_run_reads_files_that_the_server_has_not_cached(run, file_server):
    root = file_server(files=20_000, seconds=0.1, miss_ms=20)
    results = [run(root, *COLD, "--transform", "transforms:record")[1] for _ in range(2)]
    assert_first_reads(results)
    again = sum(case["reread"]["samples"] for result in results for case in result["cases"])
    assert len(delivered()) - len(set(delivered())) == again
    assert {f"{key}.wav" for key in delivered()} <= set(logged("miss"))
    assert {int(name[:7]) for name in logged("open")} <= {row for result in results for row in drawn(result)}
    assert results[1]["datasets"][0]["unread_samples"] == 20_000 - len(drawn(results[0]))


def test_a_timed_file_is_opened_once_and_reading_again_is_shown_beside_it(run, file_server):
    root = file_server(files=200_000, seconds=8, miss_ms=100)
    status, result, output = run(root, "-a", "wavs", *COLD[4:], "--num-workers", 0, "--decoder", "fast")
    (case,), opens = result["cases"], Counter(logged("open"))
    assert status == 0 and case["cache"] == "cold" and case["summary"]["samples_per_s"] < 1 / 0.1
    assert {opens[f"{row:07d}.wav"] for row in result["draws"][case["epochs"][1]["draw"]]["rows"]} <= {0, 1}
    assert case["reread"]["draw"] is None and " cold 0%" in output
    saved = load_result("result.json")
    saved.cases[0].summary.samples_per_s_ci95 = (9, 10)
    saved.cases[0].reread.ranks[0].seconds = saved.cases[0].reread.samples / 500
    saved.environment.ranks[0].memory_bytes = 10**10
    assert "Your training will see the first read" in rendered(saved) and "again" in rendered(saved).split("\n")[2]
    saved.environment.ranks[0].memory_bytes = 10**12
    assert "first read in its first epoch only" in rendered(saved)


def rendered(result):
    return terminal.render(report.document(result), width=1000)


def test_a_budget_opens_no_file_of_a_first_read_before_its_time(run, file_server):
    root = file_server(files=6000, seconds=0.1, miss_ms=5)
    seconds = len(GenericDataset(root, "wavs")[0]["wavs"]) / 16000
    Path("m.csv").write_text("path,duration\n" + "".join(f"{path},{seconds}\n" for path in root.rglob("*.wav")))
    flags = ("--engine", "torch", "--decoder", "fast", "--num-workers", 0, "--transform", "transforms:record")
    _, result, output = run("m.csv", "--cache", "cold", "--batch-seconds", 0.25, *COLD[6:], *flags)
    assert_first_reads([result])
    opens, loads = Counter(logged("open")), Counter(f"{Path(key).stem}.wav" for key in delivered())
    assert sum(opens[name] == count for name, count in loads.items()) > len(loads) / 2, (opens, loads, output)


def test_a_corpus_that_fits_in_memory_is_measured_warm_with_its_first_read_beside(run, file_server):
    root = file_server(files=600, seconds=0.1, miss_ms=150)
    _, result, output = run(root, "-a", "wavs", *COLD[4:], "--num-workers", 0, "--decoder", "fast")
    (case,) = result["cases"]
    assert case["cache"] == "warm" and case["first_read"]["samples"] / case["first_read"]["seconds"] < 1 / 0.15
    assert case["measured_samples"] <= 150 and case["first_read"]["draw"] is not None, output


@pytest.mark.parametrize("command", [("tune", "--budget", 4, "--max-workers", 2), ("diagnose", "--budget", 5)])
def test_tune_and_diagnose_make_first_reads(run, file_server, command):
    root = file_server(files=20_000, seconds=0.1, miss_ms=10)
    status, result, output = run(command[0], root, *COLD, "--max-samples", 24, *command[1:])
    assert status == 0, output
    assert_first_reads([result])
    if command[0] == "diagnose":
        assert "the direct engine" in {remedy["name"] for remedy in result["diagnosis"]["remedies"]}
        assert "from repacking" not in output


@pytest.mark.slow
def test_ranks_on_two_machines_share_one_history(file_server):
    root = file_server(files=20_000, seconds=0.1, miss_ms=5)
    flags = (*COLD, "--decoder", "fast", "--num-workers", 1, "--transform", "transforms:record")
    first = launch(*LOADERBENCH, root, *flags, env=os.environ | {"XDG_CACHE_HOME": os.path.abspath("cache-1")})[1]
    second, output = two_machines([root, *flags], [root, *flags])
    assert second["datasets"][0]["unread_samples"] == 20_000 - len(drawn(first)), output
    assert_first_reads([first, second])
    again = sum(result["cases"][0]["reread"]["samples"] for result in (first, second))
    assert len(delivered()) - len(set(delivered())) == again
    assert len({path.stat().st_size for path in Path().glob("cache-?/*/history/" + "?" * 16)}) == 1


def test_too_few_samples_are_read_again_and_no_verdict_calls_that_cold(run, file_server):
    root = file_server(files=30, seconds=0.1, miss_ms=5)
    _, result, output = run(root, *COLD, "--num-workers", 0, "--decoder", "fast")
    summary = result["cases"][0]["summary"]
    assert (summary["freshness"], summary["cache_state"]) == ("read again", "not cold") and not result["draws"]
    assert re.search(r"^fast .* read again$", output, re.M) and "This is no cold speed" in output
    assert "loaderbench run LARGER_DATASET -a wavs --batch-size 2 --cache cold" in output


def test_a_used_up_corpus_is_fresh_again_after_the_printed_command(run, tmp_path):
    require_disk(tmp_path)
    root = aged(corpus(tmp_path / "d", 300, max_seconds=0.06))
    flags = (root, *COLD, "--num-workers", 0, "--decoder", "fast")
    assert main(["convert", str(root), *BOTH, "--backend", "memmap", "--to", "store"]) == 0
    _, result, output = run(*flags)
    assert result["cases"][0]["obstacle"] == "too few" and "Earlier runs have read 300 of its 300" in output
    Path(shlex.split(re.search(r"^    (rm .*)", output, re.M)[1])[1]).unlink()
    assert_first_reads([run(*flags)[1]])


def test_files_that_another_program_has_read_are_not_first_reads(run, file_server):
    root = file_server(files=400, seconds=0.1)
    for path in root.glob("wavs/*"):
        path.read_bytes()
    (case,) = run(root, *COLD, "--num-workers", 0, "--decoder", "fast")[1]["cases"]
    assert (case["obstacle"], case["summary"]["freshness"]) == ("in memory", "read again")


@pytest.mark.parametrize(
    ("flags", "obstacle"), [(("--batch-seconds", 1), "lengths"), (("--max-seconds", 0), "whole epochs")]
)
def test_options_that_read_every_file_give_no_first_read(run, tmp_path, flags, obstacle):
    root = aged(corpus(tmp_path / "d", 300, max_seconds=0.06))
    _, result, output = run(root, *QUICK, "--cache", "cold", "--num-workers", 0, *flags)
    assert result["cases"][0]["obstacle"] == obstacle and "This is no cold speed" in output


def test_a_new_store_is_just_written_and_the_printed_commands_settle_it(run, tmp_path):
    require_disk(tmp_path)
    root = aged(corpus(tmp_path / "d", 1200, max_seconds=0.06))
    flags = ("--backend", "files", "pt-shards", "--engine", "torch", "--num-workers", 0, "--shard-bytes", 20000)
    _, result, output = run(root, *COLD, *flags)
    assert [case["summary"]["freshness"] for case in result["cases"]] == ["first read", "just written"]
    assert "it cannot tell which backend is best" in output and not re.search(r"[Cc]hoose pt|[Kk]eep files", output)
    convert, measure = (shlex.split(line) for line in re.findall(r"^    loaderbench (.*)", output, re.M))
    assert main(convert) == 0
    quick = ("--epochs", 2, "--max-seconds", 0.02)
    (case,) = run(*measure, *quick)[1]["cases"]
    assert (case["config"]["engine"], case["config"]["num_workers"]) == ("torch", 0)
    assert case["summary"]["freshness"] == "just written"
    aged(Path("NEW_FOLDER"))
    result = run(*measure, *quick)[1]
    assert_first_reads([result])
    shards = GenericDataset("NEW_FOLDER")._catalog.blocks
    assert all({draw["rows"][0], draw["rows"][-1] + 1} <= set(shards) for draw in result["draws"])


def test_draws_are_matched_in_size(run, tmp_path):
    """The clips are of two lengths. By chance, 24 of them would hold 12 long ones only one time in six."""
    require_disk(tmp_path)
    root = corpus(tmp_path / "d", 1000, max_seconds=0.05)
    long = corpus(tmp_path / "long", 1, min_seconds=1, max_seconds=1) / "wavs/0000000.wav"
    is_long = np.random.default_rng(0).permutation(1000) < 500
    for row in np.flatnonzero(is_long):
        (root / f"wavs/{row:07d}.wav").write_bytes(long.read_bytes())
    result = run(aged(root), *COLD, "--epochs", 8, "--max-samples", 24, "--decoder", "fast", "--num-workers", 0)[1]
    assert [is_long[draw["rows"]].sum() for draw in result["draws"] if "epoch" in draw["purpose"]] == [12] * 9


def test_a_resumed_run_keeps_its_draws(run, tmp_path):
    flags = [str(aged(corpus(tmp_path / "d", 300, max_seconds=0.06))), *map(str, COLD), "--decoder", "fast"]
    result = run(*flags)[1]
    result["cases"][0]["epochs"].pop()
    Path("result.json").write_text(json.dumps(result))
    assert main([*flags, "-o", "result.json", "--resume"]) == 0
    resumed = json.loads(Path("result.json").read_text())
    assert resumed["draws"][: len(result["draws"])] == result["draws"]
    assert_first_reads([resumed])


def test_a_history_survives_a_torn_write(data):
    catalog = GenericDataset(data, "wavs")._catalog
    (first := History(catalog)).add(np.array([5, 3], "<u4"))
    with first.path.open("ab") as file:
        file.write(b"\1\2")
    (second := History(catalog)).add(np.array([3, 9], "<u4"))
    assert History(catalog).marks.tolist() == second.marks.tolist() == [3, 5, 9]


def test_a_file_counts_as_read_through_a_link_a_manifest_or_other_annotations(run, data, tmp_path):
    run(data, *QUICK, "--max-samples", 5)
    (tmp_path / "link").symlink_to(data)
    lines = [json.dumps({"audio_filepath": str(path), "text": "a"}) for path in data.glob("wavs/*")]
    (tmp_path / "train.jsonl").write_text("\n".join(lines))
    for arguments in (["link", *BOTH], [data, "-a", "speech_tokens"], ["train.jsonl"]):
        history = History(catalog := GenericDataset(arguments[0], arguments[2:])._catalog)
        assert history.has(history.marks_of(catalog, np.arange(21))).any(axis=1).sum() == 5


def test_a_store_that_a_warm_row_reads_whole_gives_no_first_read(run, tmp_path):
    assert main(["convert", str(corpus(tmp_path / "d", 400)), *BOTH, "--backend", "memmap", "--to", "store"]) == 0
    flags = (aged(Path("store")), *COLD, "--num-workers", 0, "--decoder", "fast")
    assert_first_reads([run(*flags)[1]])
    assert {case["summary"]["freshness"] for case in run(*flags, "--cache", "warm")[1]["cases"]} == {"read again"}


@pytest.mark.parametrize("in_one_run", [False, True])
def test_files_that_were_warmed_for_a_users_loader_give_no_first_read(run, tmp_path, in_one_run):
    flags = (aged(corpus(tmp_path / "d", 300, max_seconds=0.06)), *COLD, "--num-workers", 0)
    theirs, ours = ("--loader", "transforms:loader"), ("--engine", "torch")
    if in_one_run:
        cases = run(*flags, *theirs, *ours, "--cache", "warm", "cold")[1]["cases"]
    else:
        assert run(*flags, *theirs, "--cache", "warm")[0] == 0
        cases = run(*flags, *ours)[1]["cases"]
    (cold,) = [case for case in cases if (case["cache"], case["config"]["engine"]) == ("cold", "torch")]
    assert (cold["obstacle"], cold["summary"]["freshness"]) == ("too few", "read again")


def test_without_a_place_for_the_history_a_run_still_reads_each_sample_once(run, tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "file"))
    _, result, output = run(aged(corpus(tmp_path / "d", 300, max_seconds=0.06)), *COLD, "--decoder", "fast")
    assert "Set XDG_CACHE_HOME" in output
    assert_first_reads([result])

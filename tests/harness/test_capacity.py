"""capacity, against servers whose limits are planted. They are so low that a busy machine reaches them too."""

import csv
import re
import shlex
import shutil
from pathlib import Path

import pytest

import object_store
from helpers import BOTH, LOADERBENCH, corpus, launch, two_machines
from loaderbench import GenericDataset, load_result
from loaderbench.cli import main
from loaderbench.reports import report, terminal

JOB = ("--gpus", 64, "--gpus-per-node", 8, "--batch-size", 2, "--step-time", 0.1, "--cpus-per-node", 96)
SAMPLES_A_GPU, CLIP_BYTES = 20, 128_044


def text_of(result):
    return terminal.render(report.document(result), width=1000)


@pytest.mark.parametrize(
    ("limits", "limit", "rate"),
    [({"opens_per_s": 60, "mb_per_s": 16}, "requests", 60), ({"opens_per_s": 150, "mb_per_s": 6.4}, "bandwidth", 50)],
)
def test_the_planted_limit_is_named_with_the_gpus_that_it_feeds(run, file_server, limits, limit, rate):
    root = file_server(miss_ms=20, **limits)
    status, result, output = run("capacity", root, "-a", "wavs", *JOB, "--budget", 50, "--hours", 10_000)
    found = result["capacity"]
    assert status == 0 and found["limit"] == limit, output
    assert found["gpus_fed"] == pytest.approx(rate / SAMPLES_A_GPU, rel=0.15)
    assert found["need"]["requests_per_s"] == pytest.approx(64 * SAMPLES_A_GPU)
    assert found["need"]["bytes_per_s"] == pytest.approx(64 * SAMPLES_A_GPU * CLIP_BYTES)
    assert found["corpus_bytes"] == pytest.approx(10_000 * 3600 * CLIP_BYTES / 4)
    rows = [row for draw in result["draws"] for row in draw["rows"]]
    assert len(rows) == len(set(rows)) and None not in [load["draw"] for load in found["curve"] + found["repeats"]]
    assert "a shared server" in output and "does not fit a node's page cache" in output
    text = text_of(load_result("result.json"))
    assert text.startswith("No: the storage feeds about") and f"{limit.capitalize()} run" in text.splitlines()[0]
    assert ("--backend webdataset" in text) == (limit == "requests")
    near = load_result("result.json")
    near.capacity.gpus_fed_ci95 = (50, 70)
    assert text_of(near).startswith("It cannot tell")
    assert all(main(["report", "result.json", "-o", f"out.{kind}"]) == 0 for kind in ("html", "csv", "md"))
    assert "concurrent readers" in Path("out.html").read_text()
    assert {line["limit"] for line in csv.DictReader(Path("out.csv").read_text().splitlines())} == {limit}


def test_a_curve_that_is_still_rising_gives_at_least(run, file_server):
    status, result, output = run("capacity", file_server(miss_ms=100), "-a", "wavs", *JOB, "--budget", 1)
    found = result["capacity"]
    assert status == 0 and (found["limit"], found["ending"]) == ("none", "time")
    assert "It cannot tell: the storage feeds at least" in output and "Give a larger --budget" in output


def test_cpus_run_out_under_a_costly_transform_and_a_small_job_is_fed(run, file_server):
    flags = ("capacity", file_server(files=200_000, seconds=0.1), "-a", "wavs", "--batch-size", 2, "--budget", 10)
    costly = ("--gpus", 1, "--step-time", 0.1, "--cpus-per-node", 0.1, "--transform", "transforms:busy_for_10_ms")
    _, result, output = run(*flags, *costly)
    need = result["capacity"]["need"]
    assert result["capacity"]["limit"] == "cpu" and "No: the CPUs run out first" in output
    assert 0.8 * 0.01 * SAMPLES_A_GPU < need["loading_cpus_per_gpu"] < 3 * 0.01 * SAMPLES_A_GPU
    assert need["cpus_per_gpu"] == pytest.approx(need["loading_cpus_per_gpu"] / 0.4) and "40% of a node's" in output
    _, result, output = run(*flags, "--gpus", 1, "--step-time", 1000)
    assert result["capacity"]["limit"] == "none" and "\nYes: the storage feeds" in output


@pytest.mark.slow
def test_two_machines_load_the_storage_together(file_server):
    arguments = ["capacity", file_server(opens_per_s=60, miss_ms=20), "-a", "wavs", *JOB, "--budget", 50]
    result, output = two_machines(arguments, arguments)
    found = result["capacity"]
    assert found["limit"] == "requests" and found["gpus_fed"] == pytest.approx(3, rel=0.15), output
    assert [load["readers"] for load in found["curve"]][:2] == [2, 4] and "came from 2 machines" in output


@pytest.mark.slow
def test_s3_that_turns_requests_away(tmp_path, monkeypatch):
    if not shutil.which("weed"):
        pytest.skip("needs SeaweedFS's weed on the PATH (conda-forge: seaweedfs)")
    root = corpus(tmp_path / "d", 1200, max_seconds=0.06)
    (tmp_path / "weed").mkdir()
    with object_store.server(tmp_path / "weed") as (port, filer), object_store.proxy(port, per_s=60) as (limited, _):
        object_store.store_as_they_are(filer, root, "raw")
        for name, value in object_store.settings(limited).items():
            monkeypatch.setenv(name, value)
        _, result, output = launch(*LOADERBENCH, "capacity", "s3://bucket/raw", *BOTH, *JOB)
    found = result["capacity"]
    assert found["limit"] == "requests" and found["gpus_fed"] == pytest.approx(30 / SAMPLES_A_GPU, rel=0.15), output
    assert found["need"]["requests_per_s"] == pytest.approx(2 * 64 * SAMPLES_A_GPU)
    assert {each["backend"] for each in found["other_backends"]} == {"pt", "pt-shards", "webdataset", "parquet"}


@pytest.mark.parametrize("backend", ["files", "memmap", "parquet", "webdataset", "lmdb"])
def test_any_store_is_read_and_never_written_and_a_small_new_one_gives_no_yes(run, tmp_path, backend):
    root = corpus(tmp_path / "d", 60, annotations={"wavs": "flac", "speech_tokens": "npy"})
    if backend != "files":
        flags = ["--backend", backend, "--to", "store", "--shard-bytes", "40000"]
        assert main(["convert", str(root), *BOTH, *flags]) == 0
        root = Path("store")
    before = {path: path.stat().st_mtime_ns for path in root.rglob("*")}
    status, result, output = run("capacity", root, *BOTH, "--gpus", 1, "--step-time", 100, "--budget", 10)
    assert status == 0 and "It cannot tell" in output and "just written" in output, output
    assert before == {path: path.stat().st_mtime_ns for path in root.rglob("*")} and not list(
        Path().glob("cache/*/st*")
    )
    found = result["capacity"]
    assert found["cost"]["bytes"] == pytest.approx(result["datasets"][0]["estimated_bytes"] / 60, rel=0.5)
    if backend == "files":
        sizes = {each["backend"]: each["corpus_bytes"] for each in found["other_backends"]}
        decoded = sum(
            sample["wavs"].nbytes / 2 + sample["speech_tokens"].nbytes for sample in GenericDataset(root, BOTH[1:])
        )
        assert sizes["lmdb"] == found["corpus_bytes"] and sizes["memmap"] == pytest.approx(decoded, rel=0.25)
        again = shlex.split(re.findall(r"^    loaderbench (capacity .*)", output, re.M)[-1])
        assert run(*again, "--budget", 1)[1]["capacity"]["job"] == found["job"]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (("--step-time", 1), "Describe the job"),
        (("--gpus", 8), "Describe the job"),
        (("--gpus", 0, "--step-time", 1), "--gpus must be above 0"),
        (("--gpus", 8, "--step-time", 1, "--hours", "nan"), "--hours must be above 0"),
        (("--gpus", 8, "--step-time", 1, "--backend", "memmap"), "Unknown argument"),
    ],
)
def test_a_job_that_is_not_described_is_refused(run, data, flags, message):
    status, result, output = run("capacity", data, *BOTH, *flags)
    assert status == 2 and result is None and message in output


def test_bytes_that_a_stream_must_read_past_are_needed_too(run, data):
    assert main(["convert", str(data), *BOTH, "--backend", "webdataset", "--to", "store"]) == 0
    result = run("capacity", "store", "-a", "speech_tokens", "--gpus", 1, "--step-time", 1, "--budget", 1)[1]
    assert result["capacity"]["cost"]["bytes"] > sum(path.stat().st_size for path in data.glob("wavs/*")) / 21


def test_hours_need_audio(run, data):
    status, _, output = run("capacity", data, "-a", "speech_tokens", "--gpus", 1, "--step-time", 1, "--hours", 5)
    assert status == 2 and "this dataset has none" in output

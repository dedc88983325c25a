"""One rank, from the command line to the saved result."""

import json
import resource
import tempfile
from collections import Counter
from pathlib import Path

import pytest
import soundfile

from helpers import BOTH, LOADERBENCH, QUICK, corpus, launch, require_disk
from loaderbench import DataError, GenericDataset, autocollate, load_result
from loaderbench.cli import main
from loaderbench.harness.measure import steady


def timed(case):
    return [epoch for epoch in case["epochs"] if not epoch["warmup"]]


def test_figures_come_from_what_arrived(run, data):
    status, result, output = run(data, *BOTH, "--no-shuffle", "--decoder", "stock", "fast", "--epochs", 5, "--wide")
    stock, fast = result["cases"]
    assert status == 0 and result["complete"] and "21 samples" in output and "peak" in output
    assert (stock["summary"]["decoded"]["fast"], fast["summary"]["decoded"]["fast"]) == (0, 42)
    samples = list(GenericDataset(data, ["wavs", "speech_tokens"]))
    batches = [autocollate(samples[start : start + 8]) for start in (0, 8, 16)]
    real, padded = (sum(x["wavs"].nbytes + x["speech_tokens"].nbytes for x in xs) for xs in (samples, batches))
    for case in (stock, fast):
        summary, (low, high) = case["summary"], case["summary"]["samples_per_s_ci95"]
        assert [(e["warmup"], e["samples"]) for e in case["epochs"]] == [(True, 21)] + [(False, 21)] * 5
        assert low < summary["samples_per_s"] < high
        per_epoch = 21 / summary["samples_per_s"]
        assert summary["bytes_per_s"] * per_epoch == pytest.approx(sum(p.stat().st_size for p in data.glob("*/*")))
        seconds = sum(soundfile.info(path).duration for path in data.glob("wavs/*"))
        assert summary["audio_seconds_per_s"] * per_epoch == pytest.approx(seconds)
        assert summary["padding_share"] == pytest.approx(1 - real / padded)
        assert (summary["cache_state"], summary["projected"]) == ("warm", False) and summary["peak_pss_bytes"] > 10**7


def test_a_sweep_reads_the_same_samples_in_every_case(run, data, tmp_path):
    copy = corpus(tmp_path / "copy", 21)
    flags = ("--num-workers", 0, 2, "--max-samples", 10, "--epochs", 1, "--transform", "transforms:record")
    _, result, output = run(data, copy, *BOTH, *flags)
    assert len(result["cases"]) == 4 and "copy workers=2" in output and "projected" in output
    assert list(Counter(Path("delivered.log").read_text().splitlines()).values()) == [8] * 10


@pytest.mark.parametrize(
    "flags",
    [
        ("--num-workers", 0),
        ("--num-workers", 2, "--engine", "direct", "--cache", "cold"),
        ("--num-workers", 0, "--engine", "direct", "--backend", "memmap", "--cache", "cold"),
        ("--num-workers", 1, "--engine", "accelerate"),
        ("--num-workers", 2, "--persistent-workers"),
        ("--num-workers", 2, "--sharing-strategy", "file_system", "--prefetch-factor", 1),
        ("--num-workers", 1, "--start-method", "spawn", "--persistent-workers"),
        ("--num-workers", 1, "--start-method", "forkserver", "--persistent-workers"),
    ],
)
def test_capped_epochs_under_each_worker_option(run, data, flags):
    status, result, output = run(
        data, *QUICK, "--batch-size", 1, "--max-seconds", 0.01, "--transform", "transforms:slow", *flags
    )
    assert status == 0, output
    assert all(2 <= epoch["samples"] < 21 and epoch["ranks"][0]["cut"] for epoch in timed(result["cases"][0]))


@pytest.mark.parametrize("engine", ["torch", "direct"])
def test_all_that_was_loaded_in_a_capped_epoch_is_counted(run, data, engine):
    flags = ("--engine", engine, "--num-workers", 2, "--prefetch-factor", 3, "--batch-size", 1, "--max-seconds", 1e-6)
    epochs = run(data, *QUICK, *flags, "--transform", "transforms:record")[1]["cases"][0]["epochs"]
    assert len(epochs) == 3 and all(4 <= epoch["samples"] <= 10 and epoch["ranks"][0]["cut"] for epoch in epochs)
    assert len(Path("delivered.log").read_text().splitlines()) == sum(epoch["samples"] for epoch in epochs)


def test_workers_tell_the_clock_when_they_made_each_batch(run, data, monkeypatch):
    traces, reduce = [], steady.reduce
    monkeypatch.setattr(steady, "reduce", lambda trace, *rest: traces.append(trace) or reduce(trace, *rest))
    run(data, *QUICK, "--engine", "torch", "--num-workers", 2, "--batch-size", 2)
    made, ends = traces[-1].made, traces[-1].ends
    assert len(made) > 2 and all(ends[1] < at < end for at, end in zip(made[2:], ends[2:], strict=True))


def test_utilization_is_compute_over_total(run, data):
    _, result, output = run(data, *QUICK, "--step-time", 0.01, "--num-workers", 0, "--transform", "transforms:slow")
    assert 0 < result["cases"][0]["summary"]["utilization"] < 0.9 and "Utilization is under 90%" in output


def test_cold_is_verified(run, data):
    require_disk(data)
    disk = run(data, *QUICK, "--cache", "cold")[1]["cases"][0]["summary"]
    assert disk["cache_state"] == "cold" and disk["resident_share"] < 0.05


def test_tmpfs_is_not_cold(run):
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
        _, result, output = run(corpus(Path(folder), 21), *QUICK, "--cache", "cold")
    memory = result["cases"][0]["summary"]
    assert (memory["cache_state"], memory["resident_share"]) == ("not cold", 1) and "tmpfs lives in memory" in output


@pytest.mark.parametrize("workers", [0, 2])
def test_a_failed_case_is_a_row_and_the_sweep_goes_on(run, data, tmp_path, workers):
    good = corpus(tmp_path / "good", 21)
    (data / "wavs/0000003.wav").write_bytes(b"junk")
    status, result, output = run(data, good, *QUICK, "--num-workers", workers)
    assert status == 1 and [case["status"] for case in result["cases"]] == ["failed", "ok"]
    assert "0000003.wav" in result["cases"][0]["error"] and "0000003.wav" in output and "Traceback" not in output
    status, result, output = run(data, *QUICK, "--num-workers", workers, "--on-error", "skip", "--batch-size", 1)
    assert status == 0 and {epoch["samples"] for epoch in result["cases"][0]["epochs"]} == {20}
    assert "0000003.wav" in result["cases"][0]["unreadable"][0] and "Skipped 1 unreadable file" in output


@pytest.mark.parametrize(
    ("transform", "workers", "cause"),
    [
        ("broken", 1, "KeyError: 'no such field' (in the transform, on '00000"),
        ("forgetful", 0, "returned None"),
        ("stuck", 0, "No progress for 1 s"),
        ("stuck", 2, "No progress for 1 s"),
    ],
)
def test_a_bad_transform_fails_its_case(run, data, transform, workers, cause):
    flags = (
        "--transform",
        f"transforms:{transform}",
        "--num-workers",
        workers,
        "--timeout",
        1 if transform == "stuck" else 60,
        "--start-method",
        "fork",  # other workers get two minutes more for their imports
    )
    status, result, _ = run(data, *QUICK, *flags)
    assert status == 1 and cause in result["cases"][0]["error"]


def test_the_soft_open_file_limit_is_raised_and_this_is_said(data):
    def lower():
        resource.setrlimit(resource.RLIMIT_NOFILE, (48, 4096))

    flags = ("--num-workers", 4, "--batch-size", 1, "--transform", "transforms:many_tensors")
    status, _, output = launch(*LOADERBENCH, data, *QUICK, *flags, preexec_fn=lower)
    assert status == 0 and "Raised the soft open-file limit from 48" in output


def test_results_reopen_and_foreign_ones_are_refused(run, data, tmp_path):
    _, saved, _ = run(data.rename(data.with_name("caf\udce9 [b]\x1b")), *QUICK)
    assert (
        load_result(tmp_path / "result.json").cases[0].summary.samples_per_s
        == saved["cases"][0]["summary"]["samples_per_s"]
    )
    for content, message in [
        (json.dumps(saved | {"schema_version": 99}), "Upgrade"),
        (json.dumps(saved)[:500], "damaged"),
        (json.dumps(saved | {"cases": 3}), "damaged"),
        ("[]", "no schema_version"),
    ]:
        (tmp_path / "other.json").write_text(content)
        with pytest.raises(DataError, match=message):
            load_result(tmp_path / "other.json")


def test_only_the_same_run_is_resumed(run, data, capsys):
    def refusal(*flags):
        assert main(["run", str(data), *QUICK, *flags, "--resume", "-o", "result.json"]) == 2
        assert json.loads(Path("result.json").read_text()) == saved
        return capsys.readouterr().err

    saved = run(data, *QUICK, "--num-workers", 0)[1]
    assert "measured with batch_size = 8" in refusal("--num-workers", "0", "--batch-size", "4")
    (data / "wavs/0000003.wav").unlink()
    assert "measured with 21 samples" in refusal("--num-workers", "0")
    saved = run("tune", data, *QUICK, "--max-workers", 0, "--engine", "direct")[1]
    assert "is a result of tune" in refusal()


def test_real_recordings(run, public_data):
    status, result, _ = run(public_data / "digits", *QUICK, "--max-seconds", 0)
    decoded = result["cases"][0]["summary"]["decoded"]
    assert status == 0 and (decoded["fast"], decoded["library"], decoded["rates"]) == (1200, 0, {"8000": 600})


@pytest.mark.parametrize(("backend", "is_charged"), [("memmap", False), ("lmdb", False), ("pt-shards", True)])
def test_a_slow_first_batch_counts_in_a_warm_rate_only_where_it_may_have_read_ahead(run, data, backend, is_charged):
    flags = ("--engine", "direct", "--num-workers", 1, "--batch-size", 2, "--no-shuffle", "--epochs", 1)
    slow = ("--transform", "transforms:slow_at_the_first_sample")
    _, result, output = run(data, "-a", "wavs", "--backend", backend, *flags, *slow)
    (rank,) = result["cases"][0]["epochs"][-1]["ranks"]
    assert rank["first_batch_seconds"] >= 1 and (rank["seconds"] > rank["wall_seconds"] - 0.5) == is_charged, output

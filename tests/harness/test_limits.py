"""Real limits on open files and shared memory."""

import re
import resource
import subprocess

import pytest

from helpers import LOADERBENCH, QUICK, corpus, launch


def open_files(count):
    return lambda: resource.setrlimit(resource.RLIMIT_NOFILE, (count, count))


@pytest.mark.slow
def test_a_low_hard_limit_gives_the_remedy_and_exactly_that_limit_is_enough(tmp_path):
    flags = (corpus(tmp_path / "d", 160, max_seconds=0.06), *QUICK, "--num-workers", 16, "--batch-size", 1)
    status, result, output = launch(*LOADERBENCH, *flags, preexec_fn=open_files(64))
    assert status == 1 and result["cases"][0]["status"] == "skipped" and "Traceback" not in output
    advised = int(re.search(r"ulimit -n (\d+)", output)[1])
    lagging = ("--transform", "transforms:lagging", "--max-seconds", 0, "--epochs", 1)
    status, result, output = launch(*LOADERBENCH, *flags, *lagging, preexec_fn=open_files(advised))
    case = result["cases"][0]
    assert status == 0 and case["epochs"][1]["samples"] == 160, output
    assert 64 < case["epochs"][0]["ranks"][0]["open_files"] <= case["limits"]["open_files"] <= advised


@pytest.mark.slow
def test_what_tune_advises_is_enough_for_a_lagging_worker(tmp_path):
    flags = (corpus(tmp_path / "d", 80, max_seconds=0.06), *QUICK, "--batch-size", 1, "--max-seconds", 0.1)
    tuned = launch(*LOADERBENCH, "tune", *flags, "--transform", "transforms:slower", "--max-workers", 2)[1]
    advice = tuned["recommendation"]
    searched = {(c["config"]["num_workers"], c["config"]["prefetch_factor"]): c for c in tuned["cases"][::-1]}
    alone = searched[advice["num_workers"], advice["prefetch_factor"]]
    assert alone["stage"] == "search" and advice["direct_case"] and advice["num_workers"] > 1
    assert tuned["cases"][advice["case"]]["limits"]["open_files"] == pytest.approx(alone["limits"]["open_files"], abs=4)

    lagging = ("--config", advice["workload"], "--transform", "transforms:lagging", "--max-seconds", 0, "--epochs", 1)
    status, result, output = launch(*LOADERBENCH, *lagging, preexec_fn=open_files(advice["open_files"]))
    assert status == 0 and result["cases"][0]["epochs"][1]["samples"] == 80, output


def test_what_a_transform_adds_is_checked_at_its_first_batches(data):
    flags = ("--transform", "transforms:many_tensors", "--batch-size", 1, "--num-workers", 0, 1, 4)
    _, result, output = launch(*LOADERBENCH, data, *QUICK, *flags, preexec_fn=open_files(80))
    assert [case["status"] == "ok" for case in result["cases"]] == [True, False, False], output
    assert all("ulimit -n" in case["error"] for case in result["cases"][1:])


@pytest.mark.parametrize("flags", [(), ("--transform", "transforms:large")])
def test_a_tiny_dev_shm_gives_the_remedy(data, flags):
    tiny = ["unshare", "--mount", "sh", "-c", 'mount -t tmpfs -o size=256k tmpfs /dev/shm && exec "$@"', "sh"]
    if subprocess.run([*tiny, "true"], capture_output=True).returncode:
        pytest.skip("needs the right to mount a tmpfs")
    _, result, output = launch(*tiny, *LOADERBENCH, data, *QUICK, "--num-workers", 0, 2, *flags)
    assert result["cases"][0]["status"] == "ok" and "--shm-size" in result["cases"][1]["error"], output

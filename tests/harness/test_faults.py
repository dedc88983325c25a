"""Real processes, broken in the middle of a run. docs/faults.md states the times that are held to here."""

import contextlib
import json
import os
import signal
import subprocess
from pathlib import Path

import psutil
import pytest

from helpers import LOADERBENCH, QUICK, has_measured, two_ranks, wait_for
from loaderbench import load_result
from loaderbench.harness.feeds.direct import DirectFeed

TIMEOUT = 5
LONG = (
    *QUICK,
    "--epochs",
    999,
    "--batch-size",
    2,
    "--no-shuffle",
    "--transform",
    "transforms:fault",
    "--timeout",
    TIMEOUT,
)


@contextlib.contextmanager
def running(*command, fault="0 none", output="launched.json", seconds=15):
    """Gives the process once it has measured an epoch; then waits for its end, and checks what is left."""
    mark = {"FAULT": fault, "FAULT_TEST": os.getcwd()}
    with open("log", "w") as log:
        process = subprocess.Popen(
            [*map(str, command), "-o", str(output)],
            env=os.environ | mark,
            stdout=log,
            stderr=log,
            start_new_session=True,
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # a background shell ignores it
        )
    seen = {}

    def family():
        for each in psutil.process_iter():
            with contextlib.suppress(psutil.Error, ProcessLookupError):
                if os.getsid(each.pid) == process.pid or each.environ().get("FAULT_TEST") == mark["FAULT_TEST"]:
                    seen[each.pid] = each
        return list(seen.values())

    try:
        wait_for(lambda: has_measured(output), process)
        others = [each for each in family() if each.pid != process.pid]
        yield process
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(seconds)
        alive = psutil.wait_procs({*others, *family()}, timeout=seconds if process.returncode == -9 else 3)[1]
        assert not [each for each in alive if each.status() != psutil.STATUS_ZOMBIE], Path("log").read_text()
        assert not [path for pid in seen for path in Path("/dev/shm").glob(f"torch_{pid}_*")]
        assert any(case.timed for case in load_result(output).cases)
    finally:
        for each in family():
            with contextlib.suppress(psutil.Error):
                each.kill()
        process.wait()


def said(message):
    log = Path("log").read_text()
    return log.count(message) == 1 or pytest.fail(log)


@pytest.mark.parametrize(
    ("fault", "flags", "seconds", "message"),
    [
        ("1 kill", ("--num-workers", 1), 15, "Failed: Rank 1 on"),
        ("1 kill", ("--num-workers", 1, "--engine", "direct"), 15, "was killed by signal 9"),
        ("1 kill", ("--num-workers", 0), 15, "loaderbench: Rank 1 on"),
        ("1 freeze", ("--num-workers", 0), TIMEOUT + 20, "has been silent for 5 s"),
    ],
    ids=["worker killed", "direct worker killed", "rank killed", "rank stuck"],
)
@pytest.mark.slow
def test_a_process_dies_or_freezes(data, fault, flags, seconds, message):
    with running(*LOADERBENCH, data, *LONG, "--ranks", 2, *flags, fault=fault, seconds=seconds) as process:
        Path("armed").touch()
    assert process.returncode == 1 and said(message)


@pytest.mark.parametrize("damage", ["corrupt", "vanished", "never returns"])
@pytest.mark.slow
def test_a_file_of_one_rank(data, damage):
    file = data / "wavs/0000009.wav"  # unshuffled, the odd samples are rank 1's
    flags = ("--ranks", 2, "--num-workers", 0, "--step-time", 0.001)
    with running(*LOADERBENCH, data, *LONG, *flags, seconds=TIMEOUT + 15) as process:
        if damage == "vanished":
            file.unlink()
        else:
            os.mkfifo("new") if damage == "never returns" else Path("new").write_bytes(b"junk")
            os.replace("new", file)
    assert process.returncode == 1 and said("Failed: Rank 1 on")
    assert said("No progress for 5 s" if damage == "never returns" else "Cannot load")


def test_an_idle_worker_that_is_killed_fails_only_its_own_case(run, data, monkeypatch):
    def stop(feed, real=DirectFeed.stop):
        real(feed)
        for pid in feed.workers():
            os.kill(pid, signal.SIGKILL)

    monkeypatch.setattr(DirectFeed, "stop", stop)
    flags = ("--engine", "direct", "torch", "--num-workers", 1)
    status, result, output = run(data, *QUICK, *flags)
    assert status == 1 and [case["status"] for case in result["cases"]] == ["failed", "ok"] and "signal 9" in output


@pytest.mark.slow
def test_the_launcher_is_killed(data):
    with running(*two_ranks(), "-m", "loaderbench", data, *LONG, "--num-workers", 1) as process:
        process.kill()
    assert said("the launcher or terminal is gone")


@pytest.mark.parametrize(("number", "ranks"), [(signal.SIGINT, 2), (signal.SIGTERM, 1)])
@pytest.mark.slow
def test_an_interrupt_and_then_resuming(data, run, number, ranks):
    flags = (data, *LONG, "--epochs", 8, "--num-workers", 1, 2, "--sharing-strategy", "file_system", "--ranks", ranks)
    with running(*LOADERBENCH, *flags) as process:
        os.killpg(process.pid, number) if number == signal.SIGINT else process.terminate()
    before = json.loads(Path("launched.json").read_text())
    assert process.returncode == 130 and said("Interrupted") and not before["complete"]
    if ranks == 1:
        command = [*LOADERBENCH, *map(str, flags), "-o", "launched.json", "--resume"]
        subprocess.run(command, env=os.environ | {"FAULT": "0 none"}, check=True, timeout=90)
        after = json.loads(Path("launched.json").read_text())
        assert after["complete"] and [sum(not e["warmup"] for e in case["epochs"]) for case in after["cases"]] == [8, 8]
        kept = next(case for case in before["cases"] if case["summary"])
        assert kept["epochs"] in [case["epochs"][: len(kept["epochs"])] for case in after["cases"]]


def test_the_disk_fills(data, small_disk):
    with running(*LOADERBENCH, data, *LONG, "--num-workers", 0, output=small_disk / "result.json") as process:
        pass  # the result grows with every epoch
    assert process.returncode == 1 and said("No space left on device") and os.listdir(small_disk) == ["result.json"]


def test_an_output_that_cannot_be_written_is_found_before_measuring(data):
    done = subprocess.run([*LOADERBENCH, data, *QUICK, "-o", "/proc/none/r.json"], capture_output=True, text=True)
    assert done.returncode == 2 and "Cannot write /proc/none/r.json" in done.stderr and "Index" not in done.stderr

"""The shares that the profiler gives to functions, against what the same run took.

The planted functions do not spin on the CPU clock: on a busy machine, reading it hands the CPU over before the tick.
"""

import hashlib
import random
import signal
import time

import pytest

from loaderbench.probe import profiler, safety
from loaderbench.probe.stopwatch import Stopwatch, this_thread, timed


def in_python(seconds):
    end = time.perf_counter() + seconds
    while time.perf_counter() < end:
        sum(range(30))


def in_one_compiled_call(rounds):
    hashlib.pbkdf2_hmac("sha256", b"", b"", rounds)


def after_it(seconds):
    end = time.perf_counter() + seconds
    while time.perf_counter() < end:
        sum(range(30))


def cpu_seconds(function, amount):
    began = time.thread_time()
    function(amount)
    return time.thread_time() - began


@pytest.fixture
def stopwatch(monkeypatch):
    monkeypatch.setattr(safety, "has_failed", False)
    monkeypatch.setattr(this_thread, "stopwatch", Stopwatch())
    return this_thread.stopwatch


@pytest.mark.parametrize(
    ("first", "seconds"), [(in_python, 0.01), (in_one_compiled_call, 0.01), (in_one_compiled_call, 0.02)]
)
def test_batches_as_long_as_the_sampling_period_get_their_true_shares(first, seconds, stopwatch):
    amount = 0.7 * seconds
    if first is in_one_compiled_call:
        amount = round(amount * 100_000 / cpu_seconds(first, 100_000))
    in_first, steps = [], random.Random(0)

    def batch():
        in_first.append(cpu_seconds(first, amount))
        after_it(max(seconds - in_first[-1], 0.2 * seconds))

    end = time.thread_time() + 3
    while time.thread_time() < end:
        timed("dataset", batch)
        time.sleep(steps.uniform(0, 0.004))
    fields = stopwatch.work.fields(100)
    total, queued = (fields["stages"]["dataset"][name] for name in ("cpu", "queued"))
    sampled = sum(site["cpu"] for site in fields["sites"] if site["function"] == first.__name__)
    # Chance is allowed four standard errors. A thread that waited for a CPU starts at a tick, which may move one tick.
    allowed = 0.12 + min(1, queued / total) * profiler._TICK / seconds
    assert sampled / total == pytest.approx(sum(in_first) / total, abs=allowed)


def test_the_profiler_leaves_the_scripts_random_numbers_alone(stopwatch):
    before = random.getstate()
    timed("dataset", in_one_compiled_call, 500_000)
    assert random.getstate() == before and stopwatch.work.fields(1)["sites"][0]["function"] == "in_one_compiled_call"


def test_sampling_goes_on_after_a_signal_is_lost(stopwatch):
    def batch():
        handler = signal.signal(signal.SIGURG, signal.SIG_IGN)
        in_one_compiled_call(300_000)
        signal.signal(signal.SIGURG, handler)
        in_one_compiled_call(500_000)

    timed("dataset", batch)
    assert sum(site["cpu"] for site in stopwatch.work.fields(100)["sites"]) > 0

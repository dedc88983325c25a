"""Transforms with a known cost."""

import fcntl
import time
from typing import Any

DELAY = 0.02


def delay(sample: Any) -> Any:
    """Takes DELAY exactly: a sleep alone overshoots, so its end is spun."""
    end = time.perf_counter() + DELAY
    time.sleep(DELAY - 0.0006)
    while time.perf_counter() < end:
        pass
    return sample


_started = False


def delay_after_slow_start(sample: Any) -> Any:
    """Act as a transform that loads a tokenizer on its first call in each worker."""
    global _started
    if not _started:
        _started = True
        time.sleep(1)
    return delay(sample)


def delay_in_turn(sample: Any) -> Any:
    """Act as storage that serves one worker at a time."""
    with open(__file__) as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        return delay(sample)


def latency(sample: Any) -> Any:
    time.sleep(0.01)
    return sample


def compute(sample: Any) -> Any:
    """About 5 ms of Python, which holds the GIL."""
    sum(number * number for number in range(100_000))
    return sample

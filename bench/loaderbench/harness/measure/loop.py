"""The timing loop. It takes any iterable of batches and knows no format."""

import time
from array import array
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from loaderbench.harness.measure.consume import Consumer, arrays_in
from loaderbench.observer import Delivery, Tally

_TICK_SECONDS = 0.25
_WAITING_SHARE = 0.05  # of the steps' time: a loader that is awaited for less keeps up with them


@dataclass(frozen=True)
class LoopSettings:
    """How the timing loop runs an epoch.

    W workers deliver in rounds of W batches, so only whole rounds show their rate.
    """

    round: int = 1
    lead: int = 1  # the batches that hold the start-up: a whole number of rounds
    max_seconds: float = 0.0
    step_time: float = 0.0
    step_size: float | None = None  # the padded size at which a step takes step_time, if steps grow with that
    accum_steps: int = 1
    reads_ahead: bool = False  # the lead may fetch bytes that later batches are made of
    batches_by_length: bool = False  # so that a few rounds do not stand for the others
    has_new_workers: bool = True  # if so, the workers' start-up is in the lead too
    workers: int = 1  # the workers that make the lead side by side
    tail: int = 0  # batches at the end of a whole epoch that may have been made before the clock started


@dataclass
class Trace:
    """An epoch on one rank, with a number a batch in each array."""

    began: float  # when the loop asked for its first batch
    waits: "array[float]" = field(default_factory=lambda: array("d"))
    ends: "array[float]" = field(default_factory=lambda: array("d"))
    samples: "array[int]" = field(default_factory=lambda: array("q"))
    made: "array[float]" = field(default_factory=lambda: array("d"))  # each tally's made_at
    steps: "array[float]" = field(default_factory=lambda: array("d"))  # empty without a step time
    syncs: "array[float]" = field(default_factory=lambda: array("d"))
    tally: Tally = field(default_factory=Tally)
    lead_read_seconds: float = 0.0
    device_seconds: float = 0.0  # waiting at the end for copies to finish
    cut: bool = False


def batch_length(batch: Any) -> int:
    """The samples in a batch that came without a tally."""
    if isinstance(batch, Mapping) and isinstance(batch.get("key"), list):
        return len(batch["key"])
    if isinstance(batch, list) and batch and all(isinstance(item, Mapping | str) for item in batch):
        return len(batch)
    lengths = [len(array) for array in arrays_in(batch) if array.ndim]
    if isinstance(batch, list) and len(set(lengths)) > 1:  # ragged samples that were not collated
        return len(batch)
    if lengths:
        return lengths[0]
    if isinstance(batch, Mapping):
        return next((len(item) for item in batch.values() if isinstance(item, list | tuple)), 1)
    return len(batch) if isinstance(batch, list | tuple) else 1


def time_epoch(
    batches: Iterable[Any],
    consume: Consumer,
    settings: LoopSettings,
    sync: Callable[[], object] | None = None,
    tick: Callable[[Trace], object] | None = None,
    wind_down: Callable[[], bool] = lambda: False,
) -> Trace:
    """Consume ``batches`` until they end or the cap is reached. ``tick`` is called a few times a second.

    At the cap, ``wind_down`` may end ``batches`` after those that are under way. They were worked on while the
    clock ran, at the others' expense, so leaving them out would understate the rate.
    """
    clock = time.perf_counter
    trace = Trace(clock())
    asked = trace.began
    deadline, next_tick = float("inf"), asked
    for number, batch in enumerate(batches, 1):
        trace.waits.append(clock() - asked)
        step_time = settings.step_time
        if type(batch) is Delivery:
            batch, tally = batch
            trace.tally.add(tally)
            trace.samples.append(tally.samples)
            trace.made.append(tally.made_at)
            if settings.step_size:
                step_time *= tally.longest * (tally.samples + tally.repeated) / settings.step_size
        else:
            trace.samples.append(batch_length(batch))
        consume(batch)
        del batch  # so that freeing it is not timed as waiting for the next
        if settings.step_time:
            consume.finish()  # a real step cannot start before its batch is on the device
            started = clock()
            time.sleep(step_time)
            stepped = clock()
            trace.steps.append(stepped - started)
            if sync and number % settings.accum_steps == 0:
                sync()
            trace.syncs.append(clock() - stepped)
        asked = clock()
        trace.ends.append(asked)
        if number == settings.lead:
            deadline = asked + settings.max_seconds if settings.max_seconds else float("inf")
            trace.lead_read_seconds = trace.tally.read_seconds
        elif asked >= deadline and number % settings.round == 0 and number >= settings.lead + settings.accum_steps:
            trace.cut, deadline = True, float("inf")
            keeps_up = sum(trace.waits) < _WAITING_SHARE * sum(trace.steps)  # then more steps would only take time
            if keeps_up or not wind_down():
                break
        if tick and asked >= next_tick:
            tick(trace)
            next_tick = asked + _TICK_SECONDS
    ended = clock()
    consume.finish()
    trace.device_seconds = clock() - ended
    return trace

"""Turning a trace into one rank's figures, with start-up kept apart. docs/method.md explains why."""

import numpy as np

from loaderbench.harness.measure.loop import LoopSettings, Trace
from loaderbench.results import stats
from loaderbench.results.schema import RankEpoch, Stage

_TIMELINE_POINTS = 100
_MOST_OUTER_ROUNDS = 3  # usual rounds that the first and the last may take together, filling and emptying included


def _window(trace: Trace, settings: LoopSettings) -> slice:
    """Return the batches to time: the whole rounds after the start-up.

    A short last round is left out, since it has idle workers, or a full step for few samples.
    """
    count = len(trace.samples)
    end = count - count % settings.round
    if end == count and trace.samples[-1] < max(trace.samples):
        end -= settings.round
    if settings.tail and not trace.cut:
        end -= settings.tail
        if end < settings.lead + 2 * settings.round:
            return slice(0, 0)
    return slice(settings.lead, end)


def _without_filling(trace: Trace, settings: LoopSettings, window: slice) -> slice:
    """Return ``window`` less its first and last round, which fill and empty the pipeline, where that is all they do.

    They stay if they hold a stall, or work for the rounds between: a worker is a whole batch ahead at either new end,
    or the reader reads ahead. Steps hide the filling, since the workers are let go early.
    """
    start, stop = window.start + settings.round, window.stop - settings.round
    rounds = (stop - start) // settings.round
    if rounds < 2 or not trace.made or settings.reads_ahead or settings.step_time or settings.batches_by_length:
        return window
    ends = trace.ends
    are_in_step = all(min(trace.made[at : at + settings.round]) > ends[at - 1] for at in (start, stop))
    whole, inner = ends[window.stop - 1] - ends[window.start - 1], ends[stop - 1] - ends[start - 1]
    has_stall = whole - inner > _MOST_OUTER_ROUNDS * inner / rounds
    return slice(start, stop) if are_in_step and not has_stall else window


def _timeline(times: np.ndarray, waits: np.ndarray) -> list[tuple[float, float]]:
    stretches = np.array_split(np.arange(len(waits)), min(len(waits), _TIMELINE_POINTS))
    longest = [stretch[waits[stretch].argmax()] for stretch in stretches]
    return [(round(float(times[at]), 6), round(float(waits[at]), 7)) for at in longest]


def _read_ahead(trace: Trace, settings: LoopSettings, assigned: int | None, start_seconds: float) -> float:
    """The time that the untimed lead spent fetching for later batches, such as a whole shard.

    Without new workers, that is all that it took beyond other batches. A cut epoch is charged its share.
    """
    later = len(trace.ends) - settings.lead
    if settings.has_new_workers:
        usual = (trace.tally.read_seconds - trace.lead_read_seconds) / later
        seconds = (trace.lead_read_seconds - settings.lead * usual) / settings.workers
    else:
        seconds = start_seconds - settings.lead * (trace.ends[-1] - trace.ends[settings.lead - 1]) / later
    return max(0.0, seconds) * (trace.tally.samples / assigned if trace.cut and assigned else 1)


def reduce(trace: Trace, settings: LoopSettings, start_seconds: float = 0.0, assigned: int | None = None) -> RankEpoch:
    """Turn a trace into one rank's figures. ``start_seconds`` is what starting the loader took before the loop."""
    if not trace.ends:
        return RankEpoch(assigned=assigned)
    ends, waits, counts = np.array(trace.ends) - trace.began, np.array(trace.waits), np.array(trace.samples)
    steps, syncs, samples = np.array(trace.steps), np.array(trace.syncs), int(counts.sum())
    wall = start_seconds + ends[-1] + trace.device_seconds
    window = _without_filling(trace, settings, _window(trace, settings))
    steady = bool(counts[window].sum())
    if steady:
        timed = ends[window.stop - 1] - ends[window.start - 1] + trace.device_seconds
        scale = samples / int(counts[window].sum())
        if settings.reads_ahead and not settings.step_time:  # in training it would overlap the steps, bar the first
            timed += _read_ahead(trace, settings, assigned, start_seconds) / scale
        seconds = timed * scale
    else:
        window, scale = slice(len(ends)), 1
        seconds = timed = wall  # so utilization has the start-up in it, as the rate has
    tally = trace.tally
    return RankEpoch(
        samples=samples,
        seconds=float(seconds),
        wall_seconds=float(wall),
        first_batch_seconds=float(start_seconds + waits[0]),
        steady=steady,
        cut=trace.cut and samples + len(tally.unreadable) != assigned,
        assigned=assigned,
        repeated=tally.repeated,
        batches=len(ends),
        utilization=float(steps[window].sum() / timed) if len(steps) else None,
        sync_seconds=float(syncs[window].sum() * scale),
        bytes_read=tally.bytes_read,
        bytes_used=tally.bytes_used,
        requests=len(tally.request_seconds),
        retries=tally.retries,
        slow_requests=tally.slow_requests,
        request_histogram=stats.histogram(np.array(tally.request_seconds)),
        cache_hits=tally.cache_hits,
        cache_misses=tally.cache_misses,
        audio_seconds=tally.audio_seconds,
        payload_bytes=tally.payload_bytes,
        padded_bytes=tally.padded_bytes,
        consume_seconds=float(ends[-1] - waits.sum() - steps.sum() - syncs.sum() + trace.device_seconds),
        stage_times=[Stage(stage, annotation, seconds) for (stage, annotation), seconds in tally.stages.items()],
        staged_samples=tally.staged_samples,
        decoded=tally.files,
        unreadable=len(tally.unreadable),
        wait_histogram=stats.histogram(waits[window.start :]) if steady else {},
        wait_timeline=_timeline(ends[window.start :], waits[window.start :]) if steady else [],
    )

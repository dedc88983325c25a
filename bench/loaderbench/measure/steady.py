"""From a trace to one rank's figures, with start-up kept apart. docs/method.md explains why."""

import numpy as np

from loaderbench.measure.loop import Pace, Trace
from loaderbench.results import stats
from loaderbench.results.schema import RankEpoch

_TIMELINE_POINTS = 100


def _window(trace: Trace, pace: Pace) -> slice:
    """The whole rounds after the start-up. Workers stand idle in a last round that is short."""
    count = len(trace.samples)
    end = count - count % pace.round
    if pace.round > 1 and end == count > pace.lead + pace.round and trace.samples[-1] < max(trace.samples):
        end -= pace.round
    return slice(pace.lead, end)


def _timeline(times: np.ndarray, waits: np.ndarray) -> list[tuple[float, float]]:
    stretches = np.array_split(np.arange(len(waits)), min(len(waits), _TIMELINE_POINTS))
    longest = [stretch[waits[stretch].argmax()] for stretch in stretches]
    return [(round(float(times[at]), 6), round(float(waits[at]), 7)) for at in longest]


def reduce(trace: Trace, pace: Pace, start_seconds: float = 0.0) -> RankEpoch:
    """``start_seconds`` is what starting the loader took before the loop began."""
    if not trace.ends:
        return RankEpoch()
    ends, waits, counts = np.array(trace.ends) - trace.began, np.array(trace.waits), np.array(trace.samples)
    steps, syncs, samples = np.array(trace.steps), np.array(trace.syncs), int(counts.sum())
    wall = start_seconds + ends[-1] + trace.device_seconds
    window = _window(trace, pace)
    steady = bool(counts[window].sum())
    if steady:
        timed = ends[window.stop - 1] - ends[window.start - 1] + trace.device_seconds
        scale = samples / int(counts[window].sum())
        seconds = timed * scale
    else:
        window, seconds, scale = slice(1, len(ends)), wall, 1
        timed = ends[-1] - ends[0]
    tally = trace.tally
    return RankEpoch(
        samples=samples,
        seconds=float(seconds),
        wall_seconds=float(wall),
        first_batch_seconds=float(start_seconds + waits[0]),
        steady=steady,
        cut=trace.cut,
        batches=len(ends),
        utilization=float(steps[window].sum() / timed) if len(steps) > 1 else None,
        sync_seconds=float(syncs[window].sum() * scale),
        bytes_read=tally.bytes_read,
        audio_seconds=tally.audio_seconds,
        payload_bytes=tally.payload_bytes,
        padded_bytes=tally.padded_bytes,
        files=dict(tally.files),
        unreadable=len(tally.unreadable),
        wait_histogram=stats.histogram(waits[window.start :]),
        wait_timeline=_timeline(ends[window.start :], waits[window.start :]) if len(ends) > window.start else [],
    )

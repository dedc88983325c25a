"""Counts reach the tally of whoever asked, once."""

import numpy as np
import pytest
import soundfile
import torch

from loaderbench import autocollate
from loaderbench.io.ranged import read_range
from loaderbench.loading.opening import open_catalog
from loaderbench.loading.stages.pipeline import Pipeline
from loaderbench.observer import Collector, Observer, Tally, current, observing
from loaderbench.system.threads import in_parallel


@pytest.fixture
def pipeline(tmp_path):
    (tmp_path / "wavs").mkdir()
    for seconds in (1, 2):
        soundfile.write(tmp_path / f"wavs/{seconds}.wav", np.zeros(8000 * seconds), 8000)
    return Pipeline(open_catalog(tmp_path, ["wavs"]))


def test_an_inner_block_keeps_its_counts_to_itself():
    with observing() as outer:
        with observing() as inner:
            autocollate([torch.ones(1), torch.ones(3)])
        autocollate([torch.ones(2)])
    assert (inner.payload_bytes, inner.padded_bytes, outer.payload_bytes) == (16, 24, 8)


def test_counts_that_nobody_observes_take_no_memory():
    current.tally.request_seconds.append(1.0)
    current.tally.add(Tally(request_seconds=[1.0], unreadable=["a"]))
    assert not current.tally.request_seconds and not current.tally.unreadable


@pytest.mark.parametrize("jobs", [1, 4])
def test_what_threads_read_is_counted_for_the_asker(jobs):
    with observing() as tally:
        list(in_parallel(lambda size: read_range(__file__, 0, size), range(101), jobs))
    assert tally.bytes_read == 5050


def test_a_collector_adds_up_the_samples(pipeline):
    with observing() as tally:
        list(pipeline._replace(observer=Collector()).each())
    assert (tally.samples, tally.audio_seconds, tally.longest, tally.bytes_read) == (2, 3, 2, 2 * 44 + 48000)


@pytest.mark.parametrize("times", [False, True])
def test_only_an_observer_that_times_stages_hears_of_them(pipeline, times):
    laps = []

    class Listener(Observer):
        times_stages = times

        def lap(self, stage):
            laps.append(stage)

    list(pipeline._replace(observer=Listener()).each())
    assert set(laps) == ({"open", "read", "decode"} if times else set())

"""The arithmetic behind the figures, on traces and epochs whose truth is known."""

from array import array

import numpy as np
import pytest
import torch

from loaderbench.harness.measure import steady
from loaderbench.harness.measure.consume import Consumer
from loaderbench.harness.measure.loop import LoopSettings, Trace, batch_length, time_epoch
from loaderbench.reports import units
from loaderbench.results import stats
from loaderbench.results.schema import Epoch, RankEpoch
from loaderbench.results.summary import epoch_rate


def rounds_of(workers, counts, start_up):
    """The trace of workers that each take a second a batch."""
    ends = [start_up + 1 + number // workers for number in range(len(counts))]
    return Trace(0, array("d", np.diff([0, *ends])), array("d", ends), array("q", counts))


@pytest.mark.parametrize("workers", [1, 4])
@pytest.mark.parametrize("batches", [8, 13, 16])
def test_start_up_and_a_ragged_end_stay_out_of_the_rate(workers, batches):
    run = steady.reduce(rounds_of(workers, [8] * batches, start_up=30), LoopSettings(workers, workers), start_seconds=2)
    assert run.samples == 8 * batches and run.steady
    assert run.samples / run.seconds == pytest.approx(8 * workers)
    assert run.first_batch_seconds == 33 and run.wall_seconds > 33


@pytest.mark.parametrize("workers", [1, 2])
def test_a_short_last_batch_is_never_timed(workers):
    settings = LoopSettings(workers, workers)
    run = steady.reduce(rounds_of(workers, [8] * (3 * workers - 1) + [1], start_up=0), settings)
    assert run.samples / run.seconds == pytest.approx(8 * workers)
    assert not steady.reduce(rounds_of(workers, [8] * (2 * workers - 1) + [1], start_up=0), settings).steady


def passed_on(made, passing):
    """The trace of batches that were made at these times after a lead of four, and took ``passing`` to arrive."""
    ends = np.maximum.accumulate([0] * 4 + [at + passing for at in made])
    waits, counts = array("d", np.diff([0, *ends])), array("q", [8] * len(ends))
    return Trace(0, waits, array("d", ends), counts, made=array("d", [0] * 4 + made))


@pytest.mark.parametrize("rounds", [4, 9])
def test_filling_and_emptying_the_pipeline_stay_out_of_the_rate(rounds):
    made = [1 + number // 4 + 0.05 * (number % 4) for number in range(4 * rounds)]
    run = steady.reduce(passed_on(made, passing=0.5), LoopSettings(4, 4))
    assert run.samples / run.seconds == pytest.approx(32)


@pytest.mark.parametrize("stalled", range(4))
def test_a_stall_counts_in_whichever_round_it_falls(stalled):
    made = [1 + number // 4 + 4 * (number % 4 == 0 and number // 4 >= stalled) for number in range(16)]
    run = steady.reduce(passed_on(made, passing=0), LoopSettings(4, 4))
    assert run.samples / run.seconds == pytest.approx(16)


def test_all_rounds_count_where_batches_differ_by_length():
    trace = passed_on([1 + number // 4 for number in range(20)], passing=0)
    trace.samples[8:16] = array("q", [40] * 8)
    run = steady.reduce(trace, LoopSettings(4, 4, batches_by_length=True))
    assert run.samples / run.seconds == pytest.approx(4 * 24)


def test_work_that_workers_did_ahead_stays_in_the_rate():
    """The storage serves a batch a second, and all of one worker's before the next worker's."""
    made = [1 + number // 4 + 5 * (number % 4) for number in range(20)]
    run = steady.reduce(passed_on(made, passing=0), LoopSettings(4, 4))
    assert run.samples / run.seconds == pytest.approx(8)


def test_a_shard_fetched_for_the_first_batch_is_charged():
    trace = rounds_of(1, [8] * 10, start_up=5)
    trace.lead_read_seconds = trace.tally.read_seconds = 5
    assert steady.reduce(trace, LoopSettings(reads_ahead=True)).seconds == pytest.approx(15)


def test_an_epoch_of_one_round_is_marked_and_keeps_its_start_up():
    run = steady.reduce(rounds_of(4, [8, 8, 5], start_up=30), LoopSettings(4, 4))
    assert (run.steady, run.samples, run.seconds) == (False, 21, 31)


def test_the_cap_stops_at_the_end_of_a_round():
    trace = time_epoch(iter(lambda: [1, 2], None), Consumer(torch.device("cpu")), LoopSettings(3, 3, max_seconds=1e-9))
    assert trace.cut and list(trace.samples) == [2] * 6


@pytest.mark.parametrize("cut", [True, False])
def test_the_slowest_rank_sets_the_time(cut):
    fast, slow = (50, 1), ((10, 1) if cut else (100, 10))
    ranks = [RankEpoch(samples=n, seconds=s, cut=cut, assigned=100) for n, s in (fast if cut else (100, 2), slow)]
    assert epoch_rate(Epoch(warmup=False, seconds=1, samples=1, ranks=ranks)) == pytest.approx(20)


@pytest.mark.parametrize("paired", [True, False])
def test_intervals_hold_the_truth_95_times_in_100(paired):
    draws = np.exp(np.random.default_rng(0).normal(0, 0.2, (2000, 2, 5))).tolist()
    assert 0.03 < np.mean([stats.mean(a).excludes(1) for a, _ in draws]) < 0.065
    assert 0.03 < np.mean([stats.ratio(a, b, paired).excludes(1) for a, b in draws]) < 0.065


def test_percentiles_merge_over_histograms():
    waits = np.random.default_rng(0).lognormal(-6, 1, 5000)
    parts = [stats.histogram(part) for part in np.split(waits, 5)]
    for share in (0.5, 0.99):
        assert stats.percentile(parts, share) == pytest.approx(np.quantile(waits, share), rel=0.02)


def test_consuming_reads_every_page_of_a_map(tmp_path):
    import psutil

    np.save(tmp_path / "big.npy", np.ones(2**22, "u1"))
    mapped = np.load(tmp_path / "big.npy", mmap_mode="c")
    Consumer(torch.device("cpu"))({"deep": ([torch.from_numpy(mapped)],)})
    assert sum(m.rss for m in psutil.Process().memory_maps() if m.path.endswith("big.npy")) >= 2**22


@pytest.mark.parametrize(
    "batch",
    [
        torch.ones(3, 5),
        [torch.ones(3, 2), torch.ones(3)],
        {"x": np.ones((3, 1))},
        ["a", "b", "c"],
        [{"x": torch.ones(9)}] * 3,
        {"t": list("abc")},
    ],
)
def test_samples_are_counted_in_a_foreign_batch(batch):
    assert batch_length(batch) == 3


def test_units():
    assert [units.number(x) for x in (12345, 99.96, 1.5, 0)] == ["12,300", "100", "1.50", "0"]
    assert [units.duration(x) for x in (0.00005, 0.9999, 7200)] == ["50.0 µs", "1.00 s", "2.00 h"]

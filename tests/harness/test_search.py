"""tune's search, on made-up curves and a made-up clock."""

import math
import random
from collections import defaultdict
from statistics import geometric_mean

import pytest

from loaderbench.harness.studies.search import Goal, Score, Search, WorkerSetting

PROBE_SECONDS = 0.5


class Machine:
    """Each probe takes its length, and a little for each worker. A rate of ``demand`` keeps a step fed."""

    def __init__(
        self, curve, budget=60.0, demand=math.inf, noise=0.0, seed=0, max_workers=64, pinned=False, start=0.0, wanted=1
    ):
        self.start, self.wanted = start, wanted
        self.curve, self.left, self.demand, self.noise = curve, budget, demand, noise
        self.random, self.rates = random.Random(seed), defaultdict(list)
        self.search = Search(Goal(budget, 0.9, max_workers), PROBE_SECONDS, self.probe, lambda: self.left)
        self.finalists = self.search.run(2, pinned)

    def probe(self, setting):
        self.left -= PROBE_SECONDS + 0.02 * setting.workers + self.start
        rates = self.rates[setting]
        rates.append(min(self.curve(setting) * self.random.lognormvariate(0, self.noise), self.demand))
        rate = geometric_mean(rates) if all(rates) else 0.0
        return Score(rate, len(rates), rate / self.demand, workers_wanted=self.wanted)

    @property
    def workers_tried(self):
        return sorted({setting.workers for setting in self.rates})


def up_to(cores):
    return lambda setting: 100 * min(max(setting.workers, 1), cores)


@pytest.mark.parametrize("cores", [2, 3, 4, 6, 8, 12, 16])
def test_it_finds_the_knee_of_a_curve_that_levels_off(cores):
    machine = Machine(up_to(cores))
    assert machine.finalists[0] == WorkerSetting(cores, 1, False) and not machine.search.cut_short
    assert max(machine.workers_tried) < 8 * cores


def test_no_workers_win_where_handing_over_costs_more_than_loading():
    machine = Machine(lambda setting: 300 if setting.workers else 1000)
    assert machine.finalists == [WorkerSetting(0, 2, False)] and machine.workers_tried == [0, 1, 2, 4]


def test_it_climbs_to_the_most_workers_allowed_and_no_further():
    machine = Machine(up_to(1000), max_workers=24)
    assert machine.finalists[0].workers == max(machine.workers_tried) == 24


def test_with_a_step_the_cheapest_setting_that_feeds_it_wins_over_faster_ones():
    machine = Machine(up_to(1000), demand=640)
    assert machine.finalists[0].workers == 6 and max(machine.workers_tried) == 16


def test_deeper_prefetch_and_pinning_are_kept_only_where_they_pay():
    def curve(setting):
        return up_to(4)(setting) * (1.3 if setting.prefetch == 4 else 1) * (gain if setting.pinned else 1)

    for gain in (1, 1.5):
        assert Machine(curve, pinned=True).finalists[0] == WorkerSetting(4, 4, gain > 1)


def test_a_setting_that_fails_ends_the_climb_and_is_never_picked():
    machine = Machine(lambda setting: up_to(64)(setting) if setting.workers < 8 else 0)
    assert machine.finalists[0].workers == 7 and max(machine.workers_tried) == 8
    assert Machine(lambda setting: 0).finalists == []


@pytest.mark.parametrize("budget", [4, 6, 12, 30])
def test_it_leaves_the_time_to_confirm_its_pick(budget):
    machine = Machine(up_to(1000), budget)
    assert machine.left >= machine.search.seconds_to_confirm(machine.finalists[:1])
    assert machine.search.cut_short == (max(machine.workers_tried) < 64)


def test_noise_seldom_keeps_a_near_best_setting_from_the_finalists():
    searches = [Machine(up_to(8), noise=0.1, seed=seed) for seed in range(200)]
    assert sum(any(setting.workers >= 8 for setting in machine.finalists) for machine in searches) >= 190


def test_a_slow_start_is_not_multiplied_by_the_workers_and_the_budget_is_spent():
    machine = Machine(up_to(8), budget=30, start=4, wanted=8)
    confirming = machine.search.seconds_to_confirm(machine.finalists[:1])
    assert machine.finalists[0].workers == 8 and 0 <= machine.left - confirming < 5


def test_it_never_advises_from_one_point():
    machine = Machine(up_to(8), budget=1, start=4, wanted=4)
    assert machine.workers_tried == [0, 4] and machine.search.cut_short


def test_a_jump_that_goes_too_far_is_walked_back():
    assert Machine(up_to(3), wanted=16).finalists[0].workers == 3

"""Short probes of loader settings, until a few finalists are left or the time for searching is up."""

import time
from collections.abc import Iterable
from typing import NamedTuple

from loaderbench.harness.case import Case, changed
from loaderbench.harness.runner.runner import BAR, Runner
from loaderbench.results.schema import CaseResult

_NEAR_BEST = 0.95
_LUCK = 0.2  # by how much one short probe may understate a setting; more probes narrow it
_MOST_PROBES = 4  # of one setting
_SEARCH_SHARE = 0.6  # of the budget; the rest confirms
LEAST_ROUNDS = 3  # to confirm with: a warm-up, and the two epochs that an interval needs


class Goal(NamedTuple):
    budget: float
    utilization: float
    max_workers: int | None


class Setting(NamedTuple):
    """They sort from cheap to dear."""

    workers: int
    prefetch: int
    pinned: bool

    @property
    def in_flight(self) -> int:
        return max(self.workers * (self.prefetch + 1), 1)


def _rate(record: CaseResult) -> float:
    return record.summary.samples_per_s if record.summary else 0.0


class Search:
    def __init__(self, runner: Runner, case: Case, goal: Goal, began: float) -> None:
        """``case.max_seconds`` is the length of a probe."""
        self.runner, self.case, self.goal, self._began = runner, case, goal, began
        self.tried: dict[Setting, CaseResult] = {}
        self.cut_short = False
        self._took: dict[Setting, float] = {}  # each one's last probe, from starting its workers to ending them
        self._bar = runner.session.console.bar("Searching", 1, shape=BAR)

    def left(self) -> float:
        """The seconds left of the budget. All ranks go by one clock, so that they decide alike."""
        return self.goal.budget - self.runner.session.ranks.gather(time.monotonic() - self._began)[0]

    def overhead(self, setting: Setting) -> float:
        """What an epoch takes beyond its cap: starting the workers, and finishing what they have prefetched."""
        like = min(self._took, key=lambda other: abs(other.in_flight - setting.in_flight))
        return max(self._took[like] - self.case.max_seconds, 0) * max(setting.in_flight / like.in_flight, 1)

    def case_for(self, setting: Setting, **changes: object) -> Case:
        workers, prefetch, pinned = setting
        return changed(self.case, num_workers=workers, prefetch_factor=prefetch, pin_memory=pinned, **changes)

    def _affords(self, setting: Setting, left: float, climbing: bool) -> bool:
        """Doubling the workers can double the rate, so a climb need only leave the time to confirm its last step."""
        cost = self.overhead(setting) + self.case.max_seconds
        reserve = LEAST_ROUNDS * (self.overhead(setting if climbing else self.best()) + self.case.max_seconds)
        return left - cost >= (reserve if climbing else max(2 * reserve, (1 - _SEARCH_SHARE) * self.goal.budget))

    def _probe(self, setting: Setting, climbing: bool = False) -> bool:
        """Time one more short epoch, if the budget allows. It needs no warm-up: start-up is never timed."""
        left = self.left()
        if self.tried and not self._affords(setting, left, climbing):
            return False
        self._bar.set_postfix_str(f"workers={setting.workers} prefetch={setting.prefetch}", refresh=False)
        self._bar.update(min((1 - left / self.goal.budget) / _SEARCH_SHARE, 1) - self._bar.n)
        if setting not in self.tried:
            self.tried[setting] = self.runner.add(self.case_for(setting, epochs=1), "search")
        record, left = self.tried[setting], self.left()
        self.runner.epoch(record, len(record.epochs) + 1)
        self.runner.rest(record)
        self._took[setting] = left - self.left()
        return True

    def meets_step(self, record: CaseResult) -> bool:
        return bool(record.summary and (record.summary.utilization or 0) >= self.goal.utilization)

    def pick(self, records: dict[Setting, CaseResult], luck: float = 0) -> list[Setting]:
        """The settings that are good enough, or with ``luck`` may yet prove so, cheapest first."""
        measured = {setting: record for setting, record in sorted(records.items()) if record.summary}
        if enough := [setting for setting, record in measured.items() if self.meets_step(record)]:
            return enough
        best = max(map(_rate, measured.values()), default=0)
        return [
            setting
            for setting, record in measured.items()
            if _rate(record) * (1 + luck / len(record.timed) ** 0.5) >= _NEAR_BEST * best
        ]

    def best(self) -> Setting:
        return max(self.tried, key=lambda setting: _rate(self.tried[setting]))

    def _climb(self) -> None:
        """Double the workers until that stops helping. Going past the CPUs pays where they mostly wait."""
        cpus, workers, flat = self.runner.session.cpus, 0, 0
        most = self.goal.max_workers if self.goal.max_workers is not None else max(64, int(2 * cpus))
        while True:
            before = max(map(_rate, self.tried.values()), default=0)
            setting = Setting(workers, self.case.prefetch_factor, self.case.pin_memory)
            if not self._probe(setting, climbing=True):
                self.cut_short = not flat
                return
            record = self.tried[setting]
            flat = flat + 1 if _rate(record) * _NEAR_BEST <= before and workers > 1 else 0
            too_few_samples = workers and record.summary and not record.summary.steady
            fed_twice = sum(map(self.meets_step, self.tried.values())) >= 2  # once may have been luck
            if not record.summary or too_few_samples or fed_twice or flat >= 2 or workers == most:
                return
            workers = min(2 * workers or 1, most)

    def _try_all(self, settings: Iterable[Setting]) -> None:
        for setting in settings:
            if setting not in self.tried:
                self._probe(setting)

    def _settle(self, probes: int) -> None:
        """Time the close settings again, in turn. The leader is one of them, since it may only have been lucky."""
        while close := self.pick(self.tried, _LUCK):
            if not (fed := self.meets_step(self.tried[close[0]])) and len(close) == 1:
                return
            setting = min(close[:1] if fed else [self.best(), *close[:3]], key=lambda s: len(self.tried[s].epochs))
            if len(self.tried[setting].epochs) >= probes or not self._probe(setting):
                return

    def _refine(self) -> None:
        """Halve the gaps around the pick, then vary its other options."""
        for _ in range(2):
            self._settle(2)
            if not (good := self.pick(self.tried)):  # they failed when they were timed again
                return
            pick, best = good[0], self.best()
            counts = sorted({setting.workers for setting in self.tried})
            fewer = max((count for count in counts if count < pick.workers), default=pick.workers)
            more = min((count for count in counts if count > best.workers), default=best.workers)
            between = {(fewer + pick.workers + 1) // 2, (best.workers + more) // 2}
            self._try_all(pick._replace(workers=count) for count in sorted(between))
        self._try_all(s._replace(prefetch=n) for s in self.pick(self.tried)[:1] for n in (1, 2, 4) if s.workers)
        self._try_all(s._replace(pinned=False) for s in self.pick(self.tried)[:1])
        self._settle(_MOST_PROBES)

    def run(self) -> list[Setting]:
        """The finalists: first the pick, then the rivals that could turn out to deserve its place."""
        with self._bar:
            self._climb()
            self._refine()
            self._bar.update(1 - self._bar.n)
        good = self.pick(self.tried)
        return list(dict.fromkeys([good[0], self.best(), self.pick(self.tried, _LUCK)[0]])) if good else []

"""Find the cheapest loader setting that is fast enough, within a budget of time."""

import time
from collections.abc import Iterable
from typing import NamedTuple

from loaderbench import machine
from loaderbench.case import Case, changed
from loaderbench.measure import limits
from loaderbench.results.schema import CaseResult, Recommendation
from loaderbench.studies.runner import BAR, Runner
from loaderbench.studies.session import Session

NEAR_BEST = 0.95
_CONTENDING = 0.85  # of the best: one short probe is too noisy to rule out anything closer
_SEARCH_SHARE = 0.6  # of the budget; the rest confirms
_PROBES = 60  # sets the length of each: about what fits the budget


class Goal(NamedTuple):
    budget: float
    utilization: float
    max_workers: int | None


class Setting(NamedTuple):
    """They sort from cheap to dear."""

    workers: int
    prefetch: int
    pinned: bool


def _rate(record: CaseResult) -> float:
    return record.summary.samples_per_s if record.summary else 0.0


class _Search:
    def __init__(self, runner: Runner, goal: Goal, began: float) -> None:
        self.runner, self.goal, self.case, self._began = runner, goal, runner.cases[0], began
        self.tried: dict[Setting, CaseResult] = {}
        self.cut_short = False
        self._bar = runner.session.console.bar("Searching", 1, shape=BAR)

    def spent(self) -> float:
        """The share of the budget that is gone. All ranks go by one clock, so that they decide alike."""
        return self.runner.session.ranks.gather(time.monotonic() - self._began)[0] / self.goal.budget

    def case_for(self, setting: Setting, **changes: object) -> Case:
        workers, prefetch, pinned = setting
        return changed(self.case, num_workers=workers, prefetch_factor=prefetch, pin_memory=pinned, **changes)

    def probe(self, setting: Setting) -> bool:
        """Time one more short epoch, if the budget allows. It needs no warm-up: start-up is never timed."""
        spent = self.spent() / _SEARCH_SHARE
        if spent >= 1 and self.tried:
            return False
        self._bar.set_postfix_str(f"workers={setting.workers} prefetch={setting.prefetch}", refresh=False)
        self._bar.update(min(spent, 1) - self._bar.n)
        if setting not in self.tried:
            self.tried[setting] = self.runner.add(self.case_for(setting, epochs=1), "search")
        record = self.tried[setting]
        self.runner.epoch(record, len(record.epochs) + 1)
        self.runner.rest(record)
        return True

    def meets_step(self, record: CaseResult) -> bool:
        return bool(record.summary and (record.summary.utilization or 0) >= self.goal.utilization)

    def pick(self, records: dict[Setting, CaseResult], near: float = NEAR_BEST) -> list[Setting]:
        """The settings that are good enough, cheapest first."""
        measured = {setting: record for setting, record in sorted(records.items()) if record.summary}
        if enough := [setting for setting, record in measured.items() if self.meets_step(record)]:
            return enough
        best = max(map(_rate, measured.values()), default=0)
        return [setting for setting, record in measured.items() if _rate(record) >= near * best]

    def best(self) -> Setting:
        return max(self.tried, key=lambda setting: _rate(self.tried[setting]))

    def climb(self) -> None:
        """Double the workers until that stops helping. Going past the CPUs pays where they mostly wait."""
        cpus, workers, flat = self.runner.session.cpus, 0, 0
        most = self.goal.max_workers if self.goal.max_workers is not None else max(64, int(2 * cpus))
        while workers <= most:
            before = max(map(_rate, self.tried.values()), default=0)
            setting = Setting(workers, self.case.prefetch_factor, self.case.pin_memory)
            if not self.probe(setting):
                self.cut_short = True
                return
            record = self.tried[setting]
            flat = flat + 1 if _rate(record) * NEAR_BEST <= before and workers > 1 else 0
            too_few_samples = workers and record.summary and not record.summary.steady
            if not record.summary or too_few_samples or self.meets_step(record) or flat >= 2 or workers == most:
                return
            workers = min(2 * workers or 1, most)

    def try_all(self, settings: Iterable[Setting]) -> None:
        for setting in settings:
            if setting not in self.tried:
                self.probe(setting)

    def refine(self) -> None:
        """Halve the gaps around the pick, then vary its other options, then time the close ones again."""
        for _ in range(2):
            pick, best = self.pick(self.tried)[0], self.best()
            counts = sorted({setting.workers for setting in self.tried})
            fewer = max((count for count in counts if count < pick.workers), default=pick.workers)
            more = min((count for count in counts if count > best.workers), default=best.workers)
            between = {(fewer + pick.workers + 1) // 2, (best.workers + more) // 2}
            self.try_all(pick._replace(workers=count) for count in sorted(between))
        pick = self.pick(self.tried)[0]
        centre = pick if self.meets_step(self.tried[pick]) else self.best()
        self.try_all(centre._replace(prefetch=prefetch) for prefetch in (1, 2, 4) if centre.workers)
        self.try_all([self.pick(self.tried)[0]._replace(pinned=False)])
        for _ in range(3):
            close = self.pick(self.tried, _CONTENDING)
            for setting in dict.fromkeys([*close[:3], self.best()] if len(close) > 1 else ()):
                self.probe(setting)

    def run(self) -> list[Setting]:
        """The finalists: the pick, and the rivals that could turn out to deserve its place."""
        with self._bar:
            self.climb()
            if not self.pick(self.tried):
                return []
            self.refine()
            self._bar.update(1 - self._bar.n)
        good = self.pick(self.tried)
        if not self.meets_step(self.tried[good[0]]):
            return sorted({good[0], self.best(), *self.pick(self.tried, _CONTENDING)[:1]})
        return good[:2]


def tune(session: Session, case: Case, goal: Goal) -> None:
    if case.indexed:
        session.data(case)  # the budget starts after indexing
    began = time.monotonic()
    with Runner(session, [case]) as runner:
        probe_seconds = min(case.max_seconds or goal.budget, max(goal.budget / _PROBES, 0.2))
        runner.cases = [changed(runner.cases[0], max_seconds=probe_seconds)]
        search = _Search(runner, goal, began)
        if not (finalists := search.run()):
            return
        rivals = []
        if case.engine == "torch":  # the direct engine, with as many workers as the waiting called for
            workers = max(machine.default_workers("direct", session.cpus), finalists[0].workers)
            rivals = [changed(search.case, engine="direct", decoder="fast", num_workers=workers)]
        # The search's own figures are biased, since it picked the luckiest. Fresh runs decide.
        left = max(1 - search.spent(), 0) * goal.budget
        turns = (len(finalists) + len(rivals)) * (case.epochs + 1)
        seconds = min(max(0.6 * left / turns, 0.1), case.max_seconds or goal.budget)
        fresh = {each: runner.add(search.case_for(each, max_seconds=seconds), "confirm") for each in finalists}
        direct = [runner.add(changed(rival, epochs=case.epochs, max_seconds=seconds), "confirm") for rival in rivals]
        runner.interleave([*fresh.values(), *direct], "Confirming")
        if winners := search.pick(fresh):
            advice = session.result.recommendation = _recommend(fresh[winners[0]], search)
            if advice and direct and direct[0].summary:
                advice.direct_case = session.result.cases.index(direct[0])


def _recommend(record: CaseResult, search: _Search) -> Recommendation | None:
    if not record.summary or not record.limits:
        return None
    case, top = record.config, max(search.tried)
    return Recommendation(
        num_workers=case.num_workers or 0,
        prefetch_factor=case.prefetch_factor,
        pin_memory=case.pin_memory,
        open_files=limits.advised_open_files(record.limits.open_files),
        shm_bytes=limits.advised_shm(record.limits.shm_bytes),
        samples_per_s=record.summary.samples_per_s,
        utilization=record.summary.utilization,
        target_utilization=search.goal.utilization if case.step_time else None,
        meets_target=search.meets_step(record) if case.step_time else None,
        more_workers_may_help=not search.meets_step(record)
        and (search.cut_short or 0 < top.workers == search.best().workers),
        case=search.runner.session.result.cases.index(record),
    )

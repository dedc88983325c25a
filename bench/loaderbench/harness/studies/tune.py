"""Find the cheapest loader setting that is fast enough, within a budget of time."""

import math

from loaderbench.harness.case import Case, changed
from loaderbench.harness.feeds import default_workers
from loaderbench.harness.measure import limits
from loaderbench.harness.runner.runner import BAR, Runner
from loaderbench.harness.runner.session import Session
from loaderbench.harness.studies.direct_trial import add_direct_loader, excuse_failure
from loaderbench.harness.studies.search import LEAST_ROUNDS, NEAR_BEST, SEARCH_SHARE, Goal, Score, Search, WorkerSetting
from loaderbench.harness.studies.time_budget import TimeBudget
from loaderbench.loading.stages.catalog_batches import load_kernel
from loaderbench.results.costs import BatchCost, Costs, Loop, Step
from loaderbench.results.schema import CaseResult, Recommendation
from loaderbench.results.summary import beats, is_noisy

_PROBES = 60  # sets the length of each: about what fits the budget
_SHORTEST_PROBE = 0.2
_USUAL_MOST_WORKERS = 64  # or twice the CPUs, if that is more
_LONGEST_JUMP = 16  # workers; doubling goes on from there, and a wrong guess of many more would be costly
_BATCHES_A_WORKER = 6
_PLANNED_SHARE = 0.9  # of the time that is left to confirm in; epochs overrun their cap a little
_OVERRUN_SHARE = 0.1  # of the budget, and at least a second: more gets a warning


def _score(record: CaseResult) -> Score:
    if (summary := record.summary) is None:
        return Score(0.0, len(record.epochs))
    batch_seconds = record.batch_samples * (record.config.ranks or 1) / summary.samples_per_s
    return Score(summary.samples_per_s, len(record.timed), summary.utilization or 0.0, summary.steady, batch_seconds)


def _feeds_step(record: CaseResult, utilization: float) -> bool:
    return _score(record).utilization >= utilization


def _pick(finals: list[CaseResult], utilization: float, searched: int) -> CaseResult | None:
    """The cheapest setting that feeds the step, or else that no other surely beats.

    ``finals`` are sorted by cost, and the search's pick is at place ``searched``. Those before it trailed in the
    search, so they are out if they trail again: a few epochs are seldom sure of anything.
    """
    measured = [record for record in finals if record.summary]
    if feeding := [record for record in measured if _feeds_step(record, utilization)]:
        return feeding[0]
    for place, record in enumerate(finals):
        ahead = [other for other in measured if _is_ahead(other, record)]
        if record.summary and not any(place < searched or beats(other, record) for other in ahead):
            return record
    return None


def _is_ahead(record: CaseResult, other: CaseResult) -> bool:
    return NEAR_BEST * _score(record).rate > _score(other).rate


def _rivals(pick: CaseResult, finals: list[CaseResult], utilization: float) -> list[CaseResult]:
    """The settings that noise may have kept from being picked: cheaper ones that may feed the step, or faster ones."""
    measured = [record for record in finals if record.summary]
    if _feeds_step(pick, utilization):
        return [record for record in measured[: measured.index(pick)] if not beats(pick, record)]
    return [record for record in measured if _is_ahead(record, pick)]


class _Tuner:
    def __init__(self, runner: Runner, goal: Goal, budget: TimeBudget) -> None:
        self._runner, self._goal, self.seconds_left = runner, goal, budget.left
        self._longest = runner.cases[0].max_seconds or goal.budget  # of any epoch
        seconds = min(self._longest, max(round(goal.budget / _PROBES, 2), _SHORTEST_PROBE))
        self._case = changed(runner.cases[0], max_seconds=seconds)
        self._search = Search(goal, seconds, self._probe, self.seconds_left)
        self._probed: dict[WorkerSetting, CaseResult] = {}

    def _case_for(self, setting: WorkerSetting, **changes: object) -> Case:
        workers, prefetch, pinned = setting
        return changed(self._case, num_workers=workers, prefetch_factor=prefetch, pin_memory=pinned, **changes)

    def _probe(self, setting: WorkerSetting) -> Score:
        """Time one more short epoch of a setting. A probe needs no warm-up, since start-up is never timed."""
        spent = 1 - self.seconds_left() / self._goal.budget
        self._bar.set_postfix_str(f"workers={setting.workers} prefetch={setting.prefetch}", refresh=False)
        self._bar.update(min(spent / SEARCH_SHARE, 1) - self._bar.n)
        if setting not in self._probed:
            self._probed[setting] = self._runner.add(self._case_for(setting, epochs=1), "search", "search")
        record = self._probed[setting]
        self._runner.epoch(record, len(record.epochs) + 1)
        self._runner.rest(record)
        score = _score(record)
        return score if setting.workers else score._replace(workers_wanted=self._workers_wanted(record, score))

    def _workers_wanted(self, record: CaseResult, score: Score) -> int:
        """Estimate the workers from a probe that had none: enough to keep up with the step, if the CPUs allow."""
        ranks = record.config.ranks or 1
        if not record.summary or not record.summary.cpu_cores:
            return 1
        loading = max(score.batch_seconds - record.step_seconds, 0)
        computing = score.batch_seconds * record.summary.cpu_cores / ranks
        costs = Costs([BatchCost("dataset", True, computing, max(loading - computing, 0))], workers=1)
        loop = Loop([costs], Step(record.step_seconds), self._runner.session.cpus)
        wanted: float = loop.fewest_workers(range(1, _LONGEST_JUMP + 1))
        if record.measured_samples:  # more would leave too few batches to time
            wanted = min(wanted, record.measured_samples // (record.batch_samples * ranks * _BATCHES_A_WORKER))
        return round(wanted)

    def search(self) -> list[WorkerSetting]:
        with self._runner.session.console.bar("Searching", 1, shape=BAR) as self._bar:
            finalists = self._search.run(self._case.prefetch_factor, self._case.pin_memory)
            self._bar.update(1 - self._bar.n)
        return finalists

    def _direct_setting(self, finalists: list[WorkerSetting]) -> WorkerSetting | None:
        """Return the setting for the direct engine beside the finalists, or None if there is no time for it.

        It gets as many workers as the finalists needed.
        """
        session, case, pick = self._runner.session, self._case, finalists[0]
        setting = pick._replace(workers=max(default_workers("direct", session.cpus), pick.workers))
        is_replaceable = case.engine == "torch"
        if case.is_users_loader:  # whose stream may be right only for a number of workers that was tried
            setting, is_replaceable = pick, self._runner.is_plain_dataloader(self._probed[pick])
        if not is_replaceable or self._search.seconds_to_confirm([*finalists[:2], setting]) > self.seconds_left():
            return None
        if not case.is_users_loader:
            session.ranks.together("compiling", lambda: bool(load_kernel()))  # now, so that its time is known
        return setting if self._search.seconds_to_confirm([pick, setting]) <= self.seconds_left() else None

    def confirm(self, finalists: list[WorkerSetting]) -> None:
        """Time the finalists afresh. The search's own figures are biased, since it picked the luckiest."""
        runner, search, case = self._runner, self._search, self._case
        direct = self._direct_setting(finalists)
        settings, left = [direct, *finalists] if direct else list(finalists), self.seconds_left()
        while len(settings) > (2 if direct else 1) and search.seconds_to_confirm(settings) > left:
            settings.pop()
        timed = left / (case.epochs + 1) - sum(map(search.overhead, settings))  # in each round of epochs
        seconds = min(max(round(_PLANNED_SHARE * timed / len(settings), 2), case.max_seconds), self._longest)

        def add(setting: WorkerSetting, **changes: object) -> CaseResult:
            return runner.add(self._case_for(setting, max_seconds=seconds, **changes), "confirm", "confirm")

        by_cost = sorted(settings[1:] if direct else settings)
        finals, searched = [add(setting) for setting in by_cost], by_cost.index(finalists[0])
        if direct and case.is_users_loader:
            same = self._case_for(direct, max_seconds=seconds)
            rival: CaseResult | None = add_direct_loader(runner, same, "confirm", same)
        else:
            rival = add(direct, engine="direct", decoder="fast") if direct else None
        left_before_round: list[float] = []

        def has_time(number: int) -> bool:
            left_before_round.append(now := self.seconds_left())
            return number < LEAST_ROUNDS or now >= left_before_round[-2] - now

        def is_undecided() -> bool:
            pick = _pick(finals, self._goal.utilization, searched)
            return pick is not None and (is_noisy(pick) or bool(_rivals(pick, finals, self._goal.utilization)))

        runner.interleave([*finals, rival] if rival else finals, "Confirming", has_time, is_undecided)
        if rival and case.is_users_loader:
            excuse_failure(rival)
        if pick := _pick(finals, self._goal.utilization, searched):
            runner.contrast([pick])
            runner.session.result.recommendation = self._recommend(pick, finals, rival)

    def _budget_wanted(self) -> float:
        """Return the budget to advise: the time spent and that of confirming two larger settings, rounded up."""
        top = max(self._search.scores)
        larger = [top._replace(workers=factor * max(top.workers, 1)) for factor in (2, 4)]
        spent = self._goal.budget - min(self.seconds_left(), 0)
        return 10 * math.ceil((spent + self._search.seconds_to_confirm(larger)) / 10)

    def _recommend(
        self, record: CaseResult, finals: list[CaseResult], direct: CaseResult | None
    ) -> Recommendation | None:
        only_point = len(self._search.scores) > 1 and sum(bool(each.rate) for each in self._search.scores.values()) < 2
        if not record.summary or not record.limits or only_point:
            return None
        case, search, records = record.config, self._search, self._runner.session.result.cases
        feeds_step = search.feeds_step(_score(record))
        best_was_largest = 0 < max(search.scores).workers == search.best().workers
        fed_in_search = any(map(search.feeds_step, search.scores.values()))
        return Recommendation(
            num_workers=case.num_workers or 0,
            prefetch_factor=case.prefetch_factor,
            pin_memory=case.pin_memory,
            open_files=limits.advised_open_files(record.limits.open_files),
            shm_bytes=limits.advised_shm(record.limits.shm_bytes),
            samples_per_s=record.summary.samples_per_s,
            utilization=record.summary.utilization,
            target_utilization=self._goal.utilization if case.step_time else None,
            meets_target=feeds_step if case.step_time else None,
            more_workers_may_help=not feeds_step and (search.cut_short or best_was_largest or fed_in_search),
            budget_wanted=self._budget_wanted() if search.cut_short and not feeds_step else None,
            case=records.index(record),
            rivals=[records.index(each) for each in _rivals(record, finals, self._goal.utilization)],
            direct_case=records.index(direct) if direct and direct.summary else None,
        )


def tune(session: Session, case: Case, budget: float, utilization: float, max_workers: int | None) -> None:
    if case.has_dataset:
        session.data(case)  # the budget starts after indexing
    clock = TimeBudget(session, budget)
    if max_workers is None:
        max_workers = max(_USUAL_MOST_WORKERS, int(2 * session.cpus))
    with Runner(session, [case], _PROBES) as runner:
        if not case.is_users_loader and runner.first_reads.in_every_epoch(case):
            max_workers = min(max_workers, max(runner.most_workers(runner.cases[0]), 1))
        goal = Goal(budget, utilization, max_workers, needs_workers=not case.step_time and max_workers > 0)
        tuner = _Tuner(runner, goal, clock)
        if finalists := tuner.search():
            tuner.confirm(finalists)
        if (over := -tuner.seconds_left()) > max(1, _OVERRUN_SHARE * budget):
            session.warn(f"That took {over:.0f} s more than --budget, which is too short for one probe and its check.")

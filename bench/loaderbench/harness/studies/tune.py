"""Find the cheapest loader setting that is fast enough, within a budget of time."""

import time

from loaderbench.harness.case import Case, changed
from loaderbench.harness.measure import limits
from loaderbench.harness.runner.runner import Runner
from loaderbench.harness.runner.session import Session
from loaderbench.harness.studies.search import LEAST_ROUNDS, Goal, Search, Setting
from loaderbench.results.schema import CaseResult, Recommendation
from loaderbench.system import machine

_PROBES = 60  # sets the length of each: about what fits the budget
_SHORTEST_PROBE = 0.2
_KERNEL_SECONDS = 1.5  # for the direct engine to compile its kernel


def tune(session: Session, case: Case, goal: Goal) -> None:
    if case.indexed:
        session.data(case)  # the budget starts after indexing
    began = time.monotonic()
    with Runner(session, [case]) as runner:
        longest = case.max_seconds or goal.budget
        probe = changed(
            runner.cases[0], max_seconds=min(longest, max(round(goal.budget / _PROBES, 2), _SHORTEST_PROBE))
        )
        search = Search(runner, probe, goal, began)
        if finalists := search.run():
            _confirm(search, finalists, longest)
        if (over := -search.left()) > max(1, goal.budget / 10):
            session.warn(f"That took {over:.0f} s more than --budget, which is too short for one probe and its check.")


def _confirm(search: Search, finalists: list[Setting], longest: float) -> None:
    """The search's own figures are biased, since it picked the luckiest. Fresh runs decide."""
    runner, case, pick, left = search.runner, search.case, finalists[0], search.left()
    # The direct engine gets as many workers as the waiting called for.
    crew = pick._replace(workers=max(machine.default_workers("direct", runner.session.cpus), pick.workers))

    def fit(settings: list[Setting], seconds: float) -> bool:
        return LEAST_ROUNDS * sum(search.overhead(each) + case.max_seconds for each in settings) <= seconds

    direct = case.engine == "torch" and fit([*finalists[:2], crew], left - _KERNEL_SECONDS)
    others, left = [crew] * direct, left - _KERNEL_SECONDS * direct
    while len(finalists) > 1 and not fit(finalists + others, left):
        finalists.pop()
    running = left / (case.epochs + 1) - sum(map(search.overhead, finalists + others))
    seconds = min(max(round(0.9 * running / len(finalists + others), 2), case.max_seconds), longest)

    fresh = {each: runner.add(search.case_for(each, max_seconds=seconds), "confirm") for each in sorted(finalists)}
    ours = changed(case, engine="direct", decoder="fast", num_workers=crew.workers, max_seconds=seconds)
    rivals = [runner.add(ours, "confirm") for _ in others]
    lefts: list[float] = []

    def has_time(number: int) -> bool:
        lefts.append(search.left())
        return number < LEAST_ROUNDS or lefts[-1] >= lefts[-2] - lefts[-1]

    runner.interleave([*fresh.values(), *rivals], "Confirming", has_time)
    if winners := search.pick(fresh):
        result = runner.session.result
        advice = result.recommendation = _recommend(fresh[winners[0]], search)
        if advice and rivals and rivals[0].summary:
            advice.direct_case = result.cases.index(rivals[0])


def _recommend(record: CaseResult, search: Search) -> Recommendation | None:
    if not record.summary or not record.limits:
        return None
    case, top, searched = record.config, max(search.tried), search.tried.values()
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
        and (search.cut_short or 0 < top.workers == search.best().workers or any(map(search.meets_step, searched))),
        case=search.runner.session.result.cases.index(record),
    )

"""Short probes that give each row of a table its best number of workers, and each backend its best engine."""

import math
from typing import NamedTuple

from loaderbench.harness.case import Case, changed
from loaderbench.harness.feeds import default_workers
from loaderbench.harness.runner.runner import Runner
from loaderbench.harness.studies.time_budget import TimeBudget
from loaderbench.results.summary import rates

EPOCHS_A_ROW = 8  # about as many as the probes of one row and engine take
_PROBING_SECONDS = 3  # for each row and engine after its first probe, which keeps a default run under a minute
_PROBE_SECONDS = 0.15
_LONG_ENOUGH = 0.4  # seconds; a shorter probe is repeated and the better counts, as the first pays for new buffers
_AS_GOOD = 0.97  # fewer workers are preferred down to this share of the best rate
_WAITING_BELOW = 0.4  # of a CPU: a worker that uses less mostly waits for the storage
_LONGEST_JUMP, _MOST_WORKERS = 16, 64


class _Probe(NamedTuple):
    rate: float  # samples/s, or 0 if the setting cannot run
    cpus: float = 0.0  # the CPUs that a rank kept busy


class ProbedCase(NamedTuple):
    """A case with its best settings, and the samples/s that decided them."""

    case: Case
    by_workers: dict[int, float]
    by_engine: dict[str, float]


def _probe(runner: Runner, case: Case, workers: int) -> _Probe:
    seconds = min(case.max_seconds or _PROBE_SECONDS, _PROBE_SECONDS)
    record = runner.add(changed(case, num_workers=workers, max_seconds=seconds, epochs=2), "search")
    runner.session.result.cases.pop()  # a probe is no row of the table
    runner.epoch(record, 1)
    if record.summary and record.epochs[0].seconds < _LONG_ENOUGH:
        runner.epoch(record, 2)
    runner.rest(record)
    if record.summary is None:
        return _Probe(0.0)
    return _Probe(max(rates(record)), record.summary.cpu_cores / runner.session.ranks.size)


def _fewest_workers(case: Case) -> int:
    """Return the fewest workers that a row may be given.

    Without a step, zero workers can win although training would then wait for every batch. A DataLoader may still have
    none, so that it is compared at its best. The direct engine's row is printed as a script to train with, so it may
    not.
    """
    return int(case.engine == "direct" and not case.step_time)


def _probe_workers(runner: Runner, case: Case) -> dict[int, float]:
    """Return a case's rate by the number of workers.

    The probes try the usual number, the fewest and one a CPU, and then more or fewer while that pays. Where the workers
    mostly wait, they go straight to as many as the CPUs could keep busy.
    """
    cpus, fewest = runner.session.cpus, _fewest_workers(case)
    most = max(min(_MOST_WORKERS, runner.most_workers(case)), 1)
    usual = min(default_workers(case.engine, cpus), most)
    first = _probe(runner, case, usual)
    budget = TimeBudget(runner.session, _PROBING_SECONDS)  # from here, since the first probe may have had to convert
    found, openers = {usual: first.rate}, [fewest, max(int(cpus), 1)]
    if 0 < first.cpus < _WAITING_BELOW * min(max(usual, 1), cpus):
        openers = [min(math.ceil(max(usual, 1) * cpus / first.cpus), _LONGEST_JUMP, most)]
    while first.rate:
        best = max(found, key=lambda workers: found[workers])
        wanted = [*openers, best // 2, 2 * best] if best > 2 * cpus else [*openers, 2 * best, best // 2]
        untried = [workers for workers in wanted if workers not in found and fewest <= workers <= most]
        spent = budget.spent()
        if not untried or (len(found) > 1 and spent + spent / (len(found) - 1) > budget.seconds):
            break
        found[untried[0]] = _probe(runner, case, untried[0]).rate
    return found


def _fewest_near_best(found: dict[int, float]) -> int:
    return min(workers for workers, rate in found.items() if rate >= _AS_GOOD * max(found.values()))


def _even_out(runner: Runner, probes: dict[Case, dict[int, float]]) -> None:
    """Probe further the rows whose time ran out, so that none loses only because another row got further."""
    furthest = max(map(_fewest_near_best, probes.values()))
    for case, found in probes.items():
        may_gain = 0 < _fewest_near_best(found) == max(found) or max(found) < int(runner.session.cpus)
        if may_gain and max(found.values()) and max(found) < (workers := min(furthest, runner.most_workers(case))):
            found[workers] = _probe(runner, case, workers).rate


def choose_settings(runner: Runner, cases: list[Case], left_open: list[str]) -> list[ProbedCase]:
    """Find each case's best value for the options that are ``left_open``: "num_workers", "engine" or both."""
    engines = {case: ["torch", "direct"] if "engine" in left_open else [case.engine] for case in cases}
    candidates = [changed(case, engine=engine) for case in cases for engine in engines[case]]
    probes: dict[Case, dict[int, float]] = {}
    with runner.session.console.bar("Choosing settings", len(candidates), "rows") as bar:
        for case in candidates:
            if "num_workers" in left_open:
                probes[case] = _probe_workers(runner, case)
            else:
                probes[case] = {case.num_workers or 0: _probe(runner, case, case.num_workers or 0).rate}
            bar.update()
    if "num_workers" in left_open:
        _even_out(runner, probes)
    choices = []
    for case in cases:
        by_engine = {engine: max(probes[changed(case, engine=engine)].values()) for engine in engines[case]}
        best = changed(case, engine=max(by_engine, key=lambda engine: by_engine[engine]))
        choices.append(
            ProbedCase(
                changed(best, num_workers=_fewest_near_best(probes[best])),
                dict(sorted(probes[best].items())) if "num_workers" in left_open else {},
                by_engine if "engine" in left_open else {},
            )
        )
    return choices

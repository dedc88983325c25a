"""Several results side by side: matching cases, their ratios, and what differs between the set-ups."""

from collections.abc import Iterator
from typing import NamedTuple

from loaderbench.errors import some
from loaderbench.harness.case import Case
from loaderbench.reports import units
from loaderbench.reports.document import Block, Notes, Verdict, tabulate
from loaderbench.reports.labels import engines_are_chosen, workers_are_swept
from loaderbench.reports.tables import CaseRow, rows_of
from loaderbench.results import stats
from loaderbench.results.schema import CaseResult, Result
from loaderbench.results.summary import rates


class Named(NamedTuple):
    name: str
    result: Result


class Pair(NamedTuple):
    """A case of the baseline, and its match in another result."""

    before: CaseRow
    after: CaseResult | None
    name: str

    @property
    def ratio(self) -> stats.Estimate | None:
        old, new = self.before.case, self.after
        if not (old.summary and new and new.summary):
            return None
        value = new.summary.samples_per_s / old.summary.samples_per_s
        found, interval = stats.ratio(rates(new), rates(old), paired=False)
        return stats.Estimate(value, interval and (interval[0] * value / found, interval[1] * value / found))


def _swept(result: Result) -> set[str]:
    names = set(Case.__struct_fields__) - {"epochs", "max_seconds"}  # which tune adapts to its budget
    if not workers_are_swept([case.config for case in result.cases]):
        names.remove("num_workers")  # each engine's default, which differs between machines
    if engines_are_chosen([case.config for case in result.cases]):
        names.remove("engine")
    return {name for name in names if len({getattr(case.config, name) for case in result.cases}) > 1}


def _compared(result: Result) -> list[CaseRow]:
    """Return the rows of a result that are compared. Of ``tune``, that is only the setting that it recommends."""
    advice = result.recommendation
    return [CaseRow("recommended", result.cases[advice.case])] if advice else rows_of(result)


def pairs(baseline: Named, other: Named) -> list[Pair]:
    """Match the cases of two results on the options that either run swept. Other differences belong to the set-up."""
    names = [] if baseline.result.recommendation else sorted(_swept(baseline.result) | _swept(other.result))

    def identity(case: CaseResult) -> tuple[object, ...]:
        return case.stage, *(getattr(case.config, name) for name in names)

    found = {identity(row.case): row.case for row in _compared(other.result)}
    return [Pair(row, found.get(identity(row.case)), other.name) for row in _compared(baseline.result)]


def _setup(result: Result, cases: list[CaseResult]) -> dict[str, str]:
    def listed(values: Iterator[object]) -> str:
        words = (
            " ".join(value) if isinstance(value, tuple) else "" if value is None else str(value) for value in values
        )
        return some([word or units.NONE for word in dict.fromkeys(words)], 4)

    environment = result.environment
    return {
        **environment.versions,
        "platform": environment.platform,
        "CPU": environment.cpu_model,
        "hosts": listed(machine.host for machine in environment.ranks),
        "devices": listed(machine.device for machine in environment.ranks),
        "CPUs a rank": listed(f"{machine.cpus:g}" for machine in environment.ranks),
        "memory": listed(units.size(machine.memory_bytes) for machine in environment.ranks),
        "samples": listed(case.dataset_samples for case in cases),
        "samples measured": listed(case.measured_samples for case in cases),
        "file system": listed(case.storage.file_system for case in cases if case.storage),
        "cache state": listed(case.summary.cache_state for case in cases if case.summary),
        **{name: listed(getattr(case.config, name) for case in cases) for name in Case.__struct_fields__},
    }


def _differences(baseline: Named, other: Named) -> Iterator[tuple[str, str, str, str]]:
    matched = [(pair.before.case, pair.after) for pair in pairs(baseline, other) if pair.after]
    old = _setup(baseline.result, [before for before, _ in matched] or baseline.result.cases)
    new = _setup(other.result, [after for _, after in matched] or other.result.cases)
    for what in old | new:
        if old.get(what) != new.get(what):
            yield what, other.name, old.get(what, units.NONE), new.get(what, units.NONE)


def _rate(case: CaseResult | None) -> str:
    if case is None:
        return "absent"
    return units.number(case.summary.samples_per_s) if case.summary else case.status


def _judgement(pair: Pair) -> str:
    if (ratio := pair.ratio) is None:
        return units.NONE
    if ratio.interval is None:
        return "one epoch: no interval"
    if not ratio.excludes(1):
        return "no detectable difference"
    return "faster" if ratio.value > 1 else "slower"


def _verdict(baseline: Named, matches: list[Pair]) -> Verdict:
    ratios = [(pair, ratio) for pair in matches if (ratio := pair.ratio)]
    if not ratios:
        return Verdict(
            ["No case is in both. Next, repeat the baseline's command with the one change that you want to judge."]
        )
    changed = sorted(((pair, ratio) for pair, ratio in ratios if ratio.excludes(1)), key=lambda each: each[1].value)
    if not changed:
        return Verdict(
            [f"No detectable difference from {baseline.name}. To see a smaller one, run both with more --epochs."]
        )
    slower = sum(ratio.value < 1 for _, ratio in changed)
    pair, ratio = changed[0] if slower else changed[-1]
    return Verdict(
        [
            f"Against {baseline.name}, {slower} of {units.counted(len(ratios), 'case')} got slower and "
            f"{len(changed) - slower} faster. The largest {'drop' if slower else 'gain'} is {pair.before.label} in "
            f"{pair.name}, at {units.times(ratio)}. Next, repeat both runs in turn to rule out the machine's load."
        ]
    )


def comparison(results: list[Named]) -> list[Block]:
    baseline, *others = results
    matches = [pair for other in others for pair in pairs(baseline, other)]
    blocks: list[Block] = [
        tabulate(
            f"Against {baseline.name}",
            matches,
            {
                "case": lambda pair: pair.before.label,
                "result": lambda pair: pair.name,
                "baseline\nsamples/s": lambda pair: _rate(pair.before.case),
                "samples/s": lambda pair: _rate(pair.after),
                "ratio\n(95% interval)": lambda pair: units.times(pair.ratio) if pair.ratio else units.NONE,
                "verdict": _judgement,
            },
        )
    ]
    if differences := [difference for other in others for difference in _differences(baseline, other)]:
        columns = {
            "what": lambda d: d[0],
            "result": lambda d: d[1],
            "baseline": lambda d: d[2],
            "value": lambda d: d[3],
        }
        blocks.append(tabulate("What differs between the set-ups", differences, columns))
    lines = ["These runs were not interleaved, so a change in the machine's load counts as a difference."]
    for other in others:
        taken = [id(pair.after) for pair in pairs(baseline, other)]
        if extra := [row.label for row in _compared(other.result) if id(row.case) not in taken]:
            lines.append(f"Only in {other.name}: {some(extra, 6)}.")
    return [*blocks, Notes(lines), _verdict(baseline, matches)]


def regressions(results: list[Named], floor: float, significant: bool = False) -> list[str]:
    """Return the reasons why ``--fail-below`` fails. A case that only the baseline measured is one.

    With ``significant``, a drop that the noise explains is not a reason.
    """
    baseline, *others = results
    matches = [pair for other in others for pair in pairs(baseline, other) if pair.before.case.summary]
    if not matches:
        return [f"{baseline.name} has no measured case."]
    failures = []
    for pair in matches:
        subject = f"{pair.before.label} in {pair.name}"
        if (ratio := pair.ratio) is None:
            failures.append(f"{subject} is {_rate(pair.after)}.")
        elif significant and ratio.interval is None:
            failures.append(f"{subject} cannot be judged from one epoch. Use --epochs 3 or more.")
        elif ratio.value < floor and (ratio.excludes(1) or not significant):
            doubt = "" if ratio.excludes(1) else " That is within the noise, which --significant would let pass."
            failures.append(f"{subject} is at {units.times(ratio)} of the baseline, under {floor:g}.{doubt}")
    return failures

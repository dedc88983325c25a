"""Where a user's loader spends its time, for ``watch`` and ``diagnose --loader``."""

import os
import re
from collections.abc import Callable

from loaderbench.reports import units
from loaderbench.reports.document import BarChart, Block, Point, ReportTable, tabulate
from loaderbench.results import watched_costs
from loaderbench.results.costs import BatchCost
from loaderbench.results.schema import Diagnosis, Remedy, Suggestion
from loaderbench.results.watched import LoaderWatch, RankWatch

FINDINGS = {
    "storage": "the dataset is blocked, as on a disk or a server",
    "dataset": "the dataset's own work on the CPU",
    "collate": "collate_fn",
    "sampler": "the sampler, or the start of a stream",
    "transfer": "passing batches between processes or to the device",
    "restart": "the workers are started anew for each epoch",
}
_STAGES = {
    "sampler": "sampler",
    "dataset": "__getitem__ or __iter__",
    "collate": "collate",
    "send": "transfer: sending",
    "receive": "transfer: receiving",
    "pin": "pinning",
    "device": "copy to the device",
}
_STAGE_OF_CAUSE = {"storage": "dataset", "dataset": "dataset", "collate": "collate", "sampler": "sampler"}
_FUNCTIONS_SHOWN, _CALLS_SHOWN, _LEAST_SHARE = 5, 4, 0.02
_PRIVATE_MODULE = re.compile(r"\._[a-z]\w*(?=\.[A-Z])")  # users know a class by the public module above it
_CALLS_NAMED, _NAMED_SHARE = 3, 0.1  # in the verdict


def short(place: str) -> str:
    """Shorten a file's path, to start from the current folder or from the library that the file is in."""
    return place.removeprefix(os.getcwd() + "/").rpartition("-packages/")[2]


def finding(found: Diagnosis, loader: LoaderWatch, rank: RankWatch) -> str:
    """The bottleneck, the function that has most of it, and that function's costliest library calls."""
    sentence = f"Bottleneck: {found.bottleneck}, that is, {FINDINGS[found.bottleneck]}."
    stage = _STAGE_OF_CAUSE.get(found.bottleneck)
    parts = [part for part in watched_costs.functions(loader, rank) if part.cost.stage == stage]
    if found.bottleneck in ("storage", "dataset"):
        parts.sort(key=lambda part: -part.cost.blocked if found.bottleneck == "storage" else -part.cost.cpu)
    if not parts:
        return sentence
    (site, cost, calls), total = parts[0], watched_costs.work_seconds(loader, rank)
    if site.is_loaderbenchs:
        return f"{sentence} That is loaderbench reading, decoding and padding; `loaderbench diagnose DATA` tells which."
    share = units.percent(cost.seconds / total)
    sentence += f" {site.function} ({short(site.file)}:{site.line}) takes {share} of the work on a batch"
    named = [f"{units.percent(seconds / total)} in {name}" for name, seconds in calls if seconds > _NAMED_SHARE * total]
    return f"{sentence}: {', '.join(named[:_CALLS_NAMED])}." if named else f"{sentence}."


def next_step(remedy: Remedy | Suggestion) -> str:
    verb = "set" if re.match(r"\w+=", remedy.how) else "use"
    how = remedy.name if remedy.mends_a_function else f"{verb} {remedy.how}"
    if isinstance(remedy, Suggestion):
        return f"Next, {how}, and measure again."
    basis = "measured at" if remedy.measured else "projected at up to" if remedy.mends_a_function else "projected at"
    return f"Next, {how}: {basis} {units.number(remedy.gain)}x."


def breakdown(loader: LoaderWatch, rank: RankWatch, of_what: str = "") -> list[Block]:
    total = watched_costs.work_seconds(loader, rank) or 1.0
    stages = [each for each in watched_costs.stages(loader, rank) if each.stage in _STAGES]
    stages.sort(key=lambda each: [*_STAGES].index(each.stage))
    functions = [part for part in watched_costs.functions(loader, rank) if part.cost.seconds > _LEAST_SHARE * total]

    def time(seconds: float) -> str:
        return units.duration(seconds) if seconds > total / 1000 else units.NONE

    def name(part: BatchCost) -> str:
        has_workers = any(each.in_workers for each in stages)
        return "the loader itself" if part.stage == "receive" and not has_workers else _STAGES[part.stage]

    times: dict[str, Callable[[BatchCost], str]] = {
        "share": lambda part: units.percent(part.seconds / total),
        "on the CPU": lambda part: time(part.cpu),
        "blocked": lambda part: time(part.blocked),
    }
    where = {"stage": name, "in": lambda part: "workers" if part.in_workers else "main"}
    rows = []
    for site, cost, calls in functions[:_FUNCTIONS_SHOWN]:
        rows.append([site.function, f"{short(site.file)}:{site.line}", cost.stage, *(f(cost) for f in times.values())])
        rows += [
            [f"> {_PRIVATE_MODULE.sub('', call)}", "", "", units.percent(seconds / total), "", ""]
            for call, seconds in calls[:_CALLS_SHOWN]
            if seconds > _LEAST_SHARE * total
        ]
    headers = ["function", "costliest line", "stage", *times] if rows else []
    bars = [(name(part), Point(0, part.seconds * 1e3)) for part in stages]
    return [
        tabulate(
            f"What a batch takes{of_what}", stages, where | times | {"no CPU free": lambda part: time(part.queued)}
        ),
        *([BarChart("What a batch takes", "ms", bars)] if bars else []),
        ReportTable("The costliest functions, with the library calls that they make", headers, rows),
    ]

"""Where a user's loader spends its time, for ``watch`` and ``diagnose --loader``."""

import os

from loaderbench.reports import units
from loaderbench.reports.document import BarChart, Block, Point, tabulate
from loaderbench.results import costs
from loaderbench.results.costs import BatchCost
from loaderbench.results.schema import Diagnosis, Remedy
from loaderbench.results.watched import RankWatch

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
_FUNCTIONS_SHOWN, _LEAST_SHARE = 5, 0.02


def short(place: str) -> str:
    """Shorten a file's path, to start from the current folder or from the library that the file is in."""
    return place.removeprefix(os.getcwd() + "/").rpartition("-packages/")[2]


def finding(found: Diagnosis, rank: RankWatch) -> str:
    """The bottleneck, and the function that has most of it."""
    sentence = f"Bottleneck: {found.bottleneck}, that is, {FINDINGS[found.bottleneck]}."
    parts = [part for part in costs.functions(rank) if part.stage == _STAGE_OF_CAUSE.get(found.bottleneck)]
    if found.bottleneck in ("storage", "dataset"):
        parts.sort(key=lambda part: -part.blocked if found.bottleneck == "storage" else -part.cpu)
    if not parts or (site := parts[0].site) is None:
        return sentence
    if site.is_loaderbenchs:
        return f"{sentence} That is loaderbench reading, decoding and padding; `loaderbench diagnose DATA` tells which."
    share = units.percent(parts[0].seconds / costs.work_seconds(rank))
    return f"{sentence} {site.function} ({short(site.file)}:{site.line}) takes {share} of the work on a batch."


def next_step(remedy: Remedy) -> str:
    how = remedy.name if remedy.mends_a_function else f"set {remedy.how}"
    return f"Next, {how}: {'measured at' if remedy.measured else 'projected at up to'} {units.number(remedy.gain)}x."


def breakdown(rank: RankWatch, of_what: str = "") -> list[Block]:
    total = costs.work_seconds(rank) or 1.0
    stages = sorted(
        (each for each in costs.stages(rank) if each.stage in _STAGES), key=lambda each: [*_STAGES].index(each.stage)
    )
    functions = [part for part in costs.functions(rank) if part.seconds > _LEAST_SHARE * total][:_FUNCTIONS_SHOWN]

    def time(seconds: float) -> str:
        return units.duration(seconds) if seconds > total / 1000 else units.NONE

    def place(part: BatchCost) -> str:
        return f"{short(part.site.file)}:{part.site.line}" if part.site else ""

    def name(part: BatchCost) -> str:
        has_workers = any(each.in_workers for each in stages)
        return "the loader itself" if part.stage == "receive" and not has_workers else _STAGES[part.stage]

    times = {
        "share": lambda part: units.percent(part.seconds / total),
        "on the CPU": lambda part: time(part.cpu),
        "blocked": lambda part: time(part.blocked),
    }
    where = {"stage": name, "in": lambda part: "workers" if part.in_workers else "main"}
    what = {"function": lambda part: part.site.function, "costliest line": place, "stage": lambda part: part.stage}
    bars = [(name(part), Point(0, part.seconds * 1e3)) for part in stages]
    return [
        tabulate(
            f"What a batch takes{of_what}", stages, where | times | {"no CPU free": lambda part: time(part.queued)}
        ),
        *([BarChart("What a batch takes", "ms", bars)] if bars else []),
        tabulate("The costliest functions, with the library calls that they make", functions, what | times),
    ]

"""What each remedy would gain, projected from a watched loader's costs. docs/watch.md explains the model."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from statistics import fmean

from loaderbench.results import costs
from loaderbench.results.costs import BatchCost
from loaderbench.results.schema import Remedy
from loaderbench.results.watched import MAKING, LoaderWatch, RankWatch

_WORTHWHILE = 1.03
_WORTH_LOSING_WORKERS = 1.08  # without them, worker_init_fn does not run and random numbers differ
_MOST_WORKERS = 64
_FUNCTIONS_TRIED = 3
_RECEIVING_SECONDS = 0.001  # for a loader that has no workers yet: about what a batch of two tensors takes


@dataclass(frozen=True)
class _RankModel:
    """One rank's costs, in seconds a batch, as measured or as a remedy would leave them."""

    rank: RankWatch
    parts: list[BatchCost]
    workers: int
    restart: float  # an epoch

    def seconds(self, in_workers: bool) -> float:
        return sum(part.seconds for part in self.parts if part.in_workers == in_workers)


@dataclass(frozen=True)
class _LoopModel:
    ranks: list[_RankModel]
    step: float  # on the host
    gpu_step: float
    step_cpu: float
    cpus: float  # of each rank

    def _period_of(self, rank: _RankModel) -> float:
        starts = rank.rank.stalls / rank.rank.waits  # of epochs, for each batch
        own, work = max(self.step + rank.seconds(False), self.gpu_step), rank.seconds(True)
        if not rank.workers:
            return own + starts * rank.restart
        busy = min(rank.workers, 1 / starts) if starts else rank.workers
        # An epoch waits for its first batch, and ends with the steps on its last round of batches.
        return max(own + starts * work, work / busy + starts * busy * own) + starts * rank.restart

    def period(self) -> float:
        """Return the seconds from one batch to the next.

        Every rank goes at the pace of the slowest, and together they cannot use more CPUs than there are.
        """
        return max((self.step_cpu + self.cpu()) / self.cpus, *map(self._period_of, self.ranks))

    def each(self, change: Callable[[_RankModel], _RankModel]) -> "_LoopModel":
        return replace(self, ranks=list(map(change, self.ranks)))

    def work(self) -> float:
        """Return the workers' seconds for a batch, on the rank where they take longest."""
        return max(rank.seconds(True) for rank in self.ranks)

    def cpu(self) -> float:
        """Return the CPU seconds for loading a batch, as a mean over the ranks."""
        return fmean(sum(part.cpu for part in rank.parts) for rank in self.ranks)


def _loop(loader: LoaderWatch, ranks: list[RankWatch], cpus: float) -> _LoopModel:
    """Model the loop as measured. The shortest step is the true one, since the others hold a wait for that rank."""
    quickest = min(ranks, key=lambda rank: rank.step_seconds or 0)
    spent, steps = quickest.step_spent, quickest.steps
    gpu_step = min((rank.gpu_busy_seconds / rank.gpu_steps for rank in ranks if rank.gpu_steps), default=0.0)

    ranks_now = [
        _RankModel(each, costs.in_the_way(loader, each), loader.num_workers, costs.restart_seconds(each))
        for each in ranks
    ]
    step = min(max(0.0, spent.wall - spent.queued) / steps, quickest.period * (1 - (loader.wait_share or 0)))
    return _LoopModel(ranks_now, step, gpu_step, min(spent.cpu / steps, step * cpus), cpus)


def _with_workers(rank: _RankModel, count: int) -> _RankModel:
    if not count:
        kept = [part._replace(in_workers=False) for part in rank.parts if part.stage not in ("send", "receive")]
        return replace(rank, workers=0, restart=0.0, parts=kept)
    if rank.workers:
        return replace(rank, workers=count)
    parts = [part._replace(in_workers=part.stage in MAKING) for part in rank.parts]
    return replace(rank, workers=count, parts=[*parts, BatchCost("receive", False, _RECEIVING_SECONDS, 0)])


def _without(rank: _RankModel, function: str, file: str) -> _RankModel:
    own = [
        part
        for part in costs.functions(rank.rank)
        if part.site and (part.site.function, part.site.file) == (function, file)
    ]
    return replace(rank, parts=[*rank.parts, *(part._replace(cpu=-part.cpu, blocked=-part.blocked) for part in own)])


def _changes(loader: LoaderWatch, slowest: RankWatch, now: _LoopModel) -> Iterator[tuple[str, str, _LoopModel]]:
    """Each remedy's name, how to adopt it, and the loop after it."""
    sites = [part.site for part in costs.functions(slowest) if part.site and not part.site.is_loaderbenchs]
    for site in list({(site.function, site.file): site for site in reversed(sites)}.values())[::-1][:_FUNCTIONS_TRIED]:
        how = f"{site.file}:{site.line}; if it took no time"
        yield f"mend {site.function}", how, now.each(partial(_without, function=site.function, file=site.file))
    if loader.kind == "iterable":
        return
    counts = range(loader.num_workers + 1, max(_MOST_WORKERS, math.ceil(now.cpus)) + 1)
    if loops := {count: now.each(partial(_with_workers, count=count)) for count in counts}:
        best = min(loop.period() for loop in loops.values())
        count = next(count for count, loop in loops.items() if loop.period() <= _WORTHWHILE * best)
        how = f"num_workers={count}" + ("" if loader.num_workers else ", persistent_workers=True")
        yield (
            "more workers",
            how + (", if the dataset splits itself among them" if loader.is_stream else ""),
            loops[count],
        )
    if not loader.num_workers:
        return
    kept, none = now.each(lambda rank: replace(rank, restart=0.0)), now.each(lambda rank: _with_workers(rank, 0))
    if not loader.persistent_workers:
        yield "keep the workers", "persistent_workers=True", kept
    if none.period() * _WORTH_LOSING_WORKERS < kept.period():
        yield "no workers", "num_workers=0", none


def _share_left(after: float, before: float) -> float:
    return min(1.0, after / before) if before else 1.0


def remedies(loader: LoaderWatch, slowest: RankWatch, cpus: float) -> list[Remedy]:
    """Return the remedies that are worth having, the largest gain first."""
    now = _loop(loader, [rank for rank in loader.ranks if rank.wait_share is not None], cpus)
    measured = slowest.period
    unexplained, found = max(0.0, measured - now.period()), []
    queued = min(unexplained, sum(part.queued for part in costs.stages(slowest)))
    for name, how, after in _changes(loader, slowest, now):
        # On a busy machine, the model misses the waits for a CPU, which shrink with the time that is spent on one.
        # The rest of what it misses is mostly batches of uneven cost, and workers too busy to hand theirs over.
        work_left, cpu_left = _share_left(after.work(), now.work()), _share_left(after.cpu(), now.cpu())
        remains = queued * min(work_left, cpu_left) + (unexplained - queued) * work_left
        gain = max(measured, now.period()) / max(after.period() + remains, 1e-9)
        gain = min(gain, measured / max(now.step, now.gpu_step, 1e-9))
        if gain >= _WORTHWHILE:
            found.append(Remedy(name, how, gain, None, measured=False))
    return sorted(found, key=lambda remedy: -remedy.gain)

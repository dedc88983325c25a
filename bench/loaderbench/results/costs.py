"""What a batch of a watched loader costs on one rank: by stage, and by function."""

from collections import defaultdict
from typing import NamedTuple

from loaderbench.results.watched import MAKING, LoaderWatch, RankWatch, Site, Spent, Work

_SETTLED_SHARE = 0.25  # of the workers' batches that must be later ones, for their first ones to be left out


class BatchCost(NamedTuple):
    """The seconds that a batch takes in one stage, or in one function of a stage."""

    stage: str
    in_workers: bool
    cpu: float
    blocked: float
    queued: float = 0.0
    site: Site | None = None  # where it is one function's share of the stage: that function's costliest line

    @property
    def seconds(self) -> float:
        """The seconds that this would take on a machine with a CPU to spare."""
        return self.cpu + self.blocked


def _of_workers(rank: RankWatch) -> Work:
    """Return the workers' work. First batches, which also pay for imports, are left out if there are enough others."""
    new = rank.new_workers
    if rank.workers.batches > _SETTLED_SHARE * (rank.workers.batches + rank.new_workers.batches):
        new = Work(sites=[site for site in new.sites if site.stage == "sampler"])
        if rank.stalls and (start := rank.new_workers.stages.get("sampler")):  # a stream's, which each epoch pays
            share = rank.stalls / rank.epochs
            new.stages["sampler"] = Spent(start.wall * share, start.cpu * share, start.queued * share)
    both = Work()
    both.add(rank.workers)
    both.add(new)
    return both


def _stages(work: Work, in_workers: bool) -> list[BatchCost]:
    # While the dataset waits for its own threads or programs to compute, it is not waiting for storage.
    blocked = work.spent("dataset").blocked + work.spent("collate").blocked
    helped = min(1.0, work.helper_cpu / blocked) if blocked else 0.0
    parts = []
    for stage, spent in work.stages.items() if work.batches else ():
        moved = spent.blocked * helped if stage in MAKING else 0.0
        cpu, idle, queued = (total / work.batches for total in (spent.cpu + moved, spent.blocked - moved, spent.queued))
        parts.append(BatchCost(stage, in_workers, cpu, idle, queued))
    return parts


def stages(rank: RankWatch) -> list[BatchCost]:
    """Return what each stage costs a batch.

    Of "waiting", only receiving counts: the rest of that stage is the workers' time, seen from outside.
    """
    main = [part for part in _stages(rank.main, False) if part.stage != "restart"]
    main = [part._replace(stage="receive", blocked=0.0) if part.stage == "waiting" else part for part in main]
    return main + _stages(_of_workers(rank), True)


def in_the_way(loader: LoaderWatch, rank: RankWatch) -> list[BatchCost]:
    """Return the stages that can hold the loop up.

    With workers, pinning has a thread of its own. A copy to a GPU blocks for as long as the step before it runs.
    """
    beside = {"pin": loader.num_workers > 0, "device": rank.gpu_steps > 0}
    return [part for part in stages(rank) if not beside.get(part.stage)]


def functions(rank: RankWatch) -> list[BatchCost]:
    """Return what each function costs a batch, the costliest first.

    The stopwatch has the seconds of each stage, and the profiler tells how they divide.
    """
    parts = []
    for stage in stages(rank):
        work = _of_workers(rank) if stage.in_workers else rank.main
        sites = [site for site in work.sites if site.stage == stage.stage]
        cpu, blocked = sum(site.cpu for site in sites), sum(site.blocked for site in sites)
        on_cpu = work.spent(stage.stage).cpu / work.batches
        helped = max(0.0, stage.cpu - on_cpu)  # which the profiler saw as blocked
        lines = defaultdict(list)
        for site in sites:
            cpu_share, blocked_share = site.cpu / cpu if cpu else 0, site.blocked / blocked if blocked else 0
            own = on_cpu * cpu_share + helped * blocked_share, stage.blocked * blocked_share
            lines[site.function, site.file].append(BatchCost(stage.stage, stage.in_workers, *own, site=site))
        for found in lines.values():
            cpu, blocked = sum(each.cpu for each in found), sum(each.blocked for each in found)
            parts.append(max(found, key=lambda each: each.seconds)._replace(cpu=cpu, blocked=blocked))
    return sorted(parts, key=lambda part: -part.seconds)


def work_seconds(rank: RankWatch) -> float:
    return sum(part.seconds for part in stages(rank))


def restart_seconds(rank: RankWatch) -> float:
    """Return the seconds of an epoch's stall beyond the sampler and the making of one batch."""
    if not rank.stalls:
        return 0.0
    making = sum(part.seconds for part in stages(rank) if part.stage in MAKING)
    making += rank.new_workers.spent("sampler").wall / max(rank.new_workers.batches, 1)
    return max(0.0, (rank.stall_seconds - rank.stall_sampler_seconds) / rank.stalls - making)

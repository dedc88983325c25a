"""How batches get made. An engine is a function from a Job to a Feed; a user's loader is one too."""

from collections.abc import Callable

from loaderbench.case import Case
from loaderbench.engines.direct.feed import DirectFeed
from loaderbench.engines.feed import Feed, Job
from loaderbench.engines.foreign import ForeignFeed
from loaderbench.engines.prepared import PreparedFeed
from loaderbench.engines.torch_loader import TorchFeed
from loaderbench.plugins import Plugin

Engine = Callable[[Job], Feed]


def _users_loader(job: Job) -> Feed:
    return ForeignFeed(job, lambda: Plugin(job.case.loader or "")(job.case, job.rank, job.world_size))


ENGINES: dict[str, Engine] = {
    "torch": TorchFeed,
    "direct": DirectFeed,
    "accelerate": PreparedFeed,
    "loader": _users_loader,
}


def engine_for(case: Case) -> Engine:
    return ENGINES[case.engine]

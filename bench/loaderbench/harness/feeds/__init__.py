"""How batches get made. An engine is a function from a Job to a Feed; a user's loader is one too."""

import inspect
from collections.abc import Callable
from typing import Any

from loaderbench.errors import UsageError
from loaderbench.harness.case import Case
from loaderbench.harness.feeds.base import Feed, Job
from loaderbench.harness.feeds.direct import DirectFeed
from loaderbench.harness.feeds.foreign import ForeignFeed
from loaderbench.harness.feeds.prepared import PreparedFeed
from loaderbench.harness.feeds.torch_loader import TorchFeed
from loaderbench.harness.plugins import Plugin

Engine = Callable[[Job], Feed]


def _users_loader(job: Job) -> Feed:
    def build() -> Any:
        function, arguments = Plugin(job.case.loader or "").function, (job.case, job.rank, job.world_size)
        try:
            inspect.signature(function).bind(*arguments)
        except TypeError:
            raise UsageError(f"{job.case.loader} must take the arguments (case, rank, world_size).") from None
        return function(*arguments)

    return ForeignFeed(job, build)


ENGINES: dict[str, Engine] = {
    "torch": TorchFeed,
    "direct": DirectFeed,
    "accelerate": PreparedFeed,
    "loader": _users_loader,
}


def engine_for(case: Case) -> Engine:
    return ENGINES[case.engine]

"""What yields batches to the timing loop: one of our engines over a dataset, or anyone's iterable."""

from loaderbench.harness.feeds.dataset import DatasetFeed
from loaderbench.harness.feeds.direct import DirectFeed
from loaderbench.harness.feeds.prepared import PreparedFeed
from loaderbench.harness.feeds.torch_loader import TorchFeed
from loaderbench.loading.order.lanes import TURNS
from loaderbench.system import workers

ENGINES: dict[str, type[DatasetFeed]] = {"torch": TorchFeed, "direct": DirectFeed, "accelerate": PreparedFeed}


def default_workers(engine: str, cpus: float) -> int:
    """An engine's workers. A DataLoader leaves one CPU to the rank, which is busy receiving.

    The direct engine gets what suits shards, so that the rows of all backends have the same number.
    """
    if engine == "direct":
        return workers.default_workers(cpus, most=len(TURNS))
    return workers.default_workers(cpus, spare_cpus=1)

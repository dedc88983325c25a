"""What yields batches to the timing loop: one of our engines over a dataset, or anyone's iterable."""

from loaderbench.harness.feeds.dataset import DatasetFeed
from loaderbench.harness.feeds.direct import DirectFeed
from loaderbench.harness.feeds.prepared import PreparedFeed
from loaderbench.harness.feeds.torch_loader import TorchFeed
from loaderbench.loading import loader

ENGINES: dict[str, type[DatasetFeed]] = {"torch": TorchFeed, "direct": DirectFeed, "accelerate": PreparedFeed}

_MOST_DEFAULT_WORKERS = 16  # of a DataLoader, whose one receiving process sets the pace beyond that


def default_workers(engine: str, cpus: float) -> int:
    """A DataLoader leaves one CPU to the rank, which is busy receiving.

    The direct engine gets what suits shards, so that the rows of all backends have the same number.
    """
    whole = int(round(cpus, 6))  # a rank's share is a sum of fractions
    return loader.default_workers(whole) if engine == "direct" else min(max(whole - 1, 0), _MOST_DEFAULT_WORKERS)

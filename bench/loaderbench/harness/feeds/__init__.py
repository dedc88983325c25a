"""What yields batches to the timing loop: one of our engines over a dataset, or anyone's iterable."""

from loaderbench.harness.feeds.dataset import DatasetFeed
from loaderbench.harness.feeds.direct import DirectFeed
from loaderbench.harness.feeds.prepared import PreparedFeed
from loaderbench.harness.feeds.torch_loader import TorchFeed
from loaderbench.loading import loader

ENGINES: dict[str, type[DatasetFeed]] = {"torch": TorchFeed, "direct": DirectFeed, "accelerate": PreparedFeed}


def default_workers(engine: str, cpus: float) -> int:
    """An engine's workers. Every backend gets what suits shards, so that all rows have the same number."""
    return loader.default_workers(cpus, has_shards=True, is_direct=engine == "direct")

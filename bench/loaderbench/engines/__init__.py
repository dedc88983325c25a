"""How batches get made. An engine is a function from a Job to a Feed."""

from collections.abc import Callable

from loaderbench.engines.feed import Feed, Job
from loaderbench.engines.torch_loader import TorchFeed

ENGINES: dict[str, Callable[[Job], Feed]] = {"torch": TorchFeed}

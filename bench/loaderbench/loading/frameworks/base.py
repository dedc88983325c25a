"""What a training framework may decide for a loader, and the tools that the patches share."""

import inspect
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar

from loaderbench.loading.order.position import LoaderSettings, Pass
from loaderbench.loading.share import Share
from loaderbench.observer import Tally
from loaderbench.system.patching import wrap


class Hosted:
    """The base class by which the patches know a DirectLoader, since the loader imports them."""


@dataclass
class Framework:
    """The framework that a loader runs under. This base class stands for none."""

    share: Share | None = None  # unless the user has given one
    equal_steps: bool | None = None  # unless the user has given it
    seed: int | None = None  # that all ranks have, for a loader without one

    starts_late: ClassVar = False  # a pass begins at its first batch, since the framework sets the epoch after iter()
    looks_ahead: ClassVar = False  # the framework must know of the last batch as it is handed out
    counts_epochs: ClassVar = False  # each pass is the next epoch, even after a set_epoch
    restarts_streams: ClassVar = False  # the framework resumes an IterableDataset in its own way

    @property
    def needs_order(self) -> bool:
        """Whether ``in_order=False`` is ignored, since the ranks share one state and gather by step."""
        return self.share is not None and self.share.world_size > 1

    def adjusted(self, settings: LoaderSettings, is_ours: bool, is_plain: bool) -> LoaderSettings:
        """The settings on several ranks. Batches are ``is_plain`` without a budget, buckets or weights."""
        return settings

    def pass_begins(self, loader: Any) -> None:
        return None

    def batch_handed_out(self, this_pass: Pass, tally: Tally, is_last: bool) -> None:
        return None

    def pass_ended(self, this_pass: Pass) -> None:
        return None


def patch(owner: Any, name: str, around: Callable[..., Any]) -> None:
    """Wrap a framework's function, also in the modules that have imported it by name."""
    original = getattr(owner, name)
    wrap(owner, name, around)
    for importer in list(sys.modules.values()) if inspect.ismodule(owner) else ():
        if inspect.getattr_static(importer, name, None) is original:  # which wakes no lazy module
            vars(importer)[name] = getattr(owner, name)

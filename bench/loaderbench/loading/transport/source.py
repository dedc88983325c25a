"""BatchSource, which is all that the transport knows of a dataset, and the work that it gives one."""

import enum
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from loaderbench.loading.transport.packing import Allocate
from loaderbench.observer import Tally


class Gap(enum.Enum):
    """What a source makes where there is no batch."""

    SKIPPED = 1  # all of the batch's samples were unreadable
    END = 2  # this worker has no more batches in this pass


class BatchSource(ABC):
    """Makes batches on request. Each worker has its own copy, and counts into ``current.tally``."""

    dataset: Any  # what ``get_worker_info().dataset`` shows
    is_quick = False  # the latest batch took less time to make than it takes to pass on
    keeps_seeds = False  # set in a worker whose ``worker_init_fn`` has seeded a generator

    @abstractmethod
    def begin(self, task: Any) -> None:
        """Start on this worker's part of a pass."""

    @abstractmethod
    def make(self, request: Any, allocate: Allocate, is_cancelled: Callable[[], object]) -> Any:
        """One batch, or a Gap. Once ``is_cancelled()`` is true nobody wants the batch, and no sample need be begun."""

    def rest(self, release: bool) -> None:
        """Stop reading ahead. With ``release``, also close the files."""
        return None


class Assignment(NamedTuple):
    """One pass, as the workers get it."""

    tasks: list[Any]  # for ``begin``, one for each worker
    requests: Iterator[tuple[int, Any]]  # for ``make``, each with its step; they are drawn only as they are needed
    owners: list[int] | None  # the workers that take the requests in turn, or None if batches may come in any order


class Arrival(NamedTuple):
    """The answer to a request."""

    step: int
    batch: Any
    tally: Tally
    error: Exception | None = None

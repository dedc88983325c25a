"""What a reader is: the one thing that fetches samples. A catalog makes its own with ``reader()``."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, NamedTuple

from loaderbench.codecs.options import DEFAULT_SAMPLE_LIMIT
from loaderbench.columns import Array

DEFAULT_CACHE_BYTES = 512 * 2**20  # about eight shards of the default size

# A sample as stored. Each value is an Encoded file, or what its codec's ``compact`` returned, in which a NumPy array
# may be a read-only view. An annotation that the sample lacks is left out.
Fields = dict[str, Any]


class ReadOptions(NamedTuple):
    sample_bytes: int = DEFAULT_SAMPLE_LIMIT
    cache_bytes: int = DEFAULT_CACHE_BYTES  # for the shards that it keeps
    workers: int = 1  # of this rank, which share its memory; those of a DataLoader are counted without this
    check_samples: bool = False  # compare each with its checksum, where there are any
    decoder: str = "fast"  # for segments, which their reader decodes


class Mapped(NamedTuple):
    """A sound that is a view of a memory map. Its bytes are not counted yet, since only the pages in use are read."""

    sound: Any


class Gathered(NamedTuple):
    """One field of a batch: arrays of one or two axes, which are still in their store or their files."""

    dtype: Any
    shapes: Array  # int64, a row for each sample
    largest: tuple[int, ...]  # along each axis
    values: int  # in all samples
    pad_into: Callable[[Array, float], bool]  # a batch and its pad value; False if they turn out to be otherwise


class Announced(NamedTuple):
    """A sample that the kernel is fetching. Call one of the two."""

    read: Callable[[], Fields]
    cancel: Callable[[], None] = lambda: None


class Reader(ABC):
    """It pickles, and opens its handles in the process that uses them."""

    announces = False  # ``announce`` does something
    on_disk = False  # it reads files that cost little to open again
    concurrent = False  # ``read`` may run in several threads, and gains by it where the storage is slow

    @abstractmethod
    def read(self, row: int, key: str) -> Fields: ...

    def read_for_window(self, row: int, key: str) -> Fields:
        """As ``read``, for a caller that wants little of the leading sound. That may be left Unread or Mapped."""
        return self.read(row, key)

    def expect(self, rows: Array) -> None:
        """These rows will be read next, in this order. The handles are opened now, so that no read pays for it."""
        return None

    def read_batch(self, rows: list[int]) -> list[Fields] | None:
        """All of ``rows`` at once, as views whose pages may not have been fetched; None if it cannot."""
        return None

    def gather(self, rows: Array) -> dict[str, Gathered] | None:
        """All of ``rows`` with no work in Python for each; None if it cannot."""
        return None

    def load_kernels(self) -> None:
        """Those that ``gather`` needs, so that forked workers do not each load their own."""
        return None

    def announce(self, row: int, key: str) -> Announced | None:
        """Have the kernel start fetching a sample, without waiting for it."""
        return None

    def sibling(self) -> "Reader":
        """A reader for other rows that are read in turn with this one's. The two share their handles and caches."""
        return self

    def close(self) -> None:
        """Let go of handles, memory maps and cached samples. A later read opens them again."""
        return None

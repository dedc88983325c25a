"""What the rest of the package asks of a backend."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import Any

from loaderbench.columns import StringArray
from loaderbench.tally import Array, Kind, Tally

# A sample as stored. Each value is an Encoded file or, from a backend that stores decoded, a string, tensors that
# the caller owns, or a Sound or NumPy array that may be a read-only view. A lacking annotation is left out.
Fields = dict[str, Any]


class Source(ABC):
    """It pickles, and opens its handles in the process that uses them."""

    backend: str
    root: str
    keys: StringArray
    kinds: dict[str, Kind]
    blocks: Array | None = None  # where samples are fetched in bulk: the first row of each block, then the end
    shared_files = True  # a file holds many samples, so reading one may bring in others

    @property
    def nbytes(self) -> int:
        """The memory that its index takes."""
        return self.keys.nbytes

    @abstractmethod
    def files(self, rows: Array) -> list[str]:
        """The files that reading ``rows`` touches."""

    def sizes(self, rows: Array) -> Array:
        """The bytes of each sample's source file for ``leading``: a stand-in for its length."""
        raise NotImplementedError

    @property
    def leading(self) -> str:
        """The annotation that decides a sample's length: the first audio one, or else the first."""
        return min(self.kinds, key=lambda name: self.kinds[name] != "audio")

    def open(self) -> Any:
        """Open the handles now, so that the first read is not charged for it."""
        return None

    def close(self) -> None:
        """Let go of handles, memory maps and cached samples. A later read opens them again."""
        return None


class RandomAccess(Source):
    @abstractmethod
    def read(self, row: int, key: str, limit: int, tally: Tally) -> Fields: ...

    def announce(self, row: int) -> bool:
        """Have the kernel start fetching a sample without waiting for it; False if this source cannot."""
        return False


class Stream(Source):
    @abstractmethod
    def stream(self, rows: Array, seed: int | None, tally: Tally) -> Iterator[tuple[int, Fields]]:
        """Each of ``rows`` once, read in runs. With a seed they pass through a shuffle buffer."""

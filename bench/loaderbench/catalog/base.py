"""What a catalog is. docs/architecture.md tells how to add one for another layout."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np

from loaderbench.catalog.annotations import Annotation
from loaderbench.catalog.reader import Reader, ReadOptions
from loaderbench.catalog.summary import AnnotationSummary
from loaderbench.codecs.base import Codec
from loaderbench.codecs.registry import codec_of_kind
from loaderbench.columns import Array, StringArray
from loaderbench.columns.buffer import Buffer
from loaderbench.errors import UsageError, printable
from loaderbench.io import remote
from loaderbench.io.files import stamps

Tick = Callable[[int], object]  # hears of progress, as a number of files or samples

_SAMPLES_CHECKED = 128  # stand for a whole dataset: looking at their files takes a moment, even on a server


class Request(NamedTuple):
    """What the user asked to load."""

    root: str  # absolute
    annotations: list[Annotation]
    missing: str


class Footprint(NamedTuple):
    bytes: int
    files: int


class Origin(NamedTuple):
    """The conversion that wrote a store."""

    seconds: float
    sample_rate: int | None  # that it resampled audio to
    unreadable: list[str]  # the files that it left out


@dataclass(frozen=True, kw_only=True, eq=False)
class Catalog(ABC):
    """A dataset's samples in key order, and where their fields are. It is columnar, pickles, and reads no sample."""

    layout: ClassVar[str]  # a saved index keeps this name
    has_paths: ClassVar[bool] = False  # each field has a file of its own, which ``paths`` gives

    root: str
    keys: StringArray
    annotations: dict[str, AnnotationSummary]

    backend: str = "files"
    decoded: bool = False  # it holds values, not the files' bytes
    shared_files: bool = False  # a file holds many samples, so reading one may bring in others
    streamed: bool = False  # a shard is read from front to back
    has_checksums: bool = False  # by which a reader can check each sample
    origin: Origin | None = None

    def __len__(self) -> int:
        return len(self.keys)

    @classmethod
    @abstractmethod
    def open(cls, request: Request, tick: Tick) -> Self | None:
        """Index the dataset; None if it has another layout."""

    @abstractmethod
    def reader(self, options: ReadOptions) -> Reader: ...

    @abstractmethod
    def files(self, rows: Array) -> list[str]:
        """The files that reading ``rows`` touches."""

    @abstractmethod
    def sizes(self, rows: Array) -> Array:
        """The bytes of each sample's ``leading`` file, as a stand-in for its length."""

    @abstractmethod
    def take(self, rows: Array) -> Self:
        """A catalog of only these rows, which are sorted."""

    @abstractmethod
    def to_index(self) -> tuple[dict[str, Any], list[Array]]:
        """What a saved index needs beyond the root, the keys and the annotations: JSON values, and flat arrays."""

    @classmethod
    @abstractmethod
    def from_index(cls, header: dict[str, Any], arrays: Iterator[Buffer], **common: Any) -> Self:
        """The reverse of ``to_index``. It must not look at the dataset, which this machine may keep elsewhere."""

    @abstractmethod
    def is_current(self, request: Request) -> bool:
        """Whether a catalog from a saved index still describes the dataset."""

    def check_intact(self) -> None:
        """Raise DataError if a quick look shows that its files were damaged since it was made."""
        return None

    @property
    def notices_every_change(self) -> bool:
        """Whether ``is_current`` can be relied on."""
        return True

    @property
    def blocks(self) -> Array | None:
        """Where samples are fetched in bulk, as from shards: the first row of each block, and then the end."""
        return None

    @property
    def nbytes(self) -> int:
        """The memory that it takes."""
        return self.keys.nbytes

    @property
    def is_local(self) -> bool:
        """Whether it is read through this machine's page cache, rather than from a server."""
        return not remote.is_url(self.root)

    @cached_property
    def codecs(self) -> dict[str, Codec]:
        return {name: codec_of_kind(summary.kind) for name, summary in self.annotations.items()}

    @property
    def audio(self) -> list[str]:
        """The annotations that hold sound."""
        return [name for name, summary in self.annotations.items() if summary.kind == "audio"]

    @property
    def leading(self) -> str:
        """The annotation that decides a sample's length."""
        return (self.audio or list(self.annotations))[0]

    def spread(self, count: int) -> Array:
        """Up to ``count`` rows, evenly spaced from the first to the last."""
        return np.unique(np.linspace(0, len(self) - 1, min(len(self), count)).astype(np.int64))

    def some_files(self) -> list[str]:
        """The files of an even spread of the samples."""
        return self.files(self.spread(_SAMPLES_CHECKED))

    def footprint(self) -> Footprint:
        """What its samples take on the storage. This estimate suits files that each belong to one sample."""
        paths, checked = self.some_files(), min(len(self), _SAMPLES_CHECKED)
        size = sum(stamp.size for stamp in stamps(paths) if stamp)
        return Footprint(size * len(self) // checked, len(paths) * len(self) // checked)

    def paths(self, row: int, key: str) -> dict[str, str]:
        """The file of each annotation that a sample has."""
        raise UsageError(
            f"{printable(self.root)} is a store, and this needs loose files. Give the folders that it was made from."
        )

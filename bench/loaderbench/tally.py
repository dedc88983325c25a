"""What passes between backends, decoders and the timing loop."""

from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import msgspec
import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
Kind = Literal["audio", "array", "text"]

DEFAULT_SAMPLE_LIMIT = 4 * 2**30
DEFAULT_SHARD_BYTES = 64 * 2**20
DEFAULT_CACHE_BYTES = 512 * 2**20
READS_AHEAD = 32  # the most that a direct worker has under way, each with a thread and a descriptor

# In order of preference: an annotation holds the first kind that its folders have.
SUFFIXES: dict[Kind, tuple[str, ...]] = {
    "audio": (".wav", ".flac", ".mp3", ".ogg", ".opus", ".sph"),
    "array": (".npy", ".npz", ".pt", ".pth"),
    "text": (".txt", ".lab", ".json"),
}
KINDS: dict[str, Kind] = {suffix: kind for kind, suffixes in SUFFIXES.items() for suffix in suffixes}


def last_suffix(name: str) -> str:
    return name[name.rfind(".") :].lower() if "." in name else ""


@dataclass(frozen=True)
class Found:
    """What indexing found for one annotation. Names are escaped for printing."""

    kind: Kind
    folders: list[str]
    files: int
    skipped: dict[str, int] = field(default_factory=dict)  # other files, by suffix
    broken_links: int = 0
    broken_link_examples: list[str] = field(default_factory=list)
    lacking: int = 0  # samples that other annotations have and this one has not
    lacking_examples: list[str] = field(default_factory=list)


class Encoded(NamedTuple):
    """A file's bytes, and the name to blame if they do not decode."""

    content: bytes
    name: str


class Sound(NamedTuple):
    """Decoded audio, ``[T]`` or ``[C, T]``: float32, or int16 that is still to be scaled by 1/32768."""

    samples: Array
    rate: int


def to_float(samples: Array) -> Array:
    if samples.dtype == np.int16:
        samples = samples.astype(np.float32)
        samples *= np.float32(1 / 32768)
    return samples


class Tally(msgspec.Struct):
    """What it took to load some samples. It holds numbers and names, never tensors."""

    samples: int = 0
    repeated: int = 0  # samples that an engine delivered a second time
    bytes_read: int = 0
    bytes_used: int = 0  # the part of bytes_read that the samples consist of
    read_seconds: float = 0.0
    cache_hits: int = 0  # of a cache of shards
    cache_misses: int = 0
    request_seconds: list[float] = []  # each request to a server, retries included
    retries: int = 0
    audio_seconds: float = 0.0
    payload_bytes: int = 0  # of the arrays in a batch, before padding
    padded_bytes: int = 0
    largest_batch_bytes: int = 0
    stages: dict[str, float] = {}  # seconds, where each stage is timed
    staged_samples: int = 0
    # Files by the way they took ("fast", "library"), by repair ("repaired") and by rate ("16000 Hz").
    files: dict[str, int] = {}
    unreadable: list[str] = []

    def count(self, name: str, files: int = 1) -> None:
        self.files[name] = self.files.get(name, 0) + files

    def add(self, other: "Tally") -> None:
        self.samples += other.samples
        self.repeated += other.repeated
        self.bytes_read += other.bytes_read
        self.bytes_used += other.bytes_used
        self.read_seconds += other.read_seconds
        self.cache_hits += other.cache_hits
        self.cache_misses += other.cache_misses
        self.audio_seconds += other.audio_seconds
        self.payload_bytes += other.payload_bytes
        self.padded_bytes += other.padded_bytes
        self.largest_batch_bytes = max(self.largest_batch_bytes, other.padded_bytes)
        self.staged_samples += other.staged_samples
        for name, seconds in other.stages.items():
            self.stages[name] = self.stages.get(name, 0.0) + seconds
        for name, count in other.files.items():
            self.count(name, count)
        self.request_seconds += other.request_seconds
        self.retries += other.retries
        self.unreadable += other.unreadable


class Crew(NamedTuple):
    """A loader's worker processes, as far as the machine's limits care."""

    workers: int
    prefetch: int
    sharing: str  # one of torch's sharing strategies, or "ring"


class Delivery(NamedTuple):
    """A batch with its tally, as our engines hand it to the timing loop."""

    batch: Any
    tally: Tally

"""How loading is observed: code counts into the current tally, and tells the current observer where its time goes."""

import threading
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import msgspec

REPAIRED = "has a wrong data size in its header, or lacks some of its sound; the frames present were loaded."
OVERLONG = "lasts over 30 s, and Whisper's features leave out the rest, whatever its text says. Segment such clips."

UnlabelledRates = dict[tuple[str, int], str]  # for a field and a rate of its sounds, the key of one such sample


class FileCounts(msgspec.Struct):
    """How files were decoded."""

    fast: int = 0  # by one of our fast paths
    library: int = 0
    repaired: int = 0  # sounds of which REPAIRED can be said
    rates: dict[int, int] = {}  # sounds by their sample rate
    overlong: int = 0  # sounds of which OVERLONG can be said

    def add(self, other: "FileCounts") -> None:
        self.fast += other.fast
        self.library += other.library
        self.repaired += other.repaired
        self.overlong += other.overlong
        for rate, count in other.rates.items():
            self.rates[rate] = self.rates.get(rate, 0) + count


class Tally(msgspec.Struct):
    """What it took to load some samples. A tally holds numbers and names, never tensors."""

    samples: int = 0
    repeated: int = 0  # samples that an engine delivered a second time
    bytes_read: int = 0
    bytes_used: int = 0  # the part of bytes_read that the samples consist of
    read_seconds: float = 0.0
    cache_hits: int = 0  # of a cache of shards
    cache_misses: int = 0
    request_seconds: list[float] = []  # each request to a server, retries included
    retries: int = 0
    slow_requests: int = 0  # to S3, that had to go through s3fs
    audio_seconds: float = 0.0
    longest: float = 0.0  # of one sample: the seconds of its leading sound, or its tokens where the dataset has none
    payload_bytes: int = 0  # of the arrays in a batch, before padding
    padded_bytes: int = 0
    largest_batch_bytes: int = 0
    stages: dict[tuple[str, str], float] = {}  # seconds by stage and annotation, where stages are timed
    staged_samples: int = 0
    files: FileCounts = msgspec.field(default_factory=FileCounts)
    unlabelled_rates: UnlabelledRates = {}  # of the sounds that were delivered without ``with_rates``
    unreadable: list[str] = []
    made_at: float = 0.0  # the ``perf_counter`` when a DataLoader's worker in a benchmark had finished the batch

    def add(self, other: "Tally") -> None:
        self.samples += other.samples
        self.repeated += other.repeated
        self.bytes_read += other.bytes_read
        self.bytes_used += other.bytes_used
        self.read_seconds += other.read_seconds
        self.cache_hits += other.cache_hits
        self.cache_misses += other.cache_misses
        self.audio_seconds += other.audio_seconds
        self.longest = max(self.longest, other.longest)
        self.payload_bytes += other.payload_bytes
        self.padded_bytes += other.padded_bytes
        self.largest_batch_bytes = max(self.largest_batch_bytes, other.padded_bytes)
        self.staged_samples += other.staged_samples
        for stage, seconds in other.stages.items():
            self.stages[stage] = self.stages.get(stage, 0.0) + seconds
        self.files.add(other.files)
        self.unlabelled_rates |= other.unlabelled_rates
        self.request_seconds += other.request_seconds
        self.retries += other.retries
        self.slow_requests += other.slow_requests
        self.unreadable += other.unreadable


class Delivery(NamedTuple):
    """A batch with its tally."""

    batch: Any
    tally: Tally


class Observer:
    """A hook that the stages tell what they did. A subclass overrides the methods that it needs.

    A dataset's pipeline holds one, and so does a DirectLoader, whose workers each get a copy.
    """

    times_stages = False  # ``enter`` and ``lap`` are called only if this is True

    def enter(self, annotation: str) -> None:
        """The stages that follow work on this annotation, or with "" on the whole sample."""

    def lap(self, stage: str) -> None:
        """A stage has just ended."""

    def counted(self, tally: Tally) -> None:
        """A dataset has delivered a sample, or a loader a batch, with these counts."""

    def run(self, stage: str, function: Callable[..., Any], *arguments: Any) -> Any:
        """Run one of a loader's stages: "sampler", "dataset" (a whole batch), "collate", "waiting" or "restart"."""
        return function(*arguments)

    def iterate(self, loader: Any, begin: Callable[[], Iterator[Any]]) -> Iterator[Any]:
        """Begin a pass over a loader."""
        return begin()


class Collector(Observer):
    """Adds the counts of each sample to the tally of whoever asked for the sample."""

    def counted(self, tally: Tally) -> None:
        current.tally.add(tally)


class _Current(threading.local):
    """Each thread counts into ``current.tally``. ``current.timer`` is its observer, if that times stages."""

    def __init__(self) -> None:
        nowhere: Any = deque(maxlen=0)
        self.tally = Tally(request_seconds=nowhere, unreadable=nowhere)  # nobody reads this one, so it must not grow
        self.timer: Observer | None = None


current = _Current()


class observing:
    """Within ``with observing(observer) as tally``, this thread counts into that fresh tally alone.

    Blocks nest, and an inner block adds nothing to the outer one. A generator must not yield inside a block.
    """

    __slots__ = ("_outer", "_timer")

    def __init__(self, observer: Observer | None = None) -> None:
        self._timer = observer if observer and observer.times_stages else None

    def __enter__(self) -> Tally:
        self._outer = current.tally, current.timer
        current.tally = tally = Tally()
        current.timer = self._timer
        return tally

    def __exit__(self, *_: object) -> None:
        current.tally, current.timer = self._outer


def enter(annotation: str) -> None:
    """Call the current observer's ``enter``. A loop over samples saves the call by testing ``current.timer``."""
    if timer := current.timer:
        timer.enter(annotation)


def lap(stage: str) -> None:
    """Call the current observer's ``lap``. A loop over samples saves the call by testing ``current.timer``."""
    if timer := current.timer:
        timer.lap(stage)

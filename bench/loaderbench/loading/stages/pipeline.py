"""Row, read, decode, transform: the one loop that every loader of ours runs, and that diagnose times."""

import time
import traceback
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
from torch.utils._pytree import tree_leaves

from loaderbench.catalog.base import Catalog, Sharding
from loaderbench.catalog.reader import DEFAULT_CACHE_BYTES, Fields, Reader, ReadOptions
from loaderbench.codecs.audio import flac, mp3
from loaderbench.codecs.base import last_suffix
from loaderbench.codecs.options import Options
from loaderbench.columns import Array
from loaderbench.errors import DataError, StorageError, printable
from loaderbench.loading.order.parts import Corpus, Part
from loaderbench.loading.order.plan import Plan
from loaderbench.loading.stages.crop import Crop, CroppingReader
from loaderbench.observer import Observer, current, observing

Sample = dict[str, Any]
Transform = Callable[[Sample], Any]
RATES = "sample_rates"  # the field that ``with_rates`` adds


class StoreOptions(NamedTuple):
    cache_bytes: int = DEFAULT_CACHE_BYTES  # in each worker
    keep_shards_together: bool = True  # False shuffles across shards, to show what that costs
    check_samples: bool = False


def token_count(value: Any) -> int:
    """The last axis of an array, or the longest among those in a container."""
    if shape := getattr(value, "shape", None):
        return int(shape[-1])
    return max((leaf.shape[-1] for leaf in tree_leaves(value) if getattr(leaf, "ndim", 0)), default=0)


def _transformed(sample: Sample, transform: Transform) -> Any:
    key = sample["key"]
    try:
        delivered = transform(sample)
    except Exception as error:
        place = traceback.extract_tb(error.__traceback__)[-1]
        error.add_note(f"(in the transform, on '{printable(key)}', at {place.filename}:{place.lineno})")
        raise
    if delivered is None:
        raise DataError(f"The transform returned None for '{printable(key)}'. Return the sample.")
    return delivered


class Pipeline(NamedTuple):
    """How a dataset's rows become samples. The state of reading is in the reader that it is given."""

    catalog: Catalog
    options: Options = Options()
    transform: Transform | None = None
    on_error: str = "fail"
    stores: StoreOptions = StoreOptions()
    crop: Crop | None = None
    with_rates: bool = False
    index_file: str | None = None  # the file in which its catalog is saved
    observer: Observer | None = None  # of the samples that ``one`` and ``each`` deliver

    @property
    def sharding(self) -> Sharding | None:
        """The shards that a shuffle must keep to, if there are any."""
        return self.catalog.sharding if self.stores.keep_shards_together or self.catalog.streamed else None

    def plan(self) -> Plan:
        """A plan that suits the storage, for the caller to fill in with ``dataclasses.replace``."""
        samples = len(self.catalog)
        corpora = (Corpus((Part(np.arange(samples), self.sharding),), samples),) if self.sharding else ()
        return Plan(samples=samples, corpora=corpora)

    def reader(self, workers: int = 1) -> Reader:
        """For one of a rank's ``workers``."""
        cache_bytes, _, check_samples = self.stores
        limit, decoder = self.options.max_sample_bytes, self.options.decoder
        reader = self.catalog.reader(ReadOptions(limit, cache_bytes, workers, check_samples, decoder))
        return CroppingReader(reader, self.catalog, self.options, self.crop) if self.crop else reader

    def prepare(self) -> None:
        """Load the compiled decoders that it may need, so that forked workers do not each load their own."""
        catalog = self.catalog
        if (
            not catalog.audio
            or catalog.decoded
            or (self.options.decoder == "stock" and not (catalog.shared_files or self.crop))
        ):
            return
        suffixes = set(map(last_suffix, catalog.some_files())) if catalog.has_paths else {".flac", ".mp3"}
        for suffix, codec in ((".flac", flac), (".mp3", mp3)):
            if suffix in suffixes:
                codec.load_kernel()

    def load(
        self, reader: Reader, rows: list[int], seed: Callable[[int], object] | None = None, finish: bool = True
    ) -> list[Any]:
        """The samples in ``rows``, less any that were skipped. ``seed`` is told the place of each before its transform.

        Without ``finish``, values may be views of what was read. The caller then copies each once, straight into
        its batch, and there must be no transform.
        """
        keys, samples = self.catalog.keys._items(rows), []
        tally, timer = current.tally, current.timer
        read_together = None if finish else reader.read_batch(rows)
        for at, row in enumerate(rows):
            key, audio_seconds = keys[at], tally.audio_seconds
            try:
                if read_together:
                    fields = read_together[at]
                else:
                    began = time.perf_counter()
                    fields = reader.read(row, key)
                    tally.read_seconds += time.perf_counter() - began
                    if timer:
                        timer.lap("read")
                sample = self._decoded(key, fields, finish)
            except DataError as error:
                if self.on_error == "fail" or isinstance(error, StorageError):
                    raise
                tally.audio_seconds = audio_seconds
                tally.unreadable.append(error.cause)
                continue
            finally:
                if timer:
                    timer.enter("")
            if self.transform:
                if seed:
                    seed(at)
                sample = _transformed(sample, self.transform)
                if timer:
                    timer.lap("transform")
            samples.append(sample)
        tally.samples += len(samples)
        return samples

    def _decoded(self, key: str, fields: Fields, finish: bool) -> Sample:
        sample: Sample = {"key": key}
        rates, tally, timer = {}, current.tally, current.timer
        for name, codec in self.catalog.codecs.items():
            if timer:
                timer.enter(name)
            audio_seconds = tally.audio_seconds
            if name not in fields:
                sample[name] = codec.empty()
            elif codec.kind == "audio":
                sound = codec.load(fields[name], self.options, key, finish=False)
                sample[name], rates[name] = codec.finish(sound) if finish else sound, sound.rate
                tally.delivered_rates.add((name, sound.rate))
            else:
                sample[name] = codec.load(fields[name], self.options, key, finish)
            if name == self.catalog.timed_field:
                length = tally.audio_seconds - audio_seconds if codec.kind == "audio" else token_count(sample[name])
                tally.longest = max(tally.longest, length)
            if codec.kind == "image" and name in fields:
                tally.files.image_channels[name] = tally.files.image_channels.get(name, 0) | 1 << len(sample[name])
            if timer:
                timer.lap("decode")
        if self.with_rates:
            sample[RATES] = {name: rates.get(name, 0) for name in self.catalog.audio}
        return sample

    def one(self, reader: Reader, row: int) -> list[Any]:
        """The sample in ``row`` as a list, which is empty if the sample was skipped. The observer gets its counts."""
        with observing(self.observer) as tally:
            samples = self.load(reader, [row])
        if self.observer:
            self.observer.counted(tally)
        return samples

    def each(self, rows: Array | None = None) -> Iterator[Any]:
        """The samples in ``rows``, or all, one at a time."""
        rows = np.arange(len(self.catalog)) if rows is None else rows
        reader = self.reader()
        reader.expect(rows)
        for row in rows:
            yield from self.one(reader, int(row))


def pipeline_of(dataset: Any) -> Pipeline | None:
    """The pipeline that gives a dataset's items; None for one that must be asked for its length and its items."""
    methods = [getattr(type(dataset), name, None) for name in ("__getitem__", "__len__")]
    if methods in getattr(type(dataset), "_own_methods", ()):
        pipeline: Pipeline = dataset._pipeline
        return pipeline
    return None

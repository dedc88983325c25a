"""One pass over a user's sampler: starting it so that a state can describe it, and making it again from a state."""

import re
import zlib
from collections.abc import Iterator
from functools import partial
from itertools import chain, islice
from typing import Any

from loaderbench.loading.order.generators import Generators, restore
from loaderbench.loading.order.position import LoaderSettings, Pass
from loaderbench.loading.order.seeds import EpochSeeds, random_state_kept
from loaderbench.loading.order.state import Progress, refusal

_CHECKED_BATCHES = 16  # enough to tell that a sampler gives another order
_OTHER_ORDER = "was saved while the sampler gave another order. Seed the sampler, and give it a set_epoch."


def _checksum(value: Any) -> int:
    """A checksum of a batch or a seed. Indices may be any objects, whose addresses are left out."""
    return zlib.crc32(re.sub("0x[0-9a-f]+", "", ascii(value)).encode())


def start(progress: Progress, settings: LoaderSettings, generators: Generators) -> Iterator[Any]:
    """The sampler's batches. What they depend on is noted in ``progress``."""
    sampler = settings.sampler
    assert sampler is not None
    with generators.drawing(settings.own_generators) as progress.sampler_generators:
        batches = iter(sampler.batched(settings.batching))
        first = list(islice(batches, 1))
    progress.sampler_epoch, progress.sampler_order = sampler.number("epoch"), _checksum(sampler.number("seed"))
    return chain(first, batches)


def replay(progress: Progress, settings: LoaderSettings, seeds: EpochSeeds, samples: int) -> Iterator[Any]:
    """The sampler's batches of the epoch that a state was saved in, checked against that state."""
    sampler = settings.sampler
    assert sampler is not None
    if progress.order_version == 1:
        return _replay_version_1(progress, settings, seeds, samples)
    with random_state_kept():
        restore(progress.sampler_generators, settings.own_generators)
        batches = iter(sampler.batched(settings.batching))
        first = list(islice(batches, len(progress.sampler_batches) or 1))
    checksums = [_checksum(batch) for batch in first[: len(progress.sampler_batches)]]
    if checksums != progress.sampler_batches or _checksum(sampler.number("seed")) != progress.sampler_order:
        raise refusal(_OTHER_ORDER)
    return chain(first, batches)


def _replay_version_1(progress: Progress, settings: LoaderSettings, seeds: EpochSeeds, samples: int) -> Iterator[Any]:
    """Format 1 has no generators. The global ones were seeded for each epoch, and a sampler's own ran on."""
    sampler = settings.sampler
    assert sampler is not None
    runs_on = sampler.generators and not any(hasattr(each, "set_epoch") for each in sampler.layers())
    seeded = {name: each.initial_seed() for name, each in sampler.generators.items()}
    with random_state_kept():
        for name, generator in sampler.generators.items() if runs_on else ():
            generator.manual_seed(seeded[name])
        for _ in range(progress.epoch + 1 if runs_on else 1):
            seeds.apply_to_sampler()
            batches = list(sampler.batched(settings.batching))
    checksums = zlib.crc32(sampler.listed(iter(batches), samples).rows.data), _checksum(sampler.number("seed"))
    if progress.sampler_order not in (None, *checksums) and not settings.batching.bucket:
        raise refusal(_OTHER_ORDER)
    return iter(batches)


def _noting_checksums(batches: Iterator[Any], checksums: list[int]) -> Iterator[Any]:
    for number, batch in enumerate(islice(batches, _CHECKED_BATCHES)):
        checksums[number : number + 1] = [_checksum(batch)]
        yield batch
    yield from batches


def of_this_rank(batches: Iterator[Any], this_pass: Pass) -> Iterator[Any]:
    """This rank's batches of a sampler's. Where each rank has its own sampler, a shared state cannot check them."""
    settings = this_pass.settings
    sampler = settings.sampler
    assert sampler is not None
    if settings.deals_sampler or settings.batching.world_size == 1:
        batches = _noting_checksums(batches, this_pass.progress.sampler_batches)
    if settings.deals_sampler:
        return sampler.dealt(batches, settings.batching, settings.rank, partial(setattr, this_pass, "repeats"))
    return batches

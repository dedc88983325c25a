"""The order of an epoch's samples, before it is shared out among the ranks."""

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from loaderbench.columns import Array

_ROWS_MIXED_AT_ONCE = 2**16  # bounds the memory that ``through_buffer`` takes


class Part(NamedTuple):
    """The samples of a dataset that lie in one catalog."""

    rows: Array  # of the dataset, in the order in which they are stored
    blocks: Array | None  # where each block starts in ``rows``, and then the end
    is_stream: bool
    quota: int  # how many of them an epoch has: fewer or more than there are, where corpora have weights


def shuffled(rows: Array, blocks: Array | None, is_stream: bool, random: np.random.Generator) -> Array:
    """The samples of a block stay together, and those of a stream's block stay in order. ``rows`` is overwritten."""
    if blocks is None:
        random.shuffle(rows)
        return rows
    pieces = [rows[start:end] for start, end in pairwise(blocks.tolist())]
    if not is_stream:
        for piece in pieces:
            random.shuffle(piece)
    return np.concatenate([pieces[number] for number in random.permutation(len(pieces))])


def through_buffer(rows: Array, size: int, random: np.random.Generator) -> None:
    """Shuffle in place as a buffer does: it fills with ``size`` rows, and then lets out a random one for each new one.

    So each row leaves after an exponential wait, which starts when it has arrived and the buffer is full.
    """
    for start in range(0, len(rows), _ROWS_MIXED_AT_ONCE):
        part = rows[start : start + _ROWS_MIXED_AT_ONCE]
        leaves = np.maximum(np.arange(len(part)), size) + random.exponential(size, len(part))
        part[:] = part[np.argsort(leaves)]


def _quota_of(part: Part, number: int, samples: int, seed: int | None, epoch: int) -> Array:
    """A part is gone through again and again, each time in a new order. An epoch goes on where the last one ended."""
    size, start, end = len(part.rows), epoch * part.quota, (epoch + 1) * part.quota
    pieces = []
    for repeat, lap in enumerate(range(start // size, -(-end // size))):
        rows = part.rows.astype(np.int64)
        if seed is not None:
            random = np.random.default_rng(np.random.SeedSequence([seed, lap], spawn_key=[number]))
            rows = shuffled(rows, part.blocks, part.is_stream, random)
        pieces.append(rows[max(start - lap * size, 0) : end - lap * size] + repeat * samples)
    return np.concatenate(pieces)


def mixed(parts: Sequence[Part], samples: int, seed: int | None, epoch: int, random: np.random.Generator) -> Array:
    """The draws of all parts, each spread evenly over the epoch and in its own order. With no seed, unshuffled."""
    draws = [_quota_of(part, number, samples, seed, epoch) for number, part in enumerate(parts) if part.quota]
    if len(draws) == 1:
        return draws[0]
    times = []
    for each in draws:
        offsets = 0.5 if seed is None else random.random(len(each))
        times.append((np.arange(len(each)) + offsets) / len(each))
    return np.concatenate(draws).take(np.argsort(np.concatenate(times), kind="stable"))


def quotas(shares: Array, total: int) -> Array:
    """Whole numbers in the ratio of ``shares`` that add up to ``total``. A share above zero gets one at least."""
    exact = shares / shares.sum() * total
    counts = np.maximum(exact.astype(np.int64), shares > 0)
    while counts.sum() < total:
        counts[np.argmax(exact - counts)] += 1
    counts[np.argmax(counts)] -= counts.sum() - total
    return np.asarray(counts)

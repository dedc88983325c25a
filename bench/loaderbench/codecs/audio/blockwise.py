"""Resampling by FFTs of overlapping blocks, with the frequency response that soxr is measured to have.

It gives soxr's values to within rounding, up to twice as fast. soxr keeps the ratios at which it is faster.
"""

import functools
import math
import os
from typing import NamedTuple

import numpy as np
import soxr
import torch

from loaderbench.columns import Array

# The margin is in samples at the lower rate. soxr's filter reaches about 100 to each side.
_BLOCK, _MARGIN = 2048, 128
_BLOCKS_AT_ONCE = 32  # so many blocks stay in the CPU's cache
_LEAST_BLOCKS = 4  # a shorter sound is as quick in soxr
_MOST_PERIOD, _MOST_RATIO = 640, 3  # enough for the usual rates: 22,050 to 32,000 Hz, and 44,100 to 16,000
_TOLERANCE = 1e-5  # on noise at full scale


class Blockwise(NamedTuple):
    """A resampler for one pair of rates. Each pair of numbers is for the input and for the output."""

    rates: tuple[int, int]
    block: tuple[int, int]
    margin: tuple[int, int]
    response: Array
    starts_in_soxr: bool = False  # where soxr works in stages, its first values are not those of a single filter

    def suits(self, length: int) -> bool:
        return length >= _LEAST_BLOCKS * self.block[0]

    def resample(self, samples: Array, scale: float, out: Array) -> None:
        """Resample ``samples`` times ``scale`` into ``out``, which has their length at the new rate."""
        (block, new_block), (margin, new_margin) = self.block, self.margin
        hop, new_hop = block - 2 * margin, new_block - 2 * new_margin
        count, response = -(-len(out) // new_hop), self.response * np.float32(scale)
        padded = np.zeros(max(count * hop, len(samples)) + 2 * margin, np.float32)
        padded[margin : margin + len(samples)] = samples
        blocks = torch.from_numpy(padded).unfold(0, block, hop)[:count]
        spectra = np.zeros((min(count, _BLOCKS_AT_ONCE), new_block // 2 + 1), np.complex64)
        for first in range(0, count, _BLOCKS_AT_ONCE):  # torch's FFT is twice as fast as scipy's
            some = torch.fft.rfft(blocks[first : first + _BLOCKS_AT_ONCE]).numpy()
            np.multiply(some[:, : len(response)], response, spectra[: len(some), : len(response)])
            pieces = torch.fft.irfft(torch.from_numpy(spectra[: len(some)]), norm="forward").numpy()
            pieces, room = pieces[:, new_margin:-new_margin], out[first * new_hop : (first + len(some)) * new_hop]
            whole, rest = divmod(len(room), new_hop)
            room[: whole * new_hop].reshape(whole, new_hop)[:] = pieces[:whole]
            room[whole * new_hop :] = pieces[-1, :rest]
        if self.starts_in_soxr:
            start = padded[margin : 4 * margin] * np.float32(scale)
            out[:new_margin] = soxr.resample(start, *self.rates, "HQ")[:new_margin]

    def equals_soxr(self) -> bool:
        noise = np.random.default_rng(0).choice(np.array([-1, 1], np.float32), _LEAST_BLOCKS * self.block[0])
        expected = soxr.resample(noise, *self.rates, "HQ")
        self.resample(noise, 1, found := np.empty_like(expected))
        return bool(np.abs(found - expected).max() < _TOLERANCE)


@functools.cache
def _guard_forks() -> None:
    """Once torch's FFT has started OpenMP's threads, a forked process would wait for them for ever."""
    os.register_at_fork(after_in_child=functools.partial(torch.set_num_threads, 1))


@functools.lru_cache(32)
def between(rate: int, target: int) -> Blockwise | None:
    """A resampler for two rates, or None where soxr is faster, as at whole ratios, or gives other values."""
    common = math.gcd(rate, target)
    down, up = rate // common, target // common
    shorter = min(down, up)
    if shorter == 1 or max(down, up) > min(_MOST_PERIOD, _MOST_RATIO * shorter):
        return None
    _guard_forks()
    periods, margin = 2 ** max(3, round(math.log2(_BLOCK / shorter))), -(-_MARGIN // shorter)
    impulse = np.zeros(periods * down, np.float32)
    impulse[periods // 2 * down] = 1
    answer = np.roll(soxr.resample(impulse, rate, target, "HQ"), -(periods // 2) * up)
    response = np.fft.rfft(answer.astype(np.float64), norm="forward")[: periods * shorter // 2 + 1]
    plain = Blockwise(
        (rate, target), (periods * down, periods * up), (margin * down, margin * up), response.astype(np.complex64)
    )
    return next((each for each in (plain, plain._replace(starts_in_soxr=True)) if each.equals_soxr()), None)

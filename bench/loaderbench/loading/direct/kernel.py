"""PCM16 to padded float32 in one pass over memory, where NumPy needs three. A batch gets about 15% faster."""

import functools
from collections.abc import Callable

import numpy as np

from loaderbench.codecs.audio.sound import PCM16_SCALE
from loaderbench.columns import Array
from loaderbench.loading.pipeline import Pipeline


def _scale_and_pad(samples: Array, row: Array) -> None:
    for at in range(len(samples)):
        row[at] = np.float32(samples[at]) * PCM16_SCALE
    row[len(samples) :] = 0


@functools.cache
def scale_and_pad() -> Callable[[Array, Array], None]:
    import numba

    signature = numba.void(numba.types.Array(numba.int16, 1, "C", readonly=True), numba.float32[::1])
    compiled: Callable[[Array, Array], None] = numba.njit(signature, nogil=True)(_scale_and_pad)
    return compiled


def compile_kernels(pipeline: Pipeline) -> None:
    """Those that the pipeline's batches will need. It takes about a second, and forked workers inherit the result."""
    if pipeline.catalog.audio and not pipeline.transform:
        scale_and_pad()

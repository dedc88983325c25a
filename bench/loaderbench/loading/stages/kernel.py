"""Writing a large batch into its buffer, compiled by numba.

An ordinary store first fetches the memory that it overwrites. Ours go past the cache, which is over twice as fast
for a batch that would not fit there anyway. LLVM makes them of whichever vector instructions the CPU has.
"""

from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from loaderbench.columns import Array
from loaderbench.system.compiling import entry

_LINE_BYTES, _LINE_FLOATS = 64, 16  # of the cache
_SCALE = 1 / 32768
_FLOATS = ir.VectorType(ir.FloatType(), _LINE_FLOATS)


def _line(context: Any, builder: Any, kind: Any, array: Any, at: Any, vector: Any) -> Any:
    return builder.bitcast(
        builder.gep(context.make_array(kind)(context, builder, array).data, [at]), vector.as_pointer()
    )


def _store_past_cache(builder: Any, value: Any, pointer: Any) -> None:
    store = builder.store(value, pointer, align=_LINE_BYTES)
    store.set_metadata("nontemporal", builder.module.add_metadata([ir.IntType(32)(1)]))


@intrinsic  # type: ignore[untyped-decorator]
def _copy_line(_: Any, source: Any, target: Any, at: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        line = ir.VectorType(ir.IntType(64), _LINE_BYTES // 8)
        start, end = (_line(context, builder, signature.args[n], arguments[n], arguments[2], line) for n in (0, 1))
        _store_past_cache(builder, builder.load(start, align=1), end)

    return types.void(source, target, types.int64), generate


@intrinsic  # type: ignore[untyped-decorator]
def _scale_line(_: Any, samples: Any, row: Any, at: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        shorts = ir.VectorType(ir.IntType(16), _LINE_FLOATS)
        loaded = builder.load(_line(context, builder, signature.args[0], arguments[0], arguments[2], shorts), align=1)
        scaled = builder.fmul(builder.sitofp(loaded, _FLOATS), ir.Constant(_FLOATS, [_SCALE] * _LINE_FLOATS))
        _store_past_cache(
            builder, scaled, _line(context, builder, signature.args[1], arguments[1], arguments[2], _FLOATS)
        )

    return types.void(samples, row, types.int64), generate


@intrinsic  # type: ignore[untyped-decorator]
def _clear_line(_: Any, row: Any, at: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        line = _line(context, builder, signature.args[0], arguments[0], arguments[1], _FLOATS)
        _store_past_cache(builder, ir.Constant(_FLOATS, None), line)

    return types.void(row, types.int64), generate


@intrinsic  # type: ignore[untyped-decorator]
def _finish_stores(_: Any) -> Any:
    """A fence, without which another core could see the stores late."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        builder.fence("seq_cst")

    return types.void(), generate


@entry(numba.void(types.Array(numba.uint8, 1, "C", readonly=True), numba.uint8[::1]))
def copy(source: Array, target: Array) -> None:
    """Copy bytes to a target of the same length."""
    first = min(-int(np.int64(target.ctypes.data)) % _LINE_BYTES, len(target))
    end = len(target) - (len(target) - first) % _LINE_BYTES
    for at in range(first, end, _LINE_BYTES):
        _copy_line(source, target, at)
    for at in range(first):
        target[at] = source[at]
    for at in range(end, len(target)):
        target[at] = source[at]
    _finish_stores()


@entry(numba.void(types.Array(numba.int16, 1, "C", readonly=True), numba.float32[::1]))
def scale_and_pad(samples: Array, row: Array) -> None:
    """PCM16 to float32 and then zeros, in one pass over memory where NumPy needs three."""
    at, to_line = 0, -np.int64(row.ctypes.data) % _LINE_BYTES // 4
    while at < len(row):
        is_on_line = at % _LINE_FLOATS == to_line
        if is_on_line and at + _LINE_FLOATS <= min(len(samples), len(row)):
            while at + _LINE_FLOATS <= min(len(samples), len(row)):
                _scale_line(samples, row, at)
                at += _LINE_FLOATS
        elif is_on_line and len(samples) <= at <= len(row) - _LINE_FLOATS:
            while at + _LINE_FLOATS <= len(row):
                _clear_line(row, at)
                at += _LINE_FLOATS
        else:
            row[at] = np.float32(samples[at]) * np.float32(_SCALE) if at < len(samples) else 0
            at += 1
    _finish_stores()

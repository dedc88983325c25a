"""Four operations that numba does not make good code for by itself, written in LLVM's portable instructions.

LLVM turns the vectors into AVX2, SSE2 or NEON, whichever the CPU has.
"""

from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic

LANES = 8  # subframes that are predicted side by side
USUAL_ORDER = 8  # the most that libFLAC chooses by default
VECTOR_ORDER = 12  # the most that FLAC's streamable subset allows up to 48 kHz

_INT32, _INT64 = ir.IntType(32), ir.IntType(64)
_VECTOR = ir.VectorType(_INT32, LANES)
_INTERLEAVED = ir.Constant(_VECTOR, [0, 8, 1, 9, 2, 10, 3, 11]), ir.Constant(_VECTOR, [4, 12, 5, 13, 6, 14, 7, 15])


@intrinsic  # type: ignore[untyped-decorator]
def peek(_: Any, data: Any, bit: Any) -> Any:
    """The next 57 or more bits, at the top of 64. ``data`` ends in 8 spare bytes, which any later ``bit`` gets."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        array, bit = context.make_array(signature.args[0])(context, builder, arguments[0]), arguments[1]
        byte, last = builder.lshr(bit, _INT64(3)), builder.sub(array.nitems, _INT64(8))
        byte = builder.select(builder.icmp_unsigned("<", byte, last), byte, last)
        word = builder.load(builder.bitcast(builder.gep(array.data, [byte]), _INT64.as_pointer()), align=1)
        return builder.shl(builder.bswap(word), builder.and_(bit, _INT64(7)))

    return types.uint64(data, types.int64), generate


@intrinsic  # type: ignore[untyped-decorator]
def leading_zeros(_: Any, word: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.ctlz(arguments[0], ir.IntType(1)(0))

    return types.int64(types.uint64), generate


@intrinsic(prefer_literal=True)  # type: ignore[untyped-decorator]
def predict_row(_: Any, samples: Any, row: Any, weights: Any, shifts: Any, folded: Any, order: Any) -> Any:
    """In every lane, ``samples[row] += sum(weights[j] * samples[row - 1 - j]) >> shifts``, in 32 bits.

    Where ``folded`` is 1 and not 0, ``samples[row]`` has its sign in its last bit, and is unfolded first.
    ``order`` is the number of weights, and must be a constant; ``row`` must be no less.
    """

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        def vector(argument: int, row: Any) -> Any:
            array = context.make_array(signature.args[argument])(context, builder, arguments[argument])
            return builder.bitcast(builder.gep(array.data, [builder.mul(row, _INT64(LANES))]), _VECTOR.as_pointer())

        total, row = ir.Constant(_VECTOR, None), arguments[1]
        for back in range(order.literal_value, 0, -1):  # the newest sample comes last, as it is the last to be known
            earlier = builder.load(vector(0, builder.sub(row, _INT64(back))), align=4)
            total = builder.add(total, builder.mul(earlier, builder.load(vector(2, _INT64(back - 1)), align=4)))
        prediction = builder.ashr(total, builder.load(vector(3, _INT64(0)), align=4))
        value, sign_bit = builder.load(vector(0, row), align=4), builder.load(vector(4, _INT64(0)), align=4)
        sign = builder.sub(ir.Constant(_VECTOR, None), builder.and_(value, sign_bit))
        residual = builder.xor(builder.ashr(value, sign_bit), sign)
        builder.store(builder.add(residual, prediction), vector(0, row), align=4)

    return types.void(samples, types.int64, weights, shifts, folded, order), generate


@intrinsic  # type: ignore[untyped-decorator]
def transpose_square(_: Any, samples: Any, row: Any, by_lane: Any) -> Any:
    """``by_lane[lane, row + j] = samples[row + j][lane]`` for the LANES rows from ``row``, which both must have.

    A loop over one lane would become gather instructions, which on some CPUs take a third of the decoding.
    """

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        source, target = (context.make_array(signature.args[n])(context, builder, arguments[n]) for n in (0, 2))
        row, length = arguments[1], builder.extract_value(target.shape, 1)

        def vector(array: Any, at: Any, ahead: Any) -> Any:
            return builder.bitcast(builder.gep(array.data, [builder.add(at, ahead)]), _VECTOR.as_pointer())

        start = builder.mul(row, _INT64(LANES))
        vectors = [builder.load(vector(source, start, _INT64(j * LANES)), align=4) for j in range(LANES)]
        for _ in range(3):  # interleaving the two halves of eight vectors three times transposes them
            pairs = zip(vectors[:4], vectors[4:], strict=True)
            vectors = [builder.shuffle_vector(*pair, half) for pair in pairs for half in _INTERLEAVED]
        for lane, values in enumerate(vectors):
            builder.store(values, vector(target, builder.mul(length, _INT64(lane)), row), align=4)

    return types.void(samples, types.int64, by_lane), generate

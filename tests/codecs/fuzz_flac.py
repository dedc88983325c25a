"""Coverage-guided fuzzing of the FLAC kernel: python tests/codecs/fuzz_flac.py [SECONDS], with tests/ on PYTHONPATH.

A copy of the kernel is compiled with a counter in every branch, with bounds checks, and without its checksums, which
would stop nearly every mutation at the door. An input that reaches new counts is kept and mutated further. Whatever
the copy accepts gets right checksums, and the real kernel must then give what libsndfile gives.
"""

import ast
import inspect
import io
import random
import sys
import time

import numba
import numpy as np
import soundfile
from llvmlite import ir
from numba.extending import intrinsic
from test_flac import LIMIT, by_ffmpeg, crc16, signal

from loaderbench.codecs.audio import flac
from loaderbench.codecs.audio.flac import kernel

COUNTS = np.zeros(512, np.uint32)
KINDS = ("tones", "noise", "clipped", "wasted bits", "constant", "clicks")


@intrinsic
def count_branch(_, number):
    def generate(context, builder, signature, arguments):
        counts = builder.inttoptr(ir.IntType(64)(COUNTS.ctypes.data), ir.IntType(32).as_pointer())
        counter = builder.gep(counts, [arguments[0]])
        builder.store(builder.add(builder.load(counter), ir.IntType(32)(1)), counter)

    return numba.void(numba.int64), generate


def instrumented():
    """The names of the kernel's copy, and the line of each counter."""
    source = inspect.getsource(kernel)
    for old, new in [(" or _crc16(data, start, end)", ""), (" and crc == 0", "")]:
        assert source.count(old) == 1
        source = source.replace(old, new)
    tree, lines = ast.parse(source), []
    for function in tree.body:
        if isinstance(function, ast.FunctionDef) and function.decorator_list and function.name != "_crc16":
            function.decorator_list = [ast.Name("checked", ast.Load())]
            for node in list(ast.walk(function)):
                for body in (node.body, node.orelse) if isinstance(node, ast.If | ast.For | ast.While) else ():
                    if body:
                        lines.append(body[0].lineno)
                        body.insert(0, ast.parse(f"count_branch({len(lines) - 1})").body[0])
    names = {"count_branch": count_branch, "checked": numba.njit(boundscheck=True, error_model="numpy")}
    exec(compile(ast.fix_missing_locations(tree), "kernel", "exec"), names)
    return names, lines


def seeds():
    """The metadata and the only frame of small files."""
    for kind in KINDS:
        for frames, channels, level in [(16, 1, "0"), (64, 2, "5"), (192, 1, "8"), (300, 2, "11")]:
            content = by_ffmpeg(
                signal(kind, frames, channels, 0), 16000, compression_level=level, frame_size=str(frames)
            )
            start = flac.stream_of(io.BytesIO(content)).start
            yield content[:start], content[start:]


def mutated(frame, other, chance):
    frame = bytearray(frame)
    for _ in range(chance.choice([1, 1, 2, 5])):
        at, length = min(int(chance.expovariate(chance.choice([0.1, 0.01]))), len(frame) - 1), chance.randint(1, 12)
        way = chance.randrange(5)
        if way < 2:
            frame[at] ^= 1 << chance.randrange(8)
        elif way == 2:
            frame[at] = chance.randrange(256)
        elif way == 3:
            frame[at : at + length] = chance.choice([b"\0", b"\xff"]) * length
        else:
            frame[at:] = other[chance.randrange(len(other)) :]
    return bytes(frame + chance.randbytes(chance.choice([0, 0, 64])))[:4096]


def with_checksums(frame, header_bytes):
    crc = 0
    for byte in frame[: header_bytes - 1]:
        crc = kernel._CRC8[crc ^ byte]
    body = frame[: header_bytes - 1] + bytes([crc]) + frame[header_bytes:-2]
    return body + crc16(body)


def fuzz(seconds):
    """The inputs that were tried, those that were compared with libsndfile, and the lines of branches never reached."""
    (copy, lines), chance, pool, seen = instrumented(), random.Random(0), list(seeds()), set()
    tried, compared, reached, deadline = 0, 0, np.zeros(len(lines), bool), None
    while deadline is None or time.monotonic() < deadline:
        metadata, frame = chance.choice(pool)
        frame = mutated(frame, chance.choice(pool)[1], chance)
        stream, data = flac.stream_of(io.BytesIO(metadata + bytes(100))), flac._padded(frame)
        COUNTS.fill(0)
        end = copy["decode"](data, 0, 0, stream.rate, stream.block, np.empty((stream.channels, stream.samples), "i2"))
        copy["find_frame"](data, 1, stream.rate, stream.channels)
        copy["find_all_frames"](data, 0, stream.rate, stream.channels, np.empty(1, np.int64))
        counts = COUNTS[: len(lines)]
        reached |= counts > 0
        if new := set(enumerate(np.frexp(counts)[1].tolist())) - seen:  # by their order of magnitude
            seen |= new
            pool.append((metadata, frame))
        if end > 0:
            content = metadata + with_checksums(
                frame[:end], copy["_header"](data, 0, stream.rate, stream.channels)[3] // 8
            )
            ours = flac.read_plain(content, LIMIT).samples.T
            try:
                np.testing.assert_array_equal(ours, soundfile.read(io.BytesIO(content), dtype="int16")[0])
            except (AssertionError, soundfile.LibsndfileError) as error:
                raise AssertionError(f"We differ from libsndfile on {content.hex()}") from error
            compared += 1
        tried, deadline = tried + 1, deadline or time.monotonic() + seconds  # from the end of compiling
    return tried, compared, [line for line, is_reached in zip(lines, reached, strict=True) if not is_reached]


if __name__ == "__main__":
    tried, compared, missed = fuzz(float(sys.argv[1]) if sys.argv[1:] else 60)
    print(f"{tried:,} inputs; {compared:,} decoded, all as libsndfile does. Branches not reached, by line: {missed}")

"""Sums of moduli for training, by the instruction that adds up the differences of bytes.

The modulus of z is π/2 times the mean length of its projections on all directions. Four directions, 45° apart, give it
within 5.2%, and right on average; the errors of a row's n numbers leave about 2.6% / √n of their sum. Each projection
is a byte, so a complex number is a word. The gradient is that of the true moduli, and only its weights see the error.
"""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from graphmill.kernels.cpu.arithmetic import largest, load_part, row_at, stack_buffer, store_part, total
from graphmill.kernels.cpu.embedding.narrow_distances import narrow_modulus_scores
from graphmill.kernels.cpu.embedding.workspace import sides
from graphmill.kernels.cpu.jit import Array, kernel
from graphmill.kernels.cpu.narrow import larger_magnitude
from graphmill.kernels.cpu.simd import (
    FEATURES,
    LANES,
    LLVM_INTEGERS,
    LLVM_VECTOR,
    VECTOR_BYTES,
    call_llvm,
    fma,
    in_parts,
    splat,
    store,
    typed_pointer,
    vector_type,
)
from graphmill.kernels.cpu.strips import STRIP

LEAST_WIDTH = 128  # Fewer numbers do not average the error out.
_MOST_CREST = 12  # The largest modulus over the usual one. Up to here, rounding to bytes errs less than the octagon.
_HALF, _DEPTH = LANES // 2, 4096 // LANES  # A panel's candidates, and its steps of two numbers in half of the cache
_BYTE, _INT, _LONG = ir.IntType(8), ir.IntType(32), ir.IntType(64)
_LONGS, _BYTES = ir.VectorType(_LONG, _HALF), ir.VectorType(_BYTE, 4 * LANES)


@intrinsic
def _low_bytes(_: Any, a: Any, b: Any, c: Any, d: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        words = LLVM_INTEGERS(None)
        for at, vector in enumerate(args):
            byte = builder.and_(builder.bitcast(vector, LLVM_INTEGERS), LLVM_INTEGERS([0xFF] * LANES))
            words = builder.or_(words, builder.shl(byte, LLVM_INTEGERS([8 * at] * LANES)))
        return builder.bitcast(words, LLVM_VECTOR)

    return vector_type(*[vector_type] * 4), emit


@intrinsic
def _copy_two_words(_: Any, source: Any, target: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        source, target = (typed_pointer(builder, address, _LONG) for address in args)
        builder.store(builder.load(source), target)

    return types.void(types.int64, types.int64), emit


def _differences_of_bytes(builder: Any, a: Any, b: Any) -> Any:
    """Σ |a - b| over each eight."""
    a, b, features = builder.bitcast(a, _BYTES), builder.bitcast(b, _BYTES), FEATURES.split(",")
    for feature, name, size in ("+avx512bw", "avx512.psad.bw.512", 64), ("+avx2", "avx2.psad.bw", 32):
        if feature in features:
            result = ir.VectorType(_LONG, size // 8)
            return in_parts(builder, size, lambda *parts: call_llvm(builder, f"llvm.x86.{name}", result, *parts), a, b)  # noqa: B023
    sizes = builder.select(builder.icmp_unsigned("<", a, b), builder.sub(b, a), builder.sub(a, b))
    sums = builder.bitcast(sizes, _LONGS)
    for bits, mask in (8, 0x00FF00FF00FF00FF), (16, 0x0000FFFF0000FFFF), (32, 0xFFFFFFFF):
        high = builder.lshr(sums, _LONGS([bits] * _HALF))
        sums = builder.add(*(builder.and_(half, _LONGS([mask] * _HALF)) for half in (sums, high)))
    return sums


@intrinsic
def _strip(_: Any, a: Any, a_row: Any, panel: Any, depth: Any, out: Any) -> Any:
    """Six rows against a panel. Each gets a vector at `out`, whose first half is its sums as floats."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        (a, a_row, panel, depth, out), zeros = args, _LONGS(None)
        cells = [cgutils.alloca_once_value(builder, zeros) for _ in range(STRIP)]
        with cgutils.for_range(builder, depth) as loop:
            right = builder.add(panel, builder.mul(loop.index, _LONG(VECTOR_BYTES)))
            b = builder.load(typed_pointer(builder, right, _LONGS), align=8)
            for row, cell in enumerate(cells):
                left = builder.add(builder.add(a, builder.mul(a_row, _LONG(row))), builder.shl(loop.index, _LONG(3)))
                first = builder.insert_element(zeros, builder.load(typed_pointer(builder, left, _LONG)), _INT(0))
                repeated = builder.shuffle_vector(first, zeros, ir.VectorType(_INT, _HALF)(None))
                builder.store(builder.add(builder.load(cell), _differences_of_bytes(builder, repeated, b)), cell)
        for row, cell in enumerate(cells):
            sums = builder.trunc(builder.load(cell), ir.VectorType(_INT, _HALF))
            floats = builder.sitofp(sums, ir.VectorType(ir.FloatType(), _HALF))
            place = builder.add(out, _LONG(row * VECTOR_BYTES))
            builder.store(floats, typed_pointer(builder, place, floats.type), align=4)

    return types.void(*[types.int64] * 5), emit


@kernel
def octagon_scores(measure: int, queries: Array, candidates: Array, scores: Array, work: Array, again: bool) -> None:
    """Narrow rows, and those with an outlier or with what is not finite, are left to 16 bits."""
    (count, width), columns, panel = queries.shape, len(candidates), stack_buffer()
    own, theirs, stride = sides(row_at(work, 0), count, columns, width)
    both, half = ((row_at(candidates, 0), columns, theirs.rows), (row_at(queries, 0), count, own.rows)), width // 2
    tops = sums = splat(0)
    for rows, many, _ in both:
        for row in range(rows, rows + 4 * width * many, 4 * width):
            for at in range(0, half, LANES):
                x, y = load_part(row + 4 * at, half - at), load_part(row + 4 * (half + at), half - at)
                squares = fma(x, x, y * y)
                tops, sums = larger_magnitude(tops, squares), sums + squares
    top, usual = largest(tops), total(sums) / ((count + columns) * half)
    if not (width >= LEAST_WIDTH and 1e-30 < usual < 1e30 and top <= _MOST_CREST**2 * usual):
        narrow_modulus_scores(measure, queries, candidates, scores, work, False)
        return
    scale, middle = np.sqrt(top) / 127, splat(1.5 * 2**23 + 128)  # A sum with it holds a byte in its low bits.
    straight, slanted = splat(1 / scale), splat(np.sqrt(0.5) / scale)
    for rows, many, target in both:
        for row in range(many):
            for at in range(0, half, LANES):
                place = rows + 4 * (row * width + at)
                x, y = load_part(place, half - at), load_part(place + 4 * half, half - at)
                first, second = fma(x, straight, middle), fma(y, straight, middle)
                words = _low_bytes(first, second, fma(x + y, slanted, middle), fma(x - y, slanted, middle))
                store(target + row * stride + 4 * at, words)
    steps, found, factor = (half + 1) >> 1, panel + _DEPTH * VECTOR_BYTES, splat(-np.pi / 8 * scale)
    for column in range(0, columns, _HALF):
        for k in range(0, steps, _DEPTH):
            deep = min(_DEPTH, steps - k)
            for lane in range(_HALF):  # The rows past the last are there, and so are the queries'.
                for step in range(deep):
                    source = theirs.rows + (column + lane) * stride + 8 * (k + step)
                    _copy_two_words(source, panel + step * VECTOR_BYTES + 8 * lane)
            for first_row in range(0, count, STRIP):
                _strip(own.rows + first_row * stride + 8 * k, stride, panel, deep, found)
                for row in range(min(STRIP, count - first_row)):
                    place = row_at(scores, first_row + row) + 4 * column
                    earlier = load_part(place, _HALF) if k else splat(0)
                    store_part(place, fma(load_part(found + row * VECTOR_BYTES, _HALF), factor, earlier), _HALF)

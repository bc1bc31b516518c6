"""Operands of 16-bit integers, of which a processor multiplies twice as many at once as of floats.

A row of the left operand, and a column of the right one, has a scale of its own. It is chosen so that the two vectors'
norms multiply to less than 2³¹. By the Cauchy-Schwarz inequality no sum then overflows, at any depth. Integer sums are
exact, so their order does not matter.

Along the depth d, the numbers k and k + ⌈d / 2⌉ share a 32-bit word, a *pair*. Arrays of pairs pass as float32, so
whatever moves floats moves them. What is not finite gets a scale that is not, and so is still noticed.
"""

from typing import Any

import numpy as np
from numba.extending import intrinsic

from graphmill.kernels.cpu.arithmetic import if_less, load_part, row_at, total
from graphmill.kernels.cpu.jit import Array, inline, kernel
from graphmill.kernels.cpu.simd import LANES, LLVM_INTEGERS, LLVM_VECTOR, fma, load, splat, store, vector_type

ROW_NORM = 32700.0  # A row with one number then fits 16 bits too.
MAX_DEPTH = 1 << 12  # Rounding adds up to ½ √depth to a norm, and a number keeps about 15 - ½ log₂(depth) bits.
COLUMN_NORM = 65000.0  # against rows
SHARED_NORM = 46000.0  # against other columns
_ROUNDER = 1.5 * 2**23  # A sum with it holds the nearest whole number in its low bits.


@intrinsic
def _low_halves(_: Any, low: Any, high: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        low, high = (builder.bitcast(side, LLVM_INTEGERS) for side in args)
        low, high = builder.and_(low, LLVM_INTEGERS([0xFFFF] * LANES)), builder.shl(high, LLVM_INTEGERS([16] * LANES))
        return builder.bitcast(builder.or_(low, high), LLVM_VECTOR)

    return vector_type(vector_type, vector_type), emit


@intrinsic
def larger_magnitude(_: Any, magnitudes: Any, vector: Any) -> Any:
    """max(magnitudes, |vector|). They are compared as integers, among which a NaN is the largest."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        top, new = (builder.bitcast(side, LLVM_INTEGERS) for side in args)
        new = builder.and_(new, LLVM_INTEGERS([0x7FFFFFFF] * LANES))
        return builder.bitcast(builder.select(builder.icmp_signed("<", top, new), new, top), LLVM_VECTOR)

    return vector_type(vector_type, vector_type), emit


@inline
def rounded_pairs(low: Any, high: Any, factors: Any) -> Any:
    """Both times `factors`, each to the nearest whole number, which has to fit 16 bits."""
    return _low_halves(fma(low, factors, splat(_ROUNDER)), fma(high, factors, splat(_ROUNDER)))


@inline
def row_scale(source: int, depth: int) -> float:
    """The norm of the floats at `source` over `ROW_NORM`, or 0 for a norm below 1e-31. It depends on the row alone."""
    pairs, magnifier, squares = (depth + 1) >> 1, 1.0, 0.0
    for _ in range(2):  # Once more where the squares leave float32's range.
        first = second = splat(0)
        for at in range(0, pairs, LANES):
            low = load_part(source + 4 * at, pairs - at) * splat(magnifier)
            high = load_part(source + 4 * (pairs + at), depth - pairs - at) * splat(magnifier)
            first, second = fma(low, low, first), fma(high, high, second)
        squares = total(first + second)
        if 1e-24 < squares < 1e36 or magnifier != 1:
            break
        magnifier = 2.0**64 if squares < 1 else 2.0**-80
    return 0.0 if squares <= 1e-24 else np.sqrt(squares) / (magnifier * ROW_NORM)


@inline
def quantize_row(source: int, depth: int, target: int) -> np.float32:
    """Write the pairs of the floats at `source`, in whole vectors, and return their scale."""
    pairs, scale = (depth + 1) >> 1, row_scale(source, depth)
    factors = splat(1 / scale if scale > 0 else 0)
    for at in range(0, pairs, LANES):
        low, high = load_part(source + 4 * at, pairs - at), load_part(source + 4 * (pairs + at), depth - pairs - at)
        store(target + 4 * at, rounded_pairs(low, high, factors))
    return np.float32(scale)


@inline
def scales_and_inverses(sizes: Any, limit: float) -> tuple[Any, Any]:
    """Those that take each of `sizes` to `limit`. What is too small to be inverted becomes zeros."""
    scales, least = sizes * splat(1 / limit), splat(1e-36)
    return if_less(scales, least, splat(0), scales), if_less(scales, least, splat(0), splat(1) / scales)


@kernel
def quantize_columns(
    source: tuple[int, int], depth: int, columns: int, norm: float, target: tuple[int, int, int], scales: Array
) -> None:
    """Quantise [depth, columns] at `source`, an address and a row's bytes, so that no column's norm passes `norm`.

    `target` is an address, the bytes from one pair to the next, and those from one vector of columns to the next.
    `scales` is [2, padded columns], and its first row gets them. Both passes go along the rows, as memory likes.
    """
    (source_at, source_row), (target_at, pair_step, panel_step) = source, target
    tops, inverses, pairs = row_at(scales, 0), row_at(scales, 1), (depth + 1) >> 1
    for row in range(depth):
        for column in range(0, columns, LANES):
            values = load_part(source_at + row * source_row + 4 * column, columns - column)
            store(tops + 4 * column, larger_magnitude(load_part(tops + 4 * column, LANES if row else 0), values))
    for at in range(0, 4 * columns, 4 * LANES):
        scale, inverse = scales_and_inverses(load(tops + at), min(ROW_NORM, norm / np.sqrt(depth)))
        store(tops + at, scale)
        store(inverses + at, inverse)
    for pair in range(pairs):
        low_at, high_at = source_at + pair * source_row, source_at + (pairs + pair) * source_row
        place, high_columns = target_at + pair * pair_step, columns if pairs + pair < depth else 0
        for column in range(0, columns, LANES):
            low, high = (
                load_part(low_at + 4 * column, columns - column),
                load_part(high_at + 4 * column, high_columns - column),
            )
            store(place, rounded_pairs(low, high, load(inverses + 4 * column)))
            place += panel_step

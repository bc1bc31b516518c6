"""Sums of distances in 16-bit integers: L1 forward and backward, and the moduli of complex differences forward.

Rows that are subtracted need one scale, which the largest number among them sets. A column of the first half of a row
makes a pair with that of the second, so a complex number is one.
"""

from typing import Any

from graphmill.kernels.cpu.arithmetic import (
    approximate_rsqrt,
    largest,
    load_part,
    row_at,
    stack_buffer,
    store_part,
    total,
)
from graphmill.kernels.cpu.embedding.integers import (
    add_absolute_differences,
    add_signed,
    signed_bits,
    square_distances,
    with_bits,
)
from graphmill.kernels.cpu.embedding.measures import L1, MODULUS
from graphmill.kernels.cpu.embedding.panels import pack_transposed
from graphmill.kernels.cpu.embedding.weights import inverse, weight_scales
from graphmill.kernels.cpu.embedding.workspace import BLOCK, WEIGHT_ROW, Side, block_size, sides
from graphmill.kernels.cpu.jit import Array, inline, kernel
from graphmill.kernels.cpu.narrow import larger_magnitude, rounded_pairs
from graphmill.kernels.cpu.simd import LANES, VECTOR_BYTES, fma, load, splat, splat_at, store

LARGEST = 16380.0  # So that a difference fits 16 bits, and the sum of two squares 32.
_DEPTH = 4096 // LANES  # Pairs of a panel that fit in half of the first-level cache.


@inline
def _quantize(queries: Array, candidates: Array, own: Side, theirs: Side, stride: int, apart: bool) -> Any:
    """Returns the scale in every lane. With `apart`, no query's pair equals a candidate's: one is odd, one even."""
    tops, width = splat(0), queries.shape[1]
    both = (row_at(candidates, 0), len(candidates), theirs, False), (row_at(queries, 0), len(queries), own, apart)
    for rows, count, _, _ in both:
        for at in range(0, count * width, LANES):
            tops = larger_magnitude(tops, load_part(rows + 4 * at, count * width - at))
    scale, pairs = splat(largest(tops) / LARGEST + total(tops * splat(0))), (width + 1) >> 1  # NaN, if any is
    factors = inverse(scale)
    for rows, count, side, parity in both:
        for at in range(count):
            for pair in range(0, pairs, LANES):
                place = rows + 4 * (at * width + pair)
                low, high = load_part(place, pairs - pair), load_part(place + 4 * pairs, width - pairs - pair)
                store(side.rows + at * stride + 4 * pair, with_bits(rounded_pairs(low, high, factors), apart, parity))
    return scale


@inline
def _add_distances(measure: int, sums: Any, a: Any, b: Any) -> Any:
    if measure == L1:
        return add_absolute_differences(sums, a, b)
    squares = square_distances(a, b)
    return fma(squares, approximate_rsqrt(squares), sums)


@inline
def _scores(measure: int, queries: Array, candidates: Array, scores: Array, work: Array) -> None:
    (count, width), columns, panel = queries.shape, len(candidates), stack_buffer()
    own, theirs, stride = sides(row_at(work, 0), count, columns, width)
    scale, pairs = _quantize(queries, candidates, own, theirs, stride, measure == MODULUS), (width + 1) >> 1
    store(own.scales, scale)
    for column in range(0, columns, LANES):
        for k in range(0, pairs, _DEPTH):
            deep = min(_DEPTH, pairs - k)
            pack_transposed(theirs.rows + column * stride + 4 * k, stride, columns - column, deep, panel)
            for first in range(0, count, 4):  # The rows past the last query are there, and their sums are dropped.
                s0 = s1 = s2 = s3 = splat(0)
                for step in range(deep):
                    a, b = own.rows + first * stride + 4 * (k + step), load(panel + step * VECTOR_BYTES)
                    s0 = _add_distances(measure, s0, splat_at(a), b)
                    s1 = _add_distances(measure, s1, splat_at(a + stride), b)
                    s2 = _add_distances(measure, s2, splat_at(a + 2 * stride), b)
                    s3 = _add_distances(measure, s3, splat_at(a + 3 * stride), b)
                for row in range(min(4, count - first)):
                    sums, place = (s0, s1, s2, s3)[row], row_at(scores, first + row) + 4 * column
                    sums = signed_bits(sums, 0, 32) if measure == L1 else sums
                    store(place, (load(place) if k else splat(0)) - scale * sums)


@kernel
def narrow_l1_scores(measure: int, queries: Array, candidates: Array, scores: Array, work: Array, again: bool) -> None:
    _scores(L1, queries, candidates, scores, work)


@kernel
def narrow_modulus_scores(
    measure: int, queries: Array, candidates: Array, scores: Array, work: Array, again: bool
) -> None:
    _scores(MODULUS, queries, candidates, scores, work)


@inline
def _quantize_weights(block: int, stride: int, rows: int, columns: int, own: Side, theirs: Side) -> None:
    """Both sides' are [query, candidate], with a weight in both halves of a pair."""
    ones = stack_buffer()
    inverses = ones + 4 * BLOCK
    for at in range(0, 4 * BLOCK, VECTOR_BYTES):
        store(ones + at, splat(1))
    weight_scales(block, stride, rows, columns, ones, ones, own.weight_scales, theirs.weight_scales)
    for at in range(0, 4 * columns, VECTOR_BYTES):
        store(inverses + at, inverse(load(theirs.weight_scales + at)))
    for row in range(rows):
        factors = inverse(splat_at(own.weight_scales + 4 * row))
        for column in range(0, columns, LANES):
            weights, at = load_part(block + row * stride + 4 * column, columns - column), row * WEIGHT_ROW + 4 * column
            store(own.weights + at, rounded_pairs(weights, weights, factors))
            store(theirs.weights + at, rounded_pairs(weights, weights, load(inverses + 4 * column)))


@kernel
def narrow_l1_backward(
    measure: int,
    queries: Array,
    candidates: Array,
    scores: Array,
    d_scores: Array,
    d_queries: Array,
    d_candidates: Array,
    work: Array,
    upcoming: Array,
) -> None:
    """A row's gradient is Σ weight sign(other - row), on either side."""
    (count, width), columns = queries.shape, len(candidates)
    own, theirs, stride = sides(row_at(work, 0), count, columns, width)
    tall, wide, pairs = block_size(count), block_size(columns), (width + 1) >> 1
    for top in range(0, count, tall):
        for left in range(0, columns, wide):
            down, across = min(tall, count - top), min(wide, columns - left)
            _quantize_weights(row_at(d_scores, top) + 4 * left, d_scores.strides[0], down, across, own, theirs)
            for side, w_row, w_step, out, start, rows, others, first, depth in (
                (theirs, 4, WEIGHT_ROW, row_at(d_candidates, left), left, across, own.rows, top, down),
                (own, WEIGHT_ROW, 4, row_at(d_queries, top), top, down, theirs.rows, left, across),
            ):
                for pair in range(0, pairs, LANES):
                    for row in range(0, rows, 2):
                        a, w = side.rows + (start + row) * stride + 4 * pair, side.weights + row * w_row
                        a0, a1, s0, s1 = load(a), load(a + stride), splat(0), splat(0)
                        for step in range(depth):
                            b = load(others + (first + step) * stride + 4 * pair)
                            s0 = add_signed(s0, splat_at(w + step * w_step), b, a0)
                            s1 = add_signed(s1, splat_at(w + w_row + step * w_step), b, a1)
                        for at in range(row, min(row + 2, rows)):
                            sums, scale = s0 if at == row else s1, splat_at(side.weight_scales + 4 * at)
                            for half in range(2):
                                column = pair + half * pairs
                                place, rest = out + 4 * (at * width + column), (width if half else pairs) - column
                                earlier = load_part(place, rest) if first else splat(0)
                                store_part(place, fma(scale, signed_bits(sums, 16 * half, 16), earlier), rest)

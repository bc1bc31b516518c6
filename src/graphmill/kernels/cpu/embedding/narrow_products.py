"""The dot product and the Euclidean distance in 16-bit integers, forward and backward.

Each query and each candidate is quantised once, with a scale of its own, and serves all three products: backward,
its scale is folded into the weights that it is multiplied by. Neighbours in a row make a pair.
"""

import numpy as np

from graphmill.kernels.cpu.arithmetic import load_part, row_at, stack_buffer, store_part, total
from graphmill.kernels.cpu.embedding.euclidean import divide_by_distances, dots_to_distances
from graphmill.kernels.cpu.embedding.integers import load_pairs, load_rounded, store_rounded
from graphmill.kernels.cpu.embedding.measures import EUCLIDEAN
from graphmill.kernels.cpu.embedding.panels import pack_transposed
from graphmill.kernels.cpu.embedding.products import prefetch_some
from graphmill.kernels.cpu.embedding.weights import inverse, weight_scales
from graphmill.kernels.cpu.embedding.workspace import WEIGHT_ROW, Side, block_size, sides, store_float
from graphmill.kernels.cpu.jit import Array, inline, kernel
from graphmill.kernels.cpu.narrow import rounded_pairs, row_scale
from graphmill.kernels.cpu.simd import CACHE_LINE, LANES, VECTOR_BYTES, fma, load, prefetch, splat, splat_at, store
from graphmill.kernels.cpu.strips import STRIP, narrow_strip_product

_DEPTH = 4096 // LANES  # Pairs of a panel that fit in half of the first-level cache.
_LINES_A_STRIP = 9


@kernel
def _quantize(rows: int, start: int, stop: int, width: int, side: Side, stride: int) -> None:
    """The norms are those of the rounded rows, so that the distance between equal rows still cancels."""
    store(side.scales + (stop - 1) // LANES * VECTOR_BYTES, splat(0))
    for at in range(start, stop):
        source, target = rows + 4 * width * at, side.rows + at * stride
        scale = row_scale(source, width)
        store_float(side.scales + 4 * at, scale)
        factors, squares, errors = splat(1 / scale if scale > 0 else 0), splat(0), splat(0)
        for column in range(0, width, LANES):
            x = load_part(source + 4 * column, width - column)
            rounded = store_rounded(target + 2 * column, x, factors)
            error = fma(x, factors, splat(-0.0) - rounded)
            squares, errors = fma(rounded, rounded, squares), fma(error, error, errors)
        store_float(side.norms + 4 * at, total(squares) * scale * scale)
        store_float(side.moved + 4 * at, np.sqrt(total(errors)))


@kernel
def narrow_product_scores(
    measure: int, queries: Array, candidates: Array, scores: Array, work: Array, again: bool
) -> None:
    (count, width), columns, panel = queries.shape, len(candidates), stack_buffer()
    own, theirs, stride = sides(row_at(work, 0), count, columns, width)
    if not again:
        _quantize(row_at(queries, 0), 0, count, width, own, stride)
    pairs = (width + 1) >> 1
    lines = 4 * width * LANES // CACHE_LINE // (-(-count // STRIP) * -(-pairs // _DEPTH)) + 1
    for column in range(0, columns, LANES):
        _quantize(row_at(candidates, 0), column, min(columns, column + LANES), width, theirs, stride)
        ahead = row_at(candidates, column + LANES)  # The next panel's rows come in meanwhile.
        column_scales = load(theirs.scales + 4 * column)
        for k in range(0, pairs, _DEPTH):
            deep = min(_DEPTH, pairs - k)
            pack_transposed(theirs.rows + column * stride + 4 * k, stride, columns - column, deep, panel)
            for row in range(0, count, STRIP):
                for _ in range(min(lines, _LINES_A_STRIP)):
                    prefetch(ahead)
                    ahead += CACHE_LINE
                a, c, scales = own.rows + row * stride + 4 * k, row_at(scores, row) + 4 * column, own.scales + 4 * row
                narrow_strip_product(
                    a, stride, 4, scales, panel, deep, column_scales, c, scores.strides[0], count - row, LANES, k > 0
                )
    if measure == EUCLIDEAN:
        dots_to_distances(scores, columns, own, theirs)


@inline
def _quantize_weights(
    block: int, stride: int, top: int, rows: int, left: int, columns: int, own: Side, theirs: Side
) -> None:
    """The queries' weights are [query, pair of candidates], and the candidates' [pair of queries, candidate]."""
    by_row, by_column, inverses = own.scales + 4 * top, theirs.scales + 4 * left, stack_buffer()
    weight_scales(block, stride, rows, columns, by_row, by_column, own.weight_scales, theirs.weight_scales)
    for at in range(0, 4 * columns, VECTOR_BYTES):
        store(inverses + at, inverse(load(theirs.weight_scales + at)))
    for row in range(0, rows, 2):
        other = min(row + 1, rows - 1)
        first, second = splat_at(by_row + 4 * row), splat_at(by_row + 4 * other) if other > row else splat(0)
        factors = inverse(splat_at(own.weight_scales + 4 * row)), inverse(splat_at(own.weight_scales + 4 * other))
        for column in range(0, columns, LANES):
            at, rest = 4 * column, columns - column
            low, high = load_part(block + row * stride + at, rest), load_part(block + other * stride + at, rest)
            scales, place = load(by_column + at), own.weights + 2 * column
            store_rounded(place + row * (WEIGHT_ROW // 2), low * scales, factors[0])
            store_rounded(place + other * (WEIGHT_ROW // 2), high * scales, factors[1])
            pairs = rounded_pairs(low * first, high * second, load(inverses + at))
            store(theirs.weights + (row >> 1) * WEIGHT_ROW + at, pairs)


@kernel
def narrow_product_backward(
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
    (count, width), columns, panel = queries.shape, len(candidates), stack_buffer()
    own, theirs, stride = sides(row_at(work, 0), count, columns, width)
    if measure == EUCLIDEAN:
        divide_by_distances(d_scores, scores, columns, own, theirs)
        for out, side in (d_queries, own), (d_candidates, theirs):
            _start_from_itself(out, side, stride)
    tall, wide, fetched, offset = block_size(count), block_size(columns), 0, 0
    for top in range(0, count, tall):
        for left in range(0, columns, wide):
            down, across = min(tall, count - top), min(wide, columns - left)
            block = row_at(d_scores, top) + 4 * left
            _quantize_weights(block, d_scores.strides[0], top, down, left, across, own, theirs)
            for side, a_row, a_step, target, rows, others, first, depth in (
                (theirs, 4, WEIGHT_ROW, row_at(d_candidates, left), across, own.rows, top, down),
                (own, WEIGHT_ROW // 2, 4, row_at(d_queries, top), down, theirs.rows, left, across),
            ):
                pairs, add = (depth + 1) >> 1, first > 0 or measure == EUCLIDEAN
                for column in range(0, width, LANES):
                    for pair in range(pairs):  # Past an odd depth the weights are 0, whatever that row holds.
                        low = others + (first + 2 * pair) * stride + 2 * column
                        store(panel + pair * VECTOR_BYTES, load_pairs(low, low + stride))
                    for row in range(0, rows, STRIP):
                        fetched, offset = prefetch_some(upcoming, 4 * width, fetched, offset, _LINES_A_STRIP)
                        a, scales = side.weights + row * a_row, side.weight_scales + 4 * row
                        c, rest = target + 4 * (row * width + column), width - column
                        narrow_strip_product(
                            a, a_row, a_step, scales, panel, pairs, splat(1), c, 4 * width, rows - row, rest, add
                        )


@inline
def _start_from_itself(out: Array, side: Side, stride: int) -> None:
    count, width = out.shape
    for at in range(count):
        factor = splat(0) - splat_at(side.sums + 4 * at) * splat_at(side.scales + 4 * at)
        for column in range(0, width, LANES):
            itself = load_rounded(side.rows + at * stride + 2 * column)
            store_part(row_at(out, at) + 4 * column, factor * itself, width - column)

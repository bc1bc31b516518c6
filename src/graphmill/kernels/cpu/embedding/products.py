"""Scores that are matrix products: the dot product, and the Euclidean distance expanded into one.

A matrix of scores is [queries, candidates], with its rows padded to whole vectors. A score's rounding does not depend
on where in the matrix it stands, which is what lets ranking find ties.
"""

import numpy as np

from graphmill.kernels.cpu.arithmetic import (
    at_least,
    load_part,
    row_at,
    sqrt,
    stack_buffer,
    store_part,
    total,
)
from graphmill.kernels.cpu.dense import DEPTH
from graphmill.kernels.cpu.embedding.panels import pack_transposed
from graphmill.kernels.cpu.jit import Array, kernel
from graphmill.kernels.cpu.simd import CACHE_LINE, LANES, VECTOR_BYTES, fma, load, prefetch, splat, store
from graphmill.kernels.cpu.strips import STRIP, strip_product

NO_ADDRESSES = np.empty(0, np.int64)
_LINES_A_STRIP = 9  # More at once would hold up the product's own reads.
_ROW_TILE = 288  # Rows of `a` that stay in the second-level cache.


def product(a: Array, transpose_a: bool, b: Array, transpose_b: bool, out: Array) -> None:
    product_and_prefetch(a, transpose_a, b, transpose_b, out, NO_ADDRESSES, 0)


@kernel
def product_and_prefetch(
    a: Array, transpose_a: bool, b: Array, transpose_b: bool, out: Array, upcoming: Array, size: int
) -> None:
    """out = a @ b, either of them transposed. `out` gives the rows, and `b` the depth and the columns.

    The memory is idle meanwhile, so the rows of `size` bytes at the `upcoming` addresses are brought into the cache.
    """
    rows, depth, columns = len(out), b.shape[1] if transpose_b else len(b), len(b) if transpose_b else b.shape[1]
    a_row, a_step = (4, a.strides[0]) if transpose_a else (a.strides[0], 4)
    blocks, tiles = -(-depth // DEPTH), max(1, -(-rows // _ROW_TILE))
    block, tile = -(-depth // blocks), STRIP * max(1, -(-rows // (tiles * STRIP)))
    panel, fetched, offset = stack_buffer(), 0, 0
    for top in range(0, rows, tile):
        bottom = min(top + tile, rows)
        for k in range(0, depth, block):
            deep = min(block, depth - k)
            for column in range(0, columns, LANES):
                wide = columns - column
                if transpose_b:
                    pack_transposed(row_at(b, column) + 4 * k, b.strides[0], wide, deep, panel)
                else:
                    for step in range(deep):
                        store(panel + step * VECTOR_BYTES, load_part(row_at(b, k + step) + 4 * column, wide))
                for row in range(top, bottom, STRIP):
                    for _ in range(_LINES_A_STRIP if fetched < len(upcoming) else 0):
                        prefetch(upcoming[fetched] + offset)
                        offset += CACHE_LINE
                        if offset >= size:
                            fetched, offset = fetched + 1, 0
                            break
                    left, c = row_at(a, 0) + row * a_row + k * a_step, row_at(out, row) + 4 * column
                    strip_product(left, a_row, a_step, panel, deep, c, out.strides[0], bottom - row, wide, k > 0)


@kernel
def square_norms(rows: Array, out: Array) -> None:
    width = rows.shape[1]
    for at in range(len(rows)):
        squares = splat(0)
        for column in range(0, width, LANES):
            x = load_part(row_at(rows, at) + 4 * column, width - column)
            squares = fma(x, x, squares)
        out[at] = total(squares)


@kernel
def dots_to_distances(scores: Array, query_norms: Array, candidate_norms: Array) -> None:
    """In place, from q·c to -‖q - c‖. The norms are squared."""
    count = len(candidate_norms)
    for at in range(len(scores)):
        for column in range(0, count, LANES):
            place = row_at(scores, at) + 4 * column
            norms = splat(query_norms[at]) + load_part(row_at(candidate_norms, column), count - column)
            store(place, splat(0) - sqrt(at_least(fma(splat(-2), load_part(place, count - column), norms), splat(0))))


@kernel
def distance_weights(scores: Array, query_norms: Array, d_scores: Array, row_sums: Array, column_sums: Array) -> None:
    """Divide `d_scores` by the distances, and add it up both ways."""
    count = len(column_sums)
    for column in range(count):
        column_sums[column] = 0
    for at in range(len(scores)):
        # Below this a distance is the expansion's rounding error, and a division would blow that up.
        least, sums = splat(1e-3 * np.sqrt(query_norms[at]) + 1e-12), splat(0)
        for column in range(0, count, LANES):
            rest, place, sums_place = count - column, row_at(d_scores, at) + 4 * column, row_at(column_sums, column)
            weights = load_part(place, rest) / at_least(splat(0) - load(row_at(scores, at) + 4 * column), least)
            store(place, weights)
            store_part(sums_place, load_part(sums_place, rest) + weights, rest)
            sums += weights
        row_sums[at] = total(sums)


@kernel
def subtract_scaled(out: Array, scales: Array, rows: Array) -> None:
    """out -= scales[:, None] * rows"""
    for at in range(len(out)):
        target, source, scale = out[at], rows[at], scales[at]
        for column in range(len(target)):
            target[column] -= scale * source[column]

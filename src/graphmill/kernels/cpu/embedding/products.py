"""Scores that are matrix products, in float32: the dot product, and the Euclidean distance expanded into one.

A score's rounding does not depend on where in the matrix it stands, which is what lets ranking find ties.
"""

import numpy as np

from graphmill.kernels.cpu.arithmetic import (
    load_part,
    row_at,
    stack_buffer,
    store_part,
)
from graphmill.kernels.cpu.dense import DEPTH
from graphmill.kernels.cpu.embedding.euclidean import divide_by_distances, dots_to_distances, square_norm
from graphmill.kernels.cpu.embedding.measures import EUCLIDEAN
from graphmill.kernels.cpu.embedding.panels import pack_transposed
from graphmill.kernels.cpu.embedding.workspace import sides, store_float
from graphmill.kernels.cpu.jit import Array, inline, kernel
from graphmill.kernels.cpu.simd import CACHE_LINE, LANES, VECTOR_BYTES, prefetch, splat_at, store
from graphmill.kernels.cpu.strips import STRIP, strip_product

NO_ADDRESSES = np.empty(0, np.int64)
_LINES_A_STRIP = 9  # More at once would hold up the product's own reads.
_ROW_TILE = 288  # Rows of `a` that stay in the second-level cache.


def product(a: Array, transpose_a: bool, b: Array, transpose_b: bool, out: Array) -> None:
    product_and_prefetch(a, transpose_a, b, transpose_b, out, NO_ADDRESSES, 0)


@inline
def prefetch_some(rows: Array, size: int, row: int, offset: int, lines: int) -> tuple[int, int]:
    """Go on through the rows of `size` bytes at these addresses. Returns how far that has come."""
    if row < len(rows):
        stop = min(size, offset + lines * CACHE_LINE)
        for at in range(offset, stop, CACHE_LINE):
            prefetch(rows[row] + at)
        return (row + 1, 0) if stop == size else (row, stop)
    return row, offset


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
                    fetched, offset = prefetch_some(upcoming, size, fetched, offset, _LINES_A_STRIP)
                    left, c = row_at(a, 0) + row * a_row + k * a_step, row_at(out, row) + 4 * column
                    strip_product(left, a_row, a_step, panel, deep, c, out.strides[0], bottom - row, wide, k > 0)


@kernel
def square_norms(rows: Array, out: Array) -> None:
    for at in range(len(rows)):
        out[at] = square_norm(row_at(rows, at), rows.shape[1])


@kernel
def product_scores(measure: int, queries: Array, candidates: Array, scores: Array, work: Array, again: bool) -> None:
    product_and_prefetch(queries, False, candidates, True, scores, NO_ADDRESSES, 0)
    if measure == EUCLIDEAN:
        width = queries.shape[1]
        own, theirs, _ = sides(row_at(work, 0), len(queries), len(candidates), width)
        for rows, count, side in (
            (row_at(queries, 0), len(queries), own),
            (row_at(candidates, 0), len(candidates), theirs),
        ):
            for at in range(count):
                store_float(side.norms + 4 * at, square_norm(rows + 4 * width * at, width))
        dots_to_distances(scores, len(candidates), own, theirs)


@kernel
def product_backward(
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
    width, half = queries.shape[1], len(upcoming) // 2
    own, theirs, _ = sides(row_at(work, 0), len(queries), len(candidates), width)
    if measure == EUCLIDEAN:
        divide_by_distances(d_scores, scores, len(candidates), own, theirs)
    product_and_prefetch(d_scores, True, queries, False, d_candidates, upcoming[:half], 4 * width)
    product_and_prefetch(d_scores, False, candidates, False, d_queries, upcoming[half:], 4 * width)
    for rows, out, side in (row_at(candidates, 0), d_candidates, theirs), (row_at(queries, 0), d_queries, own):
        for at in range(len(out) if measure == EUCLIDEAN else 0):
            for column in range(0, width, LANES):
                rest, place = width - column, row_at(out, at) + 4 * column
                itself = splat_at(side.sums + 4 * at) * load_part(rows + 4 * (at * width + column), rest)
                store_part(place, load_part(place, rest) - itself, rest)

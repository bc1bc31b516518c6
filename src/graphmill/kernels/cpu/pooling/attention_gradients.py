"""The backward pass of `attention`: once over the targets, and, if the rows want a gradient, once over the sources."""

from collections.abc import Callable
from functools import partial
from typing import Any, TypeAlias

import numpy as np

from graphmill.kernels import buffers
from graphmill.kernels.cpu.arithmetic import load_part, row_at, store_part
from graphmill.kernels.cpu.jit import Array, frozen, inline, kernel
from graphmill.kernels.cpu.pooling.attention import Heads, Softmax, leaky_factor
from graphmill.kernels.cpu.pooling.entries import (
    LOOK_AHEAD,
    ByColumn,
    by_column,
    dot,
    load_numbers,
    prefetch_row,
    rows_a_piece,
)
from graphmill.kernels.cpu.simd import LANES, fma, load, padded, splat, store
from graphmill.kernels.cpu.sparse import Csr, source_of
from graphmill.support.threads import parallel_ranges

RowGradients: TypeAlias = Callable[[Array, int, int], None]  # It fills an array with those of the rows `start:stop`.


def attention_gradients(
    matrix: Csr,
    table: Array,
    queries: Array,
    vectors: Array,
    heads: Heads,
    softmax: Softmax,
    gradient: Array,
) -> tuple[Callable[[], RowGradients], Array, Array]:
    """For the table, the queries and the vectors. The table's is large, so it is made on demand, a range at a time."""
    entries, width = len(matrix.indices), gradient.shape[1]
    grain = rows_a_piece(matrix.rows, entries, width)
    for_scores, for_own = buffers.empty(softmax.scores.shape), buffers.empty((matrix.rows, heads.number))
    for_queries = buffers.empty(queries.shape)
    sums = np.zeros((-(-matrix.rows // grain), len(vectors) * heads.number, padded(heads.width)), np.float32)
    given = frozen(matrix.offsets), source_of(table), frozen(queries), frozen(vectors), heads, softmax, frozen(gradient)
    indices = frozen(matrix.indices)

    def targets(start: int, stop: int) -> None:
        _by_target(given, indices, for_scores, for_own, for_queries, sums[start // grain], start, stop)

    parallel_ranges(targets, matrix.rows, grain)
    for_vectors = np.ascontiguousarray(sums.sum(0)[:, : heads.width]).reshape(vectors.shape)

    def for_rows() -> RowGradients:
        return partial(_by_source, given, by_column(matrix, len(table)), for_scores, for_own)

    return for_rows, for_queries, for_vectors


def whole_gradient(for_rows: RowGradients, shape: tuple[int, ...], entries: int) -> Array:
    out = buffers.empty(shape)
    parallel_ranges(lambda a, b: for_rows(out[a:b], a, b), len(out), rows_a_piece(len(out), entries, shape[1]))
    return out


@kernel
def _by_target(
    given: Any,
    indices: Array,
    for_scores: Array,
    for_own: Array,
    for_queries: Array,
    sums: Array,
    start: int,
    stop: int,
) -> None:
    """`for_scores` is the gradient of the scores, and without queries of what went into their leaky ReLU."""
    offsets, (table_at, table_row, size, like), queries, vectors, (count, width, step, slope, _), softmax, gradient = (
        given
    )
    (scores, shares, kept), row_width = softmax, width + (count - 1) * step
    for row in range(start, stop):
        first, end = np.uint64(offsets[row]), np.uint64(offsets[row + 1])
        for entry in range(first, end):
            ahead: int = min(np.int64(entry) + LOOK_AHEAD, len(indices) - 1)  # type: ignore[assignment]
            prefetch_row(table_at + indices[ahead] * table_row, row_width * size // 4)
            source = table_at + indices[entry] * table_row
            for head in range(count):
                along = dot(row_at(gradient, row) + 4 * head * width, source + size * head * step, width, size, like)
                for_scores[entry, np.uint64(head)] = kept[entry, np.uint64(head)] * along
        for head in range(count):
            h, mean, own = np.uint64(head), np.float32(0), np.float32(0)
            for entry in range(first, end):
                mean += for_scores[entry, h]
            for entry in range(first, end):
                factor = np.float32(1) if len(queries) or scores[entry, h] > 0 else np.float32(slope)
                for_scores[entry, h] = (for_scores[entry, h] - shares[entry, h] * mean) * factor
                own += for_scores[entry, h]
            for_own[row, h] = own
            for column in range(0, width, LANES):
                part, place, rest = (
                    table_at + size * (head * step + column),
                    4 * (head * width + column),
                    width - column,
                )
                for_vector = load(row_at(sums, head) + 4 * column)
                if len(queries):
                    query, for_query = load_part(row_at(queries, row) + place, rest), splat(0)
                    for entry in range(first, end):
                        joint = load_numbers(like, part + indices[entry] * table_row, rest) + query
                        through = splat(for_scores[entry, h]) * leaky_factor(joint, slope)
                        for_vector, for_query = fma(through, joint, for_vector), for_query + through
                    store_part(
                        row_at(for_queries, row) + place, for_query * load_part(row_at(vectors, 0) + place, rest), rest
                    )
                else:
                    for entry in range(first, end):
                        values = load_numbers(like, part + indices[entry] * table_row, rest)
                        for_vector = fma(splat(for_scores[entry, h]), values, for_vector)
                    second = row_at(sums, count + head) + 4 * column
                    store(
                        second,
                        fma(splat(own), load_numbers(like, part + indices[first] * table_row, rest), load(second)),
                    )
                store(row_at(sums, head) + 4 * column, for_vector)


@kernel
def _by_source(
    given: Any, columns: ByColumn, for_scores: Array, for_own: Array, out: Array, start: int, stop: int
) -> None:
    (
        row_offsets,
        (table_at, table_row, size, like),
        queries,
        vectors,
        (count, width, step, slope, _),
        softmax,
        gradient,
    ) = given
    (offsets, rows, entries), kept = columns, softmax.kept
    for source in range(start, stop):
        first, end = np.uint64(offsets[source]), np.uint64(offsets[source + 1])
        for at in range(first, end):
            ahead: int = min(np.int64(at) + LOOK_AHEAD // 2, len(rows) - 1)  # type: ignore[assignment]
            prefetch_row(row_at(gradient, rows[ahead]), count * width)
            prefetch_row(row_at(kept, entries[ahead]), count)
            prefetch_row(row_at(for_scores, entries[ahead]), count)
            if len(queries):
                prefetch_row(row_at(queries, rows[ahead]), count * width)
        for head in range(count):
            h, place, sums = np.uint64(head), 4 * head * width, row_at(out, source - start) + 4 * head * step
            vector, values = row_at(vectors, 0) + place, table_at + source * table_row + size * head * step
            for column in range(0, width if step or not head else 0, LANES):
                store_part(sums + 4 * column, splat(0), width - column)
            for at in range(first, end):
                _add_scaled(sums, kept[np.uint64(entries[at]), h], row_at(gradient, rows[at]) + place, width)
            as_neighbor = as_target = np.float32(0)
            for at in range(first, end):
                for_score = for_scores[np.uint64(entries[at]), h]
                if not len(queries):
                    as_neighbor += for_score
                    as_target += for_own[rows[at], h] if entries[at] == row_offsets[rows[at]] else np.float32(0)
                    continue
                query = row_at(queries, rows[at]) + place
                for column in range(0, width, LANES):
                    own, rest = 4 * column, width - column
                    joint = load_numbers(like, values + size * column, rest) + load_part(query + own, rest)
                    through = splat(for_score) * leaky_factor(joint, slope)
                    store_part(
                        sums + own, fma(through, load_part(vector + own, rest), load_part(sums + own, rest)), rest
                    )
            if not len(queries):
                _add_scaled(sums, as_target, row_at(vectors, 1) + place, width)
                _add_scaled(sums, as_neighbor, vector, width)


@inline
def _add_scaled(sums: int, factor: np.float32, row: int, width: int) -> None:
    for column in range(0, width, LANES):
        at, rest = 4 * column, width - column
        store_part(sums + at, fma(splat(factor), load_part(row + at, rest), load_part(sums + at, rest)), rest)

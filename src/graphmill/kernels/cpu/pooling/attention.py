"""Attention over neighbours in one pass: scores, their softmax, dropout and the weighted sum, while a row's neighbours
are in the cache. Nothing as wide as a feature row is ever stored for an edge.

A row's first entry is its own target. `vectors` is [2, heads, width]. For the entry u of the row v, a head's score is

    leaky(vectors[0] . x[u] + vectors[1] . x[v])   or, with queries,   vectors[0] . leaky(x[u] + queries[v])
"""

from typing import Any, NamedTuple

import numpy as np

from graphmill.kernels import buffers
from graphmill.kernels.cpu.activation import Activation
from graphmill.kernels.cpu.arithmetic import exp, if_less, load_part, row_at, store_part, total
from graphmill.kernels.cpu.jit import Array, frozen, inline, kernel
from graphmill.kernels.cpu.pooling.entries import LOOK_AHEAD, dot, load_numbers, prefetch_row, rows_a_piece
from graphmill.kernels.cpu.random import mix, unit
from graphmill.kernels.cpu.simd import LANES, fma, splat
from graphmill.kernels.cpu.sparse import Csr, Source, source_of
from graphmill.kernels.cpu.team import in_pieces, is_shared_out

NO_QUERIES = frozen(np.empty((0, 0), np.float32))


class Heads(NamedTuple):
    number: int
    width: int
    step: int  # Floats from one head's part of a row to the next: `width`, or 0 if every head reads the whole row.
    slope: float  # of the leaky ReLU below zero, from 0 to 1
    attends_own: bool  # Otherwise the first entry has no weight, and serves only the others' scores.


class Softmax(NamedTuple):
    """What the backward pass needs, each float32 [entries, heads]."""

    scores: Array
    shares: Array
    kept: Array  # `shares` after dropout


def attend(
    matrix: Csr, table: Array, queries: Array, vectors: Array, heads: Heads, mask: Activation
) -> tuple[Array, Softmax]:
    """float32 [rows, heads * width]. `mask` gives the dropout of the shares. `table` may be of bfloat16."""
    shape = len(matrix.indices), heads.number
    scores, shares, out = buffers.empty(shape), buffers.empty(shape), buffers.empty((matrix.rows, vectors[0].size))
    softmax = Softmax(scores, shares, buffers.empty(shape) if mask.dropout else shares)
    given = frozen(matrix.offsets), frozen(matrix.indices), source_of(table), frozen(queries), frozen(vectors)
    grain = rows_a_piece(matrix.rows, len(matrix.indices), out.shape[1])
    in_pieces(_attend, (*given, heads, mask, softmax, out), matrix.rows, grain)
    return out, softmax


@inline
def leaky_factor(vector: Any, slope: float) -> Any:
    return if_less(splat(0), vector, splat(1), splat(slope))


@inline
def _joint_score(size: int, like: Any, vector: int, source: int, query: int, width: int, slope: float) -> np.float32:
    sums = splat(0)
    for column in range(0, width, LANES):
        joint = load_numbers(like, source + size * column, width - column) + load_part(
            query + 4 * column, width - column
        )
        sums = fma(joint * leaky_factor(joint, slope), load_part(vector + 4 * column, width - column), sums)
    return total(sums)  # type: ignore[no-any-return]


@kernel
def _attend(
    offsets: Array,
    indices: Array,
    table: Source,
    queries: Array,
    vectors: Array,
    heads: Heads,
    mask: Activation,
    softmax: Softmax,
    out: Array,
    start: int,
    stop: int,
) -> None:
    if is_shared_out(start, stop):
        return
    (table_at, table_row, size, like), (scores, shares, kept), (count, width, step, slope, attends_own) = (
        table,
        softmax,
        heads,
    )
    vectors_at, nodes, row_width = row_at(vectors, 0), mask.nodes, width + (count - 1) * step
    for row in range(start, stop):
        first, end = offsets[row], offsets[row + 1]
        for entry in range(first, end):
            prefetch_row(
                table_at + indices[np.uint64(min(entry + LOOK_AHEAD, len(indices) - 1))] * table_row,
                row_width * size // 4,
            )
            source = table_at + indices[np.uint64(entry)] * table_row
            for head in range(count):
                vector, part = vectors_at + 4 * head * width, source + size * head * step
                if len(queries):
                    score = _joint_score(
                        size, like, vector, part, row_at(queries, row) + 4 * head * width, width, slope
                    )
                else:
                    score = dot(vector, part, width, size, like)
                scores[np.uint64(entry), np.uint64(head)] = score
        for head in range(np.uint64(count)):
            if not len(queries):
                target = table_at + indices[first] * table_row + size * np.int64(head) * step
                own = dot(row_at(vectors, 1) + 4 * np.int64(head) * width, target, width, size, like)
                for entry in range(np.uint64(first), np.uint64(end)):
                    score = scores[entry, head] + own
                    scores[entry, head] = max(score, score * np.float32(slope))
            if not attends_own:
                scores[first, head] = -np.inf
            top = np.float32(-3e38)
            for entry in range(np.uint64(first), np.uint64(end)):
                top = max(top, scores[entry, head])
            for entry in range(np.uint64(first), np.uint64(end)):
                shares[entry, head] = scores[entry, head] - top
        floats = (end - first) * count
        for at in range(0, floats, LANES):
            address = row_at(shares, first) + 4 * at
            store_part(address, exp(load_part(address, floats - at)), floats - at)
        for head in range(np.uint64(count)):
            whole = np.float32(1e-30)  # A row with nothing to attend to then gives zeros.
            for entry in range(np.uint64(first), np.uint64(end)):
                whole += shares[entry, head]
            inverse = np.float32(1) / whole
            for entry in range(np.uint64(first), np.uint64(end)):
                shares[entry, head] *= inverse
            if mask.dropout > 0:
                key, scale = mix(mix(mask.key, nodes[row]), head), np.float32(1 / (1 - mask.dropout))
                for entry in range(first, end):
                    kept[entry, head] = shares[entry, head] * scale * (unit(mix(key, entry - first)) >= mask.dropout)
            part, result = table_at + size * np.int64(head) * step, row_at(out, row) + 4 * np.int64(head) * width
            for column in range(0, width, LANES):
                sums = splat(0)
                for entry in range(np.uint64(first), np.uint64(end)):
                    values = load_numbers(like, part + indices[entry] * table_row + size * column, width - column)
                    sums = fma(splat(kept[entry, head]), values, sums)
                store_part(result + 4 * column, sums, width - column)

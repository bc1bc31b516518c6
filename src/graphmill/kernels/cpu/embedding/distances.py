"""Scores that no matrix product gives: minus the sum of |q - c| over real columns (L1) or complex ones (moduli).

They never form queries x candidates x columns. Scores are computed with a lane for each candidate, and gradients with
a lane for each column, so that neither needs a sum across lanes.
"""

from typing import Any

from graphmill.kernels.cpu.arithmetic import (
    STACK_BYTES,
    absolute,
    approximate_rsqrt,
    load_part,
    row_at,
    sqrt,
    stack_buffer,
    store_part,
    times_sign,
)
from graphmill.kernels.cpu.embedding.panels import pack_transposed
from graphmill.kernels.cpu.jit import Array, inline, kernel
from graphmill.kernels.cpu.simd import LANES, VECTOR_BYTES, fma, load, splat, splat_at, store

TINY = 1e-20  # Added under a root that is divided by.
_PANEL = STACK_BYTES // 2 // VECTOR_BYTES  # Vectors that fill half of the first-level cache.


@kernel
def l1_scores(measure: int, queries: Array, candidates: Array, out: Array, work: Array, again: bool) -> None:
    count, width = queries.shape
    panel = stack_buffer()
    for column in range(0, len(candidates), LANES):
        for k in range(0, width, _PANEL):
            deep = min(_PANEL, width - k)
            pack_transposed(row_at(candidates, column) + 4 * k, 4 * width, len(candidates) - column, deep, panel)
            for first in range(0, count, 4):  # Past the last query, that one is computed again.
                rows = first, min(first + 1, count - 1), min(first + 2, count - 1), min(first + 3, count - 1)
                q0, q1 = row_at(queries, rows[0]) + 4 * k, row_at(queries, rows[1]) + 4 * k
                q2, q3 = row_at(queries, rows[2]) + 4 * k, row_at(queries, rows[3]) + 4 * k
                o0, o1 = row_at(out, rows[0]) + 4 * column, row_at(out, rows[1]) + 4 * column
                o2, o3 = row_at(out, rows[2]) + 4 * column, row_at(out, rows[3]) + 4 * column
                s0 = s1 = s2 = s3 = splat(0)
                if k:
                    s0, s1, s2, s3 = load(o0), load(o1), load(o2), load(o3)
                for step in range(deep):
                    c, minus = load(panel + step * VECTOR_BYTES), splat(-1)
                    s0 = fma(minus, absolute(splat_at(q0 + 4 * step) - c), s0)
                    s1 = fma(minus, absolute(splat_at(q1 + 4 * step) - c), s1)
                    s2 = fma(minus, absolute(splat_at(q2 + 4 * step) - c), s2)
                    s3 = fma(minus, absolute(splat_at(q3 + 4 * step) - c), s3)
                store(o0, s0)
                store(o1, s1)
                store(o2, s2)
                store(o3, s3)


@kernel
def l1_backward(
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
    count, width = queries.shape
    panel, tile = stack_buffer(), _PANEL // 2  # For each candidate, its values and then its gradient.
    for first in range(0, len(candidates), tile):
        many = min(tile, len(candidates) - first)
        for column in range(0, width, LANES):
            rest, offset = width - column, 4 * column
            for at in range(many):
                store(panel + 2 * at * VECTOR_BYTES, load_part(row_at(candidates, first + at) + offset, rest))
                store(panel + (2 * at + 1) * VECTOR_BYTES, splat(0))
            for query in range(count):
                q, place = load_part(row_at(queries, query) + offset, rest), row_at(d_queries, query) + offset
                d_q, weights = load_part(place, rest if first else 0), row_at(d_scores, query) + 4 * first
                for at in range(many):
                    c = panel + 2 * at * VECTOR_BYTES
                    pull = times_sign(splat_at(weights + 4 * at), q - load(c))
                    store(c + VECTOR_BYTES, load(c + VECTOR_BYTES) + pull)
                    d_q -= pull
                store_part(place, d_q, rest)
            for at in range(many):
                store_part(row_at(d_candidates, first + at) + offset, load(panel + (2 * at + 1) * VECTOR_BYTES), rest)


@inline
def _less_modulus(sums: Any, x: Any, y: Any, exact: bool) -> Any:
    if exact:
        return sums - sqrt(fma(x, x, y * y))
    square = fma(x, x, fma(y, y, splat(TINY)))
    return fma(splat(-0.0) - square, approximate_rsqrt(square), sums)


@kernel
def modulus_scores(measure: int, queries: Array, candidates: Array, out: Array, work: Array, again: bool) -> None:
    """Rows are [real | imaginary]."""
    _modulus_scores(queries, candidates, True, out)


@kernel
def rough_modulus_scores(measure: int, queries: Array, candidates: Array, out: Array, work: Array, again: bool) -> None:
    """For training, which can do with each modulus within 4e-4 of itself."""
    _modulus_scores(queries, candidates, False, out)


@inline
def _modulus_scores(queries: Array, candidates: Array, exact: bool, out: Array) -> None:
    count, width = len(queries), queries.shape[1] // 2
    reals, depth, second = stack_buffer(), _PANEL // 2, 4 * width
    imaginaries = reals + depth * VECTOR_BYTES
    for column in range(0, len(candidates), LANES):
        for k in range(0, width, depth):
            deep, start, many = min(depth, width - k), row_at(candidates, column) + 4 * k, len(candidates) - column
            pack_transposed(start, 2 * second, many, deep, reals)
            pack_transposed(start + second, 2 * second, many, deep, imaginaries)
            for first in range(0, count, 2):
                other = min(first + 1, count - 1)
                q0, q1 = row_at(queries, first) + 4 * k, row_at(queries, other) + 4 * k
                o0, o1 = row_at(out, first) + 4 * column, row_at(out, other) + 4 * column
                s0, s1 = (load(o0), load(o1)) if k else (splat(0), splat(0))
                for step in range(deep):
                    x, y, at = load(reals + step * VECTOR_BYTES), load(imaginaries + step * VECTOR_BYTES), 4 * step
                    s0 = _less_modulus(s0, splat_at(q0 + at) - x, splat_at(q0 + second + at) - y, exact)
                    s1 = _less_modulus(s1, splat_at(q1 + at) - x, splat_at(q1 + second + at) - y, exact)
                store(o0, s0)
                store(o1, s1)

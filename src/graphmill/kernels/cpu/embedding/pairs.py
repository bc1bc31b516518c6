"""The score of each query against one row of its own, such as its answer; and the gradients of that."""

from graphmill.kernels.cpu.embedding.arithmetic import absolute, load_part, row_at, sqrt, store_part, times_sign, total
from graphmill.kernels.cpu.embedding.distances import TINY
from graphmill.kernels.cpu.jit import Array, kernel
from graphmill.kernels.cpu.simd import LANES, fma, splat

DOT, EUCLIDEAN, L1, MODULUS = range(4)


@kernel
def pair_scores(measure: int, queries: Array, rows: Array, out: Array) -> None:
    width = queries.shape[1] // 2 if measure == MODULUS else queries.shape[1]
    for at in range(len(queries)):
        sums = splat(0)
        for column in range(0, width, LANES):
            rest, q, c = width - column, row_at(queries, at) + 4 * column, row_at(rows, at) + 4 * column
            if measure == DOT:
                sums = fma(load_part(q, rest), load_part(c, rest), sums)
                continue
            x = load_part(q, rest) - load_part(c, rest)
            if measure == MODULUS:
                y = load_part(q + 4 * width, rest) - load_part(c + 4 * width, rest)
                sums += sqrt(fma(x, x, y * y))
            else:
                sums += absolute(x) if measure == L1 else x * x
        out[at] = total(sums) if measure == DOT else 0 - (total(sums) ** 0.5 if measure == EUCLIDEAN else total(sums))


@kernel
def pair_backward(
    measure: int,
    queries: Array,
    rows: Array,
    scores: Array,
    d_scores: Array,
    d_queries: Array,
    d_rows: Array,
    add: bool,
) -> None:
    """Adds to `d_queries`. It adds to `d_rows` too, or without `add` writes it."""
    halves = 2 if measure == MODULUS else 1
    width = queries.shape[1] // halves
    for at in range(len(queries)):
        weight = splat(d_scores[at] / max(-scores[at], 1e-12) if measure == EUCLIDEAN else d_scores[at])
        q, c, d_q, d_c = row_at(queries, at), row_at(rows, at), row_at(d_queries, at), row_at(d_rows, at)
        for column in range(0, width, LANES):
            rest, scale = width - column, weight
            if measure == MODULUS:
                x = load_part(q + 4 * column, rest) - load_part(c + 4 * column, rest)
                y = load_part(q + 4 * (width + column), rest) - load_part(c + 4 * (width + column), rest)
                scale = weight / sqrt(fma(x, x, fma(y, y, splat(TINY))))
            for half in range(halves):
                offset = 4 * (half * width + column)
                query, row = load_part(q + offset, rest), load_part(c + offset, rest)
                if measure == DOT:
                    for_query, for_row = scale * row, scale * query
                else:
                    for_row = times_sign(scale, query - row) if measure == L1 else scale * (query - row)
                    for_query = splat(0) - for_row
                store_part(d_q + offset, load_part(d_q + offset, rest) + for_query, rest)
                store_part(d_c + offset, load_part(d_c + offset, rest if add else 0) + for_row, rest)

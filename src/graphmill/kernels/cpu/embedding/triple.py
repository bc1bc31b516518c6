"""The arithmetic of one example, on rows given by their addresses: its query, its answer's score, and their gradients.

Where `asks_head` is set, the given entity is the tail, and the relation acts in reverse. A complex row is
[real parts | imaginary parts].
"""

from typing import Any

from graphmill.kernels.cpu.arithmetic import absolute, load_part, sqrt, store_part, times_sign, total
from graphmill.kernels.cpu.embedding.distances import TINY
from graphmill.kernels.cpu.embedding.measures import DOT, EUCLIDEAN, L1, MODULUS
from graphmill.kernels.cpu.jit import inline
from graphmill.kernels.cpu.simd import LANES, fma, splat

ADD, MULTIPLY, COMPLEX, CROSS = range(4)
"""A query is e ± r; e r; e r or e conj(r); or SimplE's ½ [e₂ r₂ | e₁ r₁], in reverse with r₁ and r₂ swapped."""


@inline
def _add_to(address: int, vector: Any, count: int) -> None:
    store_part(address, load_part(address, count) + vector, count)


@inline
def _halves(row: int, first: int, second: int, count: int) -> tuple[Any, Any]:
    """A vector from each half of a row, such as its real and imaginary parts."""
    return load_part(row + first, count), load_part(row + second, count)


@inline
def _query(how: int, e: Any, r: Any, sign: Any) -> Any:
    return fma(sign, r, e) if how == ADD else e * r


@inline
def _query_halves(how: int, e1: Any, e2: Any, r1: Any, r2: Any, sign: Any) -> tuple[Any, Any]:
    if how == COMPLEX:
        return e1 * r1 - e2 * (sign * r2), fma(e1, sign * r2, e2 * r1)
    return splat(0.5) * e2 * r2, splat(0.5) * e1 * r1


@inline
def compose(how: int, e: int, r: int, asks_head: bool, floats: int, q: int) -> None:
    sign = splat(-1 if asks_head else 1)
    if how < COMPLEX:
        for column in range(0, floats, LANES):
            rest, at = floats - column, 4 * column
            store_part(q + at, _query(how, load_part(e + at, rest), load_part(r + at, rest), sign), rest)
        return
    half, swap = floats // 2, 4 * (floats // 2) if how == CROSS and asks_head else 0
    for column in range(0, half, LANES):
        rest, first, second = half - column, 4 * column, 4 * (half + column)
        (e1, e2), (r1, r2) = _halves(e, first, second, rest), _halves(r, first + swap, second - swap, rest)
        q1, q2 = _query_halves(how, e1, e2, r1, r2, sign)
        store_part(q + first, q1, rest)
        store_part(q + second, q2, rest)


@inline
def compare(measure: int, q: int, c: int, floats: int) -> Any:
    width, sums = floats // 2 if measure == MODULUS else floats, splat(0)
    for column in range(0, width, LANES):
        rest, first, second = width - column, 4 * column, 4 * (width + column)
        query, candidate = load_part(q + first, rest), load_part(c + first, rest)
        x = query - candidate
        if measure == MODULUS:
            y = load_part(q + second, rest) - load_part(c + second, rest)
            sums += sqrt(fma(x, x, y * y))
        else:
            sums += query * candidate if measure == DOT else absolute(x) if measure == L1 else x * x
    return total(sums) if measure == DOT else 0 - (total(sums) ** 0.5 if measure == EUCLIDEAN else total(sums))


@inline
def example_backward(
    how: int,
    measure: int,
    rows: tuple[int, int, int],
    asks_head: bool,
    floats: int,
    score: float,
    slope: float,
    d_q: int,
    d_rows: tuple[int, int, int],
) -> None:
    """From the gradients of the answer's score and of the query to those of (given entity, relation, answer).

    The relation's is added to. The query is composed again, which is cheaper than fetching it. Rows that have halves
    are compared by the dot product or by moduli.
    """
    (e, r, a), (d_e, d_r, d_a), sign = rows, d_rows, splat(-1 if asks_head else 1)
    weight = splat(slope / max(-score, 1e-12) if measure == EUCLIDEAN else slope)
    if how < COMPLEX:
        for column in range(0, floats, LANES):
            rest, at = floats - column, 4 * column
            e1, r1, a1 = load_part(e + at, rest), load_part(r + at, rest), load_part(a + at, rest)
            q1, g1 = _query(how, e1, r1, sign), load_part(d_q + at, rest)
            if measure == DOT:
                d_a1, g1 = weight * q1, g1 + weight * a1
            else:
                d_a1 = times_sign(weight, q1 - a1) if measure == L1 else weight * (q1 - a1)
                g1 -= d_a1
            store_part(d_a + at, d_a1, rest)
            store_part(d_e + at, g1 if how == ADD else g1 * r1, rest)
            _add_to(d_r + at, g1 * (sign if how == ADD else e1), rest)
        return
    half, swap = floats // 2, 4 * (floats // 2) if how == CROSS and asks_head else 0
    for column in range(0, half, LANES):
        rest, first, second = half - column, 4 * column, 4 * (half + column)
        (e1, e2), (r1, r2) = _halves(e, first, second, rest), _halves(r, first + swap, second - swap, rest)
        (a1, a2), (g1, g2) = _halves(a, first, second, rest), _halves(d_q, first, second, rest)
        q1, q2 = _query_halves(how, e1, e2, r1, r2, sign)
        if measure == DOT:
            d_a1, d_a2, g1, g2 = weight * q1, weight * q2, g1 + weight * a1, g2 + weight * a2
        else:
            x, y = q1 - a1, q2 - a2
            scale = weight / sqrt(fma(x, x, fma(y, y, splat(TINY))))
            d_a1, d_a2 = scale * x, scale * y
            g1, g2 = g1 - d_a1, g2 - d_a2
        store_part(d_a + first, d_a1, rest)
        store_part(d_a + second, d_a2, rest)
        if how == COMPLEX:
            d_e1, d_e2 = fma(g1, r1, g2 * (sign * r2)), g2 * r1 - g1 * (sign * r2)
            d_r1, d_r2 = fma(g1, e1, g2 * e2), sign * (g2 * e1 - g1 * e2)
        else:
            g1, g2 = splat(0.5) * g1, splat(0.5) * g2
            d_e1, d_e2, d_r1, d_r2 = g2 * r1, g1 * r2, g2 * e1, g1 * e2
        store_part(d_e + first, d_e1, rest)
        store_part(d_e + second, d_e2, rest)
        _add_to(d_r + first + swap, d_r1, rest)
        _add_to(d_r + second - swap, d_r2, rest)

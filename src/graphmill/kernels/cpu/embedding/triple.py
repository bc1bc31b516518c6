"""The arithmetic of one example, on rows given by their addresses: its query, its answer's score, and their gradients.

Where `asks_head` is set, the given entity is the tail, and the relation acts in reverse. A complex row is
[real parts | imaginary parts].
"""

from typing import Any

from graphmill.kernels.cpu.arithmetic import absolute, load_part, sqrt, store_part, times_sign, total
from graphmill.kernels.cpu.embedding.distances import TINY
from graphmill.kernels.cpu.jit import inline
from graphmill.kernels.cpu.simd import LANES, fma, splat

ADD, MULTIPLY, COMPLEX, CROSS = range(4)
"""A query is e ± r; e r; e r or e conj(r); or SimplE's ½ [e₂ r₂ | e₁ r₁], in reverse with r₁ and r₂ swapped."""

DOT, EUCLIDEAN, L1, MODULUS = range(4)


@inline
def _add_to(address: int, vector: Any, count: int) -> None:
    store_part(address, load_part(address, count) + vector, count)


@inline
def _halves(row: int, first: int, second: int, count: int) -> tuple[Any, Any]:
    """A vector from each half of a row, such as its real and imaginary parts."""
    return load_part(row + first, count), load_part(row + second, count)


@inline
def compose(how: int, e: int, r: int, asks_head: bool, floats: int, q: int) -> None:
    sign = splat(-1 if asks_head else 1)
    if how < COMPLEX:
        for column in range(0, floats, LANES):
            rest, at = floats - column, 4 * column
            e1, r1 = load_part(e + at, rest), load_part(r + at, rest)
            store_part(q + at, fma(sign, r1, e1) if how == ADD else e1 * r1, rest)
        return
    half, swap = floats // 2, 4 * (floats // 2) if how == CROSS and asks_head else 0
    for column in range(0, half, LANES):
        rest, first, second = half - column, 4 * column, 4 * (half + column)
        (e1, e2), (r1, r2) = _halves(e, first, second, rest), _halves(r, first + swap, second - swap, rest)
        if how == COMPLEX:
            q1, q2 = e1 * r1 - e2 * (sign * r2), fma(e1, sign * r2, e2 * r1)
        else:
            q1, q2 = splat(0.5) * e2 * r2, splat(0.5) * e1 * r1
        store_part(q + first, q1, rest)
        store_part(q + second, q2, rest)


@inline
def compose_backward(how: int, e: int, r: int, asks_head: bool, floats: int, d_q: int, d_e: int, d_r: int) -> None:
    """Writes `d_e`, and adds to `d_r`."""
    sign = splat(-1 if asks_head else 1)
    if how < COMPLEX:
        for column in range(0, floats, LANES):
            rest, at = floats - column, 4 * column
            g = load_part(d_q + at, rest)
            store_part(d_e + at, g if how == ADD else g * load_part(r + at, rest), rest)
            _add_to(d_r + at, g * (sign if how == ADD else load_part(e + at, rest)), rest)
        return
    half, swap = floats // 2, 4 * (floats // 2) if how == CROSS and asks_head else 0
    for column in range(0, half, LANES):
        rest, first, second = half - column, 4 * column, 4 * (half + column)
        (e1, e2), (r1, r2) = _halves(e, first, second, rest), _halves(r, first + swap, second - swap, rest)
        g1, g2 = _halves(d_q, first, second, rest)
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


@inline
def _difference(q: int, c: int, at: int, count: int) -> tuple[Any, Any, Any]:
    query, candidate = load_part(q + at, count), load_part(c + at, count)
    return query, candidate, query - candidate


@inline
def compare(measure: int, q: int, c: int, floats: int) -> Any:
    width, sums = floats // 2 if measure == MODULUS else floats, splat(0)
    for column in range(0, width, LANES):
        rest, first, second = width - column, 4 * column, 4 * (width + column)
        query, candidate, x = _difference(q, c, first, rest)
        if measure == MODULUS:
            y = _difference(q, c, second, rest)[2]
            sums += sqrt(fma(x, x, y * y))
        else:
            sums += query * candidate if measure == DOT else absolute(x) if measure == L1 else x * x
    return total(sums) if measure == DOT else 0 - (total(sums) ** 0.5 if measure == EUCLIDEAN else total(sums))


@inline
def compare_backward(measure: int, q: int, c: int, floats: int, score: float, slope: float, d_q: int, d_c: int) -> None:
    """Adds to `d_q`, and writes `d_c`."""
    weight = splat(slope / max(-score, 1e-12) if measure == EUCLIDEAN else slope)
    width = floats // 2 if measure == MODULUS else floats
    for column in range(0, width, LANES):
        rest, first, second = width - column, 4 * column, 4 * (width + column)
        query, candidate, x = _difference(q, c, first, rest)
        if measure == MODULUS:
            y = _difference(q, c, second, rest)[2]
            scale = weight / sqrt(fma(x, x, fma(y, y, splat(TINY))))
            d_candidate = scale * x
            store_part(d_c + second, scale * y, rest)
            _add_to(d_q + second, splat(0) - scale * y, rest)
        else:
            d_candidate = weight * query if measure == DOT else times_sign(weight, x) if measure == L1 else weight * x
        store_part(d_c + first, d_candidate, rest)
        _add_to(d_q + first, weight * candidate if measure == DOT else splat(0) - d_candidate, rest)

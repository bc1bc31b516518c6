"""Rows of an embedding table: first values, reading, penalties, and row-wise Adagrad."""

import numpy as np

from graphmill.kernels.cpu.embedding.arithmetic import absolute, at_least, load_part, row_at, sqrt, store_part, total
from graphmill.kernels.cpu.jit import Array, inline, kernel
from graphmill.kernels.cpu.random import mix
from graphmill.kernels.cpu.simd import CACHE_LINE, LANES, fma, prefetch, splat

_ROWS_AHEAD = 3


@kernel
def fill_uniform(out: Array, ids: Array, key: np.uint64, scale: float) -> None:
    """Uniform in (-scale, scale). A row's values follow from its id, wherever and whenever it is made."""
    width, step = out.shape[1], np.float32(scale * 2.0**-31)
    for at in range(len(ids)):
        row, row_key = out[at], mix(key, ids[at])
        for column in range(0, width, 2):
            bits = mix(row_key, column)
            row[column] = step * np.float32(np.int32(bits))
            row[min(column + 1, width - 1)] = step * np.float32(np.int32(bits >> np.uint64(32)))


@kernel
def gather_rows(table: Array, ids: Array, out: Array) -> None:
    width = table.shape[1]
    for at in range(len(ids)):
        source, target = row_at(table, ids[at]), row_at(out, at)
        ahead = row_at(table, ids[min(at + _ROWS_AHEAD, len(ids) - 1)])
        for column in range(0, width, LANES):
            for line in range(0, 4 * LANES, CACHE_LINE):
                prefetch(ahead + 4 * column + line)
            store_part(target + 4 * column, load_part(source + 4 * column, width - column), width - column)


@kernel
def adagrad_rows(
    table: Array, accumulators: Array, ids: Array, gradients: Array, lr: float, part: int, parts: int
) -> None:
    """G += mean(g²), then row -= lr g / (√G + 1e-10), one gradient after another, for ids `part` mod `parts`."""
    width = table.shape[1]
    for at in range(len(ids)):
        row = ids[at]
        if parts > 1 and row % parts != part:
            continue
        next_row = ids[min(at + 1, len(ids) - 1)]
        prefetch(row_at(accumulators, ids[min(at + _ROWS_AHEAD, len(ids) - 1)]))
        weights, gradient, ahead, squares = row_at(table, row), row_at(gradients, at), row_at(table, next_row), splat(0)
        for column in range(0, width, LANES):
            prefetch(ahead + 4 * column)
            g = load_part(gradient + 4 * column, width - column)
            squares = fma(g, g, squares)
        mean_square = total(squares) / np.float32(width)
        if mean_square == 0:
            continue
        accumulated = accumulators[row] + mean_square
        accumulators[row] = accumulated
        step = splat(-lr / (np.sqrt(accumulated) + 1e-10))
        for column in range(0, width, LANES):
            rest, place = width - column, weights + 4 * column
            store_part(place, fma(step, load_part(gradient + 4 * column, rest), load_part(place, rest)), rest)


@inline
def _penalize_row(row: int, gradient: int, width: int, scale: float, power: int, complex_: bool) -> float:
    sums = splat(0)
    for column in range(0, width, LANES):
        rest, first, second = width - column, 4 * column, 4 * (width + column)
        x, y = load_part(row + first, rest), load_part(row + second, rest) if complex_ else splat(0)
        square = fma(x, x, y * y) if complex_ else x * x
        size = sqrt(square) if complex_ else absolute(x)
        factor = splat(1) / at_least(size, splat(1e-20)) if power == 1 else splat(1)  # size ** (power - 2)
        for _ in range(power - 2):
            factor *= size
        sums, factor = fma(factor, square, sums), splat(scale * power) * factor
        store_part(gradient + first, fma(factor, x, load_part(gradient + first, rest)), rest)
        if complex_:
            store_part(gradient + second, fma(factor, y, load_part(gradient + second, rest)), rest)
    return scale * float(total(sums))


@kernel
def penalize(rows: Array, uses: Array, weight: float, power: int, complex_: bool, gradients: Array) -> float:
    """weight Σ uses |x|^power, whose gradient is added. With `complex_`, the power is 3 and |x| is a modulus."""
    width, penalty = rows.shape[1], 0.0
    for at in range(len(rows)):
        row, gradient, scale = row_at(rows, at), row_at(gradients, at), weight * uses[at]
        # With constants, each usual case compiles to a loop without branches.
        if complex_:
            penalty += _penalize_row(row, gradient, width // 2, scale, 3, True)
        elif power == 3:
            penalty += _penalize_row(row, gradient, width, scale, 3, False)
        elif power == 2:
            penalty += _penalize_row(row, gradient, width, scale, 2, False)
        else:
            penalty += _penalize_row(row, gradient, width, scale, power, False)
    return penalty

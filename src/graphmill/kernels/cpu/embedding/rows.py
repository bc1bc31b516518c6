"""Rows of an embedding table: first values, reading, penalties, and row-wise Adagrad."""

import numpy as np

from graphmill.kernels.cpu.embedding.arithmetic import absolute, at_least, row_at, sqrt, total
from graphmill.kernels.cpu.jit import Array, kernel
from graphmill.kernels.cpu.random import mix
from graphmill.kernels.cpu.simd import CACHE_LINE, LANES, fma, load_first, prefetch, splat, store_first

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
            store_first(target + 4 * column, load_first(source + 4 * column, width - column), width - column)


@kernel
def adagrad_rows(
    table: Array, accumulators: Array, ids: Array, gradients: Array, lr: float, part: int, parts: int
) -> None:
    """G += mean(g²), then row -= lr g / (√G + 1e-10), one gradient after another, for ids that are `part` mod `parts`."""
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
            g = load_first(gradient + 4 * column, width - column)
            squares = fma(g, g, squares)
        mean_square = total(squares) / np.float32(width)
        if mean_square == 0:
            continue
        accumulated = accumulators[row] + mean_square
        accumulators[row] = accumulated
        step = splat(-lr / (np.sqrt(accumulated) + 1e-10))
        for column in range(0, width, LANES):
            rest, place = width - column, weights + 4 * column
            store_first(place, fma(step, load_first(gradient + 4 * column, rest), load_first(place, rest)), rest)


@kernel
def penalize(rows: Array, uses: Array, weight: float, power: int, complex_: bool, gradients: Array) -> float:
    """weight Σ uses |x|^power, whose gradient is added. With `complex_`, |x| is a modulus and a row is [real | imaginary]."""
    width = rows.shape[1] // 2 if complex_ else rows.shape[1]
    penalty = 0.0
    for at in range(len(rows)):
        row, gradient, sums, scale = row_at(rows, at), row_at(gradients, at), splat(0), splat(weight * uses[at] * power)
        for column in range(0, width, LANES):
            rest, first, second = width - column, 4 * column, 4 * (width + column)
            x, y = load_first(row + first, rest), load_first(row + second, rest if complex_ else 0)
            square = fma(x, x, y * y)
            size = sqrt(square) if complex_ else absolute(x)
            factor = splat(1) / at_least(size, splat(1e-20)) if power == 1 else splat(1)  # size ** (power - 2)
            for _ in range(power - 2):
                factor *= size
            sums = fma(factor, square, sums)
            store_first(gradient + first, fma(scale * factor, x, load_first(gradient + first, rest)), rest)
            if complex_:
                store_first(gradient + second, fma(scale * factor, y, load_first(gradient + second, rest)), rest)
        penalty += weight * uses[at] * total(sums)
    return penalty

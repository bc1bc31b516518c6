"""Rows of an embedding table: first values, reading, penalties, and row-wise Adagrad."""

from typing import NamedTuple

import numpy as np

from graphmill.kernels.cpu.arithmetic import absolute, at_least, load_part, row_at, sqrt, store_part, total
from graphmill.kernels.cpu.jit import Array, inline, kernel
from graphmill.kernels.cpu.random import mix
from graphmill.kernels.cpu.simd import CACHE_LINE, LANES, fma, prefetch, splat

ROWS_AHEAD = 2


class Update(NamedTuple):
    """A table's learning rate, and its penalty of weight Σ |x|^power. With `complex_`, |x| is a modulus."""

    lr: float = 0.0
    weight: float = 0.0
    power: int = 2
    complex_: bool = False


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


@inline
def prefetch_row(row: int, floats: int) -> None:
    for offset in range(0, min(4 * floats, 4096), CACHE_LINE):
        prefetch(row + offset)


@inline
def copy_row(source: int, target: int, floats: int, add: bool) -> None:
    for column in range(0, floats, LANES):
        rest, at = floats - column, 4 * column
        values = load_part(source + at, rest)
        store_part(target + at, values + load_part(target + at, rest) if add else values, rest)


@kernel
def gather_rows(table: Array, ids: Array, out: Array) -> None:
    for at in range(len(ids)):
        prefetch_row(row_at(table, ids[min(at + ROWS_AHEAD, len(ids) - 1)]), table.shape[1])
        copy_row(row_at(table, ids[at]), row_at(out, at), table.shape[1], False)


@kernel
def add_rows(rows: Array, places: Array, out: Array) -> None:
    """out[places] += rows, with repeats."""
    for at in range(len(places)):
        copy_row(row_at(rows, at), row_at(out, places[at]), out.shape[1], True)


@inline
def adagrad_row(row: int, gradient: int, floats: int, accumulated: float, lr: float) -> float:
    """G += mean(g²), then row -= lr g / (√G + 1e-10). Returns the new G."""
    squares = splat(0)
    for column in range(0, floats, LANES):
        g = load_part(gradient + 4 * column, floats - column)
        squares = fma(g, g, squares)
    accumulated += total(squares) / np.float32(floats)
    step = splat(np.float32(-lr) / (np.sqrt(accumulated) + np.float32(1e-10)) if accumulated != 0 else 0)
    for column in range(0, floats, LANES):
        rest, at = floats - column, 4 * column
        store_part(row + at, fma(step, load_part(gradient + at, rest), load_part(row + at, rest)), rest)
    return accumulated


@kernel
def adagrad_rows(table: Array, accumulators: Array, ids: Array, gradients: Array, lr: float) -> None:
    """One gradient after another."""
    width = table.shape[1]
    for at in range(len(ids)):
        row, later = ids[at], ids[min(at + ROWS_AHEAD, len(ids) - 1)]
        prefetch(row_at(accumulators, later))
        prefetch_row(row_at(table, later), width)
        accumulators[row] = adagrad_row(row_at(table, row), row_at(gradients, at), width, accumulators[row], lr)


@inline
def penalize_row(row: int, gradient: int, floats: int, uses: float, update: Update) -> float:
    """`uses` times the penalty, whose gradient is added."""
    weight, power, complex_ = update.weight * uses, update.power, update.complex_
    if weight == 0:
        return 0.0
    width, sums = floats // 2 if complex_ else floats, splat(0)
    for column in range(0, width, LANES):
        rest, first, second = width - column, 4 * column, 4 * (width + column)
        x, y = load_part(row + first, rest), load_part(row + second, rest) if complex_ else splat(0)
        square = fma(x, x, y * y)
        factor = size = sqrt(square) if complex_ else absolute(x)  # size ** (power - 2)
        if power != 3:
            factor = splat(1) / at_least(size, splat(1e-20)) if power == 1 else splat(1)
            for _ in range(power - 2):
                factor *= size
        sums, factor = fma(factor, square, sums), splat(weight * power) * factor
        store_part(gradient + first, fma(factor, x, load_part(gradient + first, rest)), rest)
        if complex_:
            store_part(gradient + second, fma(factor, y, load_part(gradient + second, rest)), rest)
    return weight * float(total(sums))


@kernel
def penalize_rows(rows: Array, uses: Array, update: Update, gradients: Array) -> float:
    penalty = 0.0
    for at in range(len(rows)):
        penalty += penalize_row(row_at(rows, at), row_at(gradients, at), rows.shape[1], uses[at], update)
    return penalty


@kernel
def adagrad_sums(
    table: Array,
    accumulators: Array,
    ids: Array,
    slots: Array,
    gradients: Array,
    sums: Array,
    lr: float,
    start: int,
    stop: int,
) -> None:
    """One step for each of `ids[start:stop]`, for the sum of its gradients in their order.

    The gradient at the address `gradients[i]` is that of `ids[slots[i]]`, and the ids stand as they first appear.
    """
    width, met = table.shape[1], start
    for at in range(len(slots)):
        if start <= slots[at] < stop:
            copy_row(gradients[at], row_at(sums, slots[at]), width, slots[at] < met)
            met = max(met, slots[at] + 1)
    for at in range(start, stop):
        row = ids[at]
        prefetch_row(row_at(table, ids[min(at + ROWS_AHEAD, stop - 1)]), width)
        accumulators[row] = adagrad_row(row_at(table, row), row_at(sums, at), width, accumulators[row], lr)

"""The largest value of each column among a row's neighbours. Of equal ones, the first gets the gradient."""

import numpy as np

from graphmill.kernels import buffers
from graphmill.kernels.cpu.arithmetic import if_equal, if_less, load_part, row_at, store_part
from graphmill.kernels.cpu.jit import Array, frozen, kernel
from graphmill.kernels.cpu.pooling.entries import LOOK_AHEAD, ByColumn, by_column, prefetch_row, rows_a_piece
from graphmill.kernels.cpu.simd import LANES, splat
from graphmill.kernels.cpu.sparse import Csr, layout
from graphmill.support.threads import parallel_ranges

_NOT_KEPT = np.empty((0, 0), np.float32)


def maximum(matrix: Csr, table: Array, out: Array | None = None, winners: Array = _NOT_KEPT) -> Array:
    """An empty row gives zeros. `winners`, float32 like the result, gets each value's place in its row."""
    width = table.shape[1]
    result = buffers.empty((matrix.rows, width)) if out is None else out
    given = frozen(matrix.offsets), frozen(matrix.indices), layout(table), layout(result), winners, width
    grain = rows_a_piece(matrix.rows, len(matrix.indices), width)
    parallel_ranges(lambda start, stop: _maximum(*given, start, stop), matrix.rows, grain)
    return result


def maximum_gradient(matrix: Csr, winners: Array, gradient: Array, columns: int) -> Array:
    out = buffers.empty((columns, winners.shape[1]))
    given = frozen(matrix.offsets), by_column(matrix, columns), frozen(winners), layout(gradient), out
    grain = rows_a_piece(columns, len(matrix.indices), winners.shape[1])
    parallel_ranges(lambda start, stop: _gradient(*given, start, stop), columns, grain)
    return out


@kernel
def _maximum(
    offsets: Array,
    indices: Array,
    table: tuple[int, int],
    out: tuple[int, int],
    winners: Array,
    width: int,
    start: int,
    stop: int,
) -> None:
    (table_at, table_row), (out_at, out_row) = table, out
    for row in range(start, stop):
        first, end = offsets[row], offsets[row + 1]
        for entry in range(first, min(end, first + 2 * LOOK_AHEAD)):
            prefetch_row(table_at + indices[min(end + entry - first, len(indices) - 1)] * table_row, width)
        for column in range(0, width, LANES):
            best, winner = splat(-np.inf if first < end else 0), splat(0)
            for entry in range(first, end):
                values = load_part(table_at + indices[np.uint64(entry)] * table_row + 4 * column, width - column)
                winner = if_less(best, values, splat(entry - first), winner)
                best = if_equal(values, values, if_less(best, values, values, best), values)  # A NaN stays.
            store_part(out_at + row * out_row + 4 * column, best, width - column)
            if len(winners):
                store_part(row_at(winners, row) + 4 * column, winner, width - column)


@kernel
def _gradient(
    row_offsets: Array, columns: ByColumn, winners: Array, gradient: tuple[int, int], out: Array, start: int, stop: int
) -> None:
    (offsets, rows, entries), (gradient_at, gradient_row), width = columns, gradient, out.shape[1]
    for source in range(start, stop):
        for column in range(0, width, LANES):
            sums, rest = splat(0), width - column
            for at in range(offsets[source], offsets[source + 1]):
                row = rows[np.uint64(at)]
                own, winner = splat(entries[at] - row_offsets[row]), load_part(row_at(winners, row) + 4 * column, rest)
                sums += if_equal(own, winner, load_part(gradient_at + row * gradient_row + 4 * column, rest), splat(0))
            store_part(row_at(out, source) + 4 * column, sums, rest)

"""Weighted sums of a table's rows: aggregation over neighbours, its gradient, and products with sparse features."""

from typing import Any, NamedTuple, TypeAlias

import numpy as np

from graphmill.kernels import buffers
from graphmill.kernels.cpu import bfloat16
from graphmill.kernels.cpu.arithmetic import row_at, stack_space
from graphmill.kernels.cpu.jit import Array, frozen, inline, kernel
from graphmill.kernels.cpu.simd import LANES, load_like, prefetch, splat, store, store_first
from graphmill.kernels.cpu.slabs import LOOK_AHEAD, MOST_VECTORS, sum_slab
from graphmill.kernels.cpu.team import in_pieces, is_shared_out
from graphmill.support.threads import parallel_ranges

Source: TypeAlias = tuple[int, int, int, Any]  # A table's address, its bytes a row and a number, and one such number.
NO_WEIGHTS = frozen(np.empty(0, np.float32))
_GRAIN_FLOATS = 1 << 18
_SLAB = 4 * LANES
_mean_space = stack_space(4 * LANES)


class Csr(NamedTuple):
    """A sparse matrix by rows. The kernels trust its indices: whoever builds one has checked them."""

    offsets: Array  # int64 [rows + 1], from 0
    indices: Array  # [entries]
    weights: Array | None = None  # float32 [entries]; None makes each row the mean of its entries

    @property
    def rows(self) -> int:
        return len(self.offsets) - 1


def multiply(matrix: Csr, table: Array, out: Array | None = None) -> Array:
    """matrix @ table. `table`, of float32 or bfloat16, and `out` may be slices of columns. An empty row gives zeros."""
    width = table.shape[1]
    result = buffers.empty((matrix.rows, width)) if out is None else out
    offsets, indices = frozen(matrix.offsets), frozen(matrix.indices)
    weights = NO_WEIGHTS if matrix.weights is None else frozen(matrix.weights)
    source, target = source_of(table), layout(result)
    grain = max(1, _GRAIN_FLOATS * matrix.rows // max(1, width * (len(indices) + matrix.rows)))
    in_pieces(_multiply, (offsets, indices, weights, source, target, width), matrix.rows, grain)
    return result


def gather(table: Array, rows: Array, out: Array | None = None) -> Array:
    """table[rows], for rows that the caller has checked."""
    width = table.shape[1]
    result = buffers.empty((len(rows), width)) if out is None else out
    rows, source, target = frozen(rows), source_of(table), layout(result)
    grain = max(1, _GRAIN_FLOATS // (4 * max(1, width)))
    in_pieces(_gather, (rows, source, target, width), len(rows), grain)
    return result


def transpose(matrix: Csr, columns: int) -> Csr:
    """The gradient of a product is a product with the transpose, in which threads again own their output rows."""
    entries = len(matrix.indices)
    indices, weights = buffers.empty((entries,), matrix.indices.dtype), buffers.empty((entries,))
    offsets = np.zeros(columns + 2, np.int64)
    given = NO_WEIGHTS if matrix.weights is None else frozen(matrix.weights)
    _transpose(frozen(matrix.offsets), frozen(matrix.indices), given, offsets, indices, weights)
    return Csr(offsets[:-1], indices, weights)


def normalise_symmetrically(
    matrix: Csr, own_rows: Array, targets: Array, neighbors: Array, graph_offsets: Array
) -> Csr:
    """GCN's D^-1/2 (A + I) D^-1/2 for sampled rows of A, with the whole graph's degrees.

    `matrix` and `own_rows` index the table; `neighbors` and `targets` are the same nodes by number. A sample stands
    for all of a node's neighbours, so its weights are scaled up to them.
    """
    entries = len(matrix.indices) + matrix.rows
    indices, weights = buffers.empty((entries,), matrix.indices.dtype), buffers.empty((entries,))
    inputs = [frozen(array) for array in (matrix.offsets, matrix.indices, own_rows, targets, neighbors, graph_offsets)]
    grain = max(1, (1 << 16) * matrix.rows // max(1, entries))
    parallel_ranges(lambda start, stop: _normalise(*inputs, indices, weights, start, stop), matrix.rows, grain)  # type: ignore[call-arg, arg-type]
    return Csr(matrix.offsets + np.arange(matrix.rows + 1), indices, weights)


def source_of(table: Array) -> Source:
    """For the kernels that read bfloat16 too."""
    if table.dtype == bfloat16.STORED and table.strides[1] == table.itemsize:
        return table.ctypes.data, table.strides[0], 2, bfloat16.STORED(0)
    return *layout(table), 4, np.float32(0)


def layout(table: Array) -> tuple[int, int]:
    """(address, bytes a row). One compiled kernel then serves whole, sliced and read-only tables."""
    if table.dtype != np.float32 or (table.size and table.shape[1] > 1 and table.strides[1] != 4):
        raise TypeError("the kernels take float32 tables whose rows are contiguous")
    return table.ctypes.data, table.strides[0]


@kernel
def _multiply(
    offsets: Array,
    indices: Array,
    weights: Array,
    table: Source,
    out: tuple[int, int],
    width: int,
    start: int,
    stop: int,
) -> None:
    if not is_shared_out(start, stop):
        multiply_rows(offsets, indices, weights, table, out, width, start, stop)


@kernel
def _gather(rows: Array, table: Source, out: tuple[int, int], width: int, start: int, stop: int) -> None:
    if not is_shared_out(start, stop):
        gather_rows(rows, table, out, width, start, stop)


@inline
def multiply_rows(
    offsets: Array,
    indices: Array,
    weights: Array,
    table: Source,
    out: tuple[int, int],
    width: int,
    start: int,
    stop: int,
) -> None:
    """Rows that are wider than the registers go in slabs, for as many entries at a time as are asked for ahead."""
    (table_at, table_row, size, like), (out_at, out_row), mean_at = table, out, _mean_space()
    slabs = 1 if width <= MOST_VECTORS * LANES else (width + LANES - 1) // _SLAB
    at_once = LOOK_AHEAD if slabs > 1 else len(indices) + 1
    factors = (row_at(weights, 0), 4) if len(weights) else (mean_at, 0)
    for row in range(start, stop):
        first, end = offsets[row], offsets[row + 1]
        store(mean_at, splat(1 / max(1, end - first)))
        for entry in range(first, max(end, first + 1), at_once):
            for column in range(0, slabs * _SLAB, _SLAB):
                wide = _SLAB if column < (slabs - 1) * _SLAB else width - column
                source, sums = (table_at + size * column, table_row), out_at + row * out_row + 4 * column
                sum_slab(indices, entry, min(entry + at_once, end), factors, source, like, wide, sums, entry > first)


@inline
def gather_rows(rows: Array, table: Source, out: tuple[int, int], width: int, start: int, stop: int) -> None:
    (table_at, table_row, size, like), (out_at, out_row) = table, out
    for row in range(start, stop):
        coming = table_at + rows[min(row + LOOK_AHEAD, len(rows) - 1)] * table_row
        source, target = table_at + rows[row] * table_row, out_at + row * out_row
        for column in range(0, width, LANES):
            prefetch(coming + size * column)
            store_first(target + 4 * column, load_like(like, source + size * column, width - column), width - column)


@kernel
def _transpose(offsets: Array, indices: Array, weights: Array, cursors: Array, out: Array, out_weights: Array) -> None:
    # A counting sort, whose counts stand two places on so that the cursors end up as the offsets.
    for column in indices:
        cursors[column + 2] += 1
    for column in range(2, len(cursors)):
        cursors[column] += cursors[column - 1]
    for row in range(len(offsets) - 1):
        mean = np.float32(1 / max(1, offsets[row + 1] - offsets[row]))
        for entry in range(offsets[row], offsets[row + 1]):
            at = cursors[indices[entry] + 1]
            cursors[indices[entry] + 1] = at + 1
            out[at], out_weights[at] = row, weights[entry] if len(weights) else mean


@kernel
def _normalise(
    offsets: Array,
    indices: Array,
    own_rows: Array,
    targets: Array,
    neighbors: Array,
    graph_offsets: Array,
    out: Array,
    out_weights: Array,
    start: int,
    stop: int,
) -> None:
    graph_at, last = np.int64(graph_offsets.ctypes.data), offsets[stop] - 1
    for row in range(start, stop):
        degree = graph_offsets[targets[row] + 1] - graph_offsets[targets[row]]
        scale = np.float32(degree / max(1, offsets[row + 1] - offsets[row]) / np.sqrt(degree + 1))
        out[offsets[row] + row], out_weights[offsets[row] + row] = own_rows[row], 1 / (degree + 1)
        for entry in range(offsets[row], offsets[row + 1]):
            prefetch(graph_at + 8 * neighbors[min(entry + 16, last)])
            their_degree = graph_offsets[neighbors[entry] + 1] - graph_offsets[neighbors[entry]]
            out[entry + row + 1] = indices[entry]
            out_weights[entry + row + 1] = scale / np.sqrt(np.float32(their_degree + 1))

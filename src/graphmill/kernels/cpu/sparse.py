"""Weighted sums of a table's rows: aggregation over neighbours, its gradient, and products with sparse features."""

from typing import Any, NamedTuple, TypeAlias

import numpy as np

from graphmill.kernels import buffers
from graphmill.kernels.cpu import bfloat16, simd
from graphmill.kernels.cpu.jit import Array, frozen, inline, kernel
from graphmill.kernels.cpu.simd import LANES, fma, load, load_like, prefetch, splat, store, store_first
from graphmill.support.threads import parallel_ranges

Source: TypeAlias = tuple[int, int, int, Any]  # A table's address, its bytes a row and a number, and one such number.
NO_WEIGHTS = frozen(np.empty(0, np.float32))
_GRAIN_FLOATS = 1 << 21
_LOOK_AHEAD = 16  # Rows are asked for this far ahead of their use, to cover the latency of memory.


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
    parallel_ranges(
        lambda a, b: multiply_rows(offsets, indices, weights, source, target, width, a, b), matrix.rows, grain
    )
    return result


def gather(table: Array, rows: Array, out: Array | None = None) -> Array:
    """table[rows], for rows that the caller has checked."""
    width = table.shape[1]
    result = buffers.empty((len(rows), width)) if out is None else out
    rows, source, target = frozen(rows), source_of(table), layout(result)
    grain = max(1, _GRAIN_FLOATS // (4 * max(1, width)))
    parallel_ranges(lambda start, stop: gather_rows(rows, source, target, width, start, stop), len(rows), grain)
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


@inline
def _prefetch_row(address: int, size: int) -> None:
    """The start alone: the processor's own prefetcher then streams the rest, and can keep more lines in flight."""
    for line in range(address & -simd.CACHE_LINE, address + min(size, 3 * simd.CACHE_LINE), simd.CACHE_LINE):
        prefetch(line)


@inline
def _add_four(like: Any, sums: Any, weight: np.float32, a: int, b: int, c: int, d: int, lanes: int) -> Any:
    """sums + weight * (the vectors at four addresses)"""
    w = splat(weight)
    sums = fma(w, load_like(like, b, lanes), fma(w, load_like(like, a, lanes), sums))
    return fma(w, load_like(like, d, lanes), fma(w, load_like(like, c, lanes), sums))


@kernel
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
    (table_at, table_row, size, like), (out_at, out_row) = table, out
    columns, rest = width - width % LANES, width % LANES
    whole = size * columns
    last = len(indices) - 1
    for row in range(start, stop):
        sums, end = out_at + row * out_row, offsets[row + 1]
        for column in range(0, columns, LANES):
            store(sums + 4 * column, splat(0))
        tail, mean = splat(0), np.float32(1 / max(1, end - offsets[row]))
        # Rows read side by side are as many streams from memory. A mean takes eight while it can, and the rest go
        # in fours; a short group repeats its last row with weight 0.
        eights_end = offsets[row] if len(weights) else end - (end - offsets[row]) % 8
        for e0 in range(offsets[row], eights_end, 8):
            for entry in range(e0, e0 + 8):
                _prefetch_row(table_at + indices[min(entry + _LOOK_AHEAD, last)] * table_row, size * width)
            r0, r1 = table_at + indices[e0] * table_row, table_at + indices[e0 + 1] * table_row
            r2, r3 = table_at + indices[e0 + 2] * table_row, table_at + indices[e0 + 3] * table_row
            r4, r5 = table_at + indices[e0 + 4] * table_row, table_at + indices[e0 + 5] * table_row
            r6, r7 = table_at + indices[e0 + 6] * table_row, table_at + indices[e0 + 7] * table_row
            for column in range(0, columns, LANES):
                at, place = size * column, sums + 4 * column
                half = _add_four(like, load(place), mean, r0 + at, r1 + at, r2 + at, r3 + at, LANES)
                store(place, _add_four(like, half, mean, r4 + at, r5 + at, r6 + at, r7 + at, LANES))
            if rest:
                tail = _add_four(like, tail, mean, r0 + whole, r1 + whole, r2 + whole, r3 + whole, rest)
                tail = _add_four(like, tail, mean, r4 + whole, r5 + whole, r6 + whole, r7 + whole, rest)
        for e0 in range(eights_end, end, 4):
            for entry in range(e0, min(e0 + 4, end)):
                _prefetch_row(table_at + indices[min(entry + _LOOK_AHEAD, last)] * table_row, size * width)
            e1, e2, e3 = (
                np.uint64(min(e0 + 1, end - 1)),
                np.uint64(min(e0 + 2, end - 1)),
                np.uint64(min(e0 + 3, end - 1)),
            )
            r0, r1 = table_at + indices[e0] * table_row, table_at + indices[e1] * table_row
            r2, r3 = table_at + indices[e2] * table_row, table_at + indices[e3] * table_row
            f0, f1, f2, f3 = (
                (weights[e0], weights[e1], weights[e2], weights[e3]) if len(weights) else (mean, mean, mean, mean)
            )
            w0, w1, w2, w3 = (
                splat(f0),
                splat(f1 * (e0 + 1 < end)),
                splat(f2 * (e0 + 2 < end)),
                splat(f3 * (e0 + 3 < end)),
            )
            for column in range(0, columns, LANES):
                at, place = size * column, sums + 4 * column
                half = fma(w1, load_like(like, r1 + at, LANES), fma(w0, load_like(like, r0 + at, LANES), load(place)))
                store(place, fma(w3, load_like(like, r3 + at, LANES), fma(w2, load_like(like, r2 + at, LANES), half)))
            if rest:
                tail = fma(w1, load_like(like, r1 + whole, rest), fma(w0, load_like(like, r0 + whole, rest), tail))
                tail = fma(w3, load_like(like, r3 + whole, rest), fma(w2, load_like(like, r2 + whole, rest), tail))
        if rest:
            store_first(sums + 4 * columns, tail, rest)


@kernel
def gather_rows(rows: Array, table: Source, out: tuple[int, int], width: int, start: int, stop: int) -> None:
    (table_at, table_row, size, like), (out_at, out_row) = table, out
    for row in range(start, stop):
        _prefetch_row(table_at + rows[min(row + _LOOK_AHEAD, len(rows) - 1)] * table_row, size * width)
        source, target = table_at + rows[row] * table_row, out_at + row * out_row
        for column in range(0, width, LANES):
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

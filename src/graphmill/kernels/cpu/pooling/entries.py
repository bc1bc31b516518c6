"""Rearranging a sparse matrix's entries, and what the pooling kernels share."""

from typing import Any, NamedTuple

import numpy as np

from graphmill.kernels import buffers
from graphmill.kernels.cpu.arithmetic import load_part, total
from graphmill.kernels.cpu.jit import Array, frozen, inline, kernel
from graphmill.kernels.cpu.simd import CACHE_LINE, LANES, fma, load_like, prefetch, splat
from graphmill.kernels.cpu.sparse import NO_WEIGHTS, Csr

LOOK_AHEAD = 12
_GRAIN_FLOATS = 1 << 21


class ByColumn(NamedTuple):
    """Column c has the entries `entries[offsets[c]:offsets[c + 1]]`, which stand in `rows` of the same span."""

    offsets: Array
    rows: Array
    entries: Array


def by_column(matrix: Csr, columns: int) -> ByColumn:
    """In a backward pass, threads then own the rows of the gradient that they write."""
    offsets, (rows, entries) = np.zeros(columns + 2, np.int64), buffers.empty((2, len(matrix.indices)), np.int64)
    _by_column(frozen(matrix.offsets), frozen(matrix.indices), offsets, rows, entries)
    return ByColumn(frozen(offsets[:-1]), frozen(rows), frozen(entries))


def with_own_first(
    matrix: Csr, own_rows: Array, own_weight: float = 1.0, loops: tuple[Array, Array] | None = None
) -> Csr:
    """Each row with an entry for its own target in front.

    With `loops`, which are the rows' and the entries' node numbers, entries that are their row's node are dropped.
    """
    room, given = len(matrix.indices) + matrix.rows, NO_WEIGHTS if matrix.weights is None else frozen(matrix.weights)
    offsets, indices = buffers.empty((matrix.rows + 1,), np.int64), buffers.empty((room,), matrix.indices.dtype)
    weights = buffers.empty((0 if matrix.weights is None else room,))
    nodes = (frozen(part.astype(indices.dtype, copy=False)) for part in (own_rows, *(loops or [own_rows[:0]] * 2)))
    inputs = frozen(matrix.offsets), frozen(matrix.indices), given, np.float32(own_weight), *nodes
    _with_own_first(*inputs, offsets, indices, weights)  # type: ignore[call-arg, arg-type]
    return Csr(offsets, indices[: offsets[-1]], None if matrix.weights is None else weights[: offsets[-1]])


def rows_a_piece(rows: int, entries: int, width: int) -> int:
    return max(1, _GRAIN_FLOATS * rows // max(1, width * (entries + rows)))


@inline
def prefetch_row(address: int, width: int) -> None:
    for line in range(address & -CACHE_LINE, address + min(4 * width, 8 * CACHE_LINE), CACHE_LINE):
        prefetch(line)


@inline
def load_numbers(like: Any, address: int, count: int) -> Any:
    """`load_part` for a table whose numbers are like `like`."""
    return load_like(like, address, LANES) if count >= LANES else load_like(like, address, count)


@inline
def dot(a: int, b: int, width: int, size: int, like: Any) -> np.float32:
    """Of the floats at `a`, and the numbers of `size` bytes at `b`."""
    sums = splat(0)
    for column in range(0, width, LANES):
        sums = fma(
            load_part(a + 4 * column, width - column), load_numbers(like, b + size * column, width - column), sums
        )
    return total(sums)  # type: ignore[no-any-return]


@kernel
def _by_column(offsets: Array, indices: Array, cursors: Array, rows: Array, entries: Array) -> None:
    for column in indices:
        cursors[column + 2] += 1
    for column in range(2, len(cursors)):
        cursors[column] += cursors[column - 1]
    for row in range(len(offsets) - 1):
        for entry in range(offsets[row], offsets[row + 1]):
            at = cursors[indices[entry] + 1]
            cursors[indices[entry] + 1] = at + 1
            rows[at], entries[at] = row, entry


@kernel
def _with_own_first(
    offsets: Array,
    indices: Array,
    weights: Array,
    own_weight: np.float32,
    own_rows: Array,
    targets: Array,
    neighbors: Array,
    out_offsets: Array,
    out: Array,
    out_weights: Array,
) -> None:
    at = out_offsets[0] = 0
    for row in range(len(own_rows)):
        out[at] = own_rows[row]
        if len(out_weights):
            out_weights[at] = own_weight
        at += 1
        for entry in range(np.uint64(offsets[row]), np.uint64(offsets[row + 1])):
            if not (len(targets) and neighbors[entry] == targets[row]):
                out[np.uint64(at)] = indices[entry]
                if len(out_weights):
                    out_weights[np.uint64(at)] = weights[entry]
                at += 1
        out_offsets[row + 1] = at

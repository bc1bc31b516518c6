"""The matrix products of a layer: many rows times a small weight.

They are written here, and not left to a BLAS, so that the activation is applied while a tile is in cache,
and so that there is no second thread pool to spin against ours.
"""

from collections.abc import Callable

import numpy as np

from graphmill.kernels import buffers
from graphmill.kernels.cpu.activation import NO_BIAS, Activation, activate_rows
from graphmill.kernels.cpu.jit import Array, frozen, inline, kernel
from graphmill.kernels.cpu.simd import (
    LANES,
    VECTOR_BYTES,
    fma,
    load,
    load_first,
    prefetch,
    splat,
    splat_at,
    store,
    store_first,
)
from graphmill.support.threads import parallel_ranges

STRIP = 6  # Rows that one pass of the inner loop computes: with two registers each, they fill the register file.
DEPTH = 4096 // LANES  # Rows of a packed panel that fit in half of the first-level cache.
_TILE = 96  # Rows whose input and output stay in the second-level cache.
_GRAIN_PRODUCTS = 1 << 25  # Multiplications in a piece of work: about a millisecond.
_MAX_PARTIAL_SUMS, _PARTIAL_SUM_BYTES = 64, 16 << 20


def linear(x: Array, weight: Array, bias: Array = NO_BIAS, activation: Activation = Activation()) -> Array:  # noqa: B008
    """activation(x @ weight + bias), for x of [rows, inputs] and a weight of [inputs, outputs] in any layout."""
    out = buffers.empty((len(x), weight.shape[1]))
    x, panels, bias = frozen(np.ascontiguousarray(x)), pack(weight), frozen(bias)
    grain = _TILE * max(1, _GRAIN_PRODUCTS // (_TILE * weight.size))
    parallel_ranges(lambda start, stop: linear_rows(x, panels, bias, activation, out, start, stop), len(x), grain)
    return out


def weight_gradient(x: Array, gradient: Array) -> tuple[Array, Array]:
    """x.T @ gradient, and the column sums of gradient."""
    inputs, outputs = x.shape[1], gradient.shape[1]
    x, gradient = frozen(np.ascontiguousarray(x)), frozen(np.ascontiguousarray(gradient))

    def add_rows(sums: Array, start: int, stop: int) -> None:
        _weight_gradient(x, gradient, buffers.empty((sums.shape[1] // LANES, 2 * _TILE, LANES)), sums, start, stop)

    total = sum_in_groups(add_rows, len(x), (inputs + 1, padded(outputs)))[:, :outputs]  # The last row is the bias's.
    return np.ascontiguousarray(total[:inputs]), total[inputs].copy()


def sum_in_groups(add_rows: Callable[[Array, int, int], None], rows: int, shape: tuple[int, int]) -> Array:
    """The total of `add_rows(zeros of shape, start, stop)` over groups of rows.

    The groups depend on the sizes alone, so any thread count rounds alike.
    """
    size = shape[0] * shape[1]
    wanted = min(rows * size // (4 * _GRAIN_PRODUCTS), _PARTIAL_SUM_BYTES // (4 * size), _MAX_PARTIAL_SUMS)
    groups = max(2, wanted - wanted % 2) if rows >= 4 * _TILE else 1
    grain = max(1, -(-rows // groups))
    sums = buffers.empty((-(-rows // grain), *shape))

    def add_group(start: int, stop: int) -> None:
        sums[start // grain].fill(0)
        add_rows(sums[start // grain], start, stop)

    parallel_ranges(add_group, rows, grain)
    total: Array = sums.sum(0)
    return total


def padded(columns: int) -> int:
    return -(-columns // LANES) * LANES


def pack(weight: Array) -> Array:
    """[inputs, outputs] to panels of [outputs / LANES, inputs, LANES], which the inner loop reads in order."""
    inputs, outputs = weight.shape
    whole, rest = divmod(outputs, LANES)
    panels = buffers.empty((padded(outputs) // LANES, inputs, LANES))
    panels[:whole] = weight[:, : whole * LANES].reshape(inputs, whole, LANES).transpose(1, 0, 2)
    if rest:
        panels[whole, :, :rest] = weight[:, whole * LANES :]
        panels[whole, :, rest:] = 0
    return panels


@inline
def strip_product(
    a: int, a_row: int, a_step: int, panel: int, depth: int, c: int, c_row: int, rows: int, columns: int, add: bool
) -> None:
    """c[rows, columns] = a[rows, depth] @ panel[depth, LANES] (+ c, if `add`). All are addresses and byte strides.

    A strip of fewer than six rows computes its last row several times over.
    """
    r1, r2, r3, r4, r5 = min(1, rows - 1), min(2, rows - 1), min(3, rows - 1), min(4, rows - 1), min(5, rows - 1)
    a1, a2, a3, a4, a5 = a + r1 * a_row, a + r2 * a_row, a + r3 * a_row, a + r4 * a_row, a + r5 * a_row
    c1, c2, c3, c4, c5 = c + r1 * c_row, c + r2 * c_row, c + r3 * c_row, c + r4 * c_row, c + r5 * c_row
    if add:
        s0, s1, s2 = load_first(c, columns), load_first(c1, columns), load_first(c2, columns)
        s3, s4, s5 = load_first(c3, columns), load_first(c4, columns), load_first(c5, columns)
    else:
        s0 = s1 = s2 = s3 = s4 = s5 = splat(0)
        for row in range(STRIP):
            prefetch(c + row * c_row)
    for k in range(depth):
        b, at = load(panel + k * VECTOR_BYTES), k * a_step
        s0 = fma(splat_at(a + at), b, s0)
        s1 = fma(splat_at(a1 + at), b, s1)
        s2 = fma(splat_at(a2 + at), b, s2)
        s3 = fma(splat_at(a3 + at), b, s3)
        s4 = fma(splat_at(a4 + at), b, s4)
        s5 = fma(splat_at(a5 + at), b, s5)
    store_first(c, s0, columns)
    store_first(c1, s1, columns)
    store_first(c2, s2, columns)
    store_first(c3, s3, columns)
    store_first(c4, s4, columns)
    store_first(c5, s5, columns)


@kernel
def linear_rows(
    x: Array, panels: Array, bias: Array, activation: Activation, out: Array, start: int, stop: int
) -> None:
    inputs, outputs = x.shape[1], out.shape[1]
    x_at, panels_at, out_at = np.int64(x.ctypes.data), np.int64(panels.ctypes.data), np.int64(out.ctypes.data)
    for tile in range(start, stop, _TILE):
        tile_end = min(tile + _TILE, stop)
        for k in range(0, inputs, DEPTH):
            depth = min(DEPTH, inputs - k)
            for column in range(0, outputs, LANES):
                panel = panels_at + 4 * (column * inputs + k * LANES)
                for row in range(tile, tile_end, STRIP):
                    a, c = x_at + 4 * (row * inputs + k), out_at + 4 * (row * outputs + column)
                    strip_product(
                        a, 4 * inputs, 4, panel, depth, c, 4 * outputs, tile_end - row, outputs - column, k > 0
                    )
        activate_rows(out, bias, activation, tile, tile_end)


@kernel
def _weight_gradient(x: Array, gradient: Array, packed: Array, sums: Array, start: int, stop: int) -> None:
    inputs, outputs, tile_rows = x.shape[1], gradient.shape[1], packed.shape[1]
    x_at, packed_at, sums_at = np.int64(x.ctypes.data), np.int64(packed.ctypes.data), np.int64(sums.ctypes.data)
    gradient_at, sums_row = np.int64(gradient.ctypes.data), 4 * sums.shape[1]
    for tile in range(start, stop, tile_rows):
        depth = min(tile_rows, stop - tile)
        for row in range(depth):
            for column in range(0, outputs, LANES):
                g = load_first(gradient_at + 4 * ((tile + row) * outputs + column), outputs - column)
                store(packed_at + 4 * (column * tile_rows + row * LANES), g)
                bias_at = sums_at + inputs * sums_row + 4 * column
                store(bias_at, fma(g, splat(1), load(bias_at)))
                prefetch(x_at + 4 * ((tile + row) * inputs + column))
        for k in range(0, inputs, STRIP):
            a = x_at + 4 * (tile * inputs + k)  # x read down its columns is x.T read along its rows.
            for column in range(0, outputs, LANES):
                panel, c = packed_at + 4 * column * tile_rows, sums_at + k * sums_row + 4 * column
                strip_product(a, 4, 4 * inputs, panel, depth, c, sums_row, inputs - k, LANES, True)

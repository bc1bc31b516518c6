"""The matrix products of a layer: many rows times a small weight.

They are written here, and not left to a BLAS, so that the activation is applied while a tile is in cache,
and so that there is no second thread pool to spin against ours.
"""

from collections.abc import Callable

import numpy as np

from graphmill.kernels import buffers
from graphmill.kernels.cpu import bfloat16, narrow_dense
from graphmill.kernels.cpu.activation import NO_ACTIVATION, NO_BIAS, Activation, activate_rows
from graphmill.kernels.cpu.arithmetic import row_at
from graphmill.kernels.cpu.jit import Array, frozen, inline, kernel
from graphmill.kernels.cpu.simd import (
    LANES,
    fma,
    load,
    load_first,
    padded,
    prefetch,
    splat,
    store,
)
from graphmill.kernels.cpu.strips import STRIP, strip_product
from graphmill.kernels.cpu.team import in_pieces, is_shared_out
from graphmill.support.threads import parallel_ranges

DEPTH = 4096 // LANES  # Rows of a packed panel that fit in half of the first-level cache.
_TILE = 96  # Rows whose input and output stay in the second-level cache.
_SHARED_FLOATS = 1 << 19
_STREAMED_ROWS = 1024
_GRAIN_PRODUCTS = 1 << 25  # Multiplications in a piece of work: about a millisecond.
_MAX_PARTIAL_SUMS, _PARTIAL_SUM_BYTES = 64, 16 << 20


def linear(
    x: Array, weight: Array, bias: Array = NO_BIAS, activation: Activation = NO_ACTIVATION, narrow: bool = False
) -> Array:
    """activation(x @ weight + bias), for x of [rows, inputs] and a weight of [inputs, outputs] in any layout.

    If `narrow`, a weight that is large enough multiplies as 16-bit integers.
    """
    out = buffers.empty((len(x), weight.shape[1]))
    x, bias, packed = frozen(np.ascontiguousarray(x)), frozen(bias), pack_either(weight, narrow)
    grain = _TILE * max(1, _GRAIN_PRODUCTS // (4 * _TILE * weight.size))
    in_pieces(_linear, (x, *packed, bias, activation, out), len(x), grain)
    return out


def linear_to_bfloat16(x: Array, weight: Array) -> Array:
    """x @ weight with 16-bit operands, for rows that are then read at random."""
    x, packed, out = (
        frozen(np.ascontiguousarray(x)),
        pack_either(weight, True),
        buffers.empty((len(x), weight.shape[1]), bfloat16.STORED),
    )

    def piece(start: int, stop: int) -> None:
        wide = buffers.empty((stop - start, out.shape[1]))
        _linear(x[start:stop], *packed, NO_BIAS, NO_ACTIVATION, wide, 0, stop - start)
        bfloat16.round_into(out[start:stop], wide)

    parallel_ranges(piece, len(x), _STREAMED_ROWS)
    return out


def streamed_weight_gradient(x: Array, gradients: Callable[[Array, int, int], None], outputs: int) -> Array:
    """x.T @ g with 16-bit operands, where `gradients` fills an array with g[start:stop]. So g stays in the cache."""
    x = frozen(np.ascontiguousarray(x))

    def add_rows(sums: Array, start: int, stop: int) -> None:
        room, add = buffers.empty((_STREAMED_ROWS, outputs)), narrow_dense.weight_gradient_adder(x.shape[1], sums)
        for first in range(start, stop, _STREAMED_ROWS):
            count = min(_STREAMED_ROWS, stop - first)
            gradients(room[:count], first, first + count)
            add(x[first : first + count], frozen(room[:count]))

    return np.ascontiguousarray(sum_in_groups(add_rows, len(x), (x.shape[1] + 1, padded(outputs)))[:-1, :outputs])


def weight_gradient(x: Array, gradient: Array, narrow: bool = False) -> tuple[Array, Array]:
    """x.T @ gradient, and the column sums of gradient."""
    inputs, outputs = x.shape[1], gradient.shape[1]
    x, gradient = frozen(np.ascontiguousarray(x)), frozen(np.ascontiguousarray(gradient))

    def add_rows(sums: Array, start: int, stop: int) -> None:
        add_weight_gradient(x, gradient, buffers.empty((sums.shape[1] // LANES, 2 * _TILE, LANES)), sums, start, stop)

    def add_narrow_rows(sums: Array, start: int, stop: int) -> None:
        narrow_dense.weight_gradient_adder(inputs, sums)(x[start:stop], gradient[start:stop])

    adding = add_narrow_rows if narrow and narrow_dense.suits(inputs, outputs) else add_rows
    total = sum_in_groups(adding, len(x), (inputs + 1, padded(outputs)))[:, :outputs]  # The last row is the bias's.
    return np.ascontiguousarray(total[:inputs]), total[inputs].copy()


def sum_in_groups(add_rows: Callable[[Array, int, int], None], rows: int, shape: tuple[int, int]) -> Array:
    """The total of `add_rows(zeros of shape, start, stop)` over groups of rows."""
    sums, grain = room_for_groups(rows, shape)

    def add_group(start: int, stop: int) -> None:
        sums[start // grain].fill(0)
        add_rows(sums[start // grain], start, stop)

    parallel_ranges(add_group, rows, grain)
    return total_of_groups(sums)


def room_for_groups(rows: int, shape: tuple[int, int]) -> tuple[Array, int]:
    """Each group's sums, and its number of rows. Both depend on the sizes alone, so any thread count rounds alike."""
    size = shape[0] * shape[1]
    wanted = min(rows * size // (4 * _GRAIN_PRODUCTS), _PARTIAL_SUM_BYTES // (4 * size), _MAX_PARTIAL_SUMS)
    groups = max(2, wanted - wanted % 2) if rows >= 4 * _TILE else 1
    grain = max(1, -(-rows // groups))
    return buffers.empty((-(-rows // grain), *shape)), grain


def total_of_groups(sums: Array) -> Array:
    """`sums.sum(0)`, bit for bit."""
    if sums.size < _SHARED_FLOATS:
        return np.asarray(sums.sum(0))
    total = buffers.empty(sums.shape[1:])
    in_pieces(_add_groups, (sums.reshape(len(sums), -1), total.reshape(-1)), total.size, 64 * LANES)
    return total


def pack_either(weight: Array, narrow: bool) -> tuple[Array | None, tuple[Array, Array] | None]:
    """(in float32, in 16 bits), of which one is None. Numba then compiles only the product that is used."""
    return (None, narrow_dense.pack(weight)) if narrow and narrow_dense.suits(*weight.shape) else (pack(weight), None)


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
def multiply_tile(x: int, rows: int, inputs: int, panels: Array, out: int, outputs: int) -> None:
    """out = x @ the packed weight, for contiguous rows at the addresses `x` and `out`."""
    for k in range(0, inputs, DEPTH):
        depth = min(DEPTH, inputs - k)
        for column in range(0, outputs, LANES):
            panel = row_at(panels, 0) + 4 * (column * inputs + k * LANES)
            for row in range(0, rows, STRIP):
                a, c = x + 4 * (row * inputs + k), out + 4 * (row * outputs + column)
                strip_product(a, 4 * inputs, 4, panel, depth, c, 4 * outputs, rows - row, outputs - column, k > 0)


@kernel
def _linear(
    x: Array,
    wide: Array | None,
    quantized: tuple[Array, Array] | None,
    bias: Array,
    activation: Activation,
    out: Array,
    start: int,
    stop: int,
) -> None:
    if is_shared_out(start, stop):
        return
    for first in range(start, stop, _TILE):
        rows = min(_TILE, stop - first)
        if wide is not None:
            multiply_tile(row_at(x, first), rows, x.shape[1], wide, row_at(out, first), out.shape[1])
        if quantized is not None:
            narrow_dense.multiply_tile(row_at(x, first), rows, x.shape[1], quantized, row_at(out, first), out.shape[1])
        activate_rows(out, bias, activation, first, first + rows)


@kernel
def add_weight_gradient(x: Array, gradient: Array, packed: Array, sums: Array, start: int, stop: int) -> None:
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


@kernel
def _add_groups(sums: Array, total: Array, start: int, stop: int) -> None:
    """Their rows are padded to whole vectors."""
    if is_shared_out(start, stop):
        return
    for group in range(len(sums)):
        for at in range(start, stop, LANES):
            store(
                row_at(total, at), load(row_at(sums, group) + 4 * at) + (load(row_at(total, at)) if group else splat(0))
            )

"""The products of `dense` with operands of 16-bit integers. A tile is quantised as it comes into the cache."""

from collections.abc import Callable

import numpy as np

from graphmill.kernels import buffers
from graphmill.kernels.cpu.arithmetic import load_part, row_at, stack_space
from graphmill.kernels.cpu.jit import Array, inline, kernel
from graphmill.kernels.cpu.narrow import COLUMN_NORM, MAX_DEPTH, SHARED_NORM, quantize_columns, quantize_row
from graphmill.kernels.cpu.simd import LANES, VECTOR_BYTES, load, padded, splat, store
from graphmill.kernels.cpu.strips import STRIP, narrow_strip_product

_MOST_ROWS, _TILE_BYTES = 96, 56 << 10  # on the stack; room for a strip of the greatest depth
_tile_space, _scale_space = stack_space(_TILE_BYTES), stack_space(4 * _MOST_ROWS + VECTOR_BYTES)
_GRADIENT_TILE = 256  # The depth of a weight's gradient, in rows that share their columns' scales.
LEAST_WIDTH, _LEAST_WEIGHTS = 64, 1 << 13


def suits(inputs: int, outputs: int) -> bool:
    """Whether a weight is large enough to repay the quantising. The number of rows must have no say."""
    return (
        min(inputs, outputs) >= LEAST_WIDTH and max(inputs, outputs) <= MAX_DEPTH and inputs * outputs >= _LEAST_WEIGHTS
    )


def pack(weight: Array) -> tuple[Array, Array]:
    """[inputs, outputs] to panels of [outputs / LANES, pairs, LANES], and the columns' scales."""
    (inputs, outputs), weight = weight.shape, np.ascontiguousarray(weight)
    panels, scales = (
        buffers.empty((padded(outputs) // LANES, (inputs + 1) // 2, LANES)),
        buffers.empty((2, padded(outputs))),
    )
    target = panels.ctypes.data, VECTOR_BYTES, panels.strides[0]
    quantize_columns((weight.ctypes.data, 4 * outputs), inputs, outputs, COLUMN_NORM, target, scales)
    return panels, scales[0]


@inline
def multiply_tile(x: int, rows: int, inputs: int, weight: tuple[Array, Array], out: int, outputs: int) -> None:
    """out = x @ the packed weight, for contiguous rows at the addresses `x` and `out`."""
    (panels, scales), pairs = weight, (inputs + 1) >> 1
    a_row, row_scales = 4 * LANES * ((pairs + LANES - 1) // LANES | 1), _scale_space()  # Odd, for the cache.
    tile, fitting = _tile_space(), min(_MOST_ROWS, _TILE_BYTES // (a_row * STRIP) * STRIP)
    for first in range(0, rows, fitting):
        count = min(fitting, rows - first)
        for row in range(count):
            scale = quantize_row(x + 4 * (first + row) * inputs, inputs, tile + row * a_row)
            store(row_scales + 4 * row, splat(scale))
        for column in range(0, outputs, LANES):
            panel, column_scales = row_at(panels, column // LANES), load(row_at(scales, column))
            for row in range(0, count, STRIP):
                a, c = tile + row * a_row, out + 4 * ((first + row) * outputs + column)
                narrow_strip_product(
                    a,
                    a_row,
                    4,
                    row_scales + 4 * row,
                    panel,
                    pairs,
                    column_scales,
                    c,
                    4 * outputs,
                    count - row,
                    outputs - column,
                    False,
                )


def weight_gradient_adder(inputs: int, sums: Array) -> Callable[[Array, Array], None]:
    """A function of (x, gradient): sums[:-1] += x.T @ gradient, and sums[-1] += the column sums of gradient."""
    room = gradient_room(inputs, sums.shape[1])
    return lambda x, gradient: add_weight_gradient(x, gradient, *room, sums)


def gradient_room(inputs: int, outputs: int) -> tuple[Array, Array, Array, Array]:
    """What `add_weight_gradient` works in, for padded `outputs`."""
    inputs, pairs = padded(inputs), _GRADIENT_TILE // 2
    left = buffers.empty((pairs, inputs | LANES)), buffers.empty((2, inputs))  # Odd strides spread over the cache.
    right = buffers.empty((outputs // LANES, pairs + 1, LANES)), buffers.empty((2, outputs))
    return *left, *right


@kernel
def add_weight_gradient(
    x: Array,
    gradient: Array,
    left: Array,
    left_scales: Array,
    panels: Array,
    scales: Array,
    sums: Array,
) -> None:
    inputs, outputs, a_step, c_row = x.shape[1], gradient.shape[1], left.strides[0], sums.strides[0]
    into_left, into_panels = (
        (row_at(left, 0), a_step, VECTOR_BYTES),
        (row_at(panels, 0), VECTOR_BYTES, panels.strides[0]),
    )
    for first in range(0, len(x), _GRADIENT_TILE):
        depth = min(_GRADIENT_TILE, len(x) - first)
        quantize_columns((row_at(x, first), 4 * inputs), depth, inputs, SHARED_NORM, into_left, left_scales)
        for row in range(first, first + depth):
            for column in range(0, outputs, LANES):
                for_bias = row_at(sums, inputs) + 4 * column
                store(for_bias, load(for_bias) + load_part(row_at(gradient, row) + 4 * column, outputs - column))
        quantize_columns((row_at(gradient, first), 4 * outputs), depth, outputs, SHARED_NORM, into_panels, scales)
        for column in range(0, outputs, LANES):
            panel, column_scales = row_at(panels, column // LANES), load(row_at(scales, 0) + 4 * column)
            for k in range(0, inputs, STRIP):  # x read down its columns is x.T read along its rows.
                a, row_scales, c = row_at(left, 0) + 4 * k, row_at(left_scales, 0) + 4 * k, row_at(sums, k) + 4 * column
                narrow_strip_product(
                    a, 4, a_step, row_scales, panel, (depth + 1) >> 1, column_scales, c, c_row, inputs - k, LANES, True
                )

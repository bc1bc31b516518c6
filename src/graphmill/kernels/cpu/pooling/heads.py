"""Products with a block-diagonal weight of [heads, inputs, outputs]: each head's part of a row has its own."""

import numpy as np

from graphmill.kernels import buffers
from graphmill.kernels.cpu.activation import NO_ACTIVATION, NO_BIAS, Activation, activate_rows
from graphmill.kernels.cpu.arithmetic import row_at
from graphmill.kernels.cpu.dense import DEPTH, pack, sum_in_groups
from graphmill.kernels.cpu.jit import Array, frozen, kernel
from graphmill.kernels.cpu.simd import LANES, VECTOR_BYTES, fma, load, load_first, padded, splat, store
from graphmill.kernels.cpu.strips import STRIP, strip_product
from graphmill.support.threads import parallel_ranges

_TILE = 96
_GRAIN_PRODUCTS = 1 << 25


def linear_by_head(x: Array, weight: Array, bias: Array = NO_BIAS, activation: Activation = NO_ACTIVATION) -> Array:
    """From [rows, heads * inputs] to [rows, heads * outputs]."""
    out, panels = buffers.empty((len(x), len(weight) * weight.shape[2])), np.stack([pack(part) for part in weight])
    grain = _TILE * max(1, _GRAIN_PRODUCTS // (_TILE * weight.size))
    parallel_ranges(lambda a, b: _linear(frozen(x), panels, frozen(bias), activation, out, a, b), len(x), grain)
    return out


def gradient_by_head(x: Array, gradient: Array, heads: int) -> tuple[Array, Array]:
    """For the weight, and for the bias."""
    inputs, outputs = x.shape[1] // heads, gradient.shape[1] // heads

    def add_rows(sums: Array, start: int, stop: int) -> None:
        _gradient(frozen(x), frozen(gradient), heads, buffers.empty((_TILE, LANES)), sums, start, stop)

    sums = sum_in_groups(add_rows, len(x), (heads * (inputs + 1), padded(outputs)))
    sums = sums.reshape(heads, inputs + 1, -1)[:, :, :outputs]  # Each head's last row is its bias's.
    return np.ascontiguousarray(sums[:, :inputs]), sums[:, inputs].flatten()


@kernel
def _linear(x: Array, panels: Array, bias: Array, activation: Activation, out: Array, start: int, stop: int) -> None:
    heads, inputs, outputs = len(panels), panels.shape[2], out.shape[1] // len(panels)
    x_row, out_row = 4 * x.shape[1], 4 * out.shape[1]
    for tile in range(start, stop, _TILE):
        tile_end = min(tile + _TILE, stop)
        for head in range(heads):
            for k in range(0, inputs, DEPTH):
                depth = min(DEPTH, inputs - k)
                for column in range(0, outputs, LANES):
                    panel = row_at(panels, head) + 4 * (column * inputs + k * LANES)
                    for row in range(tile, tile_end, STRIP):
                        a, c = (
                            row_at(x, row) + 4 * (head * inputs + k),
                            row_at(out, row) + 4 * (head * outputs + column),
                        )
                        strip_product(a, x_row, 4, panel, depth, c, out_row, tile_end - row, outputs - column, k > 0)
        activate_rows(out, bias, activation, tile, tile_end)


@kernel
def _gradient(x: Array, gradient: Array, heads: int, packed: Array, sums: Array, start: int, stop: int) -> None:
    inputs, outputs, packed_at = x.shape[1] // heads, gradient.shape[1] // heads, row_at(packed, 0)
    x_row, sums_row = 4 * x.shape[1], 4 * sums.shape[1]
    for tile in range(start, stop, _TILE):
        depth = min(_TILE, stop - tile)
        for head in range(heads):
            for column in range(0, outputs, LANES):
                first = row_at(sums, head * (inputs + 1)) + 4 * column
                for_bias = load(first + inputs * sums_row)
                for row in range(depth):
                    g = load_first(row_at(gradient, tile + row) + 4 * (head * outputs + column), outputs - column)
                    store(packed_at + row * VECTOR_BYTES, g)
                    for_bias = fma(g, splat(1), for_bias)
                store(first + inputs * sums_row, for_bias)
                for k in range(0, inputs, STRIP):  # x read down its columns is x.T read along its rows.
                    a = row_at(x, tile) + 4 * (head * inputs + k)
                    strip_product(
                        a, 4, x_row, packed_at, depth, first + k * sums_row, sums_row, inputs - k, LANES, True
                    )

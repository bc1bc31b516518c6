"""A whole layer where no gradient is wanted: each tile of aggregated rows is multiplied before it leaves the cache."""

import numpy as np

from graphmill.kernels import buffers
from graphmill.kernels.cpu.activation import Activation
from graphmill.kernels.cpu.dense import linear_rows, pack
from graphmill.kernels.cpu.jit import Array, frozen, kernel
from graphmill.kernels.cpu.sparse import NO_WEIGHTS, Csr, gather_rows, layout, multiply_rows
from graphmill.support.threads import parallel_ranges

_TILE = 48
_GRAIN = 10 * _TILE


def aggregate_and_multiply(
    matrix: Csr, table: Array, own_rows: Array | None, weight: Array, bias: Array, relu: bool, narrow: bool = False
) -> Array:
    """[table[own_rows] | matrix @ table] @ weight + bias, then ReLU if asked for. `own_rows` is optional."""
    width, out = table.shape[1], buffers.empty((matrix.rows, weight.shape[1]))
    if len(weight) != width * (1 + (own_rows is not None)):
        raise ValueError(f"a weight of {len(weight)} rows does not fit a table of {width} columns")
    rows = (
        frozen(matrix.offsets),
        frozen(matrix.indices),
        NO_WEIGHTS if matrix.weights is None else frozen(matrix.weights),
    )
    own, panels = frozen(matrix.indices[:0] if own_rows is None else own_rows), pack(weight)

    def piece(start: int, stop: int) -> None:
        tile = frozen(buffers.fresh((_TILE, len(weight))))  # Written to by its address.
        _layer(rows, own, layout(table), width, tile, panels, frozen(bias), Activation(relu), out, start, stop)

    parallel_ranges(piece, matrix.rows, _GRAIN)
    return out


@kernel
def _layer(
    matrix: tuple[Array, Array, Array],
    own: Array,
    table: tuple[int, int],
    width: int,
    tile: Array,
    panels: Array,
    bias: Array,
    activation: Activation,
    out: Array,
    start: int,
    stop: int,
) -> None:
    offsets, indices, weights = matrix
    row_bytes = 4 * tile.shape[1]
    for first in range(start, stop, _TILE):
        last = min(first + _TILE, stop)
        origin = np.int64(tile.ctypes.data) - first * row_bytes  # Puts row `first` at the top of the tile.
        if len(own):
            gather_rows(own, table, (origin, row_bytes), width, first, last)
        multiply_rows(offsets, indices, weights, table, (origin + row_bytes - 4 * width, row_bytes), width, first, last)
        linear_rows(tile, panels, bias, activation, out[first:last], np.int64(0), last - first)  # type: ignore[arg-type]

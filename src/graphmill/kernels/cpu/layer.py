"""A whole layer on a table: each tile of aggregated rows is multiplied before it leaves the cache."""

from graphmill.kernels import buffers
from graphmill.kernels.cpu import dense, narrow_dense
from graphmill.kernels.cpu.activation import Activation, activate_rows
from graphmill.kernels.cpu.arithmetic import row_at
from graphmill.kernels.cpu.jit import Array, frozen, kernel
from graphmill.kernels.cpu.sparse import NO_WEIGHTS, Csr, Source, gather_rows, multiply_rows, source_of
from graphmill.kernels.cpu.team import in_pieces, is_shared_out
from graphmill.support.threads import threads_at_hand

_TILE = 48
_GRAIN = 4 * _TILE


def aggregate_and_multiply(
    matrix: Csr,
    table: Array,
    own_rows: Array | None,
    weight: Array,
    bias: Array,
    activation: Activation,
    narrow: bool = False,
    pooled: Array | None = None,
) -> Array:
    """activation([table[own_rows] | matrix @ table] @ weight + bias). `own_rows` is optional.

    `pooled` gets the product's left operand, for a backward pass.
    """
    width, out = table.shape[1], buffers.empty((matrix.rows, weight.shape[1]))
    if len(weight) != width * (1 + (own_rows is not None)):
        raise ValueError(f"a weight of {len(weight)} rows does not fit a table of {width} columns")
    weights = NO_WEIGHTS if matrix.weights is None else frozen(matrix.weights)
    own = frozen(matrix.indices[:0] if own_rows is None else own_rows)
    rows = frozen(matrix.offsets), frozen(matrix.indices), weights, own, source_of(table), width
    packed, bias = dense.pack_either(weight, narrow), frozen(bias)
    if pooled is None and threads_at_hand() == 1:  # One thread needs room for a tile only.
        _layer(*rows, buffers.empty((_TILE, len(weight))), *packed, bias, activation, out, 0, matrix.rows)
    else:
        pooled = buffers.empty((matrix.rows, len(weight))) if pooled is None else pooled
        in_pieces(_layer, (*rows, pooled, *packed, bias, activation, out), matrix.rows, _GRAIN)
    return out


@kernel
def _layer(
    offsets: Array,
    indices: Array,
    weights: Array,
    own: Array,
    table: Source,
    width: int,
    x: Array,
    wide: Array | None,
    quantized: tuple[Array, Array] | None,
    bias: Array,
    activation: Activation,
    out: Array,
    start: int,
    stop: int,
) -> None:
    """`x` has room for every row, or else for a tile."""
    if is_shared_out(start, stop):
        return
    row_bytes = x.strides[0]
    for first in range(start, stop, _TILE):
        last, top = min(first + _TILE, stop), first if len(x) > _TILE else 0
        origin = row_at(x, top) - first * row_bytes  # where row 0 would be
        if len(own):
            gather_rows(own, table, (origin, row_bytes), width, first, last)
        multiply_rows(offsets, indices, weights, table, (origin + row_bytes - 4 * width, row_bytes), width, first, last)
        if wide is not None:
            dense.multiply_tile(row_at(x, top), last - first, x.shape[1], wide, row_at(out, first), out.shape[1])
        if quantized is not None:
            narrow_dense.multiply_tile(
                row_at(x, top), last - first, x.shape[1], quantized, row_at(out, first), out.shape[1]
            )
        activate_rows(out, bias, activation, first, last)

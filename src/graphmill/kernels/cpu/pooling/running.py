"""Running means and maxima along each node's edges. In time order, one row pools all before a time."""

import numpy as np

from graphmill.kernels.cpu.jit import Array, frozen, kernel
from graphmill.kernels.cpu.pooling.entries import rows_a_piece
from graphmill.support.threads import parallel_ranges


def running_pools(offsets: Array, table: Array) -> Array:
    """float32 [1 + edges, 2 * width]. Row 1 + e has [mean | maximum] of its node's edges up to e, and row 0 zeros.

    The caller has checked the offsets.
    """
    out, nodes = np.zeros((1 + len(table), 2 * table.shape[1]), np.float32), len(offsets) - 1
    grain = rows_a_piece(nodes, len(table), table.shape[1])
    parallel_ranges(lambda start, stop: _run(frozen(offsets), frozen(table), out, start, stop), nodes, grain)
    return out


@kernel
def _run(offsets: Array, table: Array, out: Array, start: int, stop: int) -> None:
    width = table.shape[1]
    sums = np.empty(width, np.float64)
    for node in range(start, stop):
        first = offsets[node]
        sums[:] = 0
        for edge in range(first, offsets[node + 1]):
            for column in range(width):
                value = table[edge, column]
                sums[column] += value
                out[edge + 1, column] = sums[column] / (edge + 1 - first)
                out[edge + 1, width + column] = value if edge == first else max(value, out[edge, width + column])

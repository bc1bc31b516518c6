"""The gradients of a block of scores in 16 bits. They weigh the rows of one side in the other side's gradients.

Each row's weights are scaled so that their magnitudes add up to `TOTAL`. A weighted sum of 16-bit integers then fits
32 bits, and one of signs fits 16. A row whose gradients are all tiny loses no more than any other, which matters
because Adagrad gives each row a step of its own size.
"""

from typing import Any

from graphmill.kernels.cpu.arithmetic import absolute, if_less, load_part, total
from graphmill.kernels.cpu.embedding.workspace import BLOCK, store_float
from graphmill.kernels.cpu.jit import inline
from graphmill.kernels.cpu.simd import LANES, fma, load, splat, splat_at, store

TOTAL = 32767.0 - BLOCK / 2 - 8  # Rounding adds up to a half to each.
_LEAST = 1e-36  # A smaller scale has no inverse.


@inline
def weight_scales(
    block: int, stride: int, rows: int, columns: int, by_row: int, by_column: int, row_scales: int, column_scales: int
) -> None:
    """Write the scales of the rows of `block * by_column`, and of the columns of `block * by_row`."""
    for at in range(0, 4 * columns, 4 * LANES):
        store(column_scales + at, splat(0))
    for row in range(rows):
        sums, factor = splat(0), splat_at(by_row + 4 * row) * splat(1 / TOTAL)
        for column in range(0, columns, LANES):
            at = 4 * column
            sizes = absolute(load_part(block + row * stride + at, columns - column))
            sums = fma(sizes, load(by_column + at), sums)
            store(column_scales + at, fma(sizes, factor, load(column_scales + at)))
        store_float(row_scales + 4 * row, total(sums) / TOTAL)


@inline
def inverse(scales: Any) -> Any:
    return if_less(scales, splat(_LEAST), splat(0), splat(1) / scales)

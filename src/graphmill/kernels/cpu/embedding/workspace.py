"""The memory in which a measure's forward kernel leaves things for its backward one."""

from typing import Any, NamedTuple

from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from graphmill.kernels.cpu.jit import inline
from graphmill.kernels.cpu.simd import LANES, VECTOR_BYTES, typed_pointer

BLOCK = 256  # The most queries, and candidates, whose scores' gradients are quantised at one time.
WEIGHT_ROW = 4 * BLOCK + VECTOR_BYTES  # bytes. A stride of a power of two would crowd one set of the cache.


class Side(NamedTuple):
    """The addresses of what the queries, or the candidates, have."""

    rows: int  # of 16-bit integers
    scales: int  # These four have a float for each row.
    norms: int  # squared
    sums: int
    moved: int  # by rounding: the norm of that, in units of the scale
    weights: int  # [BLOCK, WEIGHT_ROW]: a block of the scores' gradients, quantised for this side's own gradients
    weight_scales: int  # [BLOCK]


def work_floats(queries: int, candidates: int, width: int) -> int:
    row = 4 + (-(-width // (2 * LANES)) | 1) * LANES
    return (queries + candidates + 2 * LANES) * row + BLOCK * (WEIGHT_ROW + 4) // 2


@inline
def _side(start: int, count: int, row: int) -> Side:
    count = -(-count // LANES) * LANES
    scales = start + count * row
    weights = scales + 16 * count
    return Side(
        start,
        scales,
        scales + 4 * count,
        scales + 8 * count,
        scales + 12 * count,
        weights,
        weights + BLOCK * WEIGHT_ROW,
    )


@inline
def sides(work: int, queries: int, candidates: int, width: int) -> tuple[Side, Side, int]:
    """Of `work_floats` at an address. The last is the bytes of a row of integers."""
    row = (-(-width // (2 * LANES)) | 1) * VECTOR_BYTES
    first = _side(work, queries, row)
    return first, _side(first.weight_scales + 4 * BLOCK, candidates, row), row


@inline
def block_size(count: int) -> int:
    """Of whole vectors, and as even as that allows."""
    return -(-count // (-(-count // BLOCK) * LANES)) * LANES


@intrinsic
def store_float(_: Any, address: Any, value: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        builder.store(args[1], typed_pointer(builder, args[0], ir.FloatType()))

    return types.void(types.int64, types.float32), emit

"""Turning rows into the panels that the inner loops read: a vector for each column, a lane for each row."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from graphmill.kernels.cpu.jit import inline
from graphmill.kernels.cpu.simd import LANES, VECTOR_BYTES

_INT, _FLOAT = ir.IntType(32), ir.FloatType()


def _transposing(columns: int, listed: bool) -> Any:
    """An intrinsic that moves 8 rows of `columns` floats, a power of two, to 8 lanes of as many vectors.

    If they are `listed`, `source` holds their addresses, and `stride` is added to each.
    """

    def shuffle(builder: Any, first: Any, second: Any, lanes: list[int]) -> Any:
        return builder.shuffle_vector(first, second, ir.Constant(ir.VectorType(_INT, len(lanes)), lanes))

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        source, stride, last_row, target = args

        def pointer(address: Any, count: int) -> Any:
            return builder.inttoptr(address, ir.VectorType(_FLOAT, count).as_pointer())

        def load_row(number: int) -> Any:
            if listed:
                cell = builder.inttoptr(builder.add(source, source.type(8 * number)), source.type.as_pointer())
                return builder.load(pointer(builder.add(builder.load(cell), stride), columns), align=4)
            row = builder.select(
                builder.icmp_signed("<", last_row, last_row.type(number)), last_row, stride.type(number)
            )
            return builder.load(pointer(builder.add(source, builder.mul(row, stride)), columns), align=4)

        rows = [load_row(number) for number in range(8)]
        halves = [shuffle(builder, rows[at], rows[at + 4], list(range(2 * columns))) for at in range(4)]
        if columns == 4:  # The usual 4 x 4 exchange, in both halves of a register at once.
            low, high = [0, 8, 1, 9, 4, 12, 5, 13], [2, 10, 3, 11, 6, 14, 7, 15]
            mixed = [shuffle(builder, halves[at], halves[at + 1], lanes) for lanes in (low, high) for at in (0, 2)]
            low, high = [0, 1, 8, 9, 4, 5, 12, 13], [2, 3, 10, 11, 6, 7, 14, 15]
            outputs = [shuffle(builder, mixed[at], mixed[at + 1], lanes) for at in (0, 2) for lanes in (low, high)]
        else:
            pairs = [shuffle(builder, halves[at], halves[at + 1], [0, 2, 1, 3]) for at in (0, 2)]
            outputs = [shuffle(builder, pairs[0], pairs[1], [0, 1, 4, 5, 2, 3, 6, 7])]
        for column, output in enumerate(outputs):
            builder.store(output, pointer(builder.add(target, target.type(column * VECTOR_BYTES)), 8), align=4)

    def move(_: Any, source: Any, stride: Any, last_row: Any, target: Any) -> Any:
        return types.void(*[types.int64] * 4), emit

    return intrinsic(move)


_four_columns, _one_column = _transposing(4, False), _transposing(1, False)
_four_listed_columns, _one_listed_column = _transposing(4, True), _transposing(1, True)


@inline
def pack_transposed(source: int, stride: int, rows: int, columns: int, panel: int) -> None:
    """panel[column, lane] = source[lane, column]. Lanes from `rows` on repeat the last row."""
    for lane in range(0, LANES, 8):
        first = min(lane, rows - 1)
        start, last_row, target = source + first * stride, rows - 1 - first, panel + 4 * lane
        for column in range(0, columns - 3, 4):
            _four_columns(start + 4 * column, stride, last_row, target + column * VECTOR_BYTES)
        for column in range(columns - columns % 4, columns):
            _one_column(start + 4 * column, stride, last_row, target + column * VECTOR_BYTES)


@inline
def pack_listed(addresses: int, offset: int, columns: int, panel: int) -> None:
    """The same for `LANES` rows, which start `offset` bytes after the addresses in a list."""
    for lane in range(0, LANES, 8):
        source, target = addresses + 8 * lane, panel + 4 * lane
        for column in range(0, columns - 3, 4):
            _four_listed_columns(source, offset + 4 * column, 7, target + column * VECTOR_BYTES)
        for column in range(columns - columns % 4, columns):
            _one_listed_column(source, offset + 4 * column, 7, target + column * VECTOR_BYTES)

"""The inner loop of aggregation: a weighted sum of rows, over a slab of columns that is held in registers.

Random reads bound it. The fewer instructions a row takes, the more rows the processor has in flight.
"""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from graphmill.kernels.cpu.simd import (
    CACHE_LINE,
    LANES,
    LLVM_VECTOR,
    emit_fma,
    emit_load_like,
    emit_prefetch,
    emit_splat_at,
    emit_store_first,
    typed_pointer,
)

MOST_VECTORS = 7  # of two registers each
LOOK_AHEAD = 16  # Rows are asked for this far ahead of their use, to cover the latency of memory.
_LONG = ir.IntType(64)


@intrinsic
def sum_slab(
    _: Any, indices: Any, first: Any, end: Any, weights: Any, table: Any, like: Any, width: Any, out: Any, add: Any
) -> Any:
    """out[:width] (+)= the sum of weight * table[indices[entry], :width] over the entries `first:end`.

    `weights` and `table` are each an address and the bytes from one entry or row to the next. The table's numbers
    are like `like`. `width` is at most `MOST_VECTORS` vectors, of which the last overlaps so that it is whole too.
    """
    size = like.bitwidth // 8

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        numbers, (first, end), (width, out, add) = (
            context.make_array(indices)(context, builder, args[0]),
            args[1:3],
            args[6:],
        )
        (weights_at, weight_step), (table_at, table_row) = (cgutils.unpack_tuple(builder, one) for one in args[3:5])
        last = builder.sub(numbers.nitems, _LONG(1))

        def place(address: Any, number: Any, step: Any) -> Any:
            return builder.add(address, builder.mul(number, step))

        def row(entry: Any) -> Any:
            number = builder.load(builder.gep(numbers.data, [entry]))
            return place(table_at, context.cast(builder, number, indices.dtype, types.int64), table_row)

        def loop(columns: list[Any], lanes: Any) -> None:
            outputs = [place(out, column, _LONG(4)) for column in columns]
            cells = [cgutils.alloca_once_value(builder, LLVM_VECTOR(None)) for _ in columns]
            with builder.if_then(add if len(columns) > 1 else cgutils.false_bit):
                for output, cell in zip(outputs, cells, strict=True):
                    builder.store(builder.load(typed_pointer(builder, output), align=4), cell)
            with cgutils.for_range(builder, end, start=first) as entry:
                later = builder.add(entry.index, _LONG(LOOK_AHEAD))
                coming, source = (
                    row(builder.select(builder.icmp_signed("<", later, last), later, last)),
                    row(entry.index),
                )
                for line in range(0, size * LANES * len(columns), CACHE_LINE):
                    emit_prefetch(builder, builder.add(coming, _LONG(line)))
                weight = emit_splat_at(builder, place(weights_at, entry.index, weight_step))
                for column, cell in zip(columns, cells, strict=True):
                    values = emit_load_like(builder, like, place(source, column, _LONG(size)), lanes)
                    builder.store(emit_fma(builder, weight, values, builder.load(cell)), cell)
            emit_store_first(builder, outputs, [builder.load(cell) for cell in cells], lanes)

        done = builder.append_basic_block()
        choice = builder.switch(builder.udiv(builder.sub(width, _LONG(1)), _LONG(LANES)), done)
        for whole in range(MOST_VECTORS):
            choice.add_case(whole, block := builder.append_basic_block())
            builder.position_at_end(block)
            if whole:
                loop([*map(_LONG, range(0, whole * LANES, LANES)), builder.sub(width, _LONG(LANES))], _LONG(LANES))
            else:
                loop([_LONG(0)], width)
            builder.branch(done)
        builder.position_at_end(done)

    pair = types.UniTuple(types.int64, 2)
    return types.void(
        indices, types.int64, types.int64, pair, pair, like, types.int64, types.int64, types.boolean
    ), emit

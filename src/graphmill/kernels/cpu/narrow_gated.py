"""`gated` in 16-bit fixed point, where a register holds twice the columns and a tile's whole rows fit the cache.

In a tile, each column of x is scaled to its largest number, and each column of the gradient to the sum of its
magnitudes. So a sum of their rounded products fits 16 bits. It is widened and added to float32 once a tile.
"""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from graphmill.kernels import buffers
from graphmill.kernels.cpu.arithmetic import absolute, if_less, load_part, row_at, stack_space
from graphmill.kernels.cpu.dense import room_for_groups, total_of_groups
from graphmill.kernels.cpu.jit import Array, inline, kernel
from graphmill.kernels.cpu.narrow import ROW_NORM, larger_magnitude, rounded_pairs, scales_and_inverses
from graphmill.kernels.cpu.simd import (
    CACHE_LINE,
    FEATURES,
    LANES,
    LLVM_INTEGERS,
    LLVM_VECTOR,
    VECTOR_BYTES,
    call_llvm,
    emit_fma,
    emit_splat_at,
    in_parts,
    load,
    padded,
    prefetch,
    splat,
    store,
    typed_pointer,
    vector_type,
)
from graphmill.kernels.cpu.team import in_pieces, is_shared_out

_TILE = 64  # the bits of a word
_SLAB = 7  # Vectors of pairs that are summed at once: fourteen registers.
_LONG, _SHORTS = ir.IntType(64), ir.VectorType(ir.IntType(16), 2 * LANES)
_factor_space, _column_space = stack_space(_TILE * VECTOR_BYTES), stack_space(3 * VECTOR_BYTES)


def gated_sums(x: Array, gradient: Array, output: Array) -> tuple[Array, Array]:
    """[outputs, padded inputs], and the padded column sums."""
    width, outputs = 2 * padded((x.shape[1] + 1) // 2), gradient.shape[1]  # whole vectors of pairs
    sums, grain = room_for_groups(len(x), (outputs + -(-outputs // width), width))  # The last rows are the bias's.
    pairs = buffers.empty((len(sums), _TILE + 2, width // 2 | LANES))  # and, in two rows, their scales
    in_pieces(_add_groups, (x, gradient, output, pairs, sums, grain), len(sums), 1)
    total = total_of_groups(sums)
    return total[:outputs], total[outputs:].reshape(-1)


def _rounded_products(builder: Any, a: Any, b: Any) -> Any:
    """a * b / 2¹⁵, to the nearest, in lanes of 16 bits."""
    for feature, lanes, name in ("+avx512bw", 32, "avx512.pmul.hr.sw.512"), ("+avx2", 16, "avx2.pmul.hr.sw"):
        if feature in FEATURES:
            return in_parts(
                builder, lanes, lambda *two, name=name: call_llvm(builder, f"llvm.x86.{name}", two[0].type, *two), a, b
            )
    wide = ir.VectorType(ir.IntType(32), 2 * LANES)
    products = builder.add(builder.mul(builder.sext(a, wide), builder.sext(b, wide)), wide([1 << 14] * wide.count))
    return builder.trunc(builder.ashr(products, wide([15] * wide.count)), _SHORTS)


@intrinsic
def _mark(_: Any, bits: Any, outputs: Any) -> Any:
    """Each lane's 32 bits move up by one, and the lowest says whether its output is positive."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        bits, active = builder.bitcast(args[0], LLVM_INTEGERS), builder.fcmp_ordered(">", args[1], LLVM_VECTOR(None))
        return builder.bitcast(builder.sub(builder.add(bits, bits), builder.sext(active, LLVM_INTEGERS)), LLVM_VECTOR)

    return vector_type(vector_type, vector_type), emit


@intrinsic
def _add_active_rows(
    _: Any, column: Any, factors: Any, x: Any, x_row: Any, vectors: Any, scales: Any, sums: Any
) -> Any:
    """sums += scales * the sum of factors[row] * x[row] over the rows that are active in one column.

    A vector apart from `column` on stand the two halves of its word, and then its own scale.
    """

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        column, factors, x, x_row, vectors, scales, sums = args

        def at(address: Any, vector: int, kind: Any = LLVM_VECTOR) -> Any:
            return typed_pointer(builder, builder.add(address, _LONG(vector * VECTOR_BYTES)), kind)

        low, high = (builder.zext(builder.load(at(column, half, LLVM_INTEGERS.element)), _LONG) for half in (0, 1))
        word, done = (
            cgutils.alloca_once_value(builder, builder.or_(low, builder.shl(high, _LONG(32)))),
            builder.append_basic_block(),
        )
        choice = builder.switch(vectors, done)
        for count in range(1, _SLAB + 1):
            start, test, body, end = (builder.append_basic_block() for _ in range(4))
            choice.add_case(count, start)
            builder.position_at_end(start)
            cells = [cgutils.alloca_once_value(builder, _SHORTS(None)) for _ in range(count)]
            builder.branch(test)
            builder.position_at_end(test)
            builder.cbranch(builder.icmp_unsigned("!=", left := builder.load(word), _LONG(0)), body, end)

            builder.position_at_end(body)
            row = builder.cttz(left, cgutils.true_bit)
            builder.store(builder.and_(left, builder.sub(left, _LONG(1))), word)
            factor = emit_splat_at(builder, builder.add(factors, builder.mul(row, _LONG(VECTOR_BYTES))))
            source, factor = builder.add(x, builder.mul(row, x_row)), builder.bitcast(factor, _SHORTS)
            for vector, cell in enumerate(cells):
                products = _rounded_products(builder, factor, builder.load(at(source, vector, _SHORTS), align=4))
                builder.store(builder.add(builder.load(cell), products), cell)
            builder.branch(test)

            builder.position_at_end(end)
            scale, sixteen = (
                emit_splat_at(builder, builder.add(column, _LONG(2 * VECTOR_BYTES))),
                LLVM_INTEGERS([16] * LANES),
            )
            for vector, cell in enumerate(cells):
                pairs = builder.bitcast(builder.load(cell), LLVM_INTEGERS)
                for half, raised in enumerate([builder.shl(pairs, sixteen), pairs], 2 * vector):
                    value = builder.sitofp(builder.ashr(raised, sixteen), LLVM_VECTOR)
                    value, earlier = (
                        builder.fmul(value, builder.load(at(scales, half), align=4)),
                        builder.load(at(sums, half), align=4),
                    )
                    builder.store(emit_fma(builder, value, scale, earlier), at(sums, half), align=4)
            builder.branch(done)
        builder.position_at_end(done)

    return types.void(*[types.int64] * 7), emit


@inline
def _quantize_tile(x: int, rows: int, inputs: int, pairs: int, pair_row: int, scales: int) -> None:
    """A pair is two columns that are a vector apart."""
    for column in range(0, inputs, 2 * LANES):
        lows = highs = splat(0)
        rest, first = inputs - column, x + 4 * column
        for source in range(first, first + 4 * inputs * rows, 4 * inputs):
            lows = larger_magnitude(lows, load_part(source, rest))
            highs = larger_magnitude(highs, load_part(source + VECTOR_BYTES, rest - LANES))
        (lows, for_lows), (highs, for_highs) = scales_and_inverses(lows, ROW_NORM), scales_and_inverses(highs, ROW_NORM)
        store(scales + 4 * column, lows)
        store(scales + 4 * (column + LANES), highs)
        for row in range(rows):
            source = first + 4 * inputs * row
            low, high = load_part(source, rest) * for_lows, load_part(source + VECTOR_BYTES, rest - LANES) * for_highs
            store(pairs + row * pair_row + 2 * column, rounded_pairs(low, high, splat(1)))


@kernel
def _add_groups(
    x: Array, gradient: Array, output: Array, pairs: Array, sums: Array, grain: int, start: int, stop: int
) -> None:
    if is_shared_out(start, stop):
        return
    for group in range(start, stop):
        for at in range(0, sums.strides[0], VECTOR_BYTES):
            store(row_at(sums, group) + at, splat(0))
        room = row_at(pairs, group), pairs.strides[1], row_at(sums, group), sums.strides[1]
        _add_rows(x, gradient, output, room, group * grain, min(len(x), (group + 1) * grain))


@inline
def _add_rows(x: Array, gradient: Array, output: Array, room: tuple[int, ...], start: int, stop: int) -> None:
    (pairs, pair_row, sums, sums_row), inputs, outputs = room, x.shape[1], gradient.shape[1]
    scales, bias, vectors = pairs + _TILE * pair_row, sums + outputs * sums_row, sums_row // (2 * VECTOR_BYTES)
    factors, columns, zero = _factor_space(), _column_space(), splat(0)
    slabs, x_lines = (vectors + _SLAB - 1) // _SLAB, 4 * _TILE * inputs // (CACHE_LINE * outputs) + 1
    for tile in range(start, stop, _TILE):
        rows = min(_TILE, stop - tile)
        _quantize_tile(row_at(x, tile), rows, inputs, pairs, pair_row, scales)
        for first in range(0, outputs, LANES):
            bits = sizes = totals = zero
            store(columns + VECTOR_BYTES, zero)
            for row in range(rows - 1, -1, -1):
                outs = load_part(row_at(output, tile + row) + 4 * first, outputs - first)
                g = if_less(zero, outs, load_part(row_at(gradient, tile + row) + 4 * first, outputs - first), zero)
                store(factors + row * VECTOR_BYTES, g)
                bits, sizes, totals = _mark(bits, outs), sizes + absolute(g), totals + g
                if row == 32:
                    store(columns + VECTOR_BYTES, bits)
                    bits = zero
            store(bias + 4 * first, load(bias + 4 * first) + totals)
            sizes, inverses = scales_and_inverses(sizes, ROW_NORM - _TILE)
            store(columns, bits)
            store(columns + 2 * VECTOR_BYTES, sizes * splat(2.0**15))
            for place in range(factors, factors + rows * VECTOR_BYTES, VECTOR_BYTES):
                store(place, rounded_pairs(load(place), load(place), inverses))
            for column in range(first, min(first + LANES, outputs)):
                for line in range(
                    4 * _TILE * column, 4 * _TILE * (column + 1), CACHE_LINE
                ):  # The next tile, bit by bit.
                    prefetch(row_at(gradient, tile + _TILE) + line)
                    prefetch(row_at(output, tile + _TILE) + line)
                for line in range(x_lines * column, x_lines * (column + 1)):
                    prefetch(row_at(x, tile + _TILE) + line * CACHE_LINE)
                for slab in range(slabs):
                    vector, lane = vectors * slab // slabs, 4 * (column - first)
                    count, at = vectors * (slab + 1) // slabs - vector, vector * VECTOR_BYTES
                    _add_active_rows(
                        columns + lane,
                        factors + lane,
                        pairs + at,
                        pair_row,
                        count,
                        scales + 2 * at,
                        sums + column * sums_row + 2 * at,
                    )

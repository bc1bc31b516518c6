"""The backward pass of a sum of moduli, which is most of RotatE's step.

It is float32 in either precision: 16 bits cannot hold both a weight's range and that of a modulus's inverse. Here a
vector is [real parts | imaginary parts] of half as many columns, so that two queries and their sums fit the registers.
"""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from graphmill.kernels.cpu.arithmetic import STACK_BYTES, load_part, row_at, stack_buffer, store_part
from graphmill.kernels.cpu.embedding.distances import TINY
from graphmill.kernels.cpu.embedding.products import prefetch_some
from graphmill.kernels.cpu.jit import Array, inline, kernel
from graphmill.kernels.cpu.simd import (
    FEATURES,
    LANES,
    VECTOR_BYTES,
    call_llvm,
    emit_splat_at,
    in_parts,
    lane_range,
    load,
    prefetch,
    splat,
    store,
    typed_pointer,
    vector_type,
)

_HALF, _CELL = LANES // 2, 2 * VECTOR_BYTES  # A panel has a candidate's values, and then their gradients.
_MOST = STACK_BYTES * 13 // 16 // _CELL  # candidates in a panel
_FLOATS, _LONG = ir.VectorType(ir.FloatType(), _HALF), ir.IntType(64)


@intrinsic
def _middle(_: Any, a: Any, b: Any) -> Any:
    """The second half of one vector, and the first of another."""
    return vector_type(a, b), lambda context, builder, _, args: lane_range(
        builder, args[0], args[1], _HALF, _HALF + LANES
    )


@inline
def _load_complex(address: int, second: int, count: int) -> Any:
    x = load_part(address, min(count, _HALF))
    return _middle(_middle(x, x), load_part(address + second, min(count, _HALF)))


@inline
def _store_complex(address: int, second: int, vector: Any, count: int) -> None:
    store_part(address, vector, min(count, _HALF))
    store_part(address + second, _middle(vector, vector), min(count, _HALF))


def _inverse_roots(builder: Any, x: Any) -> Any:
    if "+avx" in FEATURES.split(","):
        return in_parts(builder, 8, lambda part: call_llvm(builder, "llvm.x86.avx.rsqrt.ps.256", part.type, part), x)
    return builder.fdiv(_FLOATS([1.0] * _HALF), call_llvm(builder, f"llvm.sqrt.v{_HALF}f32", _FLOATS, x))


@intrinsic
def _pull(_: Any, queries: Any, sums: Any, weights: Any, panel: Any, count: Any) -> Any:
    """Two queries against a panel: weight (q - c) / |q - c| is added to c's gradient, and taken from q's sum."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        def halves(vector: Any) -> list[Any]:
            return [lane_range(builder, vector, vector, start, start + _HALF) for start in (0, _HALF)]

        queries, sums, weights = (cgutils.unpack_tuple(builder, pair) for pair in args[:3])
        cells = [[cgutils.alloca_once_value(builder, half) for half in halves(one)] for one in sums]
        with cgutils.for_range(builder, args[4]) as loop:
            cell = builder.add(args[3], builder.mul(loop.index, _LONG(_CELL)))
            places = [typed_pointer(builder, builder.add(cell, _LONG(4 * _HALF * at)), _FLOATS) for at in range(4)]
            *c, d_x, d_y = (builder.load(place, align=4 * _HALF) for place in places)
            for query, own, row in zip(queries, cells, weights, strict=True):
                x, y = map(builder.fsub, halves(query), c)
                square = _FLOATS([TINY] * _HALF)
                for side in y, x:
                    square = call_llvm(builder, f"llvm.fmuladd.v{_HALF}f32", _FLOATS, side, side, square)
                weight = halves(emit_splat_at(builder, builder.add(row, builder.shl(loop.index, _LONG(2)))))[0]
                scale = builder.fmul(weight, _inverse_roots(builder, square))
                x, y = builder.fmul(x, scale), builder.fmul(y, scale)
                d_x, d_y = builder.fadd(d_x, x), builder.fadd(d_y, y)
                for half, pull in zip(own, (x, y), strict=True):
                    builder.store(builder.fsub(builder.load(half), pull), half)
            builder.store(d_x, places[2], align=4 * _HALF)
            builder.store(d_y, places[3], align=4 * _HALF)
        joined = [lane_range(builder, builder.load(x), builder.load(y), 0, LANES) for x, y in cells]
        return context.make_tuple(builder, signature.return_type, joined)

    return sums(queries, sums, weights, types.int64, types.int64), emit


@kernel
def modulus_backward(
    measure: int,
    queries: Array,
    candidates: Array,
    scores: Array,
    d_scores: Array,
    d_queries: Array,
    d_candidates: Array,
    work: Array,
    upcoming: Array,
) -> None:
    count, width, columns = len(queries), queries.shape[1] // 2, len(candidates)
    panel, tile, second, fetched, ahead = stack_buffer(), -(-columns // -(-columns // _MOST)), 4 * width, 0, 0
    zeros = panel + _MOST * _CELL  # The weights of the query that an odd number lacks.
    for at in range(0, 4 * _MOST, VECTOR_BYTES):
        store(zeros + at, splat(0))
    for first in range(0, columns, tile):
        many = min(tile, columns - first)
        for column in range(0, width, _HALF):
            rest, offset = width - column, 4 * column
            for at in range(many):
                store(panel + at * _CELL, _load_complex(row_at(candidates, first + at) + offset, second, rest))
                store(panel + at * _CELL + VECTOR_BYTES, splat(0))
            for one in range(0, count, 2):
                fetched, ahead = prefetch_some(upcoming, 2 * second, fetched, ahead, 7)
                other = min(one + 1, count - 1)
                q0, q1 = row_at(queries, one) + offset, row_at(queries, other) + offset
                d0, d1 = row_at(d_queries, one) + offset, row_at(d_queries, other) + offset
                for address in q0, q1, d0, d1:  # The next two queries' are far apart.
                    prefetch(address + 4 * second)
                    prefetch(address + 5 * second)
                sums = splat(0), splat(0)
                if first:
                    sums = _load_complex(d0, second, rest), _load_complex(d1, second, rest)
                weights = (
                    row_at(d_scores, one) + 4 * first,
                    row_at(d_scores, other) + 4 * first if other > one else zeros,
                )
                sums = _pull(
                    (_load_complex(q0, second, rest), _load_complex(q1, second, rest)), sums, weights, panel, many
                )
                _store_complex(d1, second, sums[1], rest)
                _store_complex(d0, second, sums[0], rest)
            for at in range(many):
                target = row_at(d_candidates, first + at) + offset
                _store_complex(target, second, load(panel + at * _CELL + VECTOR_BYTES), rest)

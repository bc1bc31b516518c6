"""The inner loop of every matrix product: a strip of six rows times a panel of `LANES` columns, summed in registers.

It is written as LLVM's code, which takes a tenth of the time to compile that the same loop in Python does.
"""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from graphmill.kernels.cpu.simd import (
    FEATURES,
    LANES,
    LLVM_INTEGERS,
    LLVM_VECTOR,
    VECTOR_BYTES,
    call_llvm,
    emit_fma,
    emit_load_first,
    emit_prefetch,
    emit_splat_at,
    emit_store_first,
    in_parts,
    typed_pointer,
    vector_type,
)

STRIP = 6  # With two registers for each row, the sums fill the register file.

_INT, _LONG = ir.IntType(32), ir.IntType(64)
_SETS = {"avx512vnni": "AVX-512 VNNI", "avx512bw": "AVX-512", "avxvnni": "AVX-VNNI", "avx2": "AVX2"}
_FEATURE = next((name for name in _SETS if f"+{name}" in FEATURES.split(",")), "")
INSTRUCTION_SET = _SETS.get(_FEATURE, "portable")


def add_pair_products(builder: Any, sums: Any, a: Any, b: Any) -> Any:
    """Each lane of `a` and of `b` holds two 16-bit integers. Their two products are added to that lane of `sums`."""
    a, b = builder.bitcast(a, LLVM_INTEGERS), builder.bitcast(b, LLVM_INTEGERS)
    lanes = 16 if _FEATURE.startswith("avx512") else 8
    words, halves = ir.VectorType(_INT, lanes), ir.VectorType(ir.IntType(16), 2 * lanes)

    def fused(*parts: Any) -> Any:
        return call_llvm(builder, f"llvm.x86.avx512.vpdpwssd.{32 * lanes}", words, *parts)

    def multiplied(*parts: Any) -> Any:
        name = "llvm.x86.avx512.pmaddw.d.512" if lanes == 16 else "llvm.x86.avx2.pmadd.wd"
        return call_llvm(builder, name, words, *(builder.bitcast(part, halves) for part in parts))

    if _FEATURE.endswith("vnni"):
        return in_parts(builder, lanes, fused, sums, a, b)
    if _FEATURE:
        return builder.add(sums, in_parts(builder, lanes, multiplied, a, b))
    sixteen = LLVM_INTEGERS([16] * LANES)
    for pair in (builder.shl(a, sixteen), builder.shl(b, sixteen)), (a, b):
        sums = builder.add(sums, builder.mul(*(builder.ashr(side, sixteen) for side in pair)))
    return sums


def _row_addresses(builder: Any, first: Any, stride: Any, rows: Any) -> list[Any]:
    """A strip of fewer than six rows computes its last row several times over."""
    last = builder.sub(rows, _LONG(1))
    numbers = (builder.select(builder.icmp_signed("<", last, _LONG(row)), last, _LONG(row)) for row in range(STRIP))
    return [builder.add(first, builder.mul(number, stride)) for number in numbers]


def _loop(builder: Any, step: Any, starts: list[Any], lefts: list[Any], a_step: Any, panel: Any, depth: Any) -> Any:
    cells = [cgutils.alloca_once(builder, start.type) for start in starts]
    for start, cell in zip(starts, cells, strict=True):
        builder.store(start, cell)
    with cgutils.for_range(builder, depth) as loop:
        right = builder.add(panel, builder.mul(loop.index, _LONG(VECTOR_BYTES)))
        b, at = builder.load(typed_pointer(builder, right), align=4), builder.mul(loop.index, a_step)
        for left, cell in zip(lefts, cells, strict=True):
            builder.store(step(builder, builder.load(cell), emit_splat_at(builder, builder.add(left, at)), b), cell)
    return [builder.load(cell) for cell in cells]


@intrinsic
def strip_product(
    _: Any,
    a: Any,
    a_row: Any,
    a_step: Any,
    panel: Any,
    depth: Any,
    c: Any,
    c_row: Any,
    rows: Any,
    columns: Any,
    add: Any,
) -> Any:
    """c[rows, columns] = a[rows, depth] @ panel[depth, LANES] (+ c, if `add`). All are addresses and byte strides."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        a, a_row, a_step, panel, depth, c, c_row, rows, columns, add = args
        outputs, wanted = _row_addresses(builder, c, c_row, rows), builder.select(add, columns, _LONG(0))
        starts = _earlier(builder, outputs, wanted)
        sums = _loop(
            builder,
            lambda _, total, x, y: emit_fma(builder, x, y, total),
            starts,
            _row_addresses(builder, a, a_row, rows),
            a_step,
            panel,
            depth,
        )
        emit_store_first(builder, outputs, sums, columns)

    return types.void(*[types.int64] * 9, types.boolean), emit


@intrinsic
def narrow_strip_product(
    _: Any,
    a: Any,
    a_row: Any,
    a_step: Any,
    row_scales: Any,
    panel: Any,
    pairs: Any,
    column_scales: Any,
    c: Any,
    c_row: Any,
    rows: Any,
    columns: Any,
    add: Any,
) -> Any:
    """The same for what `narrow` has quantised. `row_scales` is an address, and `column_scales` a vector."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        a, a_row, a_step, row_scales, panel, pairs, column_scales, c, c_row, rows, columns, add = args
        outputs, zeros = _row_addresses(builder, c, c_row, rows), [LLVM_INTEGERS(None)] * STRIP
        for output in outputs:
            emit_prefetch(builder, output)
        sums = _loop(builder, add_pair_products, zeros, _row_addresses(builder, a, a_row, rows), a_step, panel, pairs)
        earlier = _earlier(builder, outputs, builder.select(add, columns, _LONG(0)))
        scales = [emit_splat_at(builder, at) for at in _row_addresses(builder, row_scales, _LONG(4), rows)]
        floats = [builder.fmul(builder.sitofp(one, LLVM_VECTOR), column_scales) for one in sums]
        results = [emit_fma(builder, *terms) for terms in zip(floats, scales, earlier, strict=True)]
        emit_store_first(builder, outputs, results, columns)

    return types.void(*[types.int64] * 6, vector_type, *[types.int64] * 4, types.boolean), emit


def _earlier(builder: Any, outputs: list[Any], columns: Any) -> list[Any]:
    """What stands in the first `columns` of each output. With none, its cache line is only asked for."""
    with builder.if_else(builder.icmp_signed(">", columns, _LONG(0))) as (some, none):
        with some:
            loaded, loaded_in = [emit_load_first(builder, output, columns) for output in outputs], builder.block
        with none:
            for output in outputs:
                emit_prefetch(builder, output)
            skipped_in = builder.block
    joined = [builder.phi(LLVM_VECTOR) for _ in outputs]
    for phi, vector in zip(joined, loaded, strict=True):
        phi.add_incoming(vector, loaded_in)
        phi.add_incoming(LLVM_VECTOR(None), skipped_in)
    return joined

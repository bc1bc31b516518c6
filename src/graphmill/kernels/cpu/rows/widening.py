"""Loading float32 vectors from narrower numbers. Only integer operations are used, which every processor has."""

from typing import Any, NamedTuple

from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from graphmill.kernels.cpu.arithmetic import at_least, if_less, load_part
from graphmill.kernels.cpu.jit import Array, inline
from graphmill.kernels.cpu.simd import (
    LANES,
    LLVM_VECTOR,
    call_llvm,
    first_lanes,
    load_first,
    typed_pointer,
    vector_type,
)

FLOAT32, FLOAT16, BFLOAT16, INT8 = range(4)
_WORDS = ir.VectorType(ir.IntType(32), LANES)


class Coding(NamedTuple):
    """A stored number x of column c stands for (x + shift[c]) * step[c], clipped to low[c]:high[c]."""

    element: int  # one of the four above
    size: int  # of an element, in bytes
    columns: Array  # float32 [4, width]: shift, step, low and high


def _integers(builder: Any, bits: int, address: Any, count: Any) -> Any:
    """`count` of them, then zeros. A masked load of these is done lane by lane, so a whole vector goes without."""
    kind = ir.VectorType(ir.IntType(bits), LANES)
    pointer = typed_pointer(builder, address, kind)
    with builder.if_else(builder.icmp_signed(">=", count, count.type(LANES)), likely=True) as (whole, part):
        with whole:
            every, whole_block = builder.load(pointer, align=1), builder.block
        with part:
            arguments = pointer, ir.IntType(32)(1), first_lanes(builder, count), ir.Constant(kind, None)
            some = call_llvm(builder, f"llvm.masked.load.v{LANES}i{bits}.p0", kind, *arguments)
            part_block = builder.block
    result = builder.phi(kind)
    result.add_incoming(every, whole_block)
    result.add_incoming(some, part_block)
    return result


@intrinsic
def _load_float16(_: Any, address: Any, count: Any) -> Any:
    """The bits are moved to a float32's places, and a product corrects the exponent's bias. For finite numbers."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        words = builder.shl(builder.sext(_integers(builder, 16, *args), _WORDS), _WORDS([13] * LANES))
        bits = builder.and_(words, _WORDS([0x8FFFE000] * LANES))
        return builder.fmul(builder.bitcast(bits, LLVM_VECTOR), LLVM_VECTOR([2.0**112] * LANES))

    return vector_type(types.int64, types.int64), emit


@intrinsic
def _load_bfloat16(_: Any, address: Any, count: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        words = builder.zext(_integers(builder, 16, *args), _WORDS)
        return builder.bitcast(builder.shl(words, _WORDS([16] * LANES)), LLVM_VECTOR)

    return vector_type(types.int64, types.int64), emit


@intrinsic
def _load_int8(_: Any, address: Any, count: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.sitofp(_integers(builder, 8, *args), LLVM_VECTOR)

    return vector_type(types.int64, types.int64), emit


@inline
def load_widened(element: int, address: int, count: int) -> Any:
    """`count` numbers, then zeros. Memory past them is not touched."""
    if element == FLOAT16:
        return _load_float16(address, count)
    if element == BFLOAT16:
        return _load_bfloat16(address, count)
    if element == INT8:
        return _load_int8(address, count)
    return load_first(address, count)


@inline
def load_coding(address: int, width: int, column: int) -> Any:
    """The vectors of `Coding.columns`, which lies at `address`, from a column on."""
    at, row, rest = address + 4 * column, 4 * width, width - column
    return load_part(at, rest), load_part(at + row, rest), load_part(at + 2 * row, rest), load_part(at + 3 * row, rest)


@inline
def decode(stored: Any, coding: Any) -> Any:
    shift, step, low, high = coding
    value = at_least((stored + shift) * step, low)
    return if_less(high, value, high, value)

"""Loading float32 vectors from narrower numbers. Only integer operations are used, which every processor has."""

from typing import Any, NamedTuple

import numpy as np
from numba import types
from numba.extending import intrinsic

from graphmill.kernels.cpu.arithmetic import at_least, if_less, load_part
from graphmill.kernels.cpu.jit import Array, inline
from graphmill.kernels.cpu.simd import (
    LANES,
    LLVM_INTEGERS,
    LLVM_VECTOR,
    emit_load_integers,
    load_first,
    load_like,
    vector_type,
)

FLOAT32, FLOAT16, BFLOAT16, INT8 = range(4)


class Coding(NamedTuple):
    """A stored number x of column c stands for (x + shift[c]) * step[c], clipped to low[c]:high[c]."""

    element: int  # one of the four above
    size: int  # of an element, in bytes
    columns: Array  # float32 [4, width]: shift, step, low and high


@intrinsic
def _load_float16(_: Any, address: Any, count: Any) -> Any:
    """The bits are moved to a float32's places, and a product corrects the exponent's bias. For finite numbers."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        words = builder.shl(
            builder.sext(emit_load_integers(builder, 16, *args), LLVM_INTEGERS), LLVM_INTEGERS([13] * LANES)
        )
        bits = builder.and_(words, LLVM_INTEGERS([0x8FFFE000] * LANES))
        return builder.fmul(builder.bitcast(bits, LLVM_VECTOR), LLVM_VECTOR([2.0**112] * LANES))

    return vector_type(types.int64, types.int64), emit


@intrinsic
def _load_int8(_: Any, address: Any, count: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.sitofp(emit_load_integers(builder, 8, *args), LLVM_VECTOR)

    return vector_type(types.int64, types.int64), emit


@inline
def load_widened(element: int, address: int, count: int) -> Any:
    """`count` numbers, then zeros. Memory past them is not touched."""
    if element == FLOAT16:
        return _load_float16(address, count)
    if element == BFLOAT16:
        return load_like(np.uint16(0), address, count)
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

"""Arithmetic on the vectors of `simd`: the operators + - * /, comparisons, sums, roots, exp and log."""

import operator
from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, lower_builtin, type_callable

from graphmill.kernels.cpu.jit import inline
from graphmill.kernels.cpu.simd import (
    FEATURES,
    LANES,
    LLVM_INTEGERS,
    LLVM_VECTOR,
    VectorType,
    call_llvm,
    fma,
    in_parts,
    lane_range,
    load,
    load_first,
    splat,
    store,
    store_first,
    vector_type,
)

STACK_BYTES = 32 << 10
SMALLEST_EXPONENT = -30.0  # exp gives 0 below it. Smaller weights would square to subnormal numbers, which are slow.

_INT = ir.IntType(32)


def _define_operator(function: Callable[..., Any], instruction: str) -> None:
    def result_type(left: Any, right: Any) -> Any:
        return vector_type if left == right == vector_type else None

    type_callable(function)(lambda context: result_type)
    emit = lower_builtin(function, VectorType, VectorType)
    emit(lambda context, builder, signature, args: getattr(builder, instruction)(*args))


for _name, _instruction in {"add": "fadd", "sub": "fsub", "mul": "fmul", "truediv": "fdiv"}.items():
    _define_operator(getattr(operator, _name), _instruction)
    _define_operator(getattr(operator, f"i{_name}"), _instruction)


def _lanewise(name: str) -> Callable[..., Any]:
    return lambda context, builder, signature, args: call_llvm(builder, f"llvm.{name}.v{LANES}f32", LLVM_VECTOR, *args)


def _choice(comparison: str) -> Callable[..., Any]:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.select(builder.fcmp_ordered(comparison, args[0], args[1]), args[2], args[3])

    return emit


def _fold(join: Callable[[Any, Any, Any], Any]) -> Callable[..., Any]:
    """Join the halves of a vector until one lane is left, so that the order is the same everywhere."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        rest = args[0]
        while (half := rest.type.count // 2) >= 1:
            rest = join(
                builder, lane_range(builder, rest, rest, 0, half), lane_range(builder, rest, rest, half, 2 * half)
            )
        return builder.extract_element(rest, _INT(0))

    return emit


@intrinsic
def absolute(_: Any, vector: Any) -> Any:
    return vector_type(vector_type), _lanewise("fabs")


@intrinsic
def sqrt(_: Any, vector: Any) -> Any:
    return vector_type(vector_type), _lanewise("sqrt")


@intrinsic
def if_less(_: Any, a: Any, b: Any, then: Any, otherwise: Any) -> Any:
    """A NaN is not less."""
    return vector_type(*[vector_type] * 4), _choice("<")


@intrinsic
def if_equal(_: Any, a: Any, b: Any, then: Any, otherwise: Any) -> Any:
    return vector_type(*[vector_type] * 4), _choice("==")


@intrinsic
def total(_: Any, vector: Any) -> Any:
    return types.float32(vector_type), _fold(lambda builder, a, b: builder.fadd(a, b))


@intrinsic
def largest(_: Any, vector: Any) -> Any:
    return types.float32(vector_type), _fold(
        lambda builder, a, b: builder.select(builder.fcmp_ordered("<", a, b), b, a)
    )


@intrinsic
def times_sign(_: Any, vector: Any, signed: Any) -> Any:
    """`vector`, negated where the sign bit of `signed` is set."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        value, other = (builder.bitcast(argument, LLVM_INTEGERS) for argument in args)
        signs = builder.and_(other, ir.Constant(LLVM_INTEGERS, [-(2**31)] * LANES))
        return builder.bitcast(builder.xor(value, signs), LLVM_VECTOR)

    return vector_type(vector_type, vector_type), emit


@intrinsic
def approximate_rsqrt(_: Any, vector: Any) -> Any:
    """1 / sqrt(x), within 4e-4 of itself on x86, where that takes a fifth of the time."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        if "+avx" not in FEATURES.split(","):
            root = _lanewise("sqrt")(context, builder, signature, args)
            return builder.fdiv(ir.Constant(LLVM_VECTOR, [1.0] * LANES), root)
        return in_parts(
            builder, 8, lambda part: call_llvm(builder, "llvm.x86.avx.rsqrt.ps.256", part.type, part), *args
        )

    return vector_type(vector_type), emit


@intrinsic
def _low_bits_as_exponent(_: Any, vector: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        shifted = builder.shl(builder.bitcast(args[0], LLVM_INTEGERS), ir.Constant(LLVM_INTEGERS, [23] * LANES))
        return builder.bitcast(shifted, LLVM_VECTOR)

    return vector_type(vector_type), emit


@intrinsic
def row_at(_: Any, array: Any, row: Any) -> Any:
    """The address of a row. Unlike a slice, it counts no reference."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        view = context.make_array(array)(context, builder, args[0])
        stride = builder.extract_value(view.strides, 0)
        return builder.add(builder.ptrtoint(view.data, stride.type), builder.mul(args[1], stride))

    return types.int64(array, types.int64), emit


@intrinsic
def _store_half(_: Any, address: Any, vector: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        half = lane_range(builder, args[1], args[1], 0, LANES // 2)
        builder.store(half, builder.inttoptr(args[0], half.type.as_pointer()), align=4)

    return types.void(types.int64, vector_type), emit


def stack_space(size: int) -> Any:
    """An intrinsic that gives the address of `size` bytes, which are the calling kernel's own."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        space = cgutils.alloca_once(builder, ir.IntType(8), size=size)
        space.align = 64
        return builder.ptrtoint(space, ir.IntType(64))

    def reserve(_: Any) -> Any:
        return types.int64(), emit

    return intrinsic(reserve)


stack_buffer = stack_space(STACK_BYTES)


@inline
def load_part(address: int, count: int) -> Any:
    """`load_first` for a loop along a row, where all vectors but the last are whole and need no mask."""
    return load(address) if count >= LANES else load_first(address, count)


@inline
def store_part(address: int, vector: Any, count: int) -> None:
    """`store_first`, with half a vector as cheap as a whole one: that is how usual widths end."""
    if count >= LANES:
        store(address, vector)
    elif count == LANES // 2:
        _store_half(address, vector)
    else:
        store_first(address, vector, count)


@inline
def at_least(vector: Any, floor: Any) -> Any:
    """The larger of each pair. A NaN in `vector` stays, so that it is noticed."""
    return if_less(vector, floor, floor, vector)


@inline
def exp(x: Any) -> Any:
    """For x <= 0, to float32's precision."""
    rounder = splat(1.5 * 2**23 + 127)  # A sum with it holds a whole number, biased as an exponent, in its low bits.
    biased = fma(x, splat(np.log2(np.e)), rounder)
    r = fma(biased - rounder, splat(-np.log(2.0)), x)
    series = fma(fma(fma(splat(1 / 720), r, splat(1 / 120)), r, splat(1 / 24)), r, splat(1 / 6))
    series = fma(fma(fma(series, r, splat(1 / 2)), r, splat(1)), r, splat(1))
    return if_less(x, splat(SMALLEST_EXPONENT), splat(0), series * _low_bits_as_exponent(biased))


@inline
def log1p(x: Any) -> Any:
    """For x from 0 to 1, as 2 artanh(x / (2 + x))."""
    s = x / (splat(2) + x)
    square = s * s
    series = fma(fma(fma(splat(2 / 11), square, splat(2 / 9)), square, splat(2 / 7)), square, splat(2 / 5))
    return s * fma(fma(series, square, splat(2 / 3)), square, splat(2))

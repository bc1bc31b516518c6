"""Operations on 16-bit integers. As in `narrow`, a lane of a vector of floats carries a pair of them."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from graphmill.kernels.cpu.simd import (
    FEATURES,
    LANES,
    LLVM_INTEGERS,
    LLVM_VECTOR,
    call_llvm,
    in_parts,
    typed_pointer,
    vector_type,
)
from graphmill.kernels.cpu.strips import add_pair_products

_SHORT, _INT = ir.IntType(16), ir.IntType(32)
_SHORTS, _PAIRS = ir.VectorType(_SHORT, LANES), ir.VectorType(_SHORT, 2 * LANES)
_ROUNDER = 1.5 * 2**23


def _difference(builder: Any, a: Any, b: Any) -> Any:
    return builder.sub(builder.bitcast(a, _PAIRS), builder.bitcast(b, _PAIRS))


@intrinsic
def store_rounded(_: Any, address: Any, vector: Any, factors: Any) -> Any:
    """`vector * factors` as `LANES` integers in a row, each the nearest. They have to fit 16 bits.

    Returns them as floats.
    """

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        rounder = LLVM_VECTOR([_ROUNDER] * LANES)
        biased = call_llvm(builder, f"llvm.fmuladd.v{LANES}f32", LLVM_VECTOR, *args[1:], rounder)
        shorts = builder.trunc(builder.bitcast(biased, LLVM_INTEGERS), _SHORTS)
        builder.store(shorts, typed_pointer(builder, args[0], _SHORTS), align=2)
        return builder.fsub(biased, rounder)

    return vector_type(types.int64, vector_type, vector_type), emit


@intrinsic
def load_rounded(_: Any, address: Any) -> Any:
    """What `store_rounded` wrote, as floats."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.sitofp(builder.load(typed_pointer(builder, args[0], _SHORTS), align=2), LLVM_VECTOR)

    return vector_type(types.int64), emit


@intrinsic
def load_pairs(_: Any, low: Any, high: Any) -> Any:
    """The integers at two addresses, paired lane by lane."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        rows = [builder.load(typed_pointer(builder, address, _SHORTS), align=2) for address in args]
        order = ir.VectorType(_INT, 2 * LANES)([at // 2 + at % 2 * LANES for at in range(2 * LANES)])
        return builder.bitcast(builder.shuffle_vector(*rows, order), LLVM_VECTOR)

    return vector_type(types.int64, types.int64), emit


@intrinsic
def with_bits(_: Any, pairs: Any, cleared: Any, set_: Any) -> Any:
    """In each lane, `pairs & ~cleared | set_`."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        blank = LLVM_INTEGERS(None)
        cleared, set_ = (
            builder.shuffle_vector(builder.insert_element(blank, bits, _INT(0)), blank, blank) for bits in args[1:]
        )
        kept = builder.and_(builder.bitcast(args[0], LLVM_INTEGERS), builder.not_(cleared))
        return builder.bitcast(builder.or_(kept, set_), LLVM_VECTOR)

    return vector_type(vector_type, types.int32, types.int32), emit


@intrinsic
def square_distances(_: Any, a: Any, b: Any) -> Any:
    """Between the pairs as points of a plane, as floats. Their differences have to fit 16 bits."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        difference = _difference(builder, *args)
        return builder.sitofp(add_pair_products(builder, LLVM_INTEGERS(None), difference, difference), LLVM_VECTOR)

    return vector_type(vector_type, vector_type), emit


@intrinsic
def add_absolute_differences(_: Any, sums: Any, a: Any, b: Any) -> Any:
    """Both of each pair's, to lanes that hold 32-bit integers."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        difference, ones = _difference(builder, *args[1:]), _PAIRS([1] * 2 * LANES)
        sizes = call_llvm(builder, f"llvm.abs.v{2 * LANES}i16", _PAIRS, difference, ir.IntType(1)(0))
        sums = add_pair_products(builder, builder.bitcast(args[0], LLVM_INTEGERS), sizes, ones)
        return builder.bitcast(sums, LLVM_VECTOR)

    return vector_type(vector_type, vector_type, vector_type), emit


@intrinsic
def add_signed(_: Any, sums: Any, weights: Any, a: Any, b: Any) -> Any:
    """sums + weights * sign(a - b), all of them pairs."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        sums, weights = (builder.bitcast(pairs, _PAIRS) for pairs in args[:2])
        difference, zeros = _difference(builder, *args[2:]), _PAIRS(None)

        def signed(*parts: Any) -> Any:
            return call_llvm(builder, "llvm.x86.avx2.psign.w", parts[0].type, *parts)

        if "+avx2" in FEATURES.split(","):
            terms = in_parts(builder, 16, signed, weights, difference)
        else:
            terms = builder.select(builder.icmp_signed(">", difference, zeros), weights, zeros)
            terms = builder.select(builder.icmp_signed("<", difference, zeros), builder.sub(zeros, weights), terms)
        return builder.bitcast(builder.add(sums, terms), LLVM_VECTOR)

    return vector_type(*[vector_type] * 4), emit


@intrinsic
def signed_bits(_: Any, vector: Any, below: Any, count: Any) -> Any:
    """As floats, the integers of `count` bits in each lane that have `below` bits under them."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        unused = builder.sub(_INT(32), args[2])
        blank, words = LLVM_INTEGERS(None), builder.bitcast(args[0], LLVM_INTEGERS)
        up, down = (
            builder.shuffle_vector(builder.insert_element(blank, bits, _INT(0)), blank, blank)
            for bits in (builder.sub(unused, args[1]), unused)
        )
        return builder.sitofp(builder.ashr(builder.shl(words, up), down), LLVM_VECTOR)

    return vector_type(vector_type, types.int32, types.int32), emit

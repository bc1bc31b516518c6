"""Vectors of float32 for Numba, which keep a kernel's sums in registers where a compiler's guess would not.

A vector is two machine registers wide on x86 (four on Arm); LLVM splits it. Addresses are plain integers in bytes,
and nothing here checks them.
"""

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils, config
from numba.core.codegen import get_host_cpu_features
from numba.extending import intrinsic, models, register_model

FEATURES = get_host_cpu_features() if config.CPU_FEATURES is None else config.CPU_FEATURES
LANES = 32 if "+avx512f" in FEATURES else 16
NARROW_PAYS = "+avx2" in FEATURES  # Arm's NEON multiplies no more 16-bit integers in a cycle than floats.
VECTOR_BYTES = 4 * LANES
CACHE_LINE = 64

_INT, _FLOAT = ir.IntType(32), ir.FloatType()
LLVM_VECTOR, LLVM_INTEGERS = ir.VectorType(_FLOAT, LANES), ir.VectorType(_INT, LANES)


class VectorType(types.Type):  # type: ignore[misc]
    def __init__(self) -> None:
        super().__init__(f"float32x{LANES}")


@register_model(VectorType)
class _VectorModel(models.PrimitiveModel):  # type: ignore[misc]
    def __init__(self, manager: Any, numba_type: Any) -> None:
        super().__init__(manager, numba_type, LLVM_VECTOR)


vector_type = VectorType()


def padded(columns: int) -> int:
    """Rounded up to whole vectors."""
    return -(-columns // LANES) * LANES


def call_llvm(builder: Any, name: str, result: Any, *arguments: Any) -> Any:
    signature = ir.FunctionType(result, [argument.type for argument in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), arguments)


def emit_repeat(builder: Any, scalar: Any) -> Any:
    blank = ir.Constant(ir.VectorType(scalar.type, LANES), ir.Undefined)
    first = builder.insert_element(blank, scalar, _INT(0))
    return builder.shuffle_vector(first, blank, ir.Constant(ir.VectorType(_INT, LANES), None))


def _first_lanes(builder: Any, count: Any) -> Any:
    lanes = ir.Constant(ir.VectorType(_INT, LANES), list(range(LANES)))
    return builder.icmp_signed("<", lanes, emit_repeat(builder, builder.trunc(count, _INT)))


def typed_pointer(builder: Any, address: Any, to: Any = LLVM_VECTOR) -> Any:
    return builder.inttoptr(address, to.as_pointer())


def lane_range(builder: Any, first: Any, second: Any, start: int, stop: int) -> Any:
    """Lanes of two vectors, counted through both."""
    chosen = ir.Constant(ir.VectorType(_INT, stop - start), list(range(start, stop)))
    return builder.shuffle_vector(first, second, chosen)


def in_parts(builder: Any, lanes: int, operation: Callable[..., Any], *vectors: Any) -> Any:
    """An operation that takes machine registers of `lanes`, on whole vectors."""
    starts = range(0, vectors[0].type.count, lanes)
    parts = [operation(*(lane_range(builder, one, one, start, start + lanes) for one in vectors)) for start in starts]
    while len(parts) > 1:
        pairs = zip(parts[::2], parts[1::2], strict=True)
        parts = [lane_range(builder, low, high, 0, 2 * low.type.count) for low, high in pairs]
    return parts[0]


def emit_splat_at(builder: Any, address: Any) -> Any:
    return emit_repeat(builder, builder.load(typed_pointer(builder, address, _FLOAT)))


def _is_whole(count: Any) -> bool:
    """Known already, which saves LLVM finding it out."""
    return isinstance(count, ir.Constant) and count.constant >= LANES


def emit_load_first(builder: Any, address: Any, count: Any) -> Any:
    if _is_whole(count):
        return builder.load(typed_pointer(builder, address), align=4)
    arguments = typed_pointer(builder, address), _INT(4), _first_lanes(builder, count), ir.Constant(LLVM_VECTOR, None)
    return call_llvm(builder, f"llvm.masked.load.v{LANES}f32.p0", LLVM_VECTOR, *arguments)


def emit_load_integers(builder: Any, bits: int, address: Any, count: Any) -> Any:
    """`count` of them, then zeros. A masked load of these is done lane by lane, so a whole vector goes without."""
    kind = ir.VectorType(ir.IntType(bits), LANES)
    pointer = typed_pointer(builder, address, kind)
    if _is_whole(count):
        return builder.load(pointer, align=1)
    with builder.if_else(builder.icmp_signed(">=", count, count.type(LANES)), likely=True) as (whole, part):
        with whole:
            every, whole_block = builder.load(pointer, align=1), builder.block
        with part:
            arguments = pointer, ir.IntType(32)(1), _first_lanes(builder, count), ir.Constant(kind, None)
            some = call_llvm(builder, f"llvm.masked.load.v{LANES}i{bits}.p0", kind, *arguments)
            part_block = builder.block
    result = builder.phi(kind)
    result.add_incoming(every, whole_block)
    result.add_incoming(some, part_block)
    return result


def emit_load_like(builder: Any, number: Any, address: Any, count: Any) -> Any:
    if number == types.float32:
        return emit_load_first(builder, address, count)
    words = builder.zext(emit_load_integers(builder, 16, address, count), LLVM_INTEGERS)
    return builder.bitcast(builder.shl(words, LLVM_INTEGERS([16] * LANES)), LLVM_VECTOR)


def emit_fma(builder: Any, a: Any, b: Any, c: Any) -> Any:
    return call_llvm(builder, f"llvm.fmuladd.v{LANES}f32", LLVM_VECTOR, a, b, c)


def emit_store_first(builder: Any, addresses: list[Any], vectors: list[Any], count: Any) -> None:
    """A masked store is slow on some processors, so whole vectors go without one."""
    stores = [(vector, typed_pointer(builder, address)) for address, vector in zip(addresses, vectors, strict=True)]
    with builder.if_else(builder.icmp_signed(">=", count, count.type(LANES)), likely=True) as (whole, part):
        with whole:
            for one in stores:
                builder.store(*one, align=4)
        with part:
            mask = _first_lanes(builder, count)
            for one in stores:
                call_llvm(builder, f"llvm.masked.store.v{LANES}f32.p0", ir.VoidType(), *one, _INT(4), mask)


def emit_prefetch(builder: Any, address: Any) -> None:
    pointer = typed_pointer(builder, address, ir.IntType(8))
    call_llvm(builder, "llvm.prefetch.p0", ir.VoidType(), pointer, _INT(0), _INT(3), _INT(1))


@intrinsic
def splat(_: Any, value: Any) -> Any:
    """`value` in every lane."""
    return vector_type(types.float32), lambda context, builder, signature, args: emit_repeat(builder, args[0])


@intrinsic
def splat_at(_: Any, address: Any) -> Any:
    """The float at `address` in every lane."""
    return vector_type(types.int64), lambda context, builder, signature, args: emit_splat_at(builder, *args)


@intrinsic
def load(_: Any, address: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.load(typed_pointer(builder, args[0]), align=4)

    return vector_type(types.int64), emit


@intrinsic
def store(_: Any, address: Any, vector: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        builder.store(args[1], typed_pointer(builder, args[0]), align=4)

    return types.void(types.int64, vector_type), emit


@intrinsic
def load_first(_: Any, address: Any, count: Any) -> Any:
    """`count` floats, then zeros. Memory past them is not touched."""
    return vector_type(types.int64, types.int64), lambda context, builder, _, args: emit_load_first(builder, *args)


@intrinsic
def load_like(_: Any, number: Any, address: Any, count: Any) -> Any:
    """`load_first` of numbers like `number`: float32, or bfloat16, which passes as uint16."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return emit_load_like(builder, number, *args[1:])

    return vector_type(number, types.int64, types.int64), emit


@intrinsic
def store_first(_: Any, address: Any, vector: Any, count: Any) -> Any:
    """Store `count` lanes."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        emit_store_first(builder, args[:1], args[1:2], args[2])

    return types.void(types.int64, vector_type, types.int64), emit


@intrinsic
def fma(_: Any, a: Any, b: Any, c: Any) -> Any:
    """a * b + c"""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return emit_fma(builder, *args)

    return vector_type(vector_type, vector_type, vector_type), emit


@intrinsic
def lowest_bit(_: Any, word: Any) -> Any:
    """The place of the lowest bit that is set, in a word that is not zero."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.cttz(args[0], ir.IntType(1)(1))

    return types.int64(types.uint64), emit


@intrinsic
def prefetch(_: Any, address: Any) -> Any:
    """Start to bring the cache line at `address` in. Any address is safe."""
    return types.void(types.int64), lambda context, builder, signature, args: emit_prefetch(builder, *args)

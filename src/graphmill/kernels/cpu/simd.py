"""Vectors of float32 for Numba, which keep a kernel's sums in registers where a compiler's guess would not.

A vector is two machine registers wide on x86 (four on Arm); LLVM splits it. Addresses are plain integers in bytes,
and nothing here checks them.
"""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils, config
from numba.core.codegen import get_host_cpu_features
from numba.extending import intrinsic, models, register_model

FEATURES = get_host_cpu_features() if config.CPU_FEATURES is None else config.CPU_FEATURES
LANES = 32 if "+avx512f" in FEATURES else 16
VECTOR_BYTES = 4 * LANES
CACHE_LINE = 64

_INT, _FLOAT = ir.IntType(32), ir.FloatType()
LLVM_VECTOR = ir.VectorType(_FLOAT, LANES)


class VectorType(types.Type):  # type: ignore[misc]
    def __init__(self) -> None:
        super().__init__(f"float32x{LANES}")


@register_model(VectorType)
class _VectorModel(models.PrimitiveModel):  # type: ignore[misc]
    def __init__(self, manager: Any, numba_type: Any) -> None:
        super().__init__(manager, numba_type, LLVM_VECTOR)


vector_type = VectorType()


def call_llvm(builder: Any, name: str, result: Any, *arguments: Any) -> Any:
    signature = ir.FunctionType(result, [argument.type for argument in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), arguments)


def _repeat(builder: Any, scalar: Any) -> Any:
    blank = ir.Constant(ir.VectorType(scalar.type, LANES), ir.Undefined)
    first = builder.insert_element(blank, scalar, _INT(0))
    return builder.shuffle_vector(first, blank, ir.Constant(ir.VectorType(_INT, LANES), None))


def _first_lanes(builder: Any, count: Any) -> Any:
    lanes = ir.Constant(ir.VectorType(_INT, LANES), list(range(LANES)))
    return builder.icmp_signed("<", lanes, _repeat(builder, builder.trunc(count, _INT)))


def _pointer(builder: Any, address: Any, to: Any = LLVM_VECTOR) -> Any:
    return builder.inttoptr(address, to.as_pointer())


@intrinsic
def splat(_: Any, value: Any) -> Any:
    """`value` in every lane."""
    return vector_type(types.float32), lambda context, builder, signature, args: _repeat(builder, args[0])


@intrinsic
def splat_at(_: Any, address: Any) -> Any:
    """The float at `address` in every lane."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return _repeat(builder, builder.load(_pointer(builder, args[0], _FLOAT)))

    return vector_type(types.int64), emit


@intrinsic
def load(_: Any, address: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.load(_pointer(builder, args[0]), align=4)

    return vector_type(types.int64), emit


@intrinsic
def store(_: Any, address: Any, vector: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        builder.store(args[1], _pointer(builder, args[0]), align=4)

    return types.void(types.int64, vector_type), emit


@intrinsic
def load_first(_: Any, address: Any, count: Any) -> Any:
    """`count` floats, then zeros. Memory past them is not touched."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        arguments = _pointer(builder, args[0]), _INT(4), _first_lanes(builder, args[1]), ir.Constant(LLVM_VECTOR, None)
        return call_llvm(builder, f"llvm.masked.load.v{LANES}f32.p0", LLVM_VECTOR, *arguments)

    return vector_type(types.int64, types.int64), emit


@intrinsic
def store_first(_: Any, address: Any, vector: Any, count: Any) -> Any:
    """Store `count` lanes. A masked store is slow on some processors, so a whole vector goes without one."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        address, vector, count = args
        with builder.if_else(builder.icmp_signed(">=", count, count.type(LANES)), likely=True) as (whole, part):
            with whole:
                builder.store(vector, _pointer(builder, address), align=4)
            with part:
                arguments = vector, _pointer(builder, address), _INT(4), _first_lanes(builder, count)
                call_llvm(builder, f"llvm.masked.store.v{LANES}f32.p0", ir.VoidType(), *arguments)

    return types.void(types.int64, vector_type, types.int64), emit


@intrinsic
def fma(_: Any, a: Any, b: Any, c: Any) -> Any:
    """a * b + c"""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return call_llvm(builder, f"llvm.fmuladd.v{LANES}f32", LLVM_VECTOR, *args)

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

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        pointer = _pointer(builder, args[0], ir.IntType(8))
        call_llvm(builder, "llvm.prefetch.p0", ir.VoidType(), pointer, _INT(0), _INT(3), _INT(1))

    return types.void(types.int64), emit

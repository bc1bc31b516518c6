"""Bias, ReLU and dropout in one pass. The dropout mask is a hash of (key, node, column), and is never stored."""

from typing import Any, NamedTuple

import numpy as np
from numba import types
from numba.extending import intrinsic

from graphmill.kernels import buffers
from graphmill.kernels.cpu.arithmetic import at_least, if_less, load_part, row_at
from graphmill.kernels.cpu.jit import Array, frozen, inline, kernel
from graphmill.kernels.cpu.random import mix
from graphmill.kernels.cpu.simd import LANES, LLVM_INTEGERS, LLVM_VECTOR, emit_repeat, splat, store_first, vector_type
from graphmill.kernels.cpu.team import in_pieces, is_shared_out
from graphmill.support.threads import parallel_ranges

NO_BIAS = frozen(np.empty(0, np.float32))
_NO_NODES = frozen(np.empty(0, np.int64))
_GRAIN_FLOATS = 1 << 18
_STEP, _FIRST, _SECOND = 0x9E3779B9, 0x21F0AAAD, 0x735A2D97


class Activation(NamedTuple):
    """What follows a layer's product: ReLU if asked for, then dropout."""

    relu: bool = False
    dropout: float = 0.0
    key: np.uint64 = np.uint64(0)
    nodes: Array = _NO_NODES  # int64 [rows], with dropout: a node gets the same mask in whichever row it stands

    @classmethod
    def with_dropout(cls, relu: bool, dropout: float, key: int, nodes: Array) -> "Activation":
        return cls(relu, float(dropout), np.uint64(key), frozen(np.ascontiguousarray(nodes, np.int64)))


NO_ACTIVATION = Activation()


def activate(x: Array, bias: Array, activation: Activation, addend: Array | None = None) -> Array:
    """dropout(relu(x + addend + bias)) for x of [rows, width]."""
    out, bias = buffers.empty(x.shape), frozen(bias)

    def piece(start: int, stop: int) -> None:
        np.add(x[start:stop], np.float32(0) if addend is None else addend[start:stop], out=out[start:stop])
        activate_rows(out, bias, activation, start, stop)

    parallel_ranges(piece, len(x), max(1, _GRAIN_FLOATS // max(1, x.shape[1])))
    return out


def gate(gradient: Array, output: Array, scale: float) -> Array:
    """The gradient through a ReLU and the dropout after it: `gradient * scale` where `output` is positive."""
    out = buffers.empty(gradient.shape)
    flat = frozen(gradient.reshape(-1)), frozen(output.reshape(-1)), out.reshape(-1)
    in_pieces(_gate, (*flat, np.float32(scale)), out.size, _GRAIN_FLOATS // 4)
    return out


def drop_entries(offsets: Array, columns: Array, values: Array, activation: Activation) -> Array:
    """Dropout on a sparse matrix's values, with the mask that its dense form would get."""
    out = buffers.empty(values.shape)
    _drop_entries(frozen(offsets), frozen(columns), frozen(values), activation, out)
    return out


@inline
def _kept(row_key: np.uint64, column: int, threshold: np.uint32) -> bool:
    # In 32 bits, so that it vectorises; each cast undoes Numba's widening.
    u32 = np.uint32
    bits = u32(u32(row_key) + u32(column) * u32(_STEP))
    bits = u32(u32(bits ^ (bits >> u32(16))) * u32(_FIRST))
    bits = u32(bits ^ u32(row_key >> np.uint64(32)))
    bits = u32(u32(bits ^ (bits >> u32(15))) * u32(_SECOND))
    return bits >= threshold  # type: ignore[return-value]


@intrinsic
def _where_kept(_: Any, row_key: Any, column: Any, threshold: Any, vector: Any) -> Any:
    """`_kept` for a vector of columns: `vector` there, and zero elsewhere."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        def every(value: Any) -> Any:
            return (
                LLVM_INTEGERS([value] * LANES)
                if isinstance(value, int)
                else emit_repeat(builder, builder.trunc(value, LLVM_INTEGERS.element))
            )

        def stir(bits: Any, shift: int, factor: int) -> Any:
            return builder.mul(builder.xor(bits, builder.lshr(bits, every(shift))), every(factor))

        key, column, threshold, vector = args
        first = builder.add(key, builder.mul(column, column.type(_STEP)))
        bits = builder.add(every(first), LLVM_INTEGERS([lane * _STEP % 2**32 for lane in range(LANES)]))
        bits = stir(builder.xor(stir(bits, 16, _FIRST), every(builder.lshr(key, key.type(32)))), 15, _SECOND)
        return builder.select(builder.icmp_unsigned(">=", bits, every(threshold)), vector, LLVM_VECTOR(None))

    return vector_type(types.uint64, types.int64, types.int64, vector_type), emit


@kernel
def activate_rows(h: Array, bias: Array, activation: Activation, start: int, stop: int) -> None:
    """In place, on rows that the caller has just written and that are still in cache."""
    (relu, dropout, key, nodes), width = activation, h.shape[1]
    floor, scale, threshold = splat(0 if relu else -np.inf), splat(1 / (1 - dropout)), np.int64(dropout * 2.0**32)
    for at in range(start, stop if relu or dropout > 0 or len(bias) else start):
        row, row_key = row_at(h, at), mix(key, nodes[at]) if dropout > 0 else key
        for column in range(0, width, LANES):
            values = load_part(row + 4 * column, width - column)
            values = at_least(
                values + load_part(row_at(bias, column), len(bias) - column) if len(bias) else values, floor
            )
            if dropout > 0:
                values *= _where_kept(row_key, column, threshold, scale)
            store_first(row + 4 * column, values, width - column)


@kernel
def _drop_entries(offsets: Array, columns: Array, values: Array, activation: Activation, out: Array) -> None:
    zero, scale = np.float32(0), np.float32(1 / (1 - activation.dropout))
    threshold = np.uint32(activation.dropout * 2.0**32)
    for row in range(len(offsets) - 1):
        row_key = mix(activation.key, activation.nodes[row])
        for at in range(offsets[row], offsets[row + 1]):
            out[at] = values[at] * (scale if _kept(row_key, columns[at], threshold) else zero)


@kernel
def _gate(gradient: Array, output: Array, out: Array, scale: np.float32, start: int, stop: int) -> None:
    if is_shared_out(start, stop):
        return
    for at in range(start, stop, LANES):
        factors = if_less(splat(0), load_part(row_at(output, at), stop - at), splat(scale), splat(0))
        store_first(row_at(out, at), load_part(row_at(gradient, at), stop - at) * factors, stop - at)

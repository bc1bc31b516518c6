"""An order of the nodes in which those that follow one another share neighbours, whose rows then stay in the cache.

Label propagation finds it: each node takes the commonest label among some of its neighbours, a few times over. A label
is one byte, so that all of them fit the cache too. Threads write labels that others read, so the order differs from run
to run. Nothing but the speed may depend on it.
"""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from graphmill.kernels.cpu.arithmetic import row_at
from graphmill.kernels.cpu.jit import Array, frozen, kernel
from graphmill.kernels.cpu.simd import call_llvm, prefetch, typed_pointer
from graphmill.support.threads import parallel_ranges

_VOTERS, _BLOCK = 32, 64
_SWEEPS, _GRAIN = 4, 1 << 13
_LARGEST_SHARE = 0.25  # A community with more of the nodes fits no cache.


def community_order(offsets: Array, sources: Array) -> Array | None:
    """A permutation of the nodes, or None where they show no communities. `offsets` must have been checked."""
    count, offsets, sources = len(offsets) - 1, frozen(offsets), frozen(sources)
    labels = np.random.default_rng(0).integers(0, 256, count, np.uint8)

    def sweep(start: int, stop: int) -> None:
        _propagate(offsets, sources, labels, np.empty((_BLOCK, _VOTERS), np.uint8), start, stop)

    for _ in range(_SWEEPS):
        parallel_ranges(sweep, count, _GRAIN)
        if np.bincount(sample := labels[:: count // 4096 + 1]).max() > _LARGEST_SHARE * len(sample):
            return None
    return np.argsort(labels, kind="stable").astype(sources.dtype)


@intrinsic
def _commonest(_: Any, address: Any, count: Any, salt: Any) -> Any:
    """Of the first `count` bytes at `address`. `salt` decides a tie."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        address, count, salt = args
        byte, short = ir.IntType(8), ir.IntType(16)
        bytes_, shorts = ir.VectorType(byte, _VOTERS), ir.VectorType(short, _VOTERS)

        def every(value: Any) -> Any:
            first = builder.insert_element(bytes_(None), builder.trunc(value, byte), ir.IntType(32)(0))
            return builder.shuffle_vector(first, first, ir.VectorType(ir.IntType(32), _VOTERS)(None))

        labels, cell = (
            builder.load(typed_pointer(builder, address, bytes_), align=1),
            cgutils.alloca_once_value(builder, bytes_(None)),
        )
        with cgutils.for_range(builder, count) as voter:
            vote = every(builder.load(typed_pointer(builder, builder.add(address, voter.index), byte)))
            builder.store(
                builder.sub(builder.load(cell), builder.sext(builder.icmp_unsigned("==", labels, vote), bytes_)), cell
            )
        votes = builder.shl(builder.zext(builder.load(cell), shorts), shorts([8] * _VOTERS))
        keys = builder.or_(votes, builder.zext(builder.xor(labels, every(salt)), shorts))
        best = call_llvm(builder, f"llvm.vector.reduce.umax.v{_VOTERS}i16", short, keys)
        return builder.xor(builder.trunc(best, byte), builder.trunc(salt, byte))

    return types.uint8(*[types.int64] * 3), emit


@kernel
def _propagate(offsets: Array, sources: Array, labels: Array, seen: Array, start: int, stop: int) -> None:
    """A block's labels are all read before any is counted, so that many reads are in flight."""
    last_node = np.uint64(len(labels) - 1)
    for first in range(start, stop, _BLOCK):
        for node in range(first, min(first + _BLOCK, stop)):
            coming = row_at(sources, offsets[min(node + 8, stop)])
            prefetch(coming)
            prefetch(coming + 64)
            prefetch(coming + 127)
            for voter in range(min(_VOTERS, offsets[node + 1] - offsets[node])):
                source = sources[np.uint64(offsets[node] + voter)]
                seen[np.uint64(node - first), np.uint64(voter)] = labels[min(np.uint64(source), last_node)]
        for node in range(first, min(first + _BLOCK, stop)):
            voters = min(_VOTERS, offsets[node + 1] - offsets[node])
            if voters:
                labels[node] = _commonest(row_at(seen, node - first), voters, node * 157)

"""Threads that share a kernel's range without the GIL.

`parallel_ranges` calls Python for each piece, and from some thirty threads on they queue for the GIL. Here the helpers
sleep inside a kernel. A kernel whose last two parameters are `start` and `stop` opts in with its first line:

    if is_shared_out(start, stop):
        return

Called by `in_pieces`, it then leaves its other arguments on its stack, wakes the helpers, and each thread calls it
again for one piece after another. It must raise nothing, and its result must not depend on how the range is cut.
"""

import ctypes
import os
import threading
from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from graphmill.kernels.cpu.jit import kernel
from graphmill.kernels.cpu.simd import call_llvm, typed_pointer
from graphmill.support.threads import MAX_THREADS, threads_at_hand

# A team's state, in words. The two counters have a cache line each, and a lock for each helper follows.
_CALL, _ARGUMENTS, _STOP, _GRAIN, _HELPERS, _DONE, _NEXT, _BUSY, _LOCKS = *range(6), 16, 32, 48
_PIECES_A_THREAD = 256  # in one call, after which Python looks for signals
_LONG = ir.IntType(64)
_PIECE = ir.FunctionType(ir.VoidType(), [_LONG] * 3)  # (the arguments' address, start, stop)


def in_pieces(function: Callable[..., None], arguments: tuple[Any, ...], size: int, grain: int) -> None:
    """`function(*arguments, start, stop)` over `range(size)`. A cut lies at a multiple of `grain`."""
    threads, team = threads_at_hand() if size > grain else 1, _team()
    is_led = threads > 1 and team.lead.acquire(blocking=False)  # Whoever finds the team busy works alone.
    try:
        for start in range(0, size, span := grain * threads * _PIECES_A_THREAD):
            stop = min(start + span, size)
            if is_led and (helpers := min(threads, -(-(stop - start) // grain)) - 1):
                function(*arguments, -1, team.prepare(start, stop, grain, helpers))
            else:
                function(*arguments, start, stop)
    finally:
        if is_led:
            team.lead.release()


class _Team:
    def __init__(self) -> None:
        self.lead, self._state, self._size = threading.Lock(), np.zeros(_LOCKS + MAX_THREADS, np.int64), 0
        self._state[_DONE], self._address = _held_lock(), self._state.ctypes.data
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self._state))  # Sleeping helpers outlive the interpreter's objects.

    def prepare(self, start: int, stop: int, grain: int, helpers: int) -> int:
        state = self._state
        if not self._size:
            _serve(0, 0)  # It compiles here, where a failure is the caller's error and no endless wait.
        while self._size < helpers:
            state[_LOCKS + self._size] = _held_lock()
            name, given = f"graphmill-team_{self._size}", (self._address, self._size)
            threading.Thread(target=_serve, name=name, args=given, daemon=True).start()
            self._size += 1
        state[_NEXT], state[_STOP], state[_GRAIN], state[_HELPERS], state[_BUSY] = start, stop, grain, helpers, helpers
        return self._address


def _held_lock() -> int:
    """One of Python's own, which every platform has, and which needs no GIL."""
    lock: int = ctypes.PYFUNCTYPE(ctypes.c_void_p)(("PyThread_allocate_lock", ctypes.pythonapi))()
    ctypes.pythonapi.PyThread_acquire_lock(ctypes.c_void_p(lock), 0)
    return lock


_team = cache(_Team)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_team.cache_clear)


class _State:
    """Emits what leader and helpers do. Taking and releasing a lock orders their reads and writes."""

    def __init__(self, builder: Any, address: Any) -> None:
        self.builder, self._words = builder, typed_pointer(builder, address, _LONG)

    def at(self, word: int, further: Any = None) -> Any:
        return self.builder.gep(
            self._words, [_LONG(word) if further is None else self.builder.add(_LONG(word), further)]
        )

    def wait(self, cell: Any) -> None:
        call_llvm(self.builder, "PyThread_acquire_lock", ir.IntType(32), self._lock(cell), ir.IntType(32)(1))

    def release(self, cell: Any) -> None:
        call_llvm(self.builder, "PyThread_release_lock", ir.VoidType(), self._lock(cell))

    def wake(self, first: Any) -> None:
        """Two helpers, which each wake two more."""
        for helper in first, self.builder.add(first, _LONG(1)):
            with self.builder.if_then(self.builder.icmp_signed("<", helper, self.builder.load(self.at(_HELPERS)))):
                self.release(self.at(_LOCKS, helper))

    def take_pieces(self) -> None:
        builder = self.builder
        call, arguments, stop, grain = (builder.load(self.at(word)) for word in (_CALL, _ARGUMENTS, _STOP, _GRAIN))
        take, work, done = (builder.append_basic_block() for _ in range(3))
        builder.branch(take)
        builder.position_at_end(take)
        start = builder.atomic_rmw("add", self.at(_NEXT), grain, "monotonic")
        builder.cbranch(builder.icmp_signed("<", start, stop), work, done)
        builder.position_at_end(work)
        end = builder.add(start, grain)
        end = builder.select(builder.icmp_signed("<", end, stop), end, stop)
        builder.call(builder.inttoptr(call, _PIECE.as_pointer()), [arguments, start, end])
        builder.branch(take)
        builder.position_at_end(done)

    def _lock(self, cell: Any) -> Any:
        return typed_pointer(self.builder, self.builder.load(cell), ir.IntType(8))


def _caller_of(function: Any, saved: Any) -> Any:
    """A function like `_PIECE` that calls a kernel. Its first two arguments are Numba's, for results and errors."""
    caller = ir.Function(function.module, _PIECE, f"{function.name}.piece")
    caller.linkage, builder = "internal", ir.IRBuilder(caller.append_basic_block())
    address, start, stop = caller.args
    values, unused = builder.load(typed_pointer(builder, address, saved)), builder.alloca(_LONG, 4)
    arguments = [builder.extract_value(values, at) for at in range(len(saved.elements))]
    numbas = [builder.bitcast(unused, one.type) for one in function.args[:2]]
    builder.call(function, [*numbas, *arguments, start, stop], attrs=("noinline",))
    builder.ret_void()
    return caller


@intrinsic
def is_shared_out(_: Any, start: Any, stop: Any) -> Any:
    """A negative `start` says that `stop` is a team's address. The whole range is done when this returns."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        with builder.if_then(leads := builder.icmp_signed("<", args[0], _LONG(0))):
            state, saved = _State(builder, args[1]), cgutils.make_anonymous_struct(builder, builder.function.args[2:-2])
            builder.store(builder.ptrtoint(cgutils.alloca_once_value(builder, saved), _LONG), state.at(_ARGUMENTS))
            builder.store(builder.ptrtoint(_caller_of(builder.function, saved.type), _LONG), state.at(_CALL))
            state.wake(_LONG(0))
            state.take_pieces()
            state.wait(state.at(_DONE))
        return leads

    return types.boolean(types.int64, types.int64), emit


@intrinsic
def _help_once(_: Any, team: Any, number: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        state, number = _State(builder, args[0]), args[1]
        state.wait(state.at(_LOCKS, number))
        state.wake(builder.add(builder.add(number, number), _LONG(2)))
        state.take_pieces()
        busy = builder.atomic_rmw("sub", state.at(_BUSY), _LONG(1), "acq_rel")
        with builder.if_then(builder.icmp_signed("==", busy, _LONG(1))):
            state.release(state.at(_DONE))

    return types.void(types.int64, types.int64), emit


@kernel
def _serve(team: int, number: int) -> None:
    while team:
        _help_once(team, number)

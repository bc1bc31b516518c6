"""Arrays whose memory is used again, because a fresh large allocation costs a page fault for every page."""

import math
import os
import threading
import weakref
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

_ALIGNMENT = 64
_SMALLEST, _LARGEST = 1 << 17, 1 << 30  # Below, malloc is as good; above, holding on to it would cost too much.
_IDLE_LEASES = 200  # A buffer that this many requests passed over is given back to the system.


class _Pool:
    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.free: list[tuple[int, NDArray[np.uint8]]] = []  # (when it came back, the buffer)
        self.leases = 0

    def take(self, size: int) -> NDArray[np.uint8]:
        with self.lock:
            self.leases += 1
            idle = [self.free.pop() for _ in range(len(self.free))]
            idle = [item for item in idle if self.leases - item[0] < _IDLE_LEASES]
            fitting = [(length, at) for at, item in enumerate(idle) if size <= (length := len(item[1])) <= 2 * size]
            # Batches vary in size, and spare room that is never touched is never resident.
            buffer = idle.pop(min(fitting)[1])[1] if fitting else _aligned(size + size // 4)
            self.free.extend(idle)
            return buffer

    def give_back(self, buffer: NDArray[np.uint8]) -> None:
        # No lock: the garbage collector may call this from inside `take`.
        self.free.append((self.leases, buffer))


_pool = _Pool()


def empty(shape: tuple[int, ...], dtype: DTypeLike = np.float32) -> NDArray[Any]:
    """Like `np.empty`, aligned to a cache line. The memory is reused once no array or tensor refers to it."""
    count = math.prod(shape)
    size = count * np.dtype(dtype).itemsize
    if not _SMALLEST <= size <= _LARGEST:
        return fresh(shape, dtype)
    buffer = _pool.take(size)
    # Views name their first ancestor that is not a view of an array, so all of them keep `lease` alive.
    lease = np.frombuffer(buffer.data, dtype, count)
    weakref.finalize(lease, _pool.give_back, buffer).atexit = False
    return lease.reshape(shape)


def fresh(shape: tuple[int, ...], dtype: DTypeLike = np.float32) -> NDArray[Any]:
    """The same, for an array that is needed once: its memory goes straight back to the system."""
    return _aligned(math.prod(shape) * np.dtype(dtype).itemsize).view(dtype).reshape(shape)


def release_idle() -> None:
    """Give unused buffers back to the system, before work of another shape begins."""
    with _pool.lock:
        _pool.free.clear()


def _aligned(size: int) -> NDArray[np.uint8]:
    raw = np.empty(size + _ALIGNMENT, np.uint8)
    skip = -raw.ctypes.data % _ALIGNMENT
    return raw[skip : skip + size]


def _unlock_in_child() -> None:
    _pool.lock = threading.Lock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_unlock_in_child)

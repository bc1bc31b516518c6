"""The one thread budget, and the pool that runs kernels on it.

Kernels release the GIL, so plain threads run them in parallel. Unlike Numba's own thread layers, this pool may be
used from several threads at once and after a fork, and it keeps compilation short.
"""

import itertools
import math
import os
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from queue import SimpleQueue

from graphmill.support import cgroups
from graphmill.support.errors import InputError

MAX_THREADS = 1024

_chosen: int | None = None
_this_thread = threading.local()


def set_threads(count: int) -> None:
    """Use `count` threads for graphmill's kernels and for PyTorch."""
    global _chosen
    if not 1 <= count <= MAX_THREADS:
        raise InputError(f"{count} threads cannot be used. Give a number from 1 to {MAX_THREADS}.")
    _chosen = count
    sync_torch_threads()


def sync_torch_threads() -> None:
    """Pass the count on to PyTorch and to NumPy's BLAS, whose own defaults know nothing of a container's quota. Called
    again when PyTorch is loaded, which may be after the choice."""
    if torch := sys.modules.get("torch"):
        is_throttled = "OMP_NUM_THREADS" not in os.environ and cgroups.cpu_limit() < torch.get_num_threads()
        if _chosen is not None or is_throttled:
            torch.set_num_threads(thread_count())
            if "OPENBLAS_NUM_THREADS" not in os.environ:
                from threadpoolctl import threadpool_limits

                threadpool_limits(min(thread_count(), _cores()), "blas")


def thread_count() -> int:
    """What `set_threads` chose; else the cores at hand, or PyTorch's setting if it is loaded and lower."""
    if _chosen is not None:
        return _chosen
    torch = sys.modules.get("torch")
    return min(_cores(), torch.get_num_threads()) if torch else _cores()


def run_serially() -> None:
    """From now on, kernels called by this thread stay on it. For background workers."""
    _this_thread.serial = True


def threads_at_hand() -> int:
    """How many threads a kernel that this one calls may use."""
    return 1 if getattr(_this_thread, "serial", False) else thread_count()


def parallel_ranges(work: Callable[[int, int], object], size: int, grain: int, most: int = MAX_THREADS) -> None:
    """Call `work(start, stop)` over `range(size)` in pieces of `grain`, each on the next free one of `most` threads.

    The pieces do not depend on the thread count, so neither does the result if each owns its output.
    """
    if size <= grain or (threads := min(most, threads_at_hand())) == 1:
        for start in range(0, size, grain):
            work(start, min(start + grain, size))
        return
    job = _Job(work, size, grain)
    _pool().ask(job, min(threads, -(-size // grain)) - 1)
    try:
        _this_thread.serial = True  # Every thread is busy, so kernels that `work` calls stay where they are.
        job.take_part()
    finally:
        _this_thread.serial = False
        job.close()


class _Job:
    """Its owner waits only for the pieces that helpers have begun, and not for a helper that has yet to wake."""

    def __init__(self, work: Callable[[int, int], object], size: int, grain: int) -> None:
        self._work: Callable[[int, int], object] | None = work
        self._size, self._grain, self._starts = size, grain, itertools.count(0, grain)
        self._errors: list[BaseException] = []
        self._helpers: list[threading.Lock] = []  # Each holds its lock for as long as it takes part.

    def take_part(self) -> None:
        try:
            while not self._errors and (work := self._work) and (start := next(self._starts)) < self._size:
                work(start, min(start + self._grain, self._size))
        except BaseException as error:
            self._errors.append(error)

    def help(self) -> None:
        with (busy := threading.Lock()):
            self._helpers.append(busy)
            self.take_part()

    def close(self) -> None:
        self._work = None  # A helper that comes after this finds nothing, and the queue keeps no arrays alive.
        for busy in self._helpers:
            with busy:
                pass
        if self._errors:
            raise self._errors[0]


class _Pool:
    def __init__(self) -> None:
        self._jobs, self._size, self._growing = SimpleQueue[_Job](), 0, threading.Lock()

    def ask(self, job: _Job, helpers: int) -> None:
        with self._growing:
            while self._size < helpers:
                threading.Thread(target=self._serve, name=f"graphmill-kernel_{self._size}", daemon=True).start()
                self._size += 1
        for _ in range(helpers):
            self._jobs.put(job)

    def _serve(self) -> None:
        run_serially()
        while True:
            self._jobs.get().help()


_pool = cache(_Pool)


@cache
def _cores() -> int:
    limits = [len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1]
    limits.append(math.ceil(min(limits[0], cgroups.cpu_limit())))
    with suppress(KeyError, ValueError):
        limits.append(int(os.environ["OMP_NUM_THREADS"]))
    return max(1, min(limits))


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_pool.cache_clear)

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
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import suppress
from functools import cache
from pathlib import Path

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
    """Pass a chosen count on to PyTorch. Called again when that is loaded, which may be after the choice."""
    if _chosen is not None and (torch := sys.modules.get("torch")):
        torch.set_num_threads(_chosen)


def thread_count() -> int:
    """What `set_threads` chose; else the cores at hand, or PyTorch's setting if it is loaded and lower."""
    if _chosen is not None:
        return _chosen
    torch = sys.modules.get("torch")
    return min(_cores(), torch.get_num_threads()) if torch else _cores()


def run_serially() -> None:
    """From now on, kernels called by this thread stay on it. For background workers."""
    _this_thread.serial = True


def parallel_ranges(work: Callable[[int, int], object], size: int, grain: int) -> None:
    """Call `work(start, stop)` over `range(size)` in pieces of `grain`, each on whichever thread is free.

    The pieces do not depend on the thread count, so neither does the result if each owns its output.
    """
    pieces = -(-size // grain)
    starts = itertools.count(0, grain)
    abandoned = False

    def drain() -> None:
        nonlocal abandoned
        try:
            while not abandoned and (start := next(starts)) < size:
                work(start, min(start + grain, size))
        except BaseException:
            abandoned = True
            raise

    if pieces <= 1 or getattr(_this_thread, "serial", False):
        return drain()
    helpers = [_pool().submit(drain) for _ in range(min(thread_count(), pieces) - 1)]
    try:
        _this_thread.serial = True  # Every thread is busy, so kernels that `work` calls stay where they are.
        drain()
    finally:
        _this_thread.serial = False
        wait(helpers)
    for helper in helpers:
        helper.result()
    return None


@cache
def _pool() -> ThreadPoolExecutor:
    # Threads start only when none is idle, so the pool is as large as its widest use.
    return ThreadPoolExecutor(MAX_THREADS, "graphmill-kernel", initializer=run_serially)


@cache
def _cores() -> int:
    limits = [len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1]
    with suppress(OSError, ValueError):
        quota, period = map(int, Path("/sys/fs/cgroup/cpu.max").read_text().split())
        limits.append(math.ceil(quota / period))
    with suppress(KeyError, ValueError):
        limits.append(int(os.environ["OMP_NUM_THREADS"]))
    return max(1, min(limits))


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_pool.cache_clear)

"""The GPU's memory and precision."""

from __future__ import annotations

import gc
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache

import numpy as np
import torch
from torch import Tensor

from graphmill.kernels import gpu
from graphmill.kernels.cpu.jit import Array
from graphmill.support.memory import format_size

PIECE_BYTES = 64 << 20
_PORTABLE_AND_MAPPED = 3
_this_thread = threading.local()


def free_bytes(device: torch.device) -> int:
    """What PyTorch keeps for reuse counts as free."""
    idle = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return int(torch.cuda.mem_get_info(device)[0] + idle)


def release_memory() -> None:
    """After running out. CUDA graphs, cuBLAS and Triton cannot use what PyTorch keeps for reuse."""
    gc.collect()
    with suppress(RuntimeError):  # After some errors CUDA refuses every call, and the run goes on without it.
        torch.cuda.empty_cache()


def upload(array: Array, device: torch.device) -> Tensor:
    """A read-only array, such as a store's, is copied on its way, so it goes in pieces."""
    if array.flags.writeable or array.nbytes <= PIECE_BYTES:
        return torch.from_numpy(np.require(array, requirements=["C", "W"])).to(device)
    out = upload(array[:0], device).new_empty(array.shape)
    rows = max(1, PIECE_BYTES * len(array) // array.nbytes)
    for start in range(0, len(array), rows):
        out[start : start + rows].copy_(torch.from_numpy(array[start : start + rows].copy()))
    return out


def send(shape: tuple[int, ...], fill: Callable[[Array], object], device: torch.device) -> Tensor:
    """Floats that `fill` writes into pinned memory. They travel on a stream of their own, beside the computing."""
    with torch.cuda.device(device):  # A worker's thread begins on GPU 0, and would take memory there.
        staged, stream = torch.empty(shape, dtype=torch.float32, pin_memory=True), _copying_stream(device)
        fill(staged.numpy())
        with torch.cuda.stream(stream):
            arrived = staged.to(device, non_blocking=True)
        stream.synchronize()
        arrived.record_stream(torch.cuda.current_stream(device))
    return arrived


@cache
def _copying_stream(device: torch.device) -> torch.cuda.Stream:
    """One for all threads, since PyTorch keeps freed memory apart for each stream. It also deals a priority's 32
    streams out in turn, so at the usual priority this one could be that on which a graph is being recorded."""
    return torch.cuda.Stream(device, priority=-1)


def pin(array: Array) -> Tensor:
    """Let kernels read and write an array where it is, for as long as the tensor or a view of it lives.

    PyTorch's own pinned memory is rounded up to a power of two, which a graph's features cannot afford.
    """
    view, address = array.view(), array.ctypes.data
    if array.nbytes:
        if int(torch.cuda.cudart().cudaHostRegister(address, array.nbytes, _PORTABLE_AND_MAPPED)):
            with suppress(RuntimeError):  # CUDA keeps the error, and the next kernel is blamed for it. Let it be this.
                torch.ones(1, device=gpu.KIND)
            raise gpu.CannotPin(f"{format_size(array.nbytes)} of memory cannot be pinned for the GPU.")
        weakref.finalize(view, _unpin, address, array).atexit = False
    return torch.from_numpy(view)


def pinned(shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    """In pages of its own, since a page cannot be pinned twice."""
    size, page = int(np.prod(shape)) * dtype.itemsize, 1 << 16
    raw = np.empty(size + 3 * page, np.uint8)
    skip = -raw.ctypes.data % page
    return pin(raw[skip : skip + size + page - size % page])[:size].view(dtype).view(shape)


def _unpin(address: int, _kept_until_now: Array) -> None:
    torch.cuda.synchronize()
    torch.cuda.cudart().cudaHostUnregister(address)


@contextmanager
def precision(name: str) -> Iterator[None]:
    """Of the matrix products: "fp32", "tf32" or "bf16"."""
    products = torch.backends.cuda.matmul
    # From PyTorch 2.9 on, even reading the older switch fails once the user's program has set the newer one.
    newer = hasattr(products, "fp32_precision")
    switch, off, on = ("fp32_precision", "ieee", "tf32") if newer else ("allow_tf32", False, True)
    before, narrow = getattr(products, switch), getattr(_this_thread, "narrow", None)
    setattr(products, switch, off if name == "fp32" else on)
    _this_thread.narrow = torch.bfloat16 if name == "bf16" else None
    try:
        yield
    finally:
        setattr(products, switch, before)
        _this_thread.narrow = narrow


def product_type(otherwise: torch.dtype) -> torch.dtype:
    """What `precision`, or else PyTorch's autocast, asks for."""
    if narrow := getattr(_this_thread, "narrow", None):
        return narrow  # type: ignore[no-any-return]
    return torch.get_autocast_dtype("cuda") if torch.is_autocast_enabled("cuda") else otherwise

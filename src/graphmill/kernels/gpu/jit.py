"""How kernels are declared and launched."""

import inspect
import os
import threading
from collections.abc import Callable
from typing import Any

import torch
import triton
import triton.language as tl

__all__ = ["inline", "kernel", "lanes", "launch", "pieces", "rows_a_program", "tl"]

inline = triton.jit
_LEAST_ROWS = 64 if os.environ.get("TRITON_INTERPRET") == "1" else 1
_launching = threading.Lock()  # A kernel's first launch compiles it, and Triton lets two threads collide in that.


def kernel(function: Callable[..., None]) -> Any:
    """Arguments named `count` or `number` vary, and must not each time choose another compiled kernel."""
    varying = [name for name in inspect.signature(function).parameters if name.endswith(("count", "number"))]
    return triton.jit(function, do_not_specialize=varying)


def launch(compiled: Any, grid: tuple[int, ...], device: torch.device, *arguments: Any, **constants: Any) -> None:
    if all(grid):
        with _launching, torch.cuda.device(device):
            run(compiled, grid, arguments, constants)


def run(compiled: Any, grid: tuple[int, ...], arguments: tuple[Any, ...], constants: dict[str, Any]) -> None:
    compiled[grid](*arguments, **constants)


def rows_a_program(rows: int) -> int:
    """The interpreter spends its time on programs, not on their size."""
    return max(rows, _LEAST_ROWS)


def pieces(count: int, size: int) -> int:
    return -(-count // size)


def lanes(count: int, most: int = 1 << 30) -> int:
    """The power of two that covers `count`, as the side of a tile must be one."""
    return min(most, 1 << max(0, count - 1).bit_length())

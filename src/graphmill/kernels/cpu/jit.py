"""The decorators of kernels. `kernels.compiler` has how they are compiled and cached."""

from collections.abc import Callable
from typing import Any, TypeVar, cast

from numpy.typing import NDArray

from graphmill.kernels.compiler.dispatcher import Kernel

Function = TypeVar("Function", bound=Callable[..., Any])
Array = NDArray[Any]


def kernel(function: Function) -> Function:
    """Compile on first call, without the GIL, and keep the machine code on disk.

    One that allocates no array, and calls nothing that returns one, compiles faster and counts no references.
    """
    return cast(Function, Kernel(function))


def inline(function: Function) -> Function:
    """A helper that is compiled into the kernels that call it. LLVM folds its constant arguments."""
    return cast(Function, Kernel(function, inline=True))


def frozen(array: Array) -> Array:
    """A read-only view. Numba compiles read-only and writable arguments apart, so inputs all pass as read-only."""
    view = array.view()
    view.flags.writeable = False
    return view

"""The flags that say where a command runs."""

from collections.abc import Callable

from graphmill.runtime.modes import MODES, NARROW, PRECISIONS, USUAL_GPU_PRECISION


def add_mode_flag(add: Callable[..., object]) -> None:
    add("--mode", choices=MODES, help="where the data lies, then where the model runs (default: the fastest that fits)")


def add_precision_flag(add: Callable[..., object]) -> None:
    usual = f"{NARROW} on a CPU with AVX2, {USUAL_GPU_PRECISION} on a GPU"
    add("--precision", choices=PRECISIONS, help=f"of the matrix products (default: {usual})")

"""The flags that say where a command runs."""

from collections.abc import Callable

from graphmill.runtime.modes import MODES, PRECISIONS, USUAL_PRECISION


def add_mode_flag(add: Callable[..., object]) -> None:
    add("--mode", choices=MODES, help="where the data lies, then where the model runs (default: the fastest that fits)")


def add_precision_flag(add: Callable[..., object]) -> None:
    add("--precision", choices=PRECISIONS, help=f"of a GPU's matrix products (default {USUAL_PRECISION})")

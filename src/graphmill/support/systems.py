"""Where macOS and Windows differ from Linux in more than a function's name."""

import sys

from graphmill.support.errors import InputError


def is_windows() -> bool:
    """There a file that is open or mapped, and the folder that holds it, can be neither renamed nor deleted."""
    return sys.platform == "win32"


def refuse_on_windows(what: str) -> None:
    if is_windows():
        raise InputError(f"{what} needs Linux or macOS. On Windows, use WSL.")


def openmp_runtimes_clash() -> bool:
    """Wheels bring their own OpenMP. Linux's bear with each other, but elsewhere a second one beside PyTorch's can
    abort the process, as soon as it starts or starts a thread."""
    return sys.platform != "linux"

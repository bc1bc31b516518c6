"""How kernels are compiled, and where they are cached."""

import hashlib
import os
import tempfile
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any, TypeVar, cast

import numba
from numpy.typing import NDArray

Function = TypeVar("Function", bound=Callable[..., Any])
Array = NDArray[Any]

_OPTIONS = {"nogil": True, "error_model": "numpy"}


def kernel(function: Function) -> Function:
    """Compile on first call, without the GIL, and keep the machine code on disk."""
    folder = _cache_folder(Path(function.__code__.co_filename).parent)
    if folder is None:
        return cast(Function, numba.njit(**_OPTIONS)(function))
    # Numba reads this setting while it decorates; other users of Numba keep theirs.
    theirs, numba.config.CACHE_DIR = numba.config.CACHE_DIR, str(folder)
    try:
        return cast(Function, numba.njit(cache=True, **_OPTIONS)(function))
    finally:
        numba.config.CACHE_DIR = theirs


def inline(function: Function) -> Function:
    """A helper that is compiled into the kernels that call it.

    In a hot loop, pass it no arrays: Numba may count references to them, and an atomic count stalls the processor.
    """
    return cast(Function, numba.njit(forceinline=True, **_OPTIONS)(function))


def frozen(array: Array) -> Array:
    """A read-only view. Numba compiles read-only and writable arguments apart, so inputs all pass as read-only."""
    view = array.view()
    view.flags.writeable = False
    return view


@cache
def _cache_folder(package: Path) -> Path | None:
    """A folder of the user's own, never the package's, which may be read-only.

    It is named after every source in `package` and here, because Numba does not notice a change in a helper from
    another file.
    """
    paths = {*Path(__file__).parent.glob("*.py"), *package.glob("*.py")}
    sources = b"".join(path.read_bytes() for path in sorted(paths))
    name = hashlib.sha256(sources).hexdigest()[:16]
    user_cache = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")  # noqa: PTH111
    user = os.getuid() if hasattr(os, "getuid") else 0
    roots = [Path(user_cache, "graphmill", "kernels"), Path(tempfile.gettempdir(), f"graphmill-kernels-{user}")]
    if numba.config.CACHE_DIR:
        roots.insert(0, Path(numba.config.CACHE_DIR, "graphmill"))
    for root in roots:
        try:
            root.mkdir(mode=0o700, parents=True, exist_ok=True)
            if root.lstat().st_uid != user:  # Code from someone else's folder must not be run.
                continue
            (root / name).mkdir(exist_ok=True)
            tempfile.TemporaryFile(dir=root / name).close()
        except OSError:
            continue
        return root / name
    return None

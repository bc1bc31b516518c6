"""How kernels are compiled, and where they are cached."""

import hashlib
import os
import tempfile
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any, TypeVar, cast

import numba
from numba.core.caching import FunctionCache, IndexDataCacheFile
from numpy.typing import NDArray

Function = TypeVar("Function", bound=Callable[..., Any])
Array = NDArray[Any]

_OPTIONS = {"nogil": True, "error_model": "numpy"}


def kernel(function: Function) -> Function:
    """Compile on first call, without the GIL, and keep the machine code on disk."""
    folder = _cache_folder(Path(function.__code__.co_filename).parent)
    compiled = numba.njit(**_OPTIONS)(function)
    if folder is not None:
        # Numba reads this setting when a cache is made; other users of Numba keep theirs.
        theirs, numba.config.CACHE_DIR = numba.config.CACHE_DIR, str(folder)
        try:
            compiled._cache = _Cache(function)
        finally:
            numba.config.CACHE_DIR = theirs
    return cast(Function, compiled)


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


class _Cache(FunctionCache):  # type: ignore[misc]
    """A full disk or a damaged file costs a compilation, where Numba's own cache would end the program."""

    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__(function)
        self._cache_file = _NamedByKey(self._cache_path, self._impl.filename_base, None)

    def save_overload(self, signature: Any, result: Any) -> None:
        with suppress(OSError):
            super().save_overload(signature, result)


class _NamedByKey(IndexDataCacheFile):  # type: ignore[misc]
    """Numba numbers a kernel's files in an index, without a lock. Two processes that compile at once, for other types
    or processors, can then leave one's code under the other's entry. So here the key itself names the file."""

    def save(self, key: Any, code: Any) -> None:
        self._save_data(self._name(key), (key, code))

    def load(self, key: Any) -> Any:
        with suppress(Exception):
            saved_key, code = self._load_data(self._name(key))
            return code if saved_key == key else None
        return None

    def _name(self, key: Any) -> str:
        digest = hashlib.sha256(repr((key, numba.__version__)).encode()).hexdigest()
        return str(self._data_name(int(digest[:15], 16)))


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

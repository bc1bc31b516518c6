"""Machine code on disk: where it is kept, whose may be run, and who compiles what is missing.

Nothing here imports Numba, so a command can look into the cache before anything heavy is loaded.
"""

import hashlib
import os
import stat
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cache
from importlib.util import find_spec
from pathlib import Path

KERNELS = Path(__file__).parents[1] / "cpu"

_PATIENCE_SECONDS = 30  # A process that has been stopped keeps its claim for ever.
_CODE_SETTINGS = ["CPU_NAME", "CPU_FEATURES", "ENABLE_AVX", "OPT", "LOOP_VECTORIZE", "SLP_VECTORIZE", "BOUNDSCHECK"]


class Entry:
    """One kernel's code for one signature. Its name holds all that the code depends on, and no path."""

    def __init__(self, package: Path, kernel: str, signature: str) -> None:
        self.kernel, self.signature = kernel, signature
        self._folder = _sources_digest(package)
        self._name = f"{kernel.rpartition('.')[2]}-{_digest(repr((kernel, signature, _platform())).encode())}.nbc"

    def read(self) -> Iterator[bytes]:
        """From each place that has it, since one may be damaged."""
        writable = _writable(self._folder)
        for root in places():
            path = root / self._folder / self._name
            with suppress(OSError):
                if _is_trusted(root) and _is_trusted(path.parent):
                    with path.open("rb") as file:
                        if _is_trusted(path, os.fstat(file.fileno())):
                            yield file.read()
            if path.parent == writable:
                return

    def exists(self) -> bool:
        return next(self.read(), None) is not None

    def write(self, code: bytes) -> None:
        """A full disk costs a compilation next time, and nothing else."""
        if (folder := _writable(self._folder)) is None:
            return
        partial = folder / f"{self._name}.{os.urandom(8).hex()}.partial"
        with suppress(OSError):
            try:
                partial.touch(0o644, exist_ok=False)
                partial.write_bytes(code)
                partial.replace(folder / self._name)
            finally:
                partial.unlink(missing_ok=True)

    @contextmanager
    def claim(self, wait: bool = True) -> Iterator[bool]:
        """Keep other processes from compiling this too. Yields False if one of them still is."""
        from filelock import FileLock, Timeout

        with ExitStack() as held:
            free = True
            try:
                if folder := _writable(self._folder):
                    lock = FileLock(folder / f"{self._name}.lock", mode=0o600)
                    held.enter_context(lock.acquire(_PATIENCE_SECONDS * wait, poll_interval=0.01))
            except Timeout:
                free = False
            except (OSError, NotImplementedError):  # Some network file systems have no locks.
                pass
            yield free


def location() -> Path | None:
    """Where new code is kept, if anywhere."""
    folder = _writable(_sources_digest(KERNELS))
    return folder and folder.parent


def is_named() -> bool:
    return bool(os.environ.get("NUMBA_CACHE_DIR"))


def places() -> list[Path]:
    """New code goes to the first that can be written. Those before it are only read, as an image's is."""
    user_cache = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")  # noqa: PTH111
    roots = [Path(user_cache, "graphmill", "kernels"), Path(tempfile.gettempdir(), f"graphmill-kernels-{_user()}")]
    return [Path(os.environ["NUMBA_CACHE_DIR"], "graphmill"), *roots] if is_named() else roots


def _writable(name: str) -> Path | None:
    for root in places():
        with suppress(OSError):
            root.mkdir(0o755, parents=True, exist_ok=True)
            if _is_trusted(root):
                (root / name).mkdir(0o755, exist_ok=True)
                if _is_trusted(root / name) and os.access(root / name, os.W_OK):
                    return root / name
    return None


def _is_trusted(path: Path, opened: os.stat_result | None = None) -> bool:
    """Whether only those can change it who could change the program anyway: the user, root, or who installed it."""
    if sys.platform == "win32":
        return True
    owners, target = (_user(), 0, _installer()), opened or path.stat()
    is_private = not target.st_mode & (stat.S_IWGRP | stat.S_IWOTH)
    return is_private and target.st_uid in owners and path.lstat().st_uid in owners


def _user() -> int:
    return 0 if sys.platform == "win32" else os.geteuid()


@cache
def _installer() -> int:
    return Path(__file__).stat().st_uid


@cache
def _sources_digest(package: Path) -> str:
    """Of a kernel's package, the common helpers and the compiler: Numba notices no change in another file."""
    sources = [path for folder in dict.fromkeys([KERNELS, package]) for path in sorted(folder.glob("*.py"))]
    compiler = [Path(__file__).with_name(name) for name in ("pipeline.py", "dispatcher.py")]
    return _digest(b"".join(path.read_bytes() for path in compiler + sources))


@cache
def _platform() -> tuple[object, ...]:
    import llvmlite.binding as llvm

    try:
        features = llvm.get_host_cpu_features().flatten()
    except RuntimeError:  # LLVM does not know every processor's.
        features = ""
    numba = find_spec("numba")
    version = Path(numba.origin).with_name("_version.py").read_bytes() if numba and numba.origin else b""
    settings = [os.environ.get(f"NUMBA_{name}") for name in _CODE_SETTINGS]
    machine = llvm.get_process_triple(), llvm.get_host_cpu_name(), features
    return machine, sys.implementation.cache_tag, llvm.llvm_version_info, _digest(version), settings


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:16]

"""Writing files so that a kill or a full disk leaves the old one or the new one, never a part."""

import math
import os
import re
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from graphmill.support.errors import InputError, WriteFailed


def sync(path: Path) -> None:
    """Flush a file, or a folder's entries, to the disk."""
    if os.name == "nt" and path.is_dir():
        return
    descriptor = os.open(path, os.O_RDWR if os.name == "nt" else os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a temporary path beside `path`, which takes its place if the block succeeds."""
    partial = path.with_name(f".{path.name}.partial")  # One name, so that the next write reuses what a kill left.
    try:
        with _claimed(partial, path):
            try:
                yield partial
                sync(partial)
                partial.replace(path)
            except BaseException:
                partial.unlink(missing_ok=True)
                raise
        sync(path.parent)
    except OSError as error:
        raise write_failed(path, error) from error


@contextmanager
def _claimed(partial: Path, path: Path) -> Iterator[None]:
    if sys.platform == "win32":
        yield
        return
    import fcntl

    with partial.open("ab") as claim:
        try:
            fcntl.flock(claim, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise InputError(f"{path}: another graphmill process is writing it. Choose another name.") from None
        except OSError:  # Some network file systems have no locks.
            pass
        yield


def write_atomically(path: Path, content: bytes) -> None:
    with replacing(path) as partial:
        partial.write_bytes(content)


def allow_open_files(wanted: int) -> float:
    """Many systems allow a process only 1,024 until it asks for more. Returns how many it may have now.

    `wanted` come on top of those that are open.
    """
    if sys.platform == "win32":
        return math.inf
    import resource

    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    soft, hard = (math.inf if limit == resource.RLIM_INFINITY else limit for limit in limits)
    try:
        wanted += sum(1 for _ in Path("/dev/fd").iterdir())
    except OSError:  # None is left to count them with.
        wanted += limits[0]
    if soft < (wanted := int(min(hard, wanted))):
        with suppress(OSError, ValueError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, limits[1]))
            return wanted
    return soft


def write_failed(path: Path, error: OSError) -> WriteFailed:
    cause = os.strerror(error.errno) if error.errno else str(error)
    return WriteFailed(f"{path}: cannot be written: {cause}. Make room, or choose a place that you can write to.")


def check_not_an_input(path: Path, inputs: Iterable[Path | None]) -> None:
    """By the file itself, whatever links lead to it."""
    for source in filter(None, inputs):
        with suppress(OSError):
            if path.samefile(source):
                raise InputError(f"{path}: is an input of this command, so it is not replaced. Choose another name.")


def starts_with(path: Path, pattern: bytes) -> bool:
    """Whether this is a file whose first bytes match `pattern`: how graphmill tells what it wrote."""
    with suppress(OSError):
        if path.is_file():
            with path.open("rb") as file:
                return bool(re.match(pattern, file.read(1024), re.DOTALL))
    return False


def not_ours(path: Path) -> InputError:
    return InputError(f"{path}: is in the way, and graphmill did not write it. Move it, or choose another place.")


def is_plain_name(name: str) -> bool:
    """Whether a name from a manifest stays inside the manifest's folder."""
    return bool(re.fullmatch(r"\w[\w.-]*", name, re.ASCII))

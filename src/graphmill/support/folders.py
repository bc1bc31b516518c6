"""Folders that a process holds: as their one writer, or as its own scratch."""

import os
import shutil
import tempfile
import time
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path

from filelock import BaseFileLock, FileLock, Timeout

from graphmill.support.errors import InputError
from graphmill.support.files import write_failed

LOCK = ".lock"

_SCRATCH = "graphmill-scratch-"
_UNLOCKED_SECONDS = 60  # A new one has yet to be locked.


class FolderLocked(InputError):
    """Another process holds the folder."""


@contextmanager
def exclusive(folder: Path, shown_as: Path | None = None) -> Iterator[None]:
    """Create `folder` and hold it against other writers. The system lets go when a holder is killed."""
    lock = FileLock(folder / LOCK, timeout=0)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock.acquire()
    except Timeout:
        message = "another graphmill process is writing here. Wait for it to end, or choose another folder."
        raise FolderLocked(f"{shown_as or folder}: {message}") from None
    except OSError as error:
        raise write_failed(shown_as or folder, error) from error
    try:
        yield
    finally:
        lock.release()


class ScratchFolder:
    """It lasts as long as this object, or its context. What a kill leaves, a later process removes."""

    def __init__(self) -> None:
        _remove_abandoned(tempfile.gettempdir())
        self.path = Path(tempfile.mkdtemp(prefix=_SCRATCH))
        (lock := FileLock(self.path / LOCK, thread_local=False)).acquire()
        self._remove = weakref.finalize(self, _remove, self.path, lock, os.getpid())

    def __enter__(self) -> Path:
        return self.path

    def __exit__(self, *_: object) -> None:
        self._remove()


def _remove(folder: Path, lock: BaseFileLock, owner: int) -> None:
    if os.getpid() == owner:  # and not a fork of it
        lock.release()
        shutil.rmtree(folder, ignore_errors=True)


@cache
def _remove_abandoned(temporary: str) -> None:
    for folder in Path(temporary).glob(f"{_SCRATCH}*"):
        with suppress(OSError):  # It is held, or another user's.
            if not folder.is_symlink() and time.time() - folder.stat().st_mtime > _UNLOCKED_SECONDS:
                (lock := FileLock(folder / LOCK, timeout=0)).acquire()
                _remove(folder, lock, os.getpid())

"""One writer at a time for a folder."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from graphmill.support.errors import InputError
from graphmill.support.files import write_failed

LOCK = ".lock"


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

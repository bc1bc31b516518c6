"""Removes a folder of shared memory once its owner has ended, however it ended: `janitor.py DESCRIPTOR FOLDER`.

An owner holds a lock on its folder, and the system lets go of that when the owner dies. This program waits for the
lock. It imports only the standard library, so that it starts at once and stays small.
"""

import os
import shutil
import signal
import sys
from contextlib import suppress
from pathlib import Path


def still_at(descriptor: int, folder: Path) -> bool:
    """False once the open folder has been removed, even if another has taken its name."""
    try:
        return os.path.samestat(os.fstat(descriptor), folder.lstat())
    except FileNotFoundError:
        return False


def discard(descriptor: int, folder: Path) -> None:
    """Remove the folder, whose lock the caller holds. What processes have mapped of it lives as long as they do."""
    # Renamed first: the name is free at once, and nobody attaches to half a graph. The new name follows from the
    # folder, so that the janitor can finish what a killed owner began.
    ended = folder.with_name(f"graphmill-{os.getuid()}-+ended-{os.fstat(descriptor).st_ino}")
    with suppress(OSError):
        if still_at(descriptor, folder):
            folder.rename(ended)
        if still_at(descriptor, ended):
            shutil.rmtree(ended, ignore_errors=True)


def _watch(descriptor: int, folder: Path) -> None:
    import fcntl

    for number in signal.SIGHUP, signal.SIGINT, signal.SIGTERM:  # A whole job is often signalled at once.
        signal.signal(number, signal.SIG_IGN)
    if not os.fork():  # No child of the owner, so that it is spared when that is killed with its children.
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        discard(descriptor, folder)


if __name__ == "__main__":
    _watch(int(sys.argv[1]), Path(sys.argv[2]))

"""Writable arrays that several processes map: .npy files in a folder of shared memory."""

import math
import os
import sys
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from graphmill.store.sharing.folders import NO_ROOM, check_room, out_of_room

if sys.platform != "win32":
    import fcntl


def create_array(path: Path, shape: tuple[int, ...], dtype: np.dtype[Any], what: str) -> None:
    """Of zeros, unless it exists. It appears whole or not at all."""
    with path.with_name("arrays.lock").open("ab") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not path.exists():
            _allocate(path, shape, dtype, what)


def open_array(path: Path) -> NDArray[Any]:
    return np.asarray(np.load(path, "r+"))


def _allocate(path: Path, shape: tuple[int, ...], dtype: np.dtype[Any], what: str) -> None:
    size, partial = dtype.itemsize * math.prod(shape), path.with_name("array.partial")
    partial.unlink(missing_ok=True)  # what a killed worker left
    check_room(size, what)
    try:
        with partial.open("wb") as file:
            np.lib.format.write_array_header_1_0(file, {"descr": dtype.str, "fortran_order": False, "shape": shape})
            file.truncate(end := file.tell() + size)
            if hasattr(os, "posix_fallocate"):  # Or a page that there is no room for is a bus error when first used.
                os.posix_fallocate(file.fileno(), 0, end)
        partial.rename(path)
    except OSError as error:
        partial.unlink(missing_ok=True)
        if error.errno in NO_ROOM:
            raise out_of_room(size, what) from error
        raise

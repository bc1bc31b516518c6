"""One array of a store: a .npy file that is written once, front to back, and from then on only mapped."""

import math
import mmap
import os
import struct
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import xxhash
from numpy.typing import DTypeLike, NDArray

from graphmill.store.manifest import REIMPORT, ArrayEntry
from graphmill.support.errors import InputError
from graphmill.support.memory import machine_memory

HEADER_BYTES = 128  # Fixed, so that the header can be written last; and rows start on a cache line.
_PIECE_BYTES = 8 << 20
_WINDOW_BYTES = 1 << 23
_HUGE_PAGES_FROM = 64 << 20


class ArrayWriter:
    """Appends rows with `write`, never through a map: a full disk is then an error and not a bus fault."""

    def __init__(self, path: Path, dtype: DTypeLike, row_shape: tuple[int, ...] = ()) -> None:
        self.path, self.dtype, self.row_shape = path, np.dtype(dtype).newbyteorder("="), row_shape
        if self.dtype.kind not in "biufM":
            raise TypeError(f"a store holds numbers, booleans and times, not {self.dtype}")
        self.rows = 0
        self._hash = xxhash.xxh3_128()
        self._file = path.open("wb")
        self._file.write(bytes(HEADER_BYTES))

    def append(self, rows: NDArray[Any]) -> None:
        if rows.shape[1:] != self.row_shape:
            raise ValueError(f"rows of shape {rows.shape[1:]} do not fit an array with rows of {self.row_shape}")
        step = max(1, _PIECE_BYTES // max(1, self.dtype.itemsize * math.prod(self.row_shape)))
        for start in range(0, len(rows), step):
            source = rows[start : start + step]
            piece = np.ascontiguousarray(source, self.dtype).reshape(-1).view(np.uint8).data
            self._hash.update(piece)
            self._file.write(piece)
            release_pages(source)
        self.rows += len(rows)

    def finish(self) -> ArrayEntry:
        entry = ArrayEntry(self.path.name, self.dtype.str, (self.rows, *self.row_shape), self._hash.hexdigest())
        self._file.seek(0)
        self._file.write(_header(entry))
        self.close()
        return entry

    def close(self) -> None:
        self._file.close()


def map_array(folder: Path, entry: ArrayEntry) -> NDArray[Any]:
    """Map the array read-only, after the checks that cost nothing: the file's size and header."""
    path = folder / entry.file
    expected = HEADER_BYTES + np.dtype(entry.dtype).itemsize * math.prod(entry.shape)
    try:
        with path.open("rb") as file:
            size = os.fstat(file.fileno()).st_size
            if size != expected:
                cause = "is truncated" if size < expected else "has grown"
                raise InputError(f"{path}: {cause}: it has {size:,} bytes and should have {expected:,}. {REIMPORT}")
            if file.read(HEADER_BYTES) != _header(entry):
                raise InputError(f"{path}: was altered: its header does not match the manifest. {REIMPORT}")
            pages = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    except OSError as error:
        raise InputError(f"{path}: cannot be read: {error.strerror}. {REIMPORT}") from error
    if hasattr(mmap, "MADV_HUGEPAGE") and _HUGE_PAGES_FROM <= size <= machine_memory() // 4:
        # Rows are read at random, and with small pages each read also misses the TLB. Not for a file that may not
        # stay cached: each fault would then read megabytes.
        with suppress(OSError):
            pages.madvise(mmap.MADV_HUGEPAGE)
    return np.ndarray(entry.shape, entry.dtype, pages, HEADER_BYTES)


def verify_array(folder: Path, entry: ArrayEntry) -> None:
    data = map_array(folder, entry).reshape(-1).view(np.uint8)
    checksum = xxhash.xxh3_128()
    for start in range(0, len(data), _PIECE_BYTES):
        checksum.update(data[start : start + _PIECE_BYTES].data)
        release_pages(data[start : start + _PIECE_BYTES])
    if checksum.hexdigest() != entry.checksum:
        raise InputError(f"{folder / entry.file}: was altered: it does not match its checksum. {REIMPORT}")


def release_pages(array: NDArray[Any]) -> None:
    """Take a contiguous part of a read-only map out of resident memory. It stays readable, from the page cache.

    Other arrays are left alone.
    """
    owner: Any = array
    while isinstance(owner, np.ndarray):
        owner = owner.base
    if not (isinstance(owner, mmap.mmap) and hasattr(mmap, "MADV_DONTNEED") and array.flags.forc and array.size):
        return
    whole = np.frombuffer(owner, np.uint8)
    if not whole.flags.writeable:
        start = array.ctypes.data - whole.ctypes.data
        slack = start % mmap.PAGESIZE
        owner.madvise(mmap.MADV_DONTNEED, start - slack, array.nbytes + slack)


def gather_mapped(table: NDArray[Any], rows: NDArray[Any]) -> NDArray[Any]:
    """`table[rows]`, a window of the table at a time. The system maps far more than a row for each that is touched."""
    if table.flags.writeable:
        return np.asarray(table[rows])
    out, order = np.empty((len(rows), *table.shape[1:]), table.dtype), np.argsort(rows)
    window = max(1, _WINDOW_BYTES // max(1, table[:1].nbytes))
    starts = np.arange(0, len(table), window)
    for start, places in zip(starts.tolist(), np.split(order, rows[order].searchsorted(starts[1:])), strict=False):
        if len(places):
            out[places] = table[rows[places]]
            release_pages(table[max(0, start - window) : start + 2 * window])
    return out


def _header(entry: ArrayEntry) -> bytes:
    text = repr({"descr": entry.dtype, "fortran_order": False, "shape": entry.shape}).encode()
    room = HEADER_BYTES - 10
    if len(text) >= room:
        raise ValueError(f"an array of shape {entry.shape} has too many dimensions for a store")
    return b"\x93NUMPY\x01\x00" + struct.pack("<H", room) + text.ljust(room - 1) + b"\n"

"""Many reads of one file in one call. Scattered rows come over twice as fast as from threads that call `pread`:
benchmarks/queued_reads.py measures it."""

import ctypes
import io
import os
import platform
import sys
import threading
import weakref
from typing import Any

import numpy as np
from numpy.typing import NDArray

_DEPTH = 256
# Linux's io_setup, io_destroy, io_submit and io_getevents, for which the C library has no functions.
_CALLS = {"x86_64": (206, 207, 209, 208), "aarch64": (0, 1, 2, 4)}.get(platform.machine() * (sys.platform == "linux"))
_REQUEST = np.dtype(  # struct iocb; the operation 0 is a read
    {
        "names": ["number", "file", "address", "size", "offset"],
        "formats": ["u8", "u4", "u8", "u8", "i8"],
        "offsets": [0, 20, 24, 32, 40],
        "itemsize": 64,
    }
)
_EVENT = np.dtype([("number", "u8"), ("request", "u8"), ("result", "i8"), ("", "i8")])
_seeking = threading.Lock()


def read_at(file: int, buffer: NDArray[np.uint8], offset: int) -> int:
    """From any thread. Returns the number of bytes."""
    if hasattr(os, "preadv"):
        return os.preadv(file, [buffer.data], offset)
    with _seeking, io.FileIO(file, closefd=False) as stream:  # Windows reads only at a file's position.
        stream.seek(offset)
        return stream.readinto(buffer.data) or 0


class ReadQueue:
    """For one thread at a time. Where the system has no queue to give, the reads are made one by one."""

    def __init__(self) -> None:
        self._context, self._owner = 0, 0

    def read(
        self, file: int, buffer: NDArray[np.uint8], places: NDArray[Any], offsets: NDArray[Any], sizes: NDArray[Any]
    ) -> NDArray[np.int64]:
        """Read `sizes[i]` bytes from `offsets[i]` to `buffer[places[i]:]`. Returns how many each read gave."""
        if self._owner != os.getpid():  # A queue does not survive a fork.
            self._context, self._owner = self._open(), os.getpid()
        got = np.full(len(sizes), -1, np.int64)
        if self._context:
            requests = np.zeros(len(sizes), _REQUEST)
            requests["number"], requests["file"] = np.arange(len(sizes)), file
            requests["address"], requests["size"], requests["offset"] = buffer.ctypes.data + places, sizes, offsets
            self._run(requests, got)
        for at in np.flatnonzero(got < 0).tolist():  # A read that failed above fails here with its cause.
            got[at] = read_at(file, buffer[places[at] : places[at] + sizes[at]], int(offsets[at]))
        return got

    def _open(self) -> int:
        context = np.zeros(1, np.uint64)
        if _CALLS is None or _system(_CALLS[0], _DEPTH, context.ctypes.data) < 0:
            return 0
        weakref.finalize(self, _system, _CALLS[1], int(context[0])).atexit = False
        return int(context[0])

    def _run(self, requests: NDArray[Any], got: NDArray[np.int64]) -> None:
        assert _CALLS
        pointers = requests.ctypes.data + _REQUEST.itemsize * np.arange(len(requests), dtype=np.uint64)
        events, sent, done, total = np.empty(_DEPTH, _EVENT), 0, 0, len(requests)
        while done < total:
            if more := min(total - sent, _DEPTH - (sent - done)):
                taken = _system(_CALLS[2], self._context, more, pointers[sent:].ctypes.data)
                sent, total = sent + max(0, taken), total if taken > 0 else sent
            least = sent - done if sent == total else min(sent - done, _DEPTH // 2)
            arrived = events[: max(0, _system(_CALLS[3], self._context, least, _DEPTH, events.ctypes.data, 0))]
            got[arrived["number"]] = arrived["result"]
            done += len(arrived)


def _system(*arguments: int) -> int:
    return int(_LIBC.syscall(*map(ctypes.c_long, arguments)))


_LIBC: Any = ctypes.CDLL(None) if _CALLS else None

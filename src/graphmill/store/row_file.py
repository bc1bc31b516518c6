"""The rows of a store's array, read and not mapped, so that none of the file counts as the process's memory."""

from __future__ import annotations

import logging
import mmap
import os
import threading
import weakref
from collections import deque
from collections.abc import Generator, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing, suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from graphmill.store.arrays import HEADER_BYTES
from graphmill.store.manifest import REIMPORT
from graphmill.store.queued_reads import ReadQueue, read_at
from graphmill.support.errors import InputError
from graphmill.support.memory import anonymous_pages

SLOT_BYTES, SLOTS = 8 << 20, 4  # One slot is in use while the others are being filled.
_SLACK = 256  # Kernels may read a vector past the end of a row.
# Reading through a gap of this size costs as much as another request: on a solid-state disk, and in the page cache.
_DISK_GAP, _CACHE_GAP = 32 << 10, 4 << 10

log = logging.getLogger("graphmill")


class RowAddresses(NamedTuple):
    """The rows from position `first` among those that were asked for. They stay until the next arrival."""

    first: int
    addresses: NDArray[np.int64]


class _Plan(NamedTuple):
    first: int
    places: NDArray[np.int64]  # of each row in the slot
    offsets: NDArray[np.int64]  # of each read in the file
    sizes: NDArray[np.int64]


class RowFile:
    """With `direct`, reads pass the page cache by. The file stays readable if the store is replaced."""

    def __init__(self, path: Path, values: NDArray[Any], direct: bool) -> None:
        self.path, self._blank = path, np.empty((0, values.shape[1]), values.dtype)
        self.rows, self.row_bytes = len(values), values.shape[1] * values.itemsize
        self._file, self._block = _open(path, direct)
        weakref.finalize(self, os.close, self._file)
        self._gap, self._forgets = _DISK_GAP if direct else _CACHE_GAP, direct and self._block == 1
        self._slots: list[tuple[NDArray[np.uint8], ReadQueue]] = []
        self._sweeping = threading.RLock()
        self.keep(np.empty(0, np.int64))

    @property
    def size(self) -> int:
        return int(self.rows * self.row_bytes)

    def reads_through(self, count: int) -> bool:
        """Whether so many scattered rows lie so close together that a pass for them reads most of the file."""
        return count * self._gap > self.size

    def keep(self, rows: NDArray[np.int64]) -> None:
        """Hold these ascending rows in memory, in place of any before."""
        with self._sweeping:
            self.hot, self._hot_rows = np.empty(0, np.int64), self._blank
            self._hot_rows, self.hot = self.read_rows(rows), rows

    def read_range(self, start: int, count: int) -> NDArray[Any]:
        """Any thread may call it at any time."""
        begin, size = HEADER_BYTES + start * self.row_bytes, count * self.row_bytes
        skip = begin % self._block
        raw = np.empty(size + 3 * mmap.PAGESIZE, np.uint8)
        buffer, got = raw[-raw.ctypes.data % mmap.PAGESIZE :][: self._rounded(skip + size)], 0
        try:
            while got < skip + size:
                if not (more := read_at(self._file, buffer[got:], begin - skip + got)):
                    raise self._cut_short()
                got += more
        except OSError as error:
            raise self._cut_short() if self._is_short() else self._unreadable(error) from error
        self._forget(begin, begin + size)
        return buffer[skip : skip + size].view(self._blank.dtype).reshape(count, self._blank.shape[1])

    def read_rows(self, rows: NDArray[np.int64]) -> NDArray[Any]:
        """`rows` ascend."""
        out = anonymous_pages(len(rows) * self.row_bytes + _SLACK)[:-_SLACK].reshape(len(rows), self.row_bytes)
        with closing(self._filled(rows)) as slots:
            for first, places, slot in slots:
                out[first : first + len(places)] = sliding_window_view(slot, self.row_bytes)[places]
        return out.view(self._blank.dtype)

    def sweep(self, rows: NDArray[Any]) -> Generator[RowAddresses, None, None]:
        """Pass once through the file for these ascending rows. Those that are kept in memory are not read."""
        with self._sweeping:
            kept_at = self._hot_rows.ctypes.data
            places = self.hot.searchsorted(rows).clip(max=len(self.hot) - 1) if len(self.hot) else None
            cold = None if places is None else np.flatnonzero(self.hot[places] != rows)
            done = 0
            with closing(self._filled(rows if cold is None else rows[cold])) as slots:
                for first, in_slot, slot in slots:
                    if places is None or cold is None:
                        yield RowAddresses(first, slot.ctypes.data + in_slot)
                        continue
                    read = cold[first : first + len(in_slot)]
                    addresses = kept_at + places[done : read[-1] + 1] * self.row_bytes
                    addresses[read - done] = slot.ctypes.data + in_slot
                    yield RowAddresses(done, addresses)
                    done = int(read[-1]) + 1
            if places is not None:
                yield RowAddresses(done, kept_at + places[done:] * self.row_bytes)

    def _filled(self, rows: NDArray[Any]) -> Generator[tuple[int, NDArray[np.int64], NDArray[np.uint8]], None, None]:
        if not len(rows):
            return
        with self._sweeping, ThreadPoolExecutor(SLOTS - 1, "graphmill-reader") as readers:
            size = max(SLOT_BYTES, self.row_bytes + 2 * mmap.PAGESIZE) + _SLACK
            self._slots = self._slots or [(anonymous_pages(size), ReadQueue()) for _ in range(SLOTS)]
            pending: deque[Future[tuple[int, NDArray[np.int64], NDArray[np.uint8]]]] = deque()
            for number, plan in enumerate(self._plans(rows, size - _SLACK)):
                pending.append(readers.submit(self._fill, plan, *self._slots[number % SLOTS]))
                if len(pending) == SLOTS:
                    yield pending.popleft().result()
            while pending:
                yield pending.popleft().result()

    def _plans(self, rows: NDArray[Any], room: int) -> Iterator[_Plan]:
        """Rows that lie close together share a read, and a plan has as many as fill a slot."""
        first, window = 0, 1024
        while first < len(rows):
            begins = HEADER_BYTES + rows[first : first + window].astype(np.int64) * self.row_bytes
            starts, ends = begins - begins % self._block, self._rounded(begins + self.row_bytes)
            opens = np.append(True, starts[1:] - ends[:-1] > self._gap)
            filled = np.cumsum(ends - np.where(opens, starts, np.roll(ends, 1)))
            count = int(filled.searchsorted(room, "right"))
            if count == window < len(rows) - first:
                window *= 4
                continue
            firsts = np.flatnonzero(opens[:count])
            sizes = ends[np.append(firsts[1:], count) - 1] - starts[firsts]
            yield _Plan(first, (filled - ends + begins)[:count], starts[firsts], sizes)
            first, window = first + count, count + count // 2 + 16

    def _fill(
        self, plan: _Plan, slot: NDArray[np.uint8], queue: ReadQueue
    ) -> tuple[int, NDArray[np.int64], NDArray[np.uint8]]:
        try:
            got = queue.read(self._file, slot, np.cumsum(plan.sizes) - plan.sizes, plan.offsets, plan.sizes)
        except OSError as error:
            raise self._unreadable(error) from error
        if (got < np.minimum(plan.sizes, HEADER_BYTES + self.size - plan.offsets)).any():
            raise self._cut_short()
        self._forget(int(plan.offsets[0]), int(plan.offsets[-1] + plan.sizes[-1]))
        return plan.first, plan.places, slot

    def _rounded(self, size: Any) -> Any:
        return size + -size % self._block

    def _forget(self, start: int, stop: int) -> None:
        if self._forgets and hasattr(os, "posix_fadvise"):
            os.posix_fadvise(self._file, start, stop - start, os.POSIX_FADV_DONTNEED)

    def _is_short(self) -> bool:
        return os.fstat(self._file).st_size < HEADER_BYTES + self.size

    def _cut_short(self) -> InputError:
        return InputError(f"{self.path}: is truncated: it ends before its last row. {REIMPORT}")

    def _unreadable(self, error: OSError) -> InputError:
        return InputError(f"{self.path}: cannot be read: {error.strerror}. {REIMPORT}")


def _open(path: Path, direct: bool) -> tuple[int, int]:
    """The file, and the size that its reads must be a multiple of."""
    if direct and hasattr(os, "O_DIRECT"):
        with suppress(OSError):
            file = os.open(path, os.O_RDONLY | os.O_DIRECT)
            for block in 512, mmap.PAGESIZE:
                with suppress(OSError):
                    read_at(file, anonymous_pages(2 * block)[block:], block)
                    return file, block
            os.close(file)
    if direct:
        log.info(f"{path}: cannot be read past the page cache here, which is asked to drop each piece instead")
    try:
        return os.open(path, os.O_RDONLY | getattr(os, "O_BINARY", 0)), 1
    except OSError as error:
        raise InputError(f"{path}: cannot be read: {error.strerror}. {REIMPORT}") from error

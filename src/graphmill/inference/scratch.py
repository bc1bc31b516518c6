"""A layer's rows for every node, between two passes of layer-wise inference: in memory, or in a file.

A table may be of bfloat16. `read` gives float32, and `read_slab` the rows as they are stored.
"""

import mmap
import tempfile
import threading
from collections.abc import Callable, Iterable
from contextlib import closing
from pathlib import Path

import numpy as np
from numpy.typing import DTypeLike

from graphmill.kernels import buffers
from graphmill.kernels.cpu.bfloat16 import narrowed, round_into, widened
from graphmill.kernels.cpu.jit import Array
from graphmill.kernels.cpu.sparse import gather
from graphmill.support.files import write_failed


class ScratchArray:
    def __init__(self, array: Array, order: Array | None = None) -> None:
        """With an `order`, `write` and `read` count the rows in that. They lie by number all the same."""
        self.array, self.width, self.order = array, array.shape[1], order

    def write(self, start: int, rows: Array) -> None:
        if self.order is None:
            round_into(self.array[start : start + len(rows)], rows)
        else:
            self.array[self.order[start : start + len(rows)]] = (
                rows if self.array.dtype == rows.dtype else narrowed(rows)
            )

    def read(self, start: int, stop: int) -> Array:
        return widened(self.array[start:stop]) if self.order is None else gather(self.array, self.order[start:stop])

    def write_slab(self, slab: slice, start: int, rows: Array) -> None:
        self.array[start : start + len(rows), slab] = rows

    def read_slab(self, slab: slice, start: int, stop: int, allocate: object) -> Array:
        return self.array[start:stop, slab]

    def close(self) -> None:
        del self.array


class ScratchFile:
    """Stored in slabs of columns. Aggregation treats columns apart, so it needs only one slab in memory at a time.

    The file has no name, so the system removes it however the process ends. It is read and written, not mapped:
    nothing of it counts as resident, and a full disk is an error and not a bus fault.
    """

    def __init__(
        self, rows: int, width: int, slab_width: int, folder: Path | None, dtype: DTypeLike = np.float32
    ) -> None:
        self.dtype = np.dtype(dtype)
        self.rows, self.width, self.folder = rows, width, folder or Path(tempfile.gettempdir())
        self.slabs = [slice(first, min(first + slab_width, width)) for first in range(0, width, slab_width)]
        self._position = threading.Lock()
        try:
            self._file = tempfile.TemporaryFile(dir=self.folder)  # noqa: SIM115
        except OSError as error:
            raise write_failed(self.folder, error) from error

    def write(self, start: int, rows: Array) -> None:
        for slab in self.slabs:
            self.write_slab(slab, start, rows[:, slab])

    def read(self, start: int, stop: int) -> Array:
        out = buffers.empty((stop - start, self.width))
        for slab in self.slabs:
            out[:, slab] = widened(self.read_slab(slab, start, stop, buffers.empty))
        return out

    def write_slab(self, slab: slice, start: int, rows: Array) -> None:
        round_into(stored := buffers.empty(rows.shape, self.dtype), rows)
        try:
            with self._position:
                self._seek(slab, start)
                self._file.write(stored.reshape(-1).data)
                self._file.flush()
        except OSError as error:
            raise write_failed(self.folder, error) from error

    def read_slab(self, slab: slice, start: int, stop: int, allocate: Callable[..., Array]) -> Array:
        out = allocate((stop - start, slab.stop - slab.start), self.dtype)
        with self._position:
            self._seek(slab, start)
            self._file.readinto(out.reshape(-1).data)
        return out

    def mapped(self) -> Array:
        """A table of one slab, once it is written, read-only. It outlives `close`."""
        if not self.rows:
            return np.empty((0, self.width), np.float32)
        pages = mmap.mmap(self._file.fileno(), 0, access=mmap.ACCESS_READ)
        return np.ndarray((self.rows, self.width), np.float32, pages)

    def close(self) -> None:
        self._file.raw.close()  # Not the buffer, which would try again to write what a full disk refused.

    def _seek(self, slab: slice, row: int) -> None:
        assert slab in self.slabs, "any other columns would be read as scrambled rows"
        self._file.seek(self.dtype.itemsize * (slab.start * self.rows + row * (slab.stop - slab.start)))


ScratchTable = ScratchArray | ScratchFile


def collect(pieces: Iterable[Array], rows: int, width: int, on_disk: bool, folder: Path | None) -> Array:
    """The pieces, one below the other. If `on_disk`, as a read-only map: read it with `gather_mapped`."""
    table = ScratchFile(rows, width, width, folder) if on_disk else ScratchArray(np.empty((rows, width), np.float32))
    with closing(table):
        start = 0
        for piece in pieces:
            table.write(start, piece)
            start += len(piece)
        return table.mapped() if isinstance(table, ScratchFile) else table.array


def place_results(memory: int | None, size: int) -> tuple[bool, int | None]:
    """Whether results of `size` bytes go to disk under `memory`, and what they leave of it."""
    on_disk = memory is not None and size > memory // 2
    return on_disk, memory if memory is None or on_disk else memory - size

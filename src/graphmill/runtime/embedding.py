"""The embedding table: a row of weights and one Adagrad accumulator for each id."""

from __future__ import annotations

import mmap
import os
import tempfile
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np

from graphmill.kernels import buffers
from graphmill.kernels.cpu.embedding.rows import adagrad_rows, add_rows, fill_uniform, gather_rows
from graphmill.kernels.cpu.jit import Array
from graphmill.store.tensors import ArraySource, pieces, row_ranges
from graphmill.support.files import write_failed
from graphmill.support.threads import parallel_ranges

_GRAIN_FLOATS = 1 << 20


class EmbeddingTable:
    """Reading and updating cost only the rows that are named. Threads may do both at once, without a lock: when two
    meet in a row, part of one update is lost, which stochastic descent tolerates. Ids are not checked."""

    def __init__(self, rows: Array, accumulators: Array | None = None, lr: float = 0.0) -> None:
        self.rows, self.lr = rows, float(lr)
        self.accumulators = np.empty(0, np.float32) if accumulators is None else accumulators
        self.count, self.width = rows.shape

    @classmethod
    def create(cls, count: int, width: int, lr: float, folder: Path | None = None) -> EmbeddingTable:
        """With no values yet. With `folder`, the rows are a mapped file there, and may exceed the memory."""
        return cls(allocate_rows(count, width, folder), np.zeros(count, np.float32), lr)

    def randomize(self, key: np.uint64, scale: float) -> None:
        def fill(start: int, stop: int) -> None:
            fill_uniform(self.rows[start:stop], self.ids_at(start, stop), key, scale)

        parallel_ranges(fill, len(self.rows), max(1, _GRAIN_FLOATS // self.width))

    def ids_at(self, start: int, stop: int) -> Array:
        """The ids of a range of this process's rows, in ascending order."""
        return np.arange(start, stop)

    def places(self, ids: Array) -> tuple[Array, Array]:
        """Which of `ids` this process has, as positions among them, and where their rows are."""
        return np.arange(len(ids)), ids

    def gather(self, ids: Array, out: Array | None = None) -> Array:
        out = np.empty((len(ids), self.width), np.float32) if out is None else out
        if out.size <= _GRAIN_FLOATS:
            gather_rows(self.rows, ids, out)
        else:
            grain = max(1, _GRAIN_FLOATS // 8 // self.width)
            parallel_ranges(
                lambda start, stop: gather_rows(self.rows, ids[start:stop], out[start:stop]), len(ids), grain
            )
        return out

    def update(self, ids: Array, gradients: Array, lr_scale: float = 1.0) -> None:
        """One Adagrad step for each gradient, in order, at `lr_scale` times the learning rate."""
        adagrad_rows(self.rows, self.accumulators, ids, gradients, self.lr * lr_scale)

    def whole(self, local: Array) -> ArraySource:
        """`rows` or `accumulators`, for every id."""
        return local

    def load(self, local: Array, values: Array | None) -> None:
        """The reverse of `whole`. Of several ranks, only the first has `values`."""
        ranges = [] if values is None else zip(row_ranges(values), pieces(values), strict=True)
        self.fill(local, ((np.arange(rows.start, rows.stop), piece) for rows, piece in ranges))

    def fill(self, local: Array, parts: Iterable[tuple[Array, Array]]) -> None:
        """Set some of `rows` or `accumulators` from pairs of ids and values."""
        for ids, values in parts:
            local[ids] = values


def sum_by_id(ids: Sequence[Array], gradients: Sequence[Array]) -> tuple[Array, Array]:
    """Gradients that were taken at the same weights, added up in order. Apart, each would take a full step."""
    different, places = np.unique(np.concatenate(ids), return_inverse=True)
    sums = buffers.empty((len(different), gradients[0].shape[1]))
    sums.fill(0)
    for rows, own in zip(gradients, np.split(places, np.cumsum([*map(len, ids)])), strict=False):
        add_rows(rows, own, sums)
    return different, sums


def allocate_rows(count: int, width: int, folder: Path | None) -> Array:
    if folder is None or not count:
        return buffers.fresh((count, width))
    size = 4 * count * width
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryFile(dir=folder) as file:  # It has no name, so not even a kill leaves it behind.
            if hasattr(os, "posix_fallocate"):  # Or a full disk would be a bus error in the middle of a step.
                os.posix_fallocate(file.fileno(), 0, size)
            file.truncate(size)
            pages = mmap.mmap(file.fileno(), size)
    except OSError as error:
        raise write_failed(folder, error) from error
    if hasattr(mmap, "MADV_RANDOM"):
        pages.madvise(mmap.MADV_RANDOM)
    return np.ndarray((count, width), np.float32, pages)

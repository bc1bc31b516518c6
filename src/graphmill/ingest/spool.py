"""Edges on their way to being sorted: in memory while they fit, on disk from then on."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from graphmill.ingest.workspace import Array, Workspace


@dataclass
class EdgeBatch:
    src: Array  # node numbers, int32 or int64
    dst: Array
    columns: dict[str, Array] = field(default_factory=dict)

    def __len__(self) -> int:
        return len(self.src)

    @property
    def arrays(self) -> list[Array]:
        return [self.src, self.dst, *self.columns.values()]

    def take(self, rows: Array | slice) -> EdgeBatch:
        return EdgeBatch(self.src[rows], self.dst[rows], {name: column[rows] for name, column in self.columns.items()})


class Spilled(NamedTuple):
    """An array in a scratch file. It is read and not mapped, so that only the rows asked for are resident."""

    path: Path
    position: int
    dtype: np.dtype[Any]
    shape: tuple[int, ...]

    @classmethod
    def write(cls, path: Path, array: Array) -> Spilled:
        with path.open("ab") as file:
            position = file.tell()
            file.write(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
        return cls(path, position, array.dtype, array.shape)

    def read(self, start: int = 0, stop: int | None = None) -> Array:
        rows = (self.shape[0] if stop is None else min(stop, self.shape[0])) - start
        width = math.prod(self.shape[1:])
        position = self.position + start * width * self.dtype.itemsize
        return np.fromfile(self.path, self.dtype, rows * width, offset=position).reshape(rows, *self.shape[1:])


class EdgeSpool:
    """Holds batches until the last has been read, for only then are the nodes' final numbers known."""

    def __init__(self, workspace: Workspace) -> None:
        self.rows = 0
        self.dtypes: dict[str, np.dtype[Any]] = {}  # of each column, wide enough for every batch
        self._path = workspace.scratch_file() if workspace.writer else None
        self._room = workspace.spare() // 8  # The rest is for the ids, which are still growing, and for sorting.
        self._batches: list[EdgeBatch | list[Spilled]] = []

    def append(self, batch: EdgeBatch) -> None:
        for name, column in batch.columns.items():
            self.dtypes[name] = np.result_type(self.dtypes.get(name, column.dtype), column.dtype)
        self._room -= sum(array.nbytes for array in batch.arrays)
        self.rows += len(batch)
        if self._room >= 0 or self._path is None:
            self._batches.append(batch)
        else:
            self._batches.append([Spilled.write(self._path, array) for array in batch.arrays])

    def __iter__(self) -> Iterator[EdgeBatch]:
        return map(self._load, self._batches)

    def drain(self) -> Iterator[EdgeBatch]:
        """The batches for the last time, each freed as it goes."""
        self._batches.reverse()
        while self._batches:
            yield self._load(self._batches.pop())
        if self._path:
            self._path.unlink(missing_ok=True)

    def _load(self, held: EdgeBatch | list[Spilled]) -> EdgeBatch:
        src, dst, *columns = held.arrays if isinstance(held, EdgeBatch) else [array.read() for array in held]
        widened = zip(self.dtypes.items(), columns, strict=True)
        return EdgeBatch(src, dst, {name: column.astype(dtype, copy=False) for (name, dtype), column in widened})

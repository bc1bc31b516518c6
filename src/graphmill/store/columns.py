"""The kinds of value that nodes and edges carry. A plain numeric column is just an array."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from graphmill.store.packed import PackedMatrix

if TYPE_CHECKING:
    import pyarrow as pa


@dataclass(frozen=True, eq=False)
class Text:
    """Strings in Arrow's layout, so that they map from disk and reach Arrow without a copy."""

    offsets: NDArray[np.int64]  # [rows + 1]
    utf8: NDArray[np.uint8]

    @classmethod
    def of(cls, strings: Iterable[str]) -> Text:
        encoded = [string.encode() for string in strings]
        return cls(np.cumsum([0, *map(len, encoded)], dtype=np.int64), np.frombuffer(b"".join(encoded), np.uint8))

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def __getitem__(self, row: int) -> str:
        row = range(len(self))[row]
        return self.utf8[self.offsets[row] : self.offsets[row + 1]].tobytes().decode()

    def tolist(self) -> list[str]:
        return [self[row] for row in range(len(self))]


Names: TypeAlias = Text | NDArray[Any]
"""Ids or class names as the user wrote them: text, or a one-dimensional array of numbers or booleans."""


@dataclass(frozen=True, eq=False)
class SparseMatrix:
    """Compressed rows, for features that are mostly zero."""

    offsets: NDArray[np.int64]  # [rows + 1]
    indices: NDArray[np.int32]  # [entries], ascending within a row
    values: NDArray[np.float32]  # [entries]
    width: int

    @property
    def shape(self) -> tuple[int, int]:
        return len(self), self.width

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def dense(self, start: int = 0, stop: int | None = None) -> NDArray[np.float32]:
        """A range of its rows, by default all."""
        offsets = self.offsets[start : None if stop is None else stop + 1]
        entries, rows = slice(offsets[0], offsets[-1]), np.zeros((len(offsets) - 1, self.width), np.float32)
        rows[np.repeat(np.arange(len(rows)), np.diff(offsets)), self.indices[entries]] = self.values[entries]
        return rows


@dataclass(frozen=True, eq=False)
class Categories:
    """Labels. With one class a row, `codes` is int32 [rows] and indexes `names`; with several, it is int8
    [rows, classes] of 0 and 1. Either way -1 stands for "not known".

    Of two classes, the second is the positive one.
    """

    codes: NDArray[Any]
    names: Names

    def __len__(self) -> int:
        return len(self.codes)


Column: TypeAlias = NDArray[Any] | Text | SparseMatrix | PackedMatrix | Categories


def names_to_arrow(names: Names) -> pa.Array:
    import pyarrow as pa

    if isinstance(names, Text):
        return pa.LargeStringArray.from_buffers(len(names), pa.py_buffer(names.offsets), pa.py_buffer(names.utf8))
    return pa.array(names)

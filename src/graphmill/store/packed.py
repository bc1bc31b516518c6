"""Dense features that are not a plain float32 array in memory: stored narrow, or left on disk, or both."""

from __future__ import annotations

import logging
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Literal, TypeAlias, get_args

import numpy as np
from numpy.typing import DTypeLike, NDArray

from graphmill.store.arrays import release_pages
from graphmill.support.errors import InputError, suggest

if TYPE_CHECKING:
    from graphmill.store.budget import BudgetedFile

Element: TypeAlias = Literal["float32", "float16", "bfloat16", "int8"]
ELEMENTS: tuple[Element, ...] = get_args(Element)
STORED_AS = {"float32": "f4", "float16": "f2", "bfloat16": "u2", "int8": "i1"}  # NumPy has no bfloat16.
_PIECE_FLOATS = 1 << 19
_SAMPLE_ROWS = 256
_REACH = 10  # times the range of the middle 80%, on either side of it

log = logging.getLogger("graphmill")


@dataclass(frozen=True, eq=False)
class PackedMatrix:
    """It stands for float32 [rows, width], and indexing it gives such rows.

    The number x in row r and column c stands for (x + shift[c]) * step[c] * row_factors[r], clipped to `limits`.
    """

    values: NDArray[Any]  # [rows, width], as `STORED_AS` says
    element: Element
    shift: NDArray[np.float32] | None = None  # [width], together with `step`
    step: NDArray[np.float32] | None = None
    row_factors: NDArray[np.float32] | None = None  # [rows]; only a model's scaled view has them
    file: BudgetedFile | None = None  # Where there is one, rows are read from it and `values` is not touched.
    first_row: int = 0  # in the file
    limits: NDArray[np.float32] | None = None  # [2, width]; only a model's standardised view has them

    dtype = np.dtype(np.float32)
    ndim = 2

    @property
    def shape(self) -> tuple[int, ...]:
        return self.values.shape

    def __len__(self) -> int:
        return len(self.values)

    def __getitem__(self, index: Any) -> NDArray[np.float32]:
        rows, *columns = index if isinstance(index, tuple) else (index,)
        wide = _widen(self._stored(rows), self.element)
        if self.shift is not None and self.step is not None:
            wide = (wide + self.shift) * self.step
        if self.limits is not None:
            wide = wide.clip(*self.limits)
        if self.row_factors is not None:
            wide = wide * self.row_factors[rows][..., None]
        return wide[..., columns[0]] if columns else wide

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> NDArray[Any]:
        out = np.empty(self.shape, dtype or np.float32)
        for start, piece in pieces(self):
            out[start : start + len(piece)] = piece
        return out

    def part(self, start: int, stop: int) -> PackedMatrix:
        """Some rows, still packed."""
        factors = None if self.row_factors is None else self.row_factors[start:stop]
        return replace(self, values=self.values[start:stop], row_factors=factors, first_row=self.first_row + start)

    def standardised(
        self, centre: NDArray[np.float32], spread: NDArray[np.float32], limits: NDArray[np.float32] | None = None
    ) -> PackedMatrix:
        """A view of clip((self - centre) / spread, *limits)."""
        shift, step = (0, 1) if self.shift is None or self.step is None else (self.shift, self.step)
        return replace(self, shift=shift - centre / step, step=np.asarray(step / spread, np.float32), limits=limits)

    def with_unit_rows(self) -> PackedMatrix:
        """A view in which the magnitudes of each row add up to 1."""
        sums = np.concatenate([np.zeros(0, np.float32), *(np.abs(piece).sum(1) for _, piece in pieces(self))])
        return replace(self, row_factors=1 / np.maximum(sums, np.float32(1e-30)))

    def _stored(self, rows: Any) -> NDArray[Any]:
        if self.file is None:
            return np.asarray(self.values[rows])
        if isinstance(rows, slice) and (span := range(len(self))[rows]).step == 1:
            return self.file.read_range(self.first_row + span.start, len(span))
        numbers = np.arange(*rows.indices(len(self))) if isinstance(rows, slice) else np.asarray(rows)
        if numbers.dtype.kind == "b" and numbers.shape == (len(self),):
            numbers = np.flatnonzero(numbers)
        if numbers.size and not (
            numbers.dtype.kind in "iu" and -len(self) <= numbers.min() <= numbers.max() < len(self)
        ):
            raise IndexError(f"the rows of this table are numbered from 0 to {len(self) - 1}")
        wanted, places = np.unique(numbers.astype(np.int64) % max(1, len(self)), return_inverse=True)
        return self.file.read_rows(self.first_row + wanted)[places.reshape(numbers.shape)]


Dense: TypeAlias = NDArray[Any] | PackedMatrix


def pieces(table: Dense) -> Iterator[tuple[int, NDArray[np.float32]]]:
    """Each piece's first row, and its rows. What came from a map does not stay resident."""
    rows = max(1, _PIECE_FLOATS // max(1, table.shape[1]))
    for start in range(0, len(table), rows):
        yield start, table[start : start + rows]
        release_rows(table, max(0, start - 2 * rows), start + rows)  # The system maps more than was touched.


def release_rows(table: Dense, start: int, stop: int) -> None:
    release_pages((table.values if isinstance(table, PackedMatrix) else table)[start:stop])


def check_element(name: str) -> Element:
    if name not in ELEMENTS:
        raise InputError(f"{name!r} is not a type of feature. {suggest(str(name), ELEMENTS)}")
    return name


class Packer:
    """Rounds float32 rows to an element.

    For int8 each column's range in the rows of the mask `seen` is cut into 255 steps, and values beyond are clipped.
    """

    def __init__(self, table: Dense, element: Element, where: str, seen: NDArray[Any] | None = None) -> None:
        self.element, self.where = element, where
        self.shift: NDArray[np.float32] | None = None
        self.step: NDArray[np.float32] | None = None
        if element == "int8":
            self._fit(table, np.ones(len(table), bool) if seen is None or not seen.any() else seen)

    def pack(self, start: int, rows: NDArray[np.float32]) -> NDArray[Any]:
        if self.shift is not None and self.step is not None:
            self._check(start, rows, rows)
            with np.errstate(over="ignore"):
                return np.rint(rows / self.step - self.shift).clip(-128, 127).astype(np.int8)
        if self.element == "bfloat16":  # To the nearest, and a tie to the even one.
            bits = np.ascontiguousarray(rows).view(np.uint32)
            packed = ((bits + (0x7FFF + (bits >> 16 & 1))) >> 16).astype(np.uint16)
            self._check(start, rows, rows)
        else:
            with np.errstate(over="ignore"):
                packed = rows.astype(STORED_AS[self.element])
        self._check(start, rows, _widen(packed, self.element))
        return packed

    def _check(self, start: int, rows: NDArray[Any], kept: NDArray[Any]) -> None:
        if not np.isfinite(kept).all():
            row, column = np.argwhere(~np.isfinite(kept))[0]
            wider = "bfloat16 or float32" if self.element == "float16" else "float32"
            raise InputError(
                f"{self.where}: feature {column} of node number {start + row} is {rows[row, column]:g}, which "
                f"{self.element} cannot hold. Scale the features, or store them as {wider}."
            )

    def _fit(self, table: Dense, seen: NDArray[Any]) -> None:
        low = high = np.asarray(table[int(seen.argmax())] if len(table) else np.zeros(table.shape[1]), np.float64)
        sample: list[NDArray[Any]] = [low[None]]
        spacing = max(1, len(table) // _SAMPLE_ROWS)
        for start, rows in pieces(table):
            self._check(start, rows, rows)
            kept, picked = seen[start : start + len(rows)], slice(-start % spacing, None, spacing)
            sample.append(rows[picked][kept[picked]])
            if kept.any():
                rows = rows if kept.all() else rows[kept]
                low, high = np.minimum(low, rows.min(0)), np.maximum(high, rows.max(0))
        lower, upper = np.quantile(np.concatenate(sample), [0.1, 0.9], axis=0)
        usual = upper - lower
        if (coarse := (usual > 0) & (usual < 4 * (high - low) / 254)).any():
            low = np.where(coarse, np.maximum(low, lower - _REACH * usual), low)
            high = np.where(coarse, np.minimum(high, upper + _REACH * usual), high)
            log.info(
                f"{self.where}: in {coarse.sum():,} of the features (the first is number {coarse.argmax()}) a few "
                "values lie so far out that they are clipped, for int8 to tell the others apart. bfloat16 keeps them"
            )
        step = np.where(high - low > 1e-30, (high - low) / 254, np.abs(low) + (low == 0)).astype(np.float32)
        # A whole shift keeps zero exact, and the step that is left over lets both ends fit all the same.
        self.step, self.shift = step, (np.floor(low / step) + 128).astype(np.float32)


def _widen(stored: NDArray[Any], element: Element) -> NDArray[np.float32]:
    if element == "bfloat16":
        return (stored.astype(np.uint32) << 16).view(np.float32)
    return stored.astype(np.float32, copy=False)

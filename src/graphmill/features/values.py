"""From a table's cells to the numbers that are aggregated."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from graphmill.features.cells import dense
from graphmill.features.spec import OWN_TIME, Value
from graphmill.features.tables import Table
from graphmill.kernels.cpu.jit import Array
from graphmill.sources.durations import DAY
from graphmill.support.errors import InputError

Projections = Mapping[str, Array]
"""For each matrix, by `projection_key`: its `.width`, the `.entries` that are read as they are, and for its principal
components `.columns` [used] and `.weights` [used, components]."""

_PIECE_ROWS = 1 << 14


def projection_key(table: str, column: str) -> str:
    return f"{table}/{column}"


def calendar(times: Array, unit: str) -> Array:
    """Of dates in microseconds. A weekday counts from Monday as 0, a month and its day from 1."""
    known = np.isfinite(times)
    ticks = np.where(known, times, 0).astype(np.int64)
    days = ticks // int(DAY)
    if unit in ("month", "day"):
        dates = days.astype("datetime64[D]")
        months = dates.astype("datetime64[M]")
        parts = (months.astype(np.int64) % 12 if unit == "month" else (dates - months).astype(np.int64)) + 1
    else:
        parts = (ticks - days * int(DAY)) * (24 / DAY) if unit == "hour" else days + 3 - (days + 3) // 7 * 7
        parts = parts >= 5 if unit == "weekend" else parts
    return np.where(known, parts, np.nan)


class RowValues:
    """Those of some rows of one table. A column is read once, however many values are made of it."""

    def __init__(
        self, table: Table, rows: Array, projections: Projections, unit: float, readers: dict[Any, Any]
    ) -> None:
        """Lengths of time are given in `unit`. `readers` is a cache that outlives these rows."""
        self._table, self._rows, self._projections, self._unit, self._readers = table, rows, projections, unit, readers
        self._last: tuple[object, Any] = (None, None)

    def read(self, value: Value, now: Array | None = None) -> Array:
        """float64 [rows]. With `now`, a date after it is missing; without, the caller has left such rows out."""
        kind, name, argument = value.kind, value.column, value.argument
        if kind in ("age", "cycle", "lag"):
            dates = self._dates(name) if now is None else np.where((own := self._dates(name)) <= now, own, np.nan)
            if kind == "cycle":
                return calendar(dates, str(argument))
            lengths = now - dates if kind == "age" else dates - self._table.times(self._rows)
            return np.where(np.isfinite(lengths), lengths / self._unit, np.nan)
        if kind in ("level", "category"):
            codes = self._kept((name, value.levels), lambda: self._recoder(value)(self._rows))
            if kind == "level":
                return np.asarray(codes == value.levels.index(str(argument)), np.float64)
            return np.where(codes < 0, len(value.levels), codes)
        if kind in ("entry", "component"):
            return self._of_matrix(name, int(argument or 0), kind == "component")
        numbers: Array = self._kept(name, lambda: self._table.column(name, "number").read(self._rows))
        return numbers if kind == "number" else (np.isnan(numbers) if kind == "blank" else numbers == argument) * 1.0

    def _kept(self, key: object, make: Callable[[], Any]) -> Any:
        if self._last[0] != key:
            self._last = key, make()
        return self._last[1]

    def _dates(self, name: str) -> Array:
        if name == OWN_TIME:
            return self._kept((name,), lambda: self._table.times(self._rows))  # type: ignore[no-any-return]
        return self._kept(name, lambda: self._table.column(name, "date").read(self._rows))  # type: ignore[no-any-return]

    def _recoder(self, value: Value) -> Callable[[Array], Array]:
        if (key := (self._table.name, value.column, value.levels)) not in self._readers:
            cells = self._table.column(value.column, "category")
            assert cells.recode
            self._readers[key] = cells.recode(value.levels)
        return self._readers[key]  # type: ignore[no-any-return]

    def _of_matrix(self, name: str, at: int, projected: bool) -> Array:
        table, rows = self._table, self._rows
        shared = len(rows) > table.count  # Then each of the table's rows is read once.
        key = projection_key(table.name, name) + (".columns" if projected else ".entries")
        columns = self._projections[key]
        matrix = self._kept(
            (name, projected), lambda: self._block(name, np.arange(table.count) if shared else rows, key)
        )
        own = matrix[at if projected else int(columns.searchsorted(at))]
        return np.asarray(own[rows] if shared else own, np.float64)

    def _block(self, name: str, rows: Array, key: str) -> Array:
        """[values, rows]"""
        cells, columns = self._table.column(name, "matrix", "terms"), self._projections[key]
        weights = self._projections[key.removesuffix("columns") + "weights"] if key.endswith("columns") else None
        out = np.empty((len(columns) if weights is None else weights.shape[1], len(rows)), np.float32)
        for start in range(0, len(rows), _PIECE_ROWS):
            piece = cells.read(rows[start : start + _PIECE_ROWS])
            if piece.shape[1] != (
                width := int(self._projections[projection_key(self._table.name, name) + ".width"][0])
            ):
                raise InputError(
                    f"the table {self._table.name!r} has {piece.shape[1]:,} numbers in {name!r}, and the run was "
                    f"trained on {width:,}. Import the store as the run's was."
                )
            piece = piece if len(columns) == width else piece[:, columns]
            # In float64, so that a row's result does not depend on how many are multiplied with it.
            out[:, start : start + _PIECE_ROWS] = (dense(piece) if weights is None else piece @ weights.astype(float)).T
        return out

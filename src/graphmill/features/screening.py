"""Which values of a column are worth a feature. Only training examples, and the rows that they see, are looked at."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from msgspec.structs import replace
from scipy import sparse

from graphmill.features.cells import Cells, dense
from graphmill.features.spec import OWN_TIME, Value
from graphmill.features.tables import LABELS, Table, Tables
from graphmill.features.values import calendar, projection_key
from graphmill.kernels.cpu.jit import Array
from graphmill.store import Text
from graphmill.store.database import VALUES

NARROW = 32  # A matrix of more columns is screened, and projected on its principal components.
MAX_LEVELS = 200  # of a category that trees split on

_SIGNIFICANT = 4.0  # standard errors
_LEAST_SUPPORT = 5
_MAX_PROJECTED = 4096


@dataclass(frozen=True)
class Sample:
    """Some rows that training examples see."""

    rows: Array
    examples: Array  # [rows] whose each is
    outputs: Array | None  # [examples, outputs] their labels, if there are any
    single: bool  # An example has one row at most.

    def associated(self, matrix: Any, most: int) -> Array:
        """The columns of [rows, columns] whose means by example go with the labels beyond chance, the closest first."""
        if self.outputs is None or not len(self.rows):
            return np.empty(0, np.int64)
        present, owners, counts = np.unique(self.examples, return_inverse=True, return_counts=True)
        shares = sparse.csr_matrix((1 / counts[owners], (owners, np.arange(len(owners)))))
        means, labels = sparse.csr_matrix(shares @ matrix), self.outputs[present].astype(np.float64)
        labels = np.nan_to_num(labels - np.nanmean(labels, 0) if np.isnan(labels).any() else labels - labels.mean(0))
        labels /= np.maximum(labels.std(0), 1e-12)
        centre, square = (np.asarray(one.mean(0)).ravel() for one in (means, means.multiply(means)))
        spread = np.sqrt(np.maximum(square - centre**2, 1e-24) * len(present))
        scores = np.abs(means.T @ labels).max(1) / spread * (means.getnnz(0) >= _LEAST_SUPPORT)
        best = np.argsort(-scores, kind="stable")[:most]
        return np.asarray(best[scores[best] > _SIGNIFICANT])


class Screener:
    def __init__(self, tables: Tables, fitting_rows: Callable[[Table], Array], components: int) -> None:
        self._tables, self._fitting_rows, self._components = tables, fitting_rows, components
        self.projections: dict[str, Array] = {}

    def values(self, table: Table, sample: Sample, plain: bool = False) -> list[Value]:
        """With `plain`, only numbers as they are."""
        found: list[Value] = []
        for name, cells in sorted(table.columns.items()):  # The order of the user's columns changes nothing.
            if cells.kind == "number":
                found += _of_number(name, cells.read(sample.rows), sample, plain or table.name == LABELS)
            elif cells.kind in ("matrix", "terms") and not (plain and cells.kind == "terms"):
                found += self._of_matrix(table, name, cells, sample)
            elif cells.kind == "category" and not plain:
                found += _of_category(name, cells, sample)
            elif cells.kind == "date" and sample.single:
                found += [Value(name, "age"), *cycles(name, cells.read(sample.rows))]
        if table.raw_times is not None and table.name != LABELS and not plain:
            own = [Value(OWN_TIME, "age")] * sample.single
            units = ("month", "weekday", "hour") if sample.single else ("weekend", "hour")
            own += cycles(OWN_TIME, table.times(sample.rows), units) if self._tables.dated else []
            found += [replace(value, label=table.time_name) for value in own]
        return found

    def _of_matrix(self, table: Table, name: str, cells: Cells, sample: Sample) -> list[Value]:
        matrix, key, labels = cells.read(sample.rows), projection_key(table.name, name), cells.levels()
        width = matrix.shape[1]
        self.projections[f"{key}.width"] = np.array([width])
        if width <= NARROW:
            entries, components = np.flatnonzero(np.ptp(dense(matrix), axis=0) != 0), 0
        else:
            used, matrix = _used_columns(matrix)
            most = 256 if sample.single else 12 if cells.kind == "terms" else 0
            entries = used[sample.associated(matrix, most)] if most else np.empty(0, np.int64)
            components = self._fit_projection(table, cells, key)
        self.projections[f"{key}.entries"] = np.union1d(self.projections.get(f"{key}.entries", entries), entries)
        words = self._words(table, name, cells, sample.rows, entries) if cells.kind == "terms" else {}
        return [
            *(Value(name, "entry", at, words.get(at) or (labels[at] if labels else "")) for at in entries.tolist()),
            *(Value(name, "component", at) for at in range(components)),
        ]

    def _fit_projection(self, table: Table, cells: Cells, key: str) -> int:
        if f"{key}.weights" not in self.projections:
            from sklearn.utils.extmath import randomized_svd

            used, matrix = _used_columns(cells.read(self._fitting_rows(table)), _MAX_PROJECTED)
            scale = np.ones(len(used))
            if isinstance(matrix, np.ndarray):
                matrix = np.nan_to_num(matrix.astype(np.float64))
                scale = 1 / np.maximum(matrix.std(0), 1e-12)
                matrix = (matrix - matrix.mean(0)) * scale
            elif cells.kind == "terms":  # by their inverse document frequency
                scale = np.log((1 + matrix.shape[0]) / (1 + matrix.getnnz(0)))
                matrix = matrix.multiply(scale).tocsr()
            count = min(self._components // (4 if cells.kind == "terms" else 1), *matrix.shape)
            axes = randomized_svd(matrix, count, n_iter=3, random_state=0)[2] if count else np.empty((0, len(used)))
            self.projections |= {
                f"{key}.columns": used,
                f"{key}.weights": (axes * scale).T.astype(np.float32, order="C"),
            }
        return int(self.projections[f"{key}.weights"].shape[1])

    def _words(self, table: Table, name: str, cells: Cells, rows: Array, buckets: Array) -> dict[int, str]:
        """A word of the user's for each bucket."""
        from graphmill.ingest.database.terms import bucket_of, words_of

        texts, having = self._tables.graph.node_sets[table.name].columns[VALUES + name], cells.read(rows)[:, buckets]
        assert isinstance(texts, Text)
        firsts = table.texts(texts, rows[np.asarray(having.argmax(0)).ravel()]).to_pylist() if len(buckets) else ()
        return {bucket_of(word): f"has {word!r}" for text in firsts for word in words_of(text)}


def _used_columns(matrix: Any, most: int | None = None) -> tuple[Array, Any]:
    """Of a sparse one, those with entries in two rows or more, or the `most` fullest of them."""
    if isinstance(matrix, np.ndarray):
        return np.arange(matrix.shape[1]), np.nan_to_num(matrix)
    used, counts = np.unique(matrix.indices, return_counts=True)
    fullest = np.argsort(-counts, kind="stable")[:most]
    used = np.sort(used[fullest[counts[fullest] > 1]]).astype(np.int64)
    return used, matrix[:, used]


def _one_hot(codes: Array, count: int) -> Any:
    known = np.flatnonzero(codes >= 0)
    return sparse.csr_matrix((np.ones(len(known)), (known, codes[known].astype(np.int64))), (len(codes), count))


def _of_number(name: str, numbers: Array, sample: Sample, plain: bool) -> list[Value]:
    known = ~np.isnan(numbers)
    distinct, codes, counts = np.unique(numbers[known], return_inverse=True, return_counts=True)
    if len(distinct) + (not known.all()) < 2:
        return []
    found = [Value(name, "number")] * (len(distinct) > 1 or sample.single)
    if sample.single or plain:
        return found
    found += [Value(name, "blank")] * bool(0.02 < known.mean() < 0.98)
    if 2 < len(distinct) <= 1000 and (distinct == distinct.round()).all():  # They may be codes, as of a status.
        common = np.argsort(-counts, kind="stable")[:2]
        chosen = common[counts[common] >= 0.15 * len(numbers)].tolist()
        numbered = np.full(len(numbers), -1)
        numbered[known] = codes
        chosen += sample.associated(_one_hot(numbered, len(distinct)), 1).tolist()
        found += [Value(name, "equals", float(distinct[at])) for at in dict.fromkeys(chosen)]
    return found


def _of_category(name: str, cells: Cells, sample: Sample) -> list[Value]:
    codes = np.nan_to_num(cells.read(sample.rows), nan=-1).astype(np.int64)
    used, counts = np.unique(codes[codes >= 0], return_counts=True)
    if len(used) + bool((codes < 0).any()) < 2:
        return []
    every = cells.levels()
    names = [every[at] for at in used]
    common = sorted(np.flatnonzero(counts >= _LEAST_SUPPORT).tolist(), key=lambda at: (-counts[at], names[at]))
    if sample.single:
        return [Value(name, "category", levels=tuple(names[at] for at in common[:MAX_LEVELS]))] * bool(common)
    chosen = [at for at in common[: 1 if len(used) == 2 else 6] if counts[at] >= 0.03 * len(codes)]
    if len(used) > 2:
        chosen += sample.associated(_one_hot(np.where(codes < 0, -1, used.searchsorted(codes)), len(used)), 4).tolist()
    levels = tuple(dict.fromkeys(names[at] for at in chosen))
    return [Value(name, "level", level, levels=levels) for level in levels]


def cycles(name: str, dates: Array, units: tuple[str, ...] = ("month", "weekday", "day", "hour")) -> list[Value]:
    known = dates[np.isfinite(dates)]
    return [Value(name, "cycle", unit) for unit in units if len(known) and np.ptp(calendar(known, unit))]

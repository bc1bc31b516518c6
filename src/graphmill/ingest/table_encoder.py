"""From a table's columns, as they were read, to features: leaks are left out, and an encoding is fitted and applied."""

from __future__ import annotations

import logging
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from graphmill.ingest.encoding import Encoding
from graphmill.ingest.features import SPARSE_WIDTH
from graphmill.ingest.fields import Category, Field, Number, Scales, Vector, category_key, fit_numbers, rows_to_fit
from graphmill.ingest.labels import Labels
from graphmill.ingest.leaks import LabelSample
from graphmill.ingest.spelling import MISSING_WORDS, positions, whole_numbers
from graphmill.ingest.tables import TableReader, values
from graphmill.ingest.workspace import Array, Workspace, log
from graphmill.store import SparseMatrix
from graphmill.support.errors import InputError

NODE_CATEGORIES, EDGE_CATEGORIES = 1000, 64  # The commonest values of a column that get a feature.


@dataclass
class FeatureColumns:
    """In the order of their features."""

    numeric: list[int] = field(default_factory=list)
    categorical: list[int] = field(default_factory=list)
    guessed: set[int] = field(default_factory=set)  # those that no flag named
    fixed: Encoding | None = None  # an earlier encoding, which is kept as it is
    gaps: bool = True  # whether a number may be missing
    unused: list[int] = field(default_factory=list)  # the others that were considered
    vectors: dict[int, Vector] | None = None  # the numeric ones that are no single number; None: the table's lists
    robust: bool = False  # as `Encoding.robust`

    @property
    def used(self) -> list[int]:
        return [*self.numeric, *self.categorical]


class _Place(NamedTuple):
    name: str
    at: int  # Its first column among the numbers that were read, or its column among the codes of categories.
    width: int | None  # of its lists
    categorical: bool = False


class TableEncoder:
    """`cells` are the numbers [rows, width] and the categories' codes [rows, columns]; `texts` give those codes."""

    def __init__(
        self,
        table: TableReader,
        columns: FeatureColumns,
        cells: tuple[Array, Array],
        texts: list[dict[str, int]],
        workspace: Workspace,
        of_edges: bool,
    ) -> None:
        self._table, self._columns, self._workspace, self._of_edges = table, columns, workspace, of_edges
        self._cells, self._texts = cells, texts
        self._places = _places(table, columns)  # of the columns that stay features
        self._small: dict[str, float] = {}  # by field: the size of its small values, zeros aside
        self._lost: dict[str, tuple[int, Array | None]] = {}  # by field: its `_Place.at`, and each code's key

    def encode(
        self, labels: Labels | None, seen: Array | None, trained: Array | None
    ) -> tuple[Array | SparseMatrix, Encoding] | None:
        """None if no column is left.

        The encoding is fitted on the rows of the mask `seen`. A guessed column is compared with `labels` in the rows
        of the mask `trained`. None stands for all rows.
        """
        if not (encoding := self._columns.fixed):
            self._leave_out_leaks(labels, trained)
            if not self._places:
                return None
            encoding = self._fit(np.ones(len(self._cells[0]), bool) if seen is None else seen)
        return self._apply(encoding), encoding

    def uncoded(self, encoding: Encoding) -> tuple[list[str], Array] | None:
        """After `encode`: the fields whose features do not tell all their values, and those values [rows, fields]."""
        if not self._lost:
            return None
        numbers = {name: at for name, (at, keys) in self._lost.items() if keys is None}
        categories = {name: (at, keys) for name, (at, keys) in self._lost.items() if keys is not None}
        out = self._workspace.new_array(np.float64, (len(self._lost),))
        fields = [one for one in encoding.fields if isinstance(one, Number) and one.name in numbers]
        scales = Scales([(2 * at, one) for at, one in enumerate(fields)])
        small = self._small_values(scales)
        for _, cells, codes in self._pieces():
            exact = cells[:, list(numbers.values())]
            # Other cells read as they would without this column, so no row changes how another is rounded.
            mixed = np.where(scales.loses(exact, small), exact, scales.round_trip(exact))
            out.append(np.column_stack([mixed, *(keys[codes[:, at]] for at, keys in categories.values())]))
        return [*numbers, *categories], out.finish()

    def _small_values(self, scales: Scales) -> Array:
        return np.array([self._small.get(name, np.inf) for name in scales.names])

    def _pieces(self) -> Iterator[tuple[slice, Array, Array]]:
        numbers, codes = self._cells
        step = self._workspace.rows_per_piece(16 * (numbers.shape[1] + codes.shape[1]))
        for start in range(0, len(numbers), step):
            rows = slice(start, start + step)
            yield rows, numbers[rows], codes[rows]
            self._workspace.release(numbers, codes)

    def _leave_out_leaks(self, labels: Labels | None, trained: Array | None) -> None:
        guessed = [column for column, one in self._places.items() if column in self._columns.guessed and not one.width]
        if labels is None or not guessed:
            return
        sample = LabelSample(labels, trained, len(guessed))
        numbers, codes = (self._workspace.take(cells, sample.rows) for cells in self._cells)
        judged = {}
        for column in guessed:
            place = self._places[column]
            if place.categorical:
                blank = np.array([text.casefold() in MISSING_WORDS for text in self._texts[place.at]])
                judged[column] = np.where(blank[codes[:, place.at]], np.nan, codes[:, place.at]), False
            else:
                judged[column] = numbers[:, place.at], True
        flag = "--edge-features" if self._of_edges else "--feature-columns"
        for column, reason in sample.leaks(judged, alone=len(self._places) == 1).items():
            where = f"{self._table.path}, {self._table.describe(column)}"
            log.warning(f"{where}: {reason}, so it is no feature. If it is known in advance, list it in {flag}")
            self._workspace.leave_out(self._places.pop(column).name, reason, of_edges=self._of_edges)

    def _fit(self, seen: Array) -> Encoding:
        plain = [one for one in self._places.values() if not (one.categorical or one.width)]
        cells, chosen = [one.at for one in plain], rows_to_fit(np.flatnonzero(seen), len(plain))
        gaps, missing = np.zeros(self._cells[0].shape[1], bool), np.zeros(self._cells[0].shape[1], np.int64)
        counts = [np.zeros(len(texts), np.int64) for texts in self._texts]
        sample, filled = np.empty((len(chosen), len(cells)), np.float32), 0
        for rows, numbers, codes in self._pieces():
            if (blank := np.isnan(numbers)).any():
                gaps |= blank[seen[rows]].any(0)
                missing += blank.sum(0)
            for count, column in zip(counts, codes[seen[rows]].T, strict=True):
                count += np.bincount(column, minlength=len(count))
            start, filled = filled, int(chosen.searchsorted(rows.stop))
            sample[start:filled] = numbers[chosen[start:filled] - rows.start][:, cells]
        if total := missing[cells].sum():
            level = logging.DEBUG if self._columns.robust else logging.INFO  # A database keeps its gaps as well.
            self._workspace.count(
                "missing_values", total, "missing numbers among the features (given their mean)", level
            )
        prepared = bool(self._of_edges or gaps[cells].any() or any(one.categorical for one in self._places.values()))
        prepared |= self._columns.robust
        self._small = dict(zip((one.name for one in plain), _small_sizes(sample).tolist(), strict=True))
        fitted = iter(fit_numbers([one.name for one in plain], sample, gaps[cells], prepared, self._columns.robust))
        fields: list[Field] = []
        for column, one in self._places.items():
            if one.categorical:
                fields.append(self._category(column, counts[one.at]))
            elif self._columns.vectors and one.width:
                fields.append(self._columns.vectors[column])
            else:
                fields.append(Vector(one.name, one.width) if one.width else next(fitted))
        columns = [column for column, one in self._places.items() for _ in range(one.width or 1)]
        order = np.argsort(np.argsort(columns, kind="stable")).tolist()
        return Encoding(fields, prepared, [] if prepared or columns == sorted(columns) else order, self._columns.robust)

    def _category(self, column: int, counts: Array) -> Category:
        most, place = EDGE_CATEGORIES if self._of_edges else NODE_CATEGORIES, self._places[column]
        texts, present = list(self._texts[place.at]), np.flatnonzero(counts).tolist()
        kept = sorted(present, key=lambda code: (-counts[code], texts[code]))[:most]
        if len(present) > most:
            where = f"{self._table.path}, {self._table.describe(column)}"
            log.info(f"{where}: of its {len(present):,} values, the commonest {most:,} get a feature")
        return Category(place.name, sorted(whole_numbers([texts[code] for code in kept])))

    def _apply(self, encoding: Encoding) -> Array | SparseMatrix:
        """If categories make it wide, a sparse matrix with the same number of entries in each row, zeros among them."""
        numbers: list[tuple[int, Number]] = []
        cells, copied, dense = list[int](), list[tuple[int, int]](), list[int]()
        categories: list[tuple[int, int, Array]] = []  # the first feature, the column of codes, each code's feature
        places = iter([(column, one) for column, one in self._places.items() if not one.categorical])
        coded = (one for one in self._places.values() if one.categorical)
        for start, one in encoding.places():
            if isinstance(one, Category):
                texts = list(self._texts[at := next(coded).at])
                categories.append((start, at, features := np.array(positions(texts, one.values), np.int32)))
                if (features < 0).any():
                    self._lost[one.name] = at, np.array([category_key(text) for text in texts])
                continue
            column, place = next(places)
            if place.width != (one.width if isinstance(one, Vector) else None):
                where = f"{self._table.path}, {self._table.describe(column)}"
                raise InputError(f"{where}: has another number of values a row than --encoding-from. Match them.")
            if isinstance(one, Number):
                numbers.append((len(dense), one))
                cells.append(place.at)
            else:
                copied += [(len(dense) + at, place.at + at) for at in range(one.width)]
            dense += range(start, start + one.width)
        scales, lost = Scales(numbers), np.zeros(len(numbers), bool)
        small = self._small_values(scales)
        as_read = not encoding.prepared and len(dense) == self._cells[0].shape[1]
        if as_read and not any(np.isnan(piece).any() for _, piece, _ in self._pieces()):
            return self._cells[0]
        to, source = np.array(copied, np.int64).reshape(-1, 2).T
        entries = len(dense) + len(categories)
        indices = self._workspace.new_array(np.int32) if categories and encoding.width >= SPARSE_WIDTH else None
        result = self._workspace.new_array(np.float32, () if indices else (encoding.width,))
        for _, piece, codes in self._pieces():
            out, plain = np.empty((len(piece), entries), np.float32), piece[:, cells]
            scales.encode(plain, out)
            lost |= scales.loses(plain, small).any(0)
            out[:, to] = piece[:, source]
            if categories:
                at_feature = np.empty(out.shape, np.int32)
                at_feature[:, : len(dense)] = dense
                for entry, (start, at, features) in enumerate(categories, len(dense)):
                    chosen = features[codes[:, at]]
                    at_feature[:, entry] = np.minimum(start + np.maximum(chosen, 0), encoding.width - 1)
                    out[:, entry] = chosen >= 0
                if indices:
                    indices.append(at_feature.ravel())
                else:
                    rows, kept = np.zeros((len(out), encoding.width), np.float32), np.nonzero(out)
                    rows[kept[0], at_feature[kept]], out = out[kept], rows
            result.append(out.ravel() if indices else out)
        self._lost |= {scales.names[at]: (cells[at], None) for at in np.flatnonzero(lost)}
        if indices is None:
            return result.finish()
        offsets = np.arange(len(self._cells[0]) + 1) * entries
        return SparseMatrix(offsets, indices.finish(), result.finish(), encoding.width)


def _small_sizes(sample: Array) -> Array:
    """Of each column, the size below which a tenth of its values lie, gaps and zeros aside."""
    sizes = np.abs(sample[:: max(1, len(sample) // 1000)])
    sizes = np.sort(np.vstack([np.where(sizes > 0, sizes, np.inf), np.full(sample.shape[1], np.inf)]), axis=0)
    return np.asarray(sizes[np.isfinite(sizes).sum(0) // 10, np.arange(sample.shape[1])])


def _places(table: TableReader, columns: FeatureColumns) -> dict[int, _Place]:
    places, at, name = {}, 0, table.unique_name
    for column in columns.numeric:
        if columns.vectors is None:
            assert table.sample is not None
            array = table.sample.columns[column]
            width = len(array[0].as_py() or ()) if values.is_list(array) else None
        else:
            width = columns.vectors[column].width if column in columns.vectors else None
        places[column] = _Place(name(column), at, width)
        at += width or 1
    return places | {column: _Place(name(column), at, None, True) for at, column in enumerate(columns.categorical)}

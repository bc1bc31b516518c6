"""A table's columns as features: numbers, with or without gaps; categories; and lists of numbers."""

import re
from collections.abc import Container, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from graphmill.ingest.encoding import (
    MISSING_WORDS,
    Category,
    Encoding,
    Field,
    Number,
    Scales,
    Vector,
    category_key,
    category_text,
    fit_numbers,
    rows_to_fit,
)
from graphmill.ingest.features import as_float32
from graphmill.ingest.labels import Labels
from graphmill.ingest.leaks import LabelSample
from graphmill.ingest.spelling import positions, whole_numbers
from graphmill.ingest.splits import SPLIT_WORDS
from graphmill.ingest.tables import Batch, Table, values
from graphmill.ingest.tables.times import TimeColumn
from graphmill.ingest.workspace import Array, GrowingArray, Workspace, log
from graphmill.store import SparseMatrix
from graphmill.support.errors import InputError

NODE_CATEGORIES, EDGE_CATEGORIES = 1000, 64  # The commonest values of a column that get a feature.
NO_FEATURE = "holds neither numbers nor categories"

_MAX_DISTINCT = 1 << 20


@dataclass
class FeatureColumns:
    """In the order of their features."""

    numeric: list[int] = field(default_factory=list)
    categorical: list[int] = field(default_factory=list)
    guessed: set[int] = field(default_factory=set)  # those that no flag named
    fixed: Encoding | None = None  # an earlier encoding, which is kept as it is
    gaps: bool = True  # whether a number may be missing
    unused: list[int] = field(default_factory=list)  # the others that were considered

    @property
    def used(self) -> list[int]:
        return [*self.numeric, *self.categorical]


def column_list(table: Table, names: str | list[str], flag: str) -> list[int]:
    """The columns in a flag's value: one, whose name may hold commas, or several."""
    if isinstance(names, list):
        return list(dict.fromkeys(table.require(name, flag) for name in names))
    if names in table.names:
        return [table.require(names, flag)]
    return list(dict.fromkeys(table.require(name.strip(), flag) for name in names.split(",") if names))


def choose_columns(
    table: Table,
    named: str | list[str] | None,
    flag: str,
    categorical: str | list[str] | None,
    taken: Container[int | None],
    fixed: Encoding | None,
) -> FeatureColumns:
    """`named` is the value of `flag`. A column that is mostly numbers is numeric, so a stray word in it is reported.

    Columns that are not `named` are ordered by their names, so that their order in the table changes nothing.
    """
    sample = table.sample
    assert sample is not None
    if fixed:
        found = [(table.require(one.name, "--encoding-from"), isinstance(one, Category)) for one in fixed.fields]
        return FeatureColumns([at for at, text in found if not text], [at for at, text in found if text], fixed=fixed)
    forced = by_name(table, column_list(table, categorical, "--categorical") if categorical else [])
    if named is None:
        others = [column for column in range(len(table.names)) if not (column in taken or table.is_row_counter(column))]
        others = by_name(table, others)
    else:
        others = column_list(table, named, flag)
    others = _without(others, forced)
    numeric = [column for column in others if values.numeric_share(sample, column) >= 0.5]
    text = _without(others, numeric)
    if named is not None:
        return FeatureColumns(numeric, [*text, *forced])
    guessed = [column for column in text if categorical not in ("", []) and _holds_categories(table, sample, column)]
    if numeric:
        log.info(f"{table.path}: the features are its numeric columns, {listed(table, numeric)} (see {flag})")
    if guessed:
        log.info(f"{table.path}: features too, as categories: {listed(table, guessed)} (see --categorical)")
    if unused := _without(text, guessed):
        log.info(f"{table.path}: not numeric, so not taken as features: {listed(table, unused)} (see --categorical)")
    return FeatureColumns(numeric, by_name(table, [*guessed, *forced]), {*numeric, *guessed}, unused=unused)


def by_name(table: Table, columns: list[int]) -> list[int]:
    """With numbers by their value, so that x2 comes before x10."""

    def key(column: int) -> tuple[list[object], str, int]:
        name = table.names[column]
        parts = re.split("([0-9]{1,100})", name.casefold())
        return [int(part) if at % 2 else part for at, part in enumerate(parts)], name, column

    return sorted(columns, key=key)


def _without(columns: list[int], others: list[int]) -> list[int]:
    excluded = set(others)
    return [column for column in columns if column not in excluded]


def listed(table: Table, columns: list[int]) -> str:
    names = [repr(table.names[column]) for column in columns]
    return ", ".join(names) if len(names) <= 12 else f"{', '.join(names[:3])} ... {names[-1]} ({len(names):,} in all)"


def _holds_categories(table: Table, sample: Batch, column: int) -> bool:
    """Values that repeat, unlike names and remarks, and that are neither dates nor the names of splits."""
    if not pa.types.is_string(sample.columns[column].type):
        return False
    texts = values.texts(sample, column)
    distinct = set(map(category_text, texts.unique().to_pylist())) - {""}
    filled = len(texts) - pc.sum(pc.equal(texts, "")).as_py()
    if not distinct or 2 * len(distinct) > filled or {text.casefold() for text in distinct} <= SPLIT_WORDS.keys():
        return False
    return not holds_dates(table, column)


def holds_dates(table: Table, column: int, time_format: str | None = None) -> bool:
    """By its first rows, blanks aside."""
    assert table.sample is not None
    array = table.sample.columns[column]
    if not pa.types.is_string(array.type):
        return bool(pa.types.is_timestamp(array.type) or pa.types.is_date(array.type))
    texts = values.texts(table.sample, column)
    texts = texts.filter(pc.not_equal(texts, ""))
    if not pc.all(pc.match_substring_regex(texts, "[0-9].*[0-9].*[0-9].*[0-9]")).as_py():  # Trying formats is slow.
        return False
    return TimeColumn(table, column, time_format).holds_dates(Batch(table, {column: texts}, table.sample.place))


class _Place(NamedTuple):
    name: str
    at: int  # Its first column among the numbers that were read, or its column among the codes of categories.
    width: int | None  # of its lists
    categorical: bool = False


class FeatureReader:
    """Takes each batch through `convert`, on any thread, and then through `add`, in order."""

    def __init__(self, table: Table, columns: FeatureColumns, workspace: Workspace, *, of_edges: bool = False) -> None:
        self._table, self._columns, self._workspace, self._of_edges = table, columns, workspace, of_edges
        self._numbers: GrowingArray | None = None
        self._codes = workspace.new_array(np.int32, (len(columns.categorical),)) if columns.categorical else None
        self._texts: list[dict[str, int]] = [{} for _ in columns.categorical]
        self._places = _places(table, columns)  # of the columns that stay features
        self._cells: tuple[Array, Array] = np.empty((0, 0)), np.empty((0, 0))  # the numbers and the codes, once read
        self._lost: dict[str, tuple[int, Array | None]] = {}  # by field: its `_Place.at`, and each code's key

    def convert(self, batch: Batch) -> tuple[Array, list[pa.DictionaryArray]]:
        numeric = self._columns.numeric
        read = _with_gaps if self._columns.gaps else values.feature_matrix
        numbers = read(batch, numeric) if numeric else np.empty((len(batch), 0), np.float32)
        texts = (values.texts(batch, column) for column in self._columns.categorical)
        return numbers, [column.dictionary_encode() for column in texts]

    def add(self, converted: tuple[Array, list[pa.DictionaryArray]]) -> None:
        numbers, categories = converted
        if numbers.shape[1]:
            self._numbers = self._numbers or self._workspace.new_array(np.float32, numbers.shape[1:])
            self._numbers.append(numbers)
        codes = []
        for column, texts, encoded in zip(self._columns.categorical, self._texts, categories, strict=True):
            known = [texts.setdefault(category_text(text), len(texts)) for text in encoded.dictionary.to_pylist()]
            codes.append(np.array(known, np.int32)[encoded.indices.to_numpy()])
            if len(texts) > _MAX_DISTINCT:
                raise InputError(
                    f"{self._table.path}, {self._table.describe(column)}: has over {_MAX_DISTINCT:,} different "
                    "values, too many for categories. Name the features without it."
                )
        if self._codes:
            self._codes.append(np.stack(codes, axis=1))

    def finish(
        self, labels: Labels | None = None, seen: Array | None = None, trained: Array | None = None
    ) -> tuple[Array | SparseMatrix, Encoding] | None:
        """None if no column is left.

        The encoding is fitted on the rows of the mask `seen`. A guessed column is compared with `labels` in the rows
        of the mask `trained`. Both are all rows by default.
        """
        if self._numbers is None and self._codes is None:
            return None
        numbers = self._numbers.finish() if self._numbers else None
        codes = self._codes.finish() if self._codes else None
        rows = next(len(array) for array in (numbers, codes) if array is not None)
        empty = np.empty((rows, 0), np.float32)
        self._cells = empty if numbers is None else numbers, empty if codes is None else codes
        if not (encoding := self._columns.fixed):
            self._leave_out_leaks(labels, trained)
            if not self._places:
                return None
            encoding = self._fit(np.ones(rows, bool) if seen is None else seen)
        return self._encode(encoding), encoding

    def uncoded(self) -> tuple[list[str], Array] | None:
        """After `finish`: the fields whose features do not tell all their values, and those values [rows, fields]."""
        if not self._lost:
            return None
        numbers = {name: at for name, (at, keys) in self._lost.items() if keys is None}
        categories = {name: (at, keys) for name, (at, keys) in self._lost.items() if keys is not None}
        out = self._workspace.new_array(np.float64, (len(self._lost),))
        for _, cells, codes in self._pieces():
            keyed = (keys[codes[:, at]] for at, keys in categories.values())
            out.append(np.column_stack([cells[:, list(numbers.values())], *keyed]))
        return [*numbers, *categories], out.finish()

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
            self._workspace.count("missing_values", total, "missing numbers among the features (given their mean)")
        prepared = bool(self._of_edges or gaps[cells].any() or any(one.categorical for one in self._places.values()))
        fitted = iter(fit_numbers([one.name for one in plain], sample, gaps[cells], prepared))
        fields: list[Field] = []
        for column, one in self._places.items():
            if one.categorical:
                fields.append(self._category(column, counts[one.at]))
            else:
                fields.append(Vector(one.name, one.width) if one.width else next(fitted))
        columns = [column for column, one in self._places.items() for _ in range(one.width or 1)]
        order = np.argsort(np.argsort(columns, kind="stable")).tolist()
        return Encoding(fields, prepared, [] if prepared or columns == sorted(columns) else order)

    def _category(self, column: int, counts: Array) -> Category:
        most, place = EDGE_CATEGORIES if self._of_edges else NODE_CATEGORIES, self._places[column]
        texts, present = list(self._texts[place.at]), np.flatnonzero(counts).tolist()
        kept = sorted(present, key=lambda code: (-counts[code], texts[code]))[:most]
        if len(present) > most:
            where = f"{self._table.path}, {self._table.describe(column)}"
            log.info(f"{where}: of its {len(present):,} values, the commonest {most:,} get a feature")
        return Category(place.name, sorted(whole_numbers([texts[code] for code in kept])))

    def _encode(self, encoding: Encoding) -> Array | SparseMatrix:
        """With categories, a sparse matrix with the same number of entries in each row, zeros among them."""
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
        as_read = not encoding.prepared and len(dense) == self._cells[0].shape[1]
        if as_read and not any(np.isnan(piece).any() for _, piece, _ in self._pieces()):
            return self._cells[0]
        to, source = np.array(copied, np.int64).reshape(-1, 2).T
        entries = len(dense) + len(categories)
        indices = self._workspace.new_array(np.int32) if categories else None
        result = self._workspace.new_array(np.float32, () if categories else (entries,))
        for _, piece, codes in self._pieces():
            out, plain = np.empty((len(piece), entries), np.float32), piece[:, cells]
            scales.encode(plain, out)
            lost |= scales.loses(plain)
            out[:, to] = piece[:, source]
            if indices:
                where_ = np.empty(out.shape, np.int32)
                where_[:, : len(dense)] = dense
                for entry, (start, at, features) in enumerate(categories, len(dense)):
                    chosen = features[codes[:, at]]
                    where_[:, entry] = np.minimum(start + np.maximum(chosen, 0), encoding.width - 1)
                    out[:, entry] = chosen >= 0
                indices.append(where_.ravel())
            result.append(out.ravel() if indices else out)
        self._lost |= {scales.names[at]: (cells[at], None) for at in np.flatnonzero(lost)}
        if indices is None:
            return result.finish()
        offsets = np.arange(len(self._cells[0]) + 1) * entries
        return SparseMatrix(offsets, indices.finish(), result.finish(), encoding.width)


def _places(table: Table, columns: FeatureColumns) -> dict[int, _Place]:
    places, at = {}, 0

    def name(column: int) -> str:
        own = table.names[column]
        return own if own and len(table.columns_called(own)) == 1 else str(column + 1)

    for column in columns.numeric:
        assert table.sample is not None
        array = table.sample.columns[column]
        width = len(array[0].as_py() or ()) if values.is_list(array) else None
        places[column] = _Place(name(column), at, width)
        at += width or 1
    return places | {column: _Place(name(column), at, None, True) for at, column in enumerate(columns.categorical)}


def _with_gaps(batch: Batch, columns: list[int]) -> Array:
    """float32 [rows, width], with NaN where a number is missing."""
    with suppress(InputError):
        return values.feature_matrix(batch, columns)  # One conversion for all columns, where none has a gap.
    arrays = [batch.columns[column] for column in columns]
    if all(pa.types.is_string(array.type) for array in arrays):  # Likewise where the rest are plain numbers.
        cells = pa.concat_arrays(arrays)
        with suppress(pa.ArrowInvalid):
            cells = pc.if_else(pc.is_in(pc.utf8_lower(cells), pa.array(MISSING_WORDS)), None, cells)
            with np.errstate(over="ignore"):
                numbers: Array = cells.cast(pa.float64()).to_numpy(zero_copy_only=False).astype(np.float32)
            if not np.isinf(numbers).any():
                return np.ascontiguousarray(numbers.reshape(len(columns), -1).T)
    return np.hstack([_column_with_gaps(batch, column) for column in columns])


def _column_with_gaps(batch: Batch, column: int) -> Array:
    array = batch.columns[column]
    if values.is_list(array):
        return values.feature_matrix(batch, [column])
    return numbers_with_gaps(batch, column)[:, None]


def numbers_with_gaps(batch: Batch, column: int, *more_words: str) -> Array:
    """float32 [rows], with NaN for a blank, NA and the like."""
    array = batch.columns[column]
    if pa.types.is_string(array.type):
        words = pa.array([*MISSING_WORDS, *more_words])
        array = pc.if_else(pc.is_in(pc.utf8_lower(pc.utf8_trim_whitespace(array)), words), "", array)
    numbers = values.numbers(Batch(batch.table, {column: array}, batch.place), column)
    missing = np.isnan(numbers)
    narrow = as_float32(
        np.where(missing, 0, numbers), lambda row: f"{batch.place(row)}, {batch.table.describe(column)}"
    )
    return np.where(missing, np.float32("nan"), narrow)

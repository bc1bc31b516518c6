"""A table's columns as features: numbers, with or without gaps; categories; and lists of numbers."""

from collections.abc import Container
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from graphmill.ingest.encoding import MISSING_WORDS, Category, Encoding, Field, Number, Vector, category_text
from graphmill.ingest.features import as_float32
from graphmill.ingest.splits import SPLIT_WORDS
from graphmill.ingest.tables import Batch, Table, values
from graphmill.ingest.tables.times import TimeColumn
from graphmill.ingest.workspace import Array, GrowingArray, Workspace, log
from graphmill.store import Categories, SparseMatrix
from graphmill.support.errors import InputError

NODE_CATEGORIES, EDGE_CATEGORIES = 1000, 64  # The commonest values of a column that get a feature.

_MAX_DISTINCT = 1 << 20
_MOMENT_FLOATS = 1 << 18  # Fixed, so that --memory does not change how the sums are rounded.
_ROWS_A_CLASS = 5


@dataclass
class FeatureColumns:
    numeric: list[int] = field(default_factory=list)
    categorical: list[int] = field(default_factory=list)
    guessed: set[int] = field(default_factory=set)  # the categorical ones that no flag named
    fixed: Encoding | None = None  # an earlier encoding, which is kept as it is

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
    """`named` is the value of `flag`. A column that is mostly numbers is numeric, so a stray word in it is reported."""
    sample = table.sample
    assert sample is not None
    if fixed:
        found = [(table.require(one.name, "--encoding-from"), isinstance(one, Category)) for one in fixed.fields]
        return FeatureColumns([at for at, text in found if not text], [at for at, text in found if text], fixed=fixed)
    forced = column_list(table, categorical, "--categorical") if categorical else []
    if named is None:
        others = [column for column in range(len(table.names)) if not (column in taken or table.is_row_counter(column))]
    else:
        others = column_list(table, named, flag)
    others = [column for column in others if column not in forced]
    numeric = [column for column in others if values.numeric_share(sample, column) >= 0.5]
    text = sorted(set(others) - set(numeric))
    if named is not None:
        return FeatureColumns(numeric, [*text, *forced])
    guessed = [column for column in text if categorical not in ("", []) and _holds_categories(table, sample, column)]
    if numeric:
        log.info(f"{table.path}: the features are its numeric columns, {listed(table, numeric)} (see {flag})")
    if guessed:
        log.info(f"{table.path}: features too, as categories: {listed(table, guessed)} (see --categorical)")
    if unused := [column for column in text if column not in guessed]:
        log.info(f"{table.path}: not numeric, so not taken as features: {listed(table, unused)} (see --categorical)")
    return FeatureColumns(numeric, sorted([*guessed, *forced]), set(guessed))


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
    blanks_aside = Batch(table, {column: texts.filter(pc.not_equal(texts, ""))}, sample.place)
    return not TimeColumn(table, column, None).holds_dates(blanks_aside)


class FeatureReader:
    """Takes each batch through `convert`, on any thread, and then through `add`, in order."""

    def __init__(self, table: Table, columns: FeatureColumns, workspace: Workspace, *, of_edges: bool = False) -> None:
        self._table, self._columns, self._workspace, self._of_edges = table, columns, workspace, of_edges
        self._numbers: GrowingArray | None = None
        self._codes = workspace.new_array(np.int32, (len(columns.categorical),)) if columns.categorical else None
        self._texts: list[dict[str, int]] = [{} for _ in columns.categorical]

    def convert(self, batch: Batch) -> tuple[Array, list[pa.DictionaryArray]]:
        numeric = self._columns.numeric
        numbers = _with_gaps(batch, numeric) if numeric else np.empty((len(batch), 0), np.float32)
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

    def finish(self, labels: object = None) -> tuple[Array | SparseMatrix, Encoding] | None:
        """None if no column is left."""
        numbers = self._numbers.finish() if self._numbers else None
        codes = self._codes.finish() if self._codes else None
        encoding = self._columns.fixed or self._fit(numbers, codes, labels)
        if not encoding.fields:
            return None
        if numbers is not None and not encoding.prepared and not self._columns.fixed:
            return numbers, encoding
        return self._encode(encoding, numbers, codes), encoding

    def _widths(self) -> list[int | None]:
        """For each numeric column: the length of its lists, or None for plain numbers."""
        assert self._table.sample is not None
        arrays = [self._table.sample.columns[column] for column in self._columns.numeric]
        return [len(array[0]) if values.is_list(array) else None for array in arrays]

    def _name(self, column: int) -> str:
        name = self._table.names[column]
        return name if name and self._table.names.count(name) == 1 else str(column + 1)

    def _fit(self, numbers: Array | None, codes: Array | None, labels: object) -> Encoding:
        categories: list[Field] = []
        for at, column in enumerate(self._columns.categorical):
            assert codes is not None
            if column in self._columns.guessed and _gives_away(codes[:, at], labels):
                place = f"{self._table.path}, {self._table.describe(column)}"
                log.warning(f"{place}: is the label by other names, so it is no feature. --categorical takes it")
            else:
                categories.append(self._category(column, list(self._texts[at]), codes[:, at]))
        if numbers is None:
            return Encoding(categories, True)
        means, spreads, gaps = _moments(numbers, self._workspace)
        prepared, fields, at = bool(categories or gaps.any() or self._of_edges), list[Field](), 0
        for column, width in zip(self._columns.numeric, self._widths(), strict=True):
            scaling = (float(means[at]), float(spreads[at]), bool(gaps[at])) if prepared else ()
            name = self._name(column)
            fields.append(Vector(name, width) if width else Number(name, float(means[at]), *scaling))
            at += width or 1
        notice = "missing numbers among the features (given their column's mean, and marked)"
        if gaps.any():
            self._workspace.count("missing_values", gaps.sum(), notice)
        return Encoding([*fields, *categories], prepared)

    def _category(self, column: int, texts: list[str], codes: Array) -> Category:
        most, counts = EDGE_CATEGORIES if self._of_edges else NODE_CATEGORIES, np.bincount(codes)
        kept = sorted(range(len(texts)), key=lambda code: (-counts[code], texts[code]))[:most]
        if len(texts) > most:
            place = f"{self._table.path}, {self._table.describe(column)}"
            log.info(f"{place}: of its {len(texts):,} values, the commonest {most:,} get a feature")
        return Category(self._name(column), sorted(texts[code] for code in kept))

    def _encode(self, encoding: Encoding, numbers: Array | None, codes: Array | None) -> SparseMatrix:
        """As a sparse matrix with the same number of entries in each row, zeros among them."""
        numeric, widths = self._columns.numeric, [width or 1 for width in self._widths()]
        firsts = dict(zip(numeric, np.cumsum([0, *widths]).tolist(), strict=False))
        # For each field: where it goes, itself, where its values are, and for a category their features.
        plan: list[tuple[int, Field, int, Array]] = []
        for start, one in encoding.places():
            column = self._table.require(one.name, "--encoding-from")
            if isinstance(one, Category):
                at, known = self._columns.categorical.index(column), {text: n for n, text in enumerate(one.values)}
                plan.append((start, one, at, np.array([known.get(text, -1) for text in self._texts[at]], np.int32)))
            elif widths[numeric.index(column)] != (one.width if isinstance(one, Vector) else 1):
                place = f"{self._table.path}, {self._table.describe(column)}"
                raise InputError(f"{place}: has another number of values a row than --encoding-from. Match them.")
            else:
                plan.append((start, one, firsts[column], np.empty(0, np.int32)))
        rows = next(len(array) for array in (numbers, codes) if array is not None)
        entries = sum(1 if isinstance(one, Category) else one.width for one in encoding.fields)
        indices, cells = self._workspace.new_array(np.int32), self._workspace.new_array(np.float32)
        for first in range(0, rows, step := self._workspace.rows_per_piece(8 * entries)):
            pieces = [None if array is None else array[first : first + step] for array in (numbers, codes)]
            parts = [_entries(start, one, pieces, at, features) for start, one, at, features in plan]
            indices.append(np.hstack([np.broadcast_to(where, what.shape) for where, what in parts]).ravel())
            cells.append(np.hstack([what for _, what in parts]).ravel())
            self._workspace.release(*(array for array in (numbers, codes) if array is not None))
        return SparseMatrix(np.arange(rows + 1) * entries, indices.finish(), cells.finish(), encoding.width)


def _entries(start: int, one: Field, pieces: list[Array | None], at: int, features: Array) -> tuple[Array, Array]:
    """A field's positions and values for some rows: [rows or 1, entries] and [rows, entries]."""
    piece = pieces[isinstance(one, Category)]
    assert piece is not None
    if isinstance(one, Category):
        chosen = features[piece[:, at : at + 1]]
        return start + np.maximum(chosen, 0), chosen >= 0
    where = np.arange(start, start + one.width)[None]
    if isinstance(one, Vector):
        return where, piece[:, at : at + one.width]
    numbers = piece[:, at].astype(np.float64)
    scaled = (np.where(missing := np.isnan(numbers), one.fill, numbers) - one.centre) / one.spread
    return where, np.stack([scaled, missing][: one.width], axis=1)


def _with_gaps(batch: Batch, columns: list[int]) -> Array:
    """float32 [rows, width], with NaN where a number is missing."""
    try:
        return values.feature_matrix(batch, columns)  # One conversion for all columns, where none has a gap.
    except InputError:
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


def _moments(numbers: Array, workspace: Workspace) -> tuple[Array, Array, Array]:
    """Each column's mean and deviation, and how many of its values are missing."""
    step, width = max(1, _MOMENT_FLOATS // numbers.shape[1]), numbers.shape[1]
    shift = np.nan_to_num(np.fmax.reduce(numbers[:step], axis=0)).astype(np.float64)  # Years would cancel otherwise.
    present, sums, squares = np.zeros((3, width))
    for start in range(0, len(numbers), step):
        piece = numbers[start : start + step] - shift
        missing = np.isnan(piece)
        piece[missing] = 0
        present += len(piece) - missing.sum(0)
        sums += piece.sum(0)
        squares += np.square(piece).sum(0)
        workspace.release(numbers)
    means = sums / np.maximum(present, 1)
    spreads = np.sqrt(np.maximum(squares / np.maximum(present, 1) - means**2, 0))
    means += shift
    return means, np.where(spreads > 1e-7 * np.abs(means) + 1e-30, spreads, 1), len(numbers) - present.astype(np.int64)


def _gives_away(codes: Array, labels: object) -> bool:
    """Whether the values and the classes match one to one, over enough rows for that to be no chance."""
    if not isinstance(labels, Categories) or labels.codes.ndim != 1:
        return False
    known, classes = labels.codes >= 0, len(labels.names)
    pairs = np.unique(codes[known].astype(np.int64) * classes + labels.codes[known])
    return bool(
        len(pairs) == len(np.unique(pairs // classes)) == classes > 1 and known.sum() >= _ROWS_A_CLASS * classes
    )

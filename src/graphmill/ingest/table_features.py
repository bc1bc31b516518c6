"""A table's columns as features: numbers, with or without gaps; categories; and lists of numbers."""

from collections.abc import Container
from contextlib import suppress

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from graphmill.ingest.encoding import Encoding
from graphmill.ingest.features import as_float32
from graphmill.ingest.fields import Category, Vector, category_text
from graphmill.ingest.labels import Labels
from graphmill.ingest.spelling import MISSING_WORDS
from graphmill.ingest.splits import SPLIT_WORDS
from graphmill.ingest.table_encoder import FeatureColumns, TableEncoder
from graphmill.ingest.tables import RowBatch, TableReader, values
from graphmill.ingest.tables.folders import natural_order
from graphmill.ingest.tables.times import TimeColumn
from graphmill.ingest.workspace import Array, GrowingArray, Workspace, log
from graphmill.store import SparseMatrix
from graphmill.support.errors import InputError

NO_FEATURE = "holds neither numbers nor categories"

_MAX_DISTINCT = 1 << 20


def column_list(table: TableReader, names: str | list[str], flag: str) -> list[int]:
    """The columns in a flag's value: one, whose name may hold commas, or several."""
    if isinstance(names, list):
        return list(dict.fromkeys(table.require(name, flag) for name in names))
    if names in table.names:
        return [table.require(names, flag)]
    return list(dict.fromkeys(table.require(name.strip(), flag) for name in names.split(",") if names))


def choose_columns(
    table: TableReader,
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
        for (column, _), one in zip(found, fixed.fields, strict=True):
            if isinstance(one, Vector):
                table.convert(column, values.vectors)
        return FeatureColumns([at for at, text in found if not text], [at for at, text in found if text], fixed=fixed)
    forced = by_name(table, column_list(table, categorical, "--categorical") if categorical else [])
    if named is None:
        others = [column for column in range(len(table.names)) if not (column in taken or table.is_row_counter(column))]
        others = by_name(table, others)
    else:
        others = column_list(table, named, flag)
    others = _without(others, forced)
    numeric = numeric_columns(table, others)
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


def numeric_columns(table: TableReader, columns: list[int]) -> list[int]:
    """Those that hold numbers or vectors of them. From here on, the table gives vectors that are text as lists."""
    sample, declared, numeric = table.sample, table.declared, []
    assert sample is not None
    for column, share in zip(columns, values.numeric_shares(sample, columns), strict=True):
        if column in declared.texts:
            continue
        if column in declared.vectors or (share < 0.5 and values.holds_vectors(sample, column)):
            table.convert(column, values.vectors)
        elif share < 0.5:
            continue
        numeric.append(column)
    return numeric


def by_name(table: TableReader, columns: list[int]) -> list[int]:
    """With numbers by their value, so that x2 comes before x10."""

    def key(column: int) -> tuple[list[object], str, int]:
        return natural_order(table.names[column].casefold()), table.names[column], column

    return sorted(columns, key=key)


def _without(columns: list[int], others: list[int]) -> list[int]:
    excluded = set(others)
    return [column for column in columns if column not in excluded]


def listed(table: TableReader, columns: list[int]) -> str:
    names = [repr(table.names[column]) for column in columns]
    return ", ".join(names) if len(names) <= 12 else f"{', '.join(names[:3])} ... {names[-1]} ({len(names):,} in all)"


def _holds_categories(table: TableReader, sample: RowBatch, column: int) -> bool:
    """Values that repeat, unlike names and remarks, and that are neither dates nor the names of splits."""
    if not pa.types.is_string(sample.columns[column].type):
        return False
    texts = values.texts(sample, column)
    distinct = set(map(category_text, texts.unique().to_pylist())) - {""}
    filled = len(texts) - pc.sum(pc.equal(texts, "")).as_py()
    if not distinct or 2 * len(distinct) > filled or {text.casefold() for text in distinct} <= SPLIT_WORDS.keys():
        return False
    return not holds_dates(table, column)


def holds_dates(table: TableReader, column: int, time_format: str | None = None) -> bool:
    """By its first rows, blanks aside."""
    assert table.sample is not None
    array = table.sample.columns[column]
    if not pa.types.is_string(array.type):
        return bool(pa.types.is_timestamp(array.type) or pa.types.is_date(array.type))
    texts = values.texts(table.sample, column)
    texts = texts.filter(pc.not_equal(texts, ""))
    if not pc.all(pc.match_substring_regex(texts, "[0-9].*[0-9].*[0-9].*[0-9]")).as_py():  # Trying formats is slow.
        return False
    return TimeColumn(table, column, time_format).holds_dates(RowBatch(table, {column: texts}, table.sample.place))


class FeatureReader:
    """Takes each batch through `convert`, on any thread, and then through `add`, in order."""

    def __init__(
        self, table: TableReader, columns: FeatureColumns, workspace: Workspace, *, of_edges: bool = False
    ) -> None:
        self._table, self._columns, self._workspace, self._of_edges = table, columns, workspace, of_edges
        self._numbers: GrowingArray | None = None
        self._codes = workspace.new_array(np.int32, (len(columns.categorical),)) if columns.categorical else None
        self._texts: list[dict[str, int]] = [{} for _ in columns.categorical]

    def convert(self, batch: RowBatch) -> tuple[Array, list[pa.DictionaryArray]]:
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
        """The same as `encoder().encode`, for a caller that keeps nothing else."""
        return self.encoder().encode(labels, seen, trained) if self._columns.used else None

    def encoder(self) -> TableEncoder:
        """After the last batch, and once only."""
        numbers, codes = (cells.finish() if cells else None for cells in (self._numbers, self._codes))
        none = np.empty((next((len(cells) for cells in (numbers, codes) if cells is not None), 0), 0), np.float32)
        cells = none if numbers is None else numbers, none if codes is None else codes
        return TableEncoder(self._table, self._columns, cells, self._texts, self._workspace, self._of_edges)


def _with_gaps(batch: RowBatch, columns: list[int]) -> Array:
    """float32 [rows, width], with NaN where a number is missing."""
    if (cells := batch.stacked(columns)) is not None and pa.types.is_string(cells.type):
        numbers = _plain_numbers(batch.table, cells)
        if numbers is not None:
            return np.ascontiguousarray(numbers.reshape(len(columns), -1).T)
    with suppress(InputError):
        return values.feature_matrix(batch, columns)
    return np.hstack([_column_with_gaps(batch, column) for column in columns])


def _plain_numbers(table: TableReader, cells: pa.Array) -> Array | None:
    """None unless each is missing, or is written plainly and fits."""
    for gaps in (False, True):
        if gaps:
            cells = pc.if_else(pc.is_in(pc.ascii_lower(cells), pa.array(MISSING_WORDS)), None, cells)
        if (numbers := values.plain_numbers(table, cells)) is not None:
            with np.errstate(over="ignore"):
                numbers = numbers.astype(np.float32)
            return None if np.isinf(numbers).any() else numbers
    return None


def _column_with_gaps(batch: RowBatch, column: int) -> Array:
    array = batch.columns[column]
    if values.is_list(array):
        return values.feature_matrix(batch, [column])
    return numbers_with_gaps(batch, column)[:, None]


def numbers_with_gaps(batch: RowBatch, column: int, *more_words: str) -> Array:
    """float32 [rows], with NaN for a blank, NA and the like."""
    array = batch.columns[column]
    if pa.types.is_string(array.type):
        words = pa.array([*MISSING_WORDS, *more_words])
        array = pc.if_else(pc.is_in(pc.utf8_lower(pc.utf8_trim_whitespace(array)), words), "", array)
    numbers = values.numbers(RowBatch(batch.table, {column: array}, batch.place), column)
    missing = np.isnan(numbers)
    narrow = as_float32(
        np.where(missing, 0, numbers), lambda row: f"{batch.place(row)}, {batch.table.describe(column)}"
    )
    return np.where(missing, np.float32("nan"), narrow)

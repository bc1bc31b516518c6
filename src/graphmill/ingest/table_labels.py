"""A table's columns of labels and of splits."""

import re
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from graphmill.ingest.label_rules import MANY_VALUES, NUMBER, UNLABELLED_WORDS, named_unlabelled
from graphmill.ingest.labels import MAX_CLASSES, Labels, check_classes, judge_numbers, labels_from_texts, measurements
from graphmill.ingest.options import Options
from graphmill.ingest.spelling import MISSING_WORDS
from graphmill.ingest.splits import NO_SPLIT, SPLIT_WORDS
from graphmill.ingest.table_features import listed, numbers_with_gaps
from graphmill.ingest.tables import RowBatch, TableReader, values
from graphmill.ingest.tables.table import LABEL_NAMES, MASK_NAMES, SPLIT_NAMES, plain
from graphmill.ingest.workspace import Array, log
from graphmill.store import Categories, Text
from graphmill.support.errors import InputError

_LIST_SEPARATOR = "\x1f"
_MOSTLY, _OWN_NAMES = 0.8, 0.95
_NO_SPLIT_WORDS = ("", "na", "nan", "none", "null", "unlabelled", "unlabeled")
_MINUS = -2  # A -1 in a column of 0 and 1 is no label, but without any 0 it means no.
_INDICATORS = {"1": 1, "1.0": 1, "true": 1, "yes": 1, "0": 0, "0.0": 0, "false": 0, "no": 0}
_INDICATORS |= {"-1": _MINUS, "-1.0": _MINUS} | dict.fromkeys(("", *UNLABELLED_WORDS), -1)


class LabelReader:
    """One column of classes, of lists of them or of numbers; or several columns of 0 and 1.

    Labels are collected as text until the whole column has told their kind. If they are numbers, it is read again.
    """

    def __init__(self, table: TableReader, columns: list[int], options: Options) -> None:
        self._table, self._columns, self._options = table, columns, options
        self._codes: list[Array] = []
        self._texts: dict[str, int] = {}
        self._separator = options.label_separator
        self._where = f"{table.path}, {table.describe(columns[0])}" if columns else ""
        if options.label_kind == "numbers" and (len(columns) > 1 or (columns and self._separator)):
            raise InputError(f"{self._where}: --label-kind numbers takes one column, with one number a row. Name one.")
        self._numeric = len(columns) == 1 and (options.label_kind == "numbers" or self._starts_with_fractions())
        self._read_again = False

    def add(self, batch: RowBatch) -> None:
        if self._numeric:
            self._codes.append(self._numbers(batch))
        elif len(self._columns) > 1:
            self._codes.append(np.stack([self._indicators(batch, column) for column in self._columns], axis=1))
        elif self._columns and not self._read_again:
            encoded = self._strings(batch, self._columns[0]).dictionary_encode()
            codes = [self._texts.setdefault(text, len(self._texts)) for text in encoded.dictionary.to_pylist()]
            self._codes.append(np.array(codes, np.int32)[encoded.indices.to_numpy()])
            if self._separator is None and (count := len(self._texts) - ("" in self._texts)) > MAX_CLASSES:
                self._read_again = self._guesses and self._as_numbers(list(self._texts)) is not None
                check_classes(0 if self._read_again else count, self._where)

    def finish(self) -> Labels | None:
        if not self._columns:
            return None
        codes, texts = np.concatenate(self._codes), list(self._texts)
        if len(self._columns) > 1:
            codes[codes == _MINUS] = -1 if (codes == 0).any() else 0
            return Categories(codes, Text.of(self._table.names[column] for column in self._columns))
        if self._read_again or (not self._numeric and self._guesses and self._are_measured(codes, texts)):
            codes, self._numeric = np.concatenate(list(self._table.read(self._columns, self._numbers))), True
        if self._numeric:
            if self._options.label_kind is None:
                log.info(f"{self._where}: the labels are taken as numbers, for regression (see --label-kind)")
            return measurements(codes, self._where, self._options.unlabelled)
        if self._separator == _LIST_SEPARATOR and (rows := _indicator_rows(texts)) is not None:
            return Categories(rows[codes], np.arange(rows.shape[1]))
        return labels_from_texts(codes, texts, self._where, self._options, self._separator)

    @property
    def _guesses(self) -> bool:
        return self._options.label_kind is None and self._separator is None

    def _starts_with_fractions(self) -> bool:
        """Many of those settle it at once, which spares reading the column twice."""
        sample, column = self._table.sample, self._columns[0]
        if not self._guesses or sample is None or values.is_list(sample.columns[column]):
            return False
        numbers = self._as_numbers(values.texts(sample, column).unique().to_pylist())
        distinct = np.empty(0) if numbers is None else np.unique(numbers[np.isfinite(numbers)])
        return len(distinct) > MANY_VALUES + 1 and bool((distinct != np.floor(distinct)).any())

    def _are_measured(self, codes: Array, texts: list[str]) -> bool:
        if (numbers := self._as_numbers(texts)) is None:
            return False
        filled = ~np.isnan(numbers)
        distinct, inverse = np.unique(numbers[filled], return_inverse=True)
        counts = np.bincount(inverse, np.bincount(codes, minlength=len(texts))[filled], len(distinct))
        return judge_numbers(distinct, counts, self._where, self._options.unlabelled)

    def _as_numbers(self, texts: list[str]) -> Array | None:
        """None unless most are numbers. A stray word is NaN here, and is reported when they are read as numbers."""
        column, blank = self._columns[0], {"", *self._blank_words}
        cells = pa.array(["" if text.casefold() in blank else text for text in texts], pa.string())
        batch = RowBatch(self._table, {column: cells}, lambda _: self._where)
        if values.numeric_share(batch, column) < _MOSTLY or any(re.fullmatch("0[0-9]+", text) for text in texts):
            return None  # Only codes are written with zeros in front.
        try:
            return values.numbers(batch, column)
        except InputError:
            digits = (re.sub("[^-+.0-9eE]", "", text) for text in cells.to_pylist())
            return np.array([float(text) if NUMBER.fullmatch(text) else np.nan for text in digits])

    @property
    def _blank_words(self) -> list[str]:
        named = named_unlabelled(self._options.unlabelled or "")
        return [*MISSING_WORDS, *UNLABELLED_WORDS, *(text.lower() for text in named)]

    def _numbers(self, batch: RowBatch) -> Array:
        return numbers_with_gaps(batch, self._columns[0], *self._blank_words)

    def _strings(self, batch: RowBatch, column: int) -> pa.Array:
        array = batch.columns[column]
        if not values.is_list(array):
            return values.texts(batch, column)
        self._separator = _LIST_SEPARATOR
        try:
            joined = pc.binary_join(array.cast(pa.list_(pa.string())), _LIST_SEPARATOR)
        except pa.ArrowException:
            raise batch.fault(0, column, f"holds {array.type} values. Give lists of text or of integers.") from None
        # An empty list is a node of no class, which is not the same as a node whose classes are not known.
        return pc.if_else(pc.equal(joined, ""), _LIST_SEPARATOR, joined).fill_null("")

    def _indicators(self, batch: RowBatch, column: int) -> Array:
        meanings = _INDICATORS | {text.casefold(): -1 for text in named_unlabelled(self._options.unlabelled or "")}
        return _coded(batch, column, meanings, "is not 0 or 1, as labels in several columns must be. Correct it.")


def _indicator_rows(texts: list[str]) -> Array | None:
    """Lists that all have one length and hold only 0 and 1 mark classes; they do not name them."""
    lists = [text.split(_LIST_SEPARATOR) for text in texts]
    filled = [cells for cells in lists if cells != [""]]
    if len(set(map(len, filled))) != 1 or len(filled[0]) < 2:
        return None
    if not {cell for cells in filled for cell in cells} <= {"0", "1", "true", "false"}:
        return None
    return np.array([[-1] * len(filled[0]) if row == [""] else [_INDICATORS[c] for c in row] for row in lists], np.int8)


def label_column(table: TableReader) -> int | None:
    """The one that is called so, unless it holds captions, as Gephi's does: nearly every node has its own."""
    column, sample = table.choose(None, "--label", LABEL_NAMES), table.sample
    if column is None or sample is None or values.is_list(sample.columns[column]):
        return column
    is_gephi = table.names[column] == "Label" and "Id" in table.names

    def are_captions(texts: pa.Array) -> bool:
        filled = texts.filter(pc.not_equal(texts, ""))
        if is_gephi:
            return bool(pc.count_distinct(filled).as_py() >= _MOSTLY * len(filled))
        return len(filled) >= MANY_VALUES and pc.count_distinct(filled).as_py() >= _OWN_NAMES * len(filled)

    texts = values.texts(sample, column)
    is_id = is_gephi and texts == values.texts(sample, table.names.index("Id"))
    if not are_captions(texts) or (values.numeric_share(sample, column) >= _MOSTLY and not is_id):
        return column
    if not are_captions(pa.chunked_array(table.read([column], lambda batch: values.texts(batch, column)))):
        return column
    log.info(f"{table.path}, {table.describe(column)}: names each node, and is not taken for a class (see --label)")
    return None


def split_columns(table: TableReader, named: str | None, flag: str) -> list[int]:
    """The one that a flag names, or that is called split; else the masks, one for each split."""
    if (column := table.choose(named, flag, SPLIT_NAMES)) is not None and plain(table.names[column]) not in MASK_NAMES:
        return [column]
    masks = [at for name in MASK_NAMES for at in table.columns_called(name, plain)]
    if masks:
        log.info(f"{table.path}: the splits are its masks, {listed(table, masks)}")
    return masks


def split_codes(batch: RowBatch, columns: list[int]) -> Array:
    if plain(batch.table.names[columns[0]]) not in MASK_NAMES:
        return _named_splits(batch, columns[0])
    codes = np.full(len(batch), NO_SPLIT, np.int8)
    for column in columns:
        marked = _coded(batch, column, _INDICATORS, "is not true or false, as a mask must be. Correct it.") == 1
        if (twice := marked & (codes != NO_SPLIT)).any():
            raise batch.fault(int(twice.argmax()), column, "the row is in another split too. Mark it in one mask.")
        codes[marked] = SPLIT_WORDS[MASK_NAMES[plain(batch.table.names[column])]]
    return codes


def _named_splits(batch: RowBatch, column: int) -> Array:
    meanings = SPLIT_WORDS | dict.fromkeys(_NO_SPLIT_WORDS, NO_SPLIT)
    remedy = "Write train, valid or test, or leave it blank. To split by a column of times, name it with --time."
    return _coded(batch, column, meanings, f"is not a split. {remedy}")


def _coded(batch: RowBatch, column: int, meanings: dict[str, int], complaint: str) -> Array:
    strings = values.texts(batch, column)
    encoded = strings.dictionary_encode()
    codes: list[Any] = []
    for text in encoded.dictionary.to_pylist():
        codes.append(meanings.get(text.strip().casefold()))
        if codes[-1] is None:
            raise batch.fault(pc.index(strings, text).as_py(), column, f"{text[:80]!r} {complaint}")
    return np.asarray(np.array(codes, np.int8)[encoded.indices.to_numpy()])

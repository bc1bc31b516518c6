"""A table's columns of labels and of splits."""

from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from graphmill.ingest.labels import NUMBER, Labels, are_measurements, check_classes, labels_from_texts
from graphmill.ingest.options import Options
from graphmill.ingest.splits import NO_SPLIT, SPLIT_WORDS
from graphmill.ingest.table_features import numbers_with_gaps
from graphmill.ingest.tables import Batch, Table, values
from graphmill.ingest.workspace import Array, log
from graphmill.store import Categories, Text
from graphmill.support.errors import InputError

_LIST_SEPARATOR = "\x1f"
_MOSTLY = 0.8
_NO_SPLIT_WORDS = ("", "na", "nan", "none", "null", "unlabelled", "unlabeled")
_INDICATORS = {"1": 1, "1.0": 1, "true": 1, "yes": 1, "0": 0, "0.0": 0, "false": 0, "no": 0, "": -1, "-1": -1}


class LabelReader:
    """One column of classes, of lists of them or of numbers; or several columns of 0 and 1."""

    def __init__(self, table: Table, columns: list[int], options: Options) -> None:
        self._table, self._columns, self._options = table, columns, options
        self._codes: list[Array] = []
        self._texts: dict[str, int] = {}
        self._separator = options.label_separator
        self._where = f"{table.path}, {table.describe(columns[0])}" if columns else ""
        self._numeric = bool(columns) and self._holds_numbers()

    def add(self, batch: Batch) -> None:
        if self._numeric:
            self._codes.append(self._numbers(batch))
        elif len(self._columns) > 1:
            self._codes.append(np.stack([self._indicators(batch, column) for column in self._columns], axis=1))
        elif self._columns:
            encoded = self._strings(batch, self._columns[0]).dictionary_encode()
            codes = [self._texts.setdefault(text, len(self._texts)) for text in encoded.dictionary.to_pylist()]
            self._codes.append(np.array(codes, np.int32)[encoded.indices.to_numpy()])
            if self._separator is None:
                check_classes(len(self._texts) - ("" in self._texts), self._where)

    def finish(self) -> Labels | None:
        if not self._columns:
            return None
        codes, texts = np.concatenate(self._codes), list(self._texts)
        if self._numeric:
            return codes
        if len(self._columns) > 1:
            return Categories(codes, Text.of(self._table.names[column] for column in self._columns))
        if self._separator == _LIST_SEPARATOR and (rows := _indicator_rows(texts)) is not None:
            return Categories(rows[codes], np.arange(rows.shape[1]))
        unlabelled = self._options.unlabelled
        return labels_from_texts(codes, texts, self._where, separator=self._separator, unlabelled=unlabelled)

    def _holds_numbers(self) -> bool:
        kind, sample, (column, *others) = self._options.label_kind, self._table.sample, self._columns
        if kind == "numbers" and (others or self._separator):
            raise InputError(f"{self._where}: --label-kind numbers takes one column, with one number a row. Name one.")
        if kind or others or self._separator or sample is None or values.is_list(sample.columns[column]):
            return kind == "numbers"
        try:
            measured = values.numeric_share(sample, column) >= _MOSTLY and are_measurements(self._numbers(sample))
        except InputError:  # A stray word among measurements is reported, and does not make each of them a class.
            texts = values.texts(sample, column).to_pylist()
            plain = [float(text) for text in texts if NUMBER.fullmatch(text)]
            measured = len(plain) >= _MOSTLY * sum(map(bool, texts)) and are_measurements(np.array(plain))
        if measured:
            log.info(f"{self._where}: the labels are taken as numbers, for regression (see --label-kind)")
        return measured

    def _numbers(self, batch: Batch) -> Array:
        return numbers_with_gaps(batch, self._columns[0], (self._options.unlabelled or "").lower())

    def _strings(self, batch: Batch, column: int) -> pa.Array:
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

    def _indicators(self, batch: Batch, column: int) -> Array:
        meanings = _INDICATORS | {(self._options.unlabelled or "").casefold(): -1}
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


def split_codes(batch: Batch, column: int) -> Array:
    meanings = SPLIT_WORDS | dict.fromkeys(_NO_SPLIT_WORDS, NO_SPLIT)
    remedy = "Write train, valid or test, or leave it blank. To split by a column of times, name it with --time."
    return _coded(batch, column, meanings, f"is not a split. {remedy}")


def _coded(batch: Batch, column: int, meanings: dict[str, int], complaint: str) -> Array:
    strings = values.texts(batch, column)
    encoded = strings.dictionary_encode()
    codes: list[Any] = []
    for text in encoded.dictionary.to_pylist():
        codes.append(meanings.get(text.strip().casefold()))
        if codes[-1] is None:
            raise batch.fault(pc.index(strings, text).as_py(), column, f"{text[:80]!r} {complaint}")
    return np.asarray(np.array(codes, np.int8)[encoded.indices.to_numpy()])

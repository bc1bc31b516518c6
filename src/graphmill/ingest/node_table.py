"""The table of --nodes: ids, labels, splits, times, and features where it has numbers."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from graphmill.ingest.features import FeatureRows
from graphmill.ingest.labels import check_classes, labels_from_texts
from graphmill.ingest.options import Options
from graphmill.ingest.splits import BY_TIME, NO_SPLIT, RANDOM, SPLIT_WORDS, GivenSplits
from graphmill.ingest.tables import Batch, Table, values
from graphmill.ingest.tables.table import ID_NAMES, LABEL_NAMES, SPLIT_NAMES, plain
from graphmill.ingest.tables.times import TimeColumn
from graphmill.ingest.vocabulary import Vocabulary
from graphmill.ingest.workspace import Array, GrowingArray, Workspace, log
from graphmill.store import Categories, Text
from graphmill.support.errors import InputError

_LIST_SEPARATOR = "\x1f"
_NO_SPLIT_WORDS = ("", "na", "nan", "none", "null", "unlabelled", "unlabeled")
_LIKE_LABELS = ("class", "target", "y", "category", "mltarget")
_INDICATORS = {"1": 1, "1.0": 1, "true": 1, "yes": 1, "0": 0, "0.0": 0, "false": 0, "no": 0, "": -1, "-1": -1}


@dataclass
class NodeData:
    """A row for each row of the table."""

    count: int = 0
    labels: Categories | None = None
    splits: GivenSplits | None = None
    times: Array | None = None
    features: FeatureRows | None = None


@dataclass
class NodeColumns:
    id: int
    labels: list[int]
    split: int | None
    time: TimeColumn | None
    features: list[int] = field(default_factory=list)

    @property
    def used(self) -> set[int]:
        optional = self.split, self.time.column if self.time else None
        return {self.id, *self.labels, *self.features, *(column for column in optional if column is not None)}


def choose_node_columns(table: Table, options: Options, time: int | None, *, with_features: bool) -> NodeColumns:
    if table.sample is None:
        raise InputError(f"{table.path}: has no rows. Give a row for each node, or leave out --nodes.")
    if options.label is not None:
        labels = column_list(table, options.label, "--label")
    else:
        labels = [column for column in [table.choose(None, "--label", LABEL_NAMES)] if column is not None]
    rule = options.split in (RANDOM, BY_TIME)
    split = table.choose(None if rule else options.split, "--split", SPLIT_NAMES)
    identifier = table.choose(options.id, "--id", ID_NAMES)
    if identifier is None:
        taken = {*labels, split, time}
        identifier = next((column for column in range(len(table.names)) if column not in taken), 0)
        following = identifier + 1
        # A nameless first column is the id, unless it merely counts the rows of a table whose ids follow.
        if table.is_row_counter(identifier) and following < len(table.names) and following not in taken:
            is_text = values.numeric_share(table.sample, following) < 0.5
            counts = values.numeric_share(table.sample, identifier) == 1
            identifier += counts and (is_text or plain(table.names[following]).endswith("id"))
    if identifier in labels:
        raise InputError(
            f"{table.path}: {table.describe(identifier)} is both the id and the label. Set --id or --label."
        )
    times = None if time is None else TimeColumn(table, time, options.time_format)
    columns = NodeColumns(identifier, labels, split, times)
    if with_features:
        # Labels and splits stay out of the features even when another column was chosen: they would give it away.
        telling = {number for number, name in enumerate(table.names) if plain(name) in (*LABEL_NAMES, *SPLIT_NAMES)}
        columns.features = choose_features(table, options, columns.used | telling)
        if set(columns.features) & set(labels):
            raise InputError(f"{table.path}: the label is among --feature-columns, which gives it away. Leave it out.")
    if rule:
        columns.split = None
    if not labels:
        likely = next((name for name in table.names if plain(name) in _LIKE_LABELS), "COLUMN")
        log.warning(f"{table.path}: no column is called label, so the nodes have no labels. Try --label {likely}")
    return columns


def column_list(table: Table, names: str, flag: str) -> list[int]:
    """The columns in a flag's value: one, whose name may hold commas, or several."""
    if names in table.names:
        return [table.require(names, flag)]
    return list(dict.fromkeys(table.require(name.strip(), flag) for name in names.split(",") if names))


def choose_features(table: Table, options: Options, taken: set[int]) -> list[int]:
    """A column that is mostly numbers is taken, so that a stray word in it is reported and not overlooked."""
    if options.feature_columns is not None:
        return column_list(table, options.feature_columns, "--feature-columns")
    assert table.sample is not None
    others = [column for column in range(len(table.names)) if column not in taken and not table.is_row_counter(column)]
    numeric = [column for column in others if values.numeric_share(table.sample, column) >= 0.5]
    if numeric:
        log.info(
            f"{table.path}: the features are its numeric columns, {_listed(table, numeric)} (see --feature-columns)"
        )
    if unused := sorted(set(others) - set(numeric)):
        log.info(f"{table.path}: not numeric, so not taken as features: {_listed(table, unused)}")
    return numeric


def read_nodes(
    table: Table, columns: NodeColumns, vocabulary: Vocabulary, options: Options, workspace: Workspace
) -> NodeData:
    labels = _Labels(table, columns.labels, options)
    splits, times = [], []
    features: GrowingArray | None = None

    def convert(batch: Batch) -> tuple[Batch, values.Keys, Array | None]:
        matrix = values.feature_matrix(batch, columns.features) if columns.features else None
        return batch, values.ids(batch, columns.id), matrix

    for batch, keys, matrix in table.read(columns.used, convert):
        first = vocabulary.count
        repeated = vocabulary.number(keys) != np.arange(first, first + len(batch))
        if repeated.any():
            row = int(np.argmax(repeated))
            name = values.texts(batch, columns.id)[row].as_py()
            message = f"the id {name!r} is repeated. Give each node one row, or name the column of ids with --id."
            raise batch.fault(row, columns.id, message)
        labels.add(batch)
        if columns.split is not None:
            splits.append(_split_codes(batch, columns.split))
        if columns.time:
            times.append(columns.time.read(batch, required=False))
        if matrix is not None:
            features = features or workspace.new_array(np.float32, matrix.shape[1:])
            features.append(matrix)

    if plain(last := vocabulary.name(vocabulary.count - 1)) in ("total", "totals", "grandtotal", "sum"):
        log.warning(f"{table.path}: its last row, {last!r}, is taken as a node. If it is a total, remove it.")
    data = NodeData(vocabulary.count, labels.finish(), times=np.concatenate(times) if times else None)
    if columns.split is not None:
        codes = np.concatenate(splits)
        named = frozenset(np.unique(codes).tolist()) - {NO_SPLIT}
        data.splits = GivenSplits(codes, named, f"{table.path}, {table.describe(columns.split)}")
    if features:
        data.features = FeatureRows(features.finish(), str(table.path), np.arange(data.count, dtype=np.int32))
    return data


class _Labels:
    """One column of classes, or of lists of them; or several columns of 0 and 1."""

    def __init__(self, table: Table, columns: list[int], options: Options) -> None:
        self._table, self._columns, self._options = table, columns, options
        self._codes: list[Array] = []
        self._texts: dict[str, int] = {}
        self._separator = options.label_separator
        self._where = f"{table.path}, {table.describe(columns[0])}" if columns else ""

    def add(self, batch: Batch) -> None:
        if len(self._columns) > 1:
            self._codes.append(np.stack([self._indicators(batch, column) for column in self._columns], axis=1))
        elif self._columns:
            encoded = self._strings(batch, self._columns[0]).dictionary_encode()
            codes = [self._texts.setdefault(text, len(self._texts)) for text in encoded.dictionary.to_pylist()]
            self._codes.append(np.array(codes, np.int32)[encoded.indices.to_numpy()])
            if self._separator is None:
                check_classes(len(self._texts) - ("" in self._texts), self._where)

    def finish(self) -> Categories | None:
        if not self._columns:
            return None
        codes, texts = np.concatenate(self._codes), list(self._texts)
        if len(self._columns) > 1:
            return Categories(codes, Text.of(self._table.names[column] for column in self._columns))
        if self._separator == _LIST_SEPARATOR and (rows := _indicator_rows(texts)) is not None:
            return Categories(rows[codes], np.arange(rows.shape[1]))
        unlabelled = self._options.unlabelled
        return labels_from_texts(codes, texts, self._where, separator=self._separator, unlabelled=unlabelled)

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


def _split_codes(batch: Batch, column: int) -> Array:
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


def _listed(table: Table, columns: list[int]) -> str:
    names = [repr(table.names[column]) for column in columns]
    return ", ".join(names) if len(names) <= 12 else f"{', '.join(names[:3])} ... {names[-1]} ({len(names):,} in all)"

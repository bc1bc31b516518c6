"""The file of --features: rows in the order of the nodes, or keyed by id."""

from pathlib import Path
from typing import Any

import numpy as np

from graphmill.ingest.array_files import NamedArrays, load_npy, read_feature_arrays
from graphmill.ingest.encoding import Encoding
from graphmill.ingest.features import FeatureRows, dense_rows
from graphmill.ingest.id_columns import IdColumns
from graphmill.ingest.json_features import read_json_features
from graphmill.ingest.options import Options
from graphmill.ingest.table_encoder import FeatureColumns
from graphmill.ingest.table_features import FeatureReader, choose_columns, column_list, numeric_columns
from graphmill.ingest.tables import RowBatch, TableReader, file_format, open_table, values
from graphmill.ingest.tables.streams import plain_name
from graphmill.ingest.tables.table import ID_NAMES, TELLING_NAMES, plain
from graphmill.ingest.vocabulary import VocabularyBuilder
from graphmill.ingest.workspace import Array, GrowingArray, Workspace, log
from graphmill.support.errors import InputError


class FeatureFile:
    """Arrays are opened at once, so that a wrong length is found before the edges are read. Ids wait for those."""

    def __init__(self, path: Path, options: Options, workspace: Workspace) -> None:
        self.path, self._options, self._workspace = path, options, workspace
        self.array: FeatureRows | None = None
        self._table: TableReader | None = None
        form = file_format(path, options.encoding)
        if form == "npy":
            self.array = dense_rows(load_npy(path), str(path))
        elif form == "npz":
            self.array = read_feature_arrays(NamedArrays(path, workspace), workspace)
        elif form != "JSON" and not (form == "text" and plain_name(path).suffix == ".json"):
            self._table = open_table(path, "features", options, workspace)
        if options.feature_columns and not self._table:
            raise InputError(f"{path}: has no columns for --feature-columns to name. Leave that out, or give a table.")

    def read(self, vocabulary: VocabularyBuilder, id_name: str | None, *, add_ids: bool) -> FeatureRows:
        """`id_name` is what the table of nodes calls its ids. With `add_ids`, an id that is new becomes a node.

        A table's columns come in its own order.
        """
        if self.array:
            return self.array
        known = vocabulary.count

        def number(keys: values.Keys) -> Array:
            return vocabulary.number(keys, add=add_ids)

        if self._table:
            key = self._key(self._table, id_name, vocabulary)
            columns = self._feature_columns(self._table, key, None).numeric
            columns = sorted(columns) if self._options.feature_columns is None else columns
            matrix, nodes = self._read_table(self._table, key, columns, vocabulary, add_ids)
            rows = FeatureRows(matrix, str(self.path), nodes)
        else:
            rows = read_json_features(self.path, number, self._options, self._workspace)
        return self._checked(rows, known, vocabulary)

    def add_ids_to(self, ids: IdColumns, id_name: str | None) -> None:
        if (
            self._table
            and self._table.named
            and (key := _named_key(self._table, id_name or self._options.id)) is not None
        ):
            ids.add(self._table, key)

    def read_columns(
        self,
        vocabulary: VocabularyBuilder,
        ids: IdColumns,
        id_name: str | None,
        fixed: Encoding | None,
        *,
        add_ids: bool,
    ) -> tuple[FeatureRows, FeatureReader | None]:
        """As `read`, but a table's named columns wait in a reader to be encoded, and its rows are then empty."""
        table, known = self._table, vocabulary.count
        if table is None or not table.named:
            return self.read(vocabulary, id_name, add_ids=add_ids), None
        key = self._key(table, id_name, vocabulary)
        columns = self._feature_columns(table, key, fixed)
        columns.gaps = bool(fixed and fixed.prepared)
        reader, nodes, count = FeatureReader(table, columns, self._workspace), [], 0

        def convert(batch: RowBatch) -> tuple[values.Keys | None, tuple[Array, list[Any]]]:
            return None if key is None else ids.keys(batch, key), reader.convert(batch)

        for keys, cells in table.read(columns.used if key is None else [key, *columns.used], convert):
            reader.add(cells)
            count += len(cells[0])
            if keys is not None:
                nodes.append(vocabulary.number(keys, add=add_ids))
        rows = FeatureRows(np.empty((count, 0)), str(self.path), np.concatenate(nodes) if nodes else None)
        return self._checked(rows, known, vocabulary), reader

    def _key(self, table: TableReader, id_name: str | None, vocabulary: VocabularyBuilder) -> int | None:
        """Without a table of nodes, --id can only mean a column of this one."""
        if id_name is None and self._options.id and table.sample:
            return table.require(self._options.id, "--id")
        return _key_column(table, id_name, vocabulary)

    def _checked(self, rows: FeatureRows, known: int, vocabulary: VocabularyBuilder) -> FeatureRows:
        """`known` ids were there before this file's."""
        if rows.nodes is None:
            return rows
        if known and not ((rows.nodes >= 0) & (rows.nodes < known)).any():
            raise InputError(
                f"{self.path}: none of its ids is a node's id, such as {vocabulary.name(0)!r}. "
                "Write them the same way in every file."
            )
        rows_of = np.bincount(rows.nodes[rows.nodes >= 0], minlength=1)
        if rows_of.max() > 1:
            name = vocabulary.name(int(rows_of.argmax()))
            raise InputError(f"{self.path}: the id {name!r} is repeated. Give each node's features once.")
        unknown = np.count_nonzero(rows.nodes < 0)
        self._workspace.count("features_without_node", unknown, "rows of features whose id is no node's (left out)")
        return rows

    def _feature_columns(self, table: TableReader, key: int | None, fixed: Encoding | None) -> FeatureColumns:
        options = self._options
        named = {plain(name) for flag in (options.label, options.split) if flag for name in flag.split(",")}
        telling = {*TELLING_NAMES, *(name for name in named if not name.isdigit())}
        taken = {column for column, name in enumerate(table.names) if plain(name) in telling or column == key}
        if options.feature_columns is None or fixed:
            columns = choose_columns(table, None, "--feature-columns", "", taken, fixed)
        else:
            columns = FeatureColumns(column_list(table, options.feature_columns, "--feature-columns"))
            numeric_columns(table, columns.numeric)  # for its vectors
        if not columns.used:
            raise InputError(f"{table.path}: has no numeric columns beside the id. Give each feature a column.")
        return columns

    def _read_table(
        self, table: TableReader, key: int | None, columns: list[int], vocabulary: VocabularyBuilder, add_ids: bool
    ) -> tuple[Array, Array | None]:
        def convert(batch: RowBatch) -> tuple[values.Keys | None, Array]:
            return None if key is None else values.ids(batch, key), values.feature_matrix(batch, columns)

        matrix: GrowingArray | None = None
        nodes = []
        for keys, rows in table.read(columns if key is None else [key, *columns], convert):
            matrix = matrix or self._workspace.new_array(np.float32, rows.shape[1:])
            matrix.append(rows)
            if keys is not None:
                nodes.append(vocabulary.number(keys, add=add_ids))
        assert matrix is not None
        return matrix.finish(), np.concatenate(nodes) if nodes else None


def _named_key(table: TableReader, id_name: str | None) -> int | None:
    named = table.find(id_name) if id_name and table.named and not id_name.isdigit() else None
    return named if named is not None else table.choose(None, "--id", ID_NAMES)


def _key_column(table: TableReader, id_name: str | None, vocabulary: VocabularyBuilder) -> int | None:
    """The column of ids: one named like it, else the first if it holds ids. None if the table is all features."""
    sample = table.sample
    if sample is None:
        raise InputError(f"{table.path}: has no rows. Give a row of features for each node.")
    if (key := _named_key(table, id_name)) is not None:
        return key
    counters = [column for column in range(len(table.names)) if table.is_row_counter(column)]
    for column in dict.fromkeys([*([1] if 0 in counters and len(table.names) > 2 else []), 0, *counters]):
        if values.is_list(sample.columns[column]) or len(table.names) == 1:
            continue
        strings = values.texts(sample, column)
        known = (vocabulary.number(values.keys_of(strings), add=False) >= 0).mean() >= 0.5
        if (known and len(strings.unique()) > 0.9 * len(strings)) or values.numeric_share(sample, column) < 0.5:
            log.info(f"{table.path}: {table.describe(column)} is taken as the id")
            return column
    log.info(f"{table.path}: has no column of ids, so its rows are taken in the order of the nodes")
    return None

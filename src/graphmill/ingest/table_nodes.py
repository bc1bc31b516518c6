"""The nodes of one type: those that a table lists, and those that edges or features add."""

import logging
from dataclasses import replace
from pathlib import Path

import numpy as np

from graphmill.ingest.arrays import unless_numbers
from graphmill.ingest.dates import AS_OF
from graphmill.ingest.encoding import Encoding
from graphmill.ingest.feature_files import FeatureFile
from graphmill.ingest.features import FeatureRows, check_length
from graphmill.ingest.id_columns import IdColumns, check_respelled
from graphmill.ingest.labels import spread_labels
from graphmill.ingest.node_table import NodeData, choose_node_columns, read_nodes
from graphmill.ingest.options import Options
from graphmill.ingest.parts import Parts, TableFeatures
from graphmill.ingest.splits import BY_TIME, NO_SPLIT, RANDOM
from graphmill.ingest.tables import TableReader
from graphmill.ingest.vocabulary import VocabularyBuilder
from graphmill.ingest.workspace import Array, Workspace
from graphmill.store import TIME, Names, Text
from graphmill.support.errors import InputError


class TableNodes:
    """`read` comes before the edges, and `finish` after them."""

    def __init__(
        self,
        table: TableReader | None,
        features: Path | None,
        options: Options,
        workspace: Workspace,
        ids: IdColumns | None = None,
    ) -> None:
        self._fixed: Encoding | None = None
        self.table, self.vocabulary, self._options, self._workspace = (
            table,
            VocabularyBuilder(workspace),
            options,
            workspace,
        )
        self._features = FeatureFile(features, options, workspace) if features else None
        self.ids = ids or IdColumns()  # The tables of edges add their ends before `read`.
        self._data = NodeData()
        self._id_name: str | None = None
        self._time_names: dict[str, str] = {}
        self._renumber: Array | None = None

    @property
    def listed(self) -> int:
        """How many the table has."""
        return self._data.count

    def read(self, time: int | None, fixed: Encoding | None, *, typed: bool = False) -> None:
        table, features, options, self._fixed = self.table, self._features, self._options, fixed
        if features and options.categorical:
            raise InputError(
                f"{features.path}: holds the features, so --categorical {options.categorical} would add none. "
                "Put them all in the table of nodes, or leave it out."
            )
        if table is None:
            _refuse_node_flags(options)
            self._settle_ids()
            return
        columns = choose_node_columns(
            table,
            options,
            time,
            with_features=features is None,
            fixed=fixed,
            typed=typed,
            apart=self.ids.reserved(table),
        )
        self._id_name = table.names[columns.id]
        self.ids.add(table, columns.id)
        self._settle_ids()
        self._data = read_nodes(table, columns, self.vocabulary, self.ids, options, self._workspace)
        times = {TIME: columns.time, AS_OF: columns.as_of}
        self._time_names = {role: table.names[one.column] for role, one in times.items() if one}
        if features and features.array:
            check_length(len(features.array.matrix), str(features.path), self.listed, str(table.path))

    def _settle_ids(self) -> None:
        if self._features:
            self._features.add_ids_to(self.ids, self._id_name)
        self.ids.settle()

    def check_matched(self, lowest: int, edges: Path) -> None:
        """`lowest` is the lowest number that a table of edges was given."""
        if self.table and lowest >= self.listed:
            stray, listed = self.vocabulary.name(self.listed), self.vocabulary.name(0)
            raise InputError(
                f"{edges}: none of its ids, such as {stray!r}, is among those of {self.table.path}, such as "
                f"{listed!r}. Write them the same way, or name the right columns with --src, --dst and --id."
            )

    def finish(self, edges: str) -> Parts:
        """Without edges. `edges` says where those came from."""
        table, data, vocabulary = self.table, self._data, self.vocabulary
        with_edges = vocabulary.count
        rows, reader = None, data.features
        if self._features:
            rows, reader = self._features.read_columns(
                vocabulary, self.ids, self._id_name, self._fixed, add_ids=not table
            )
        elif reader and table:
            rows = FeatureRows(np.empty((data.count, 0)), str(table.path))
        if rows and rows.nodes is None and table:
            check_length(len(rows.matrix), rows.where, data.count, str(table.path))
            rows = replace(rows, nodes=np.arange(data.count, dtype=np.int32))
        elif rows and rows.nodes is None:
            vocabulary.number(np.arange(len(rows.matrix)))
        ids, self._renumber = vocabulary.finish(fixed=data.count)
        if rows and rows.nodes is None:
            _check_row_numbers(ids, rows, edges)
        elif rows and rows.nodes is not None and self._renumber is not None:
            rows = replace(rows, nodes=np.where(rows.nodes < 0, -1, self._renumber[rows.nodes]))

        extra, where = with_edges - data.count if table else 0, str(table.path) if table else edges
        if extra:
            check_respelled(ids, data.count, where)
        notice = f"ids in the edges but not in {where}, such as {str(ids[data.count])!r}" if extra else ""
        self._workspace.count("ids_only_in_edges", extra, f"{notice} (added as nodes)", logging.WARNING)
        parts = Parts(where, len(ids), (), unless_numbers(ids), rows, data.labels, time_names=self._time_names)
        if rows and reader:
            nodes = np.arange(len(rows.matrix), dtype=np.int32) if rows.nodes is None else rows.nodes
            parts.features, parts.table = None, TableFeatures(reader.encoder, rows.where, nodes)
        parts.as_of = None if AS_OF in data.dates else self._options.as_of
        parts.columns = {name: _with_blank_times(times, extra) for name, times in data.dates.items()}
        if data.labels is not None and extra:
            parts.labels = spread_labels(data.labels, np.arange(data.count), len(ids))
        if data.splits:
            parts.splits = replace(data.splits, codes=_extended(data.splits.codes, extra, NO_SPLIT))
        if data.times is not None:
            parts.times = _with_blank_times(data.times, extra)
        return parts

    def final(self, numbers: Array) -> Array:
        return numbers if self._renumber is None else self._renumber[numbers]


def _refuse_node_flags(options: Options) -> None:
    split = None if options.split in (RANDOM, BY_TIME) else options.split
    for flag, value in (("--label", options.label), ("--split", split), ("--node-time", options.node_time)):
        if value:
            raise InputError(f"{flag} {value}: names a column of the nodes' table. Give that table with --nodes.")


def _check_row_numbers(ids: Names, rows: FeatureRows, edges: str) -> None:
    """Without a table of nodes, row i of the features belongs to the id i."""
    count = len(rows.matrix)
    if len(ids) > count:
        if isinstance(ids, Text):
            numbers = set(map(str, range(count)))
            stray: object = next(name for name in map(ids.__getitem__, range(len(ids))) if name not in numbers)
        else:
            stray = int(ids[0] if ids[0] < 0 else ids[-1])
        raise InputError(
            f"{rows.where}: has {count:,} rows, for the ids 0 to {count - 1}, but {edges} has the id {stray!r}. "
            "Give a row for each node, or list the ids in the order of the rows with --nodes."
        )


def _with_blank_times(times: Array, extra: int) -> Array:
    return _extended(times, extra, np.datetime64("NaT") if times.dtype.kind == "M" else np.nan)


def _extended(column: Array, extra: int, fill: object) -> Array:
    if not extra:
        return column
    return np.concatenate([column, np.full((extra, *column.shape[1:]), fill, column.dtype if fill == -1 else None)])

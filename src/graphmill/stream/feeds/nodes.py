"""Tables of nodes and files of features, as records."""

from __future__ import annotations

import operator
from collections.abc import Callable, Container, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa

from graphmill.ingest.encoding import Encoding
from graphmill.ingest.feature_files import FeatureFile
from graphmill.ingest.features import build_features, check_length
from graphmill.ingest.fields import Number
from graphmill.ingest.labels import Labels
from graphmill.ingest.node_table import choose_id
from graphmill.ingest.options import Options
from graphmill.ingest.table_encoder import FeatureColumns
from graphmill.ingest.table_features import FeatureReader, choose_columns, column_list, listed
from graphmill.ingest.tables import RowBatch, TableReader, open_table, values
from graphmill.ingest.tables.headings import TIME_NAMES
from graphmill.ingest.tables.table import LABEL_NAMES, TELLING_NAMES, plain
from graphmill.ingest.tables.times import TimeColumn
from graphmill.ingest.vocabulary import VocabularyBuilder, as_strings
from graphmill.ingest.workspace import Workspace, log
from graphmill.store import Categories, SparseMatrix, Text
from graphmill.store.columns import names_to_arrow
from graphmill.store.records import UNDATED, Array, Records, hash_ids, strings
from graphmill.stream.clock import Interval
from graphmill.stream.config import EARLIER, Column, DataConfig
from graphmill.stream.feeds.meanings import name_labels, spell_ids
from graphmill.stream.feeds.times import moments_of
from graphmill.stream.feeds.wording import in_config_words
from graphmill.stream.ledger import Cursor, FeatureSchema, InputSchema
from graphmill.support.errors import InputError

MAX_FEATURES = 1 << 16

_ROWS_FOR_LIMITS = 100  # Fewer do not show what an outlier is.
_TIMES = "\0"  # among the names of the columns that notices were about
_Settled = tuple[FeatureSchema | None, dict[str, str], InputSchema | None]


@dataclass
class NodeReader:
    """It holds every slice to the columns of the first, so that one that moved is not taken for another."""

    data: DataConfig
    schema: FeatureSchema | None = None
    headings: dict[str, str] = field(default_factory=dict)
    interval: Interval | None = None  # Without one, no times are read.
    reading: InputSchema | None = None
    keeps_times: bool = False  # of triples too
    _said: set[str] = field(default_factory=set)
    _gained_fractions: bool = False

    @property
    def settled(self) -> _Settled:
        return self.schema, self.headings, self.reading

    @settled.setter
    def settled(self, settled: _Settled) -> None:
        self.schema, self.headings, self.reading = settled

    def noted_in(self, cursor: Cursor) -> Cursor:
        return msgspec.structs.replace(cursor, features=self.schema, headings=self.headings, reading=self.reading)

    def _spelled(self, *columns: pa.Array) -> list[pa.Array]:
        if self.reading is None:
            return list(columns)
        self.reading, spelled = spell_ids(self.reading, columns)
        self._gained_fractions |= self.reading.ids == "float" and any(map(operator.is_not, columns, spelled))
        return spelled

    def _note_unused(self, table: TableReader, used: Container[int | None], why: str) -> None:
        others = [at for at in range(len(table.names)) if at not in used and not table.is_row_counter(at)]
        if new := [at for at in others if table.names[at] not in self._said]:
            self._said.update(table.names[at] for at in new)
            log.warning(f"{table.path}: cannot use {listed(table, new)}: {why}")

    def _options(self) -> Options:
        """A slice may be too small to tell a header by. The names that earlier ones had do tell it."""
        return replace(self.data.options(), expected=tuple(self.headings.values()))

    def _heading(self, table: TableReader, key: str, given: str | None) -> str | None:
        earlier = self.headings.get(key)
        return earlier if given is None and earlier and table.named and table.find(earlier) is not None else given

    def _remember(self, table: TableReader, **columns: int) -> None:
        names = {key: table.names[at] for key, at in columns.items() if table.named and plain(table.names[at])}
        if len(names) == len(columns) and names.keys().isdisjoint(self.headings):
            self.headings = self.headings | names
            log.info(f"{table.path}: " + ", ".join(f"`data.{key}` is column {name!r}" for key, name in names.items()))

    @contextmanager
    def _reading_times(self, required: bool) -> Iterator[None]:
        try:
            yield
        except InputError as error:
            if required:
                raise
            if _TIMES not in self._said:
                self._said.add(_TIMES)
                log.warning(f"{error} Until then, such rows count as of their slice.")

    def _clock(
        self, table: TableReader, column: int | None, required: bool
    ) -> Callable[[RowBatch], Array | None] | None:
        """A slice in a folder has its time already, so a column there that holds none is no fault."""
        if column is None or self.interval is None:
            return None
        times = TimeColumn(table, column, self.data.time_format)

        def read(batch: RowBatch) -> Array | None:
            with self._reading_times(required):
                return times.read(batch, required=required)
            return None

        return read

    def _moments(self, where: object, parts: Sequence[Array | None], required: bool) -> Array | None:
        if self.interval is None or any(part is None for part in parts):
            return None
        times = np.concatenate([part for part in parts if part is not None])
        moments, given = np.full(len(times), UNDATED), times == times
        with self._reading_times(required):
            moments[given] = moments_of(times[given], self.interval, str(where))
        return moments

    @in_config_words()
    def read_nodes(self, nodes: Path | None, features: Path | None, ahead: bool = False) -> Records:
        """Its `ids` are in the order of the table's rows. `ahead`: those that have a time arrive only then."""
        table = open_table(nodes, "nodes", self._options(), Workspace()) if nodes else None
        found = self._read_node_table(table, features is None, ahead) if table and table.sample else None
        records, times = found or (Records(), None)
        if features:
            with Workspace() as workspace:
                records = self._with_feature_file(records, nodes, features, workspace)
        if times is None:
            return records
        times = np.pad(times, (0, len(records.ids) - len(times)), constant_values=UNDATED)
        return replace(records, feature_times=times[records.feature_nodes], label_times=times[records.label_nodes])

    def _read_node_table(self, table: TableReader, with_features: bool, ahead: bool) -> tuple[Records, Array | None]:
        options = self.data.options()
        label = table.choose(options.label, "`label`", LABEL_NAMES)
        usual = [plain(options.time)] if options.time else [name for name in TIME_NAMES if name != "year"]
        time = table.choose(options.node_time, "`node_time`", usual if self.reading else ())
        key = choose_id(table, self._heading(table, "id", options.id), {label, time})
        self._remember(table, id=key)
        columns = self._feature_columns(table, {key, label, time}) if with_features else FeatureColumns()
        if not with_features:
            self._note_unused(table, {key, label, time}, "the features come from a file of their own")
        features = FeatureReader(table, columns, Workspace())
        clock = self._clock(table, time, required=options.node_time is not None)

        def convert(batch: RowBatch) -> tuple[Any, ...]:
            labels = None if label is None else values.texts(batch, label).cast(pa.large_string())
            return (
                batch,
                id_column(batch, key),
                labels,
                features.convert(batch),
                clock and clock(batch),
            )

        used = [column for column in (key, label, time, *columns.used) if column is not None]
        batches, names, labels, cells, times = zip(*table.read(used, convert), strict=True)
        ids, rows = coded(self._spelled(pa.concat_arrays(names)))
        if len(ids) < len(rows):
            row = int(np.argmax(rows != np.arange(len(rows))))
            starts = np.cumsum([0, *map(len, batches)])
            at = int(starts.searchsorted(row, "right")) - 1
            message = f"the id {ids[rows[row]].as_py()[:200]!r} is repeated. Give a node one row in a file."
            raise batches[at].fault(row - int(starts[at]), key, message)
        records, (schema, _, reading) = Records(ids, hash_ids(ids)), self.settled
        moments = self._moments(table.path, times, required=options.node_time is not None)
        if label is not None:
            records = self._with_labels(records, pa.concat_arrays(labels), f"{table.path}, {table.describe(label)}")
        for converted in cells:
            features.add(converted)
        seen = self._first_arrivals(records, moments) if ahead and moments is not None else np.ones(len(ids), bool)
        if found := features.finish(None if schema else self._labels_by_node(records), seen, seen):
            matrix, encoding = as_dense(found[0]), found[1]
            if schema and schema.encoding and not columns.fixed and len(schema.encoding.order) == matrix.shape[1]:
                matrix = matrix[:, schema.encoding.order]
            if not schema and encoding.prepared and seen.sum() < _ROWS_FOR_LIMITS:
                encoding = _without_limits(encoding)
            headings = [one.name for one in encoding.fields] if table.named else None
            records = self._with_features(records, rows, matrix, str(table.path), headings, encoding)
            if encoding != found[1]:
                self.reading = reading
                return self._read_node_table(table, with_features, ahead)
        return records, moments

    def _with_labels(self, records: Records, texts: pa.Array, where: str) -> Records:
        written, codes = coded([texts])
        counts = np.bincount(codes).tolist()
        self.reading, names = name_labels(self.reading, written.to_pylist(), counts, self.data.options(), where)
        nodes = np.flatnonzero(np.array([*map(bool, names)], bool)[codes]).astype(np.int32)
        classes, codes = coded([strings(names).take(codes[nodes])])
        return replace(records, label_nodes=nodes, labels=codes, label_names=classes).at(UNDATED)

    def _labels_by_node(self, records: Records) -> Labels | None:
        """So that a column which gives them away can be told."""
        if not len(records.labels):
            return None
        codes, names = np.full(len(records.ids), -1, np.int32), records.label_names.to_pylist()
        codes[records.label_nodes] = records.labels
        if self.reading and self.reading.numeric_labels:
            return np.array([*names, "nan"], np.float32)[codes]
        return Categories(codes, Text.of(names))

    def _first_arrivals(self, records: Records, moments: Array) -> Array:
        """The mask of the nodes that are there when the first labels are learned."""
        assert self.interval
        dated = moments[records.label_nodes] if len(records.labels) else moments
        if not len(dated := dated[dated != UNDATED]):
            return np.ones(len(moments), bool)
        first = self.interval.index(int(dated.min()))
        if self.data.start is not None and (start := self.interval.span(str(self.data.start))):
            first = max(first, self.interval.index(start.start) - (self.data.history == EARLIER))
        return np.asarray(moments < self.interval.start(first + 1))

    def _feature_columns(self, table: TableReader, taken: set[int | None]) -> FeatureColumns:
        """The first table with features settles how all are encoded. A later one may have labels alone."""
        schema, (named, categorical) = self.schema, map(_names, (self.data.feature_columns, self.data.categorical))
        telling = {*TELLING_NAMES, *TIME_NAMES, plain(str(self.data.time))}
        taken = taken | {at for at, name in enumerate(table.names) if plain(name) in telling}
        if schema is None:
            return choose_columns(table, named, "--feature-columns", categorical, taken, None)
        earlier = [one.name for one in schema.encoding.fields] if schema.encoding else schema.names
        if earlier and table.named == bool(schema.names):
            has_them = any(table.find(name) is not None for name in earlier)
            if has_them or table.named:
                used = column_list(table, earlier, "the first slice with features") if has_them else []
                if named is None:
                    self._note_unused(table, {*taken, *used}, "the first table of nodes settled the features")
                fixed = schema.encoding
                return choose_columns(table, earlier, "", [], taken, fixed) if has_them else FeatureColumns()
        # Where one of the two has no names, plain numbers stand for the same features by their position.
        columns = choose_columns(table, named, "--feature-columns", [], taken, None)
        return columns if named is not None else replace(columns, numeric=sorted(columns.numeric))

    def _with_feature_file(self, records: Records, nodes: Path | None, path: Path, workspace: Workspace) -> Records:
        vocabulary, options = VocabularyBuilder(workspace), self.data.options()
        vocabulary.number(records.ids)
        rows = FeatureFile(path, options, workspace).read(vocabulary, options.id, add_ids=True)
        if rows.nodes is None:
            if nodes is None:
                raise InputError(
                    f"{path}: has no ids. Put a table of nodes beside it, with its rows in the same order."
                )
            check_length(len(rows.matrix), str(path), len(records.ids), str(nodes))
        names, _ = vocabulary.finish(fixed=vocabulary.count)
        ids = names_to_arrow(names).cast(pa.large_string())
        given = np.arange(len(ids)) if rows.nodes is None else rows.nodes
        matrix = as_dense(build_features(rows, len(ids), workspace))[given]
        if len(added := ids[len(records.ids) :]):  # Spelled as the others, they may be the table's after all.
            ids, places = coded([records.ids, *self._spelled(added)])
            given = places[given]
        return self._with_features(replace(records, ids=ids, keys=hash_ids(ids)), given, matrix, str(path))

    def _with_features(
        self,
        records: Records,
        nodes: Array,
        matrix: Array,
        where: str,
        names: list[str] | None = None,
        encoding: Encoding | None = None,
    ) -> Records:
        width = matrix.shape[1]
        if width > MAX_FEATURES:
            raise InputError(f"{where}: has {width:,} features, and a stream's limit is {MAX_FEATURES:,}. Give fewer.")
        if self.schema and self.schema.encoding and self.schema.encoding.prepared and encoding != self.schema.encoding:
            columns = ", ".join(one.name for one in self.schema.encoding.fields[:20])
            raise InputError(f"{where}: lacks the columns that the stream's features are made of. Give {columns}.")
        self.schema = self.schema or FeatureSchema(width, names, encoding)
        if width != self.schema.width:
            raise InputError(
                f"{where}: has {width:,} features a node, and the stream has {self.schema.width:,}. Give the same ones."
            )
        return replace(records, feature_nodes=nodes.astype(np.int32), features=matrix)


def _names(columns: list[Column] | Column | None) -> list[str] | str | None:
    return None if columns is None else [*map(str, columns)] if isinstance(columns, list) else str(columns)


def _without_limits(encoding: Encoding) -> Encoding:
    """The model clips them, by limits that it fits again as data comes."""
    change = msgspec.structs.replace
    fields = [change(one, low=None, high=None) if isinstance(one, Number) else one for one in encoding.fields]
    return change(encoding, fields=fields)


def id_column(batch: RowBatch, column: int) -> pa.Array:
    return as_strings(values.ids(batch, column)).cast(pa.large_string())


def coded(parts: Sequence[pa.Array]) -> tuple[pa.Array, Array]:
    encoded = pa.concat_arrays(parts).dictionary_encode()
    return encoded.dictionary, encoded.indices.to_numpy()


def as_dense(matrix: Array | SparseMatrix) -> Array:
    return matrix.astype(np.float32, copy=False) if isinstance(matrix, np.ndarray) else matrix.dense()

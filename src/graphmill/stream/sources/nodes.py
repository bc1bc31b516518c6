"""Tables of nodes and files of features, as records."""

from __future__ import annotations

import secrets
import tempfile
from collections.abc import Callable, Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from graphmill.ingest.encoding import Encoding
from graphmill.ingest.feature_files import FeatureFile
from graphmill.ingest.features import build_features, check_length
from graphmill.ingest.node_table import choose_id
from graphmill.ingest.options import Options
from graphmill.ingest.table_features import FeatureColumns, FeatureReader, choose_columns, column_list
from graphmill.ingest.tables import Batch, Table, open_table, values
from graphmill.ingest.tables.table import LABEL_NAMES, SPLIT_NAMES, plain
from graphmill.ingest.tables.times import TimeColumn
from graphmill.ingest.triples.headings import TIME_NAMES
from graphmill.ingest.vocabulary import Vocabulary, as_strings
from graphmill.ingest.workspace import Workspace, log
from graphmill.store import Categories, SparseMatrix
from graphmill.store.columns import names_to_arrow
from graphmill.store.records import UNDATED, Array, Records, hash_ids, strings
from graphmill.stream.clock import Interval
from graphmill.stream.config import Column, Data
from graphmill.stream.ledger import Cursor, FeatureSchema
from graphmill.stream.sources.times import moments_of
from graphmill.stream.sources.wording import in_config_words
from graphmill.support.errors import InputError

MAX_FEATURES = 1 << 16


class _Scratch(Workspace):
    """Everything stays in memory, but for what must be unpacked before it can be read."""

    def __init__(self, folder: str) -> None:
        super().__init__()
        self._folder = Path(folder)

    def scratch_file(self) -> Path:
        return self._folder / secrets.token_hex(8)


@dataclass
class NodeReader:
    """It holds every slice to the columns of the first, so that one that moved is not taken for another."""

    data: Data
    schema: FeatureSchema | None = None
    headings: dict[str, str] = field(default_factory=dict)
    interval: Interval | None = None  # Without one, no times are read.
    guesses_times: bool = False

    @property
    def settled(self) -> tuple[FeatureSchema | None, dict[str, str]]:
        return self.schema, self.headings

    @settled.setter
    def settled(self, settled: tuple[FeatureSchema | None, dict[str, str]]) -> None:
        self.schema, self.headings = settled

    def noted_in(self, cursor: Cursor) -> Cursor:
        return msgspec.structs.replace(cursor, features=self.schema, headings=self.headings)

    def _options(self) -> Options:
        """A slice may be too small to tell a header by. The names that earlier ones had do tell it."""
        return replace(self.data.options(), expected=tuple(self.headings.values()))

    def _heading(self, table: Table, key: str, given: str | None) -> str | None:
        earlier = self.headings.get(key)
        return earlier if given is None and earlier and table.named and table.find(earlier) is not None else given

    def _remember(self, table: Table, **columns: int) -> None:
        names = {key: table.names[at] for key, at in columns.items() if table.named and plain(table.names[at])}
        if len(names) == len(columns) and names.keys().isdisjoint(self.headings):
            self.headings = self.headings | names
            log.info(f"{table.path}: " + ", ".join(f"`data.{key}` is column {name!r}" for key, name in names.items()))

    def _clock(self, table: Table, column: int | None, required: bool) -> Callable[[Batch], Array | None] | None:
        """A slice in a folder has its time already, so a column there that holds none is no fault."""
        if column is None or self.interval is None:
            return None
        times = TimeColumn(table, column, self.data.time_format)

        def read(batch: Batch) -> Array | None:
            with nullcontext() if required else suppress(InputError):
                return times.read(batch, required=required)
            return None

        return read

    def _moments(self, table: Table, parts: Sequence[Array | None], required: bool) -> Array | None:
        if self.interval is None or any(part is None for part in parts):
            return None
        times = np.concatenate([part for part in parts if part is not None])
        moments, given = np.full(len(times), UNDATED), times == times
        with nullcontext() if required else suppress(InputError):
            moments[given] = moments_of(times[given], self.interval, str(table.path))
        return moments

    @in_config_words()
    def read_nodes(self, nodes: Path | None, features: Path | None) -> Records:
        """Its `ids` are in the order of the table's rows."""
        table = open_table(nodes, "nodes", self._options(), Workspace()) if nodes else None
        found = self._read_node_table(table, features is None) if table and table.sample else None
        records, times = found or (Records(), None)
        if features:
            with tempfile.TemporaryDirectory(prefix="graphmill-slice-") as folder:
                records = self._with_feature_file(records, nodes, features, _Scratch(folder))
        if times is None:
            return records
        times = np.pad(times, (0, len(records.ids) - len(times)), constant_values=UNDATED)
        return replace(records, feature_times=times[records.feature_nodes], label_times=times[records.label_nodes])

    def _read_node_table(self, table: Table, with_features: bool) -> tuple[Records, Array | None]:
        options = self.data.options()
        label = table.choose(options.label, "`label`", LABEL_NAMES)
        usual = [plain(options.time)] if options.time else [name for name in TIME_NAMES if name != "year"]
        time = table.choose(options.node_time, "`node_time`", usual if self.guesses_times else ())
        key = choose_id(table, self._heading(table, "id", options.id), {label, time})
        self._remember(table, id=key)
        columns = self._feature_columns(table, {key, label, time}) if with_features else FeatureColumns()
        features = FeatureReader(table, columns, Workspace())
        clock = self._clock(table, time, required=options.node_time is not None)

        def convert(batch: Batch) -> tuple[Any, ...]:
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
        ids, rows = coded(names)
        if len(ids) < len(rows):
            row = int(np.argmax(rows != np.arange(len(rows))))
            starts = np.cumsum([0, *map(len, batches)])
            at = int(starts.searchsorted(row, "right")) - 1
            message = f"the id {ids[rows[row]].as_py()[:200]!r} is repeated. Give a node one row in a file."
            raise batches[at].fault(row - int(starts[at]), key, message)
        records = Records(ids, hash_ids(ids))
        if label is not None:
            texts = pa.concat_arrays(labels)
            known = pc.invert(pc.is_in(texts, strings(["", options.unlabelled or ""])))
            classes, codes = coded([texts.filter(known)])
            nodes = np.flatnonzero(known.to_numpy(zero_copy_only=False)).astype(np.int32)
            records = replace(records, label_nodes=nodes, labels=codes, label_names=classes).at(UNDATED)
        for converted in cells:
            features.add(converted)
        if found := features.finish(_label_codes(records)):
            matrix, encoding = found
            headings = [one.name for one in encoding.fields] if table.named else None
            records = self._with_features(records, rows, as_dense(matrix), str(table.path), headings, encoding)
        return records, self._moments(table, times, required=options.node_time is not None)

    def _feature_columns(self, table: Table, taken: set[int | None]) -> FeatureColumns:
        """The first table with features settles how all are encoded. A later one may have labels alone."""
        schema, (named, categorical) = self.schema, map(_names, (self.data.feature_columns, self.data.categorical))
        fixed = schema.encoding if schema else None
        earlier = [one.name for one in fixed.fields] if fixed else schema.names if schema else None
        if (
            schema
            and earlier
            and table.named == bool(schema.names)
            and any(table.find(name) is not None for name in earlier)
        ):
            column_list(table, named := earlier, "the first slice with features")
        elif schema:  # Under other names or none, only plain numbers can stand for the same features.
            fixed = None
        telling = {*LABEL_NAMES, *SPLIT_NAMES, *TIME_NAMES, plain(str(self.data.time))}
        taken = taken | {at for at, name in enumerate(table.names) if plain(name) in telling}
        return choose_columns(table, named, "--feature-columns", [] if schema else categorical, taken, fixed)

    def _with_feature_file(self, records: Records, nodes: Path | None, path: Path, workspace: Workspace) -> Records:
        vocabulary, options = Vocabulary(workspace), self.data.options()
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


def _label_codes(records: Records) -> Categories:
    """For each node, so that a column which is the label by other names can be told."""
    codes = np.full(len(records.ids), -1, np.int32)
    codes[records.label_nodes] = records.labels
    return Categories(codes, np.arange(len(records.label_names)))


def id_column(batch: Batch, column: int) -> pa.Array:
    return as_strings(values.ids(batch, column)).cast(pa.large_string())


def coded(parts: Sequence[pa.Array]) -> tuple[pa.Array, Array]:
    encoded = pa.concat_arrays(parts).dictionary_encode()
    return encoded.dictionary, encoded.indices.to_numpy()


def as_dense(matrix: Array | SparseMatrix) -> Array:
    return matrix.astype(np.float32, copy=False) if isinstance(matrix, np.ndarray) else matrix.dense()

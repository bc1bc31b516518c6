"""Tables of nodes and files of features, as records."""

from __future__ import annotations

import secrets
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from graphmill.ingest.feature_files import FeatureFile
from graphmill.ingest.features import build_features, check_length
from graphmill.ingest.tables import Batch, Table, open_table, values
from graphmill.ingest.tables.table import ID_NAMES, LABEL_NAMES, SPLIT_NAMES, plain
from graphmill.ingest.tables.times import TimeColumn
from graphmill.ingest.triples.headings import TIME_NAMES
from graphmill.ingest.vocabulary import Vocabulary, as_strings
from graphmill.ingest.workspace import Workspace
from graphmill.store import SparseMatrix
from graphmill.store.columns import names_to_arrow
from graphmill.store.records import Array, Records, hash_ids, strings
from graphmill.stream.config import Data
from graphmill.stream.ledger import FeatureSchema
from graphmill.support.errors import InputError

MAX_FEATURES = 1 << 16


class TimedNodes(NamedTuple):
    records: Records  # whose `ids` are in the order of the table's rows
    times: Array | None  # [nodes]


class _Scratch(Workspace):
    """Everything stays in memory, but for what must be unpacked before it can be read."""

    def __init__(self, folder: str) -> None:
        super().__init__()
        self._folder = Path(folder)

    def scratch_file(self) -> Path:
        return self._folder / secrets.token_hex(8)


@dataclass
class NodeReader:
    """It holds every slice to the features of the first, so that a column that moved is not taken for another."""

    data: Data
    schema: FeatureSchema | None = None

    def read_nodes(self, nodes: Path | None, features: Path | None) -> TimedNodes:
        table = open_table(nodes, "nodes", self.data.options(), Workspace()) if nodes else None
        found = self._read_node_table(table, features is None) if table and table.sample else None
        records, times = found or (Records(), None)
        if features:
            with tempfile.TemporaryDirectory(prefix="graphmill-slice-") as folder:
                records = self._with_feature_file(records, nodes, features, _Scratch(folder))
        return TimedNodes(records, times)

    def _read_node_table(self, table: Table, with_features: bool) -> TimedNodes:
        options = self.data.options()
        label, time = (
            table.choose(options.label, "`label`", LABEL_NAMES),
            table.choose(options.node_time, "`node_time`", ()),
        )
        key = table.choose(options.id, "`id`", ID_NAMES)
        if key is None:
            key = min(
                (at for at in range(len(table.names)) if at not in (label, time)), key=table.is_row_counter, default=0
            )
        numeric = self._feature_columns(table, {key, label, time}) if with_features else []
        clock = None if time is None else TimeColumn(table, time, options.time_format)

        def convert(batch: Batch) -> tuple[Any, ...]:
            labels = None if label is None else values.texts(batch, label).cast(pa.large_string())
            matrix = values.feature_matrix(batch, numeric) if numeric else None
            return batch, id_column(batch, key), labels, matrix, clock and clock.read(batch, required=True)

        used = [column for column in (key, label, time, *numeric) if column is not None]
        batches, names, labels, matrices, times = zip(*table.read(used, convert), strict=True)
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
            records = replace(records, label_nodes=nodes, labels=codes, label_names=classes).at(0)
        if numeric:
            headings = [table.names[column] for column in numeric] if table.named else None
            records = self._with_features(records, rows, np.concatenate(matrices), str(table.path), headings)
        return TimedNodes(records, np.concatenate(times) if clock else None)

    def _feature_columns(self, table: Table, taken: set[int | None]) -> list[int]:
        if self.data.feature_columns is not None:
            return [table.require(str(name), "`feature_columns`") for name in self.data.feature_columns]
        earlier = self.schema.names if self.schema and table.named else None
        if earlier and any(table.find(name) is not None for name in earlier):
            return [table.require(name, "the first slice with features") for name in earlier]
        assert table.sample is not None
        telling = {*LABEL_NAMES, *SPLIT_NAMES, *TIME_NAMES, plain(str(self.data.time))}
        others = [at for at, name in enumerate(table.names) if at not in taken and plain(name) not in telling]
        return [at for at in others if not table.is_row_counter(at) and values.numeric_share(table.sample, at) >= 0.5]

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
        return self._with_features(replace(records, ids=ids, keys=hash_ids(ids)), given, matrix, str(path), None)

    def _with_features(
        self, records: Records, nodes: Array, matrix: Array, where: str, names: list[str] | None
    ) -> Records:
        width = matrix.shape[1]
        if width > MAX_FEATURES:
            raise InputError(f"{where}: has {width:,} features, and a stream's limit is {MAX_FEATURES:,}. Give fewer.")
        self.schema = self.schema or FeatureSchema(width, names)
        if width != self.schema.width:
            raise InputError(
                f"{where}: has {width:,} features a node, and the stream has {self.schema.width:,}. Give the same ones."
            )
        return replace(records, feature_nodes=nodes.astype(np.int32), features=matrix)


def id_column(batch: Batch, column: int) -> pa.Array:
    return as_strings(values.ids(batch, column)).cast(pa.large_string())


def coded(parts: Sequence[pa.Array]) -> tuple[pa.Array, Array]:
    encoded = pa.concat_arrays(parts).dictionary_encode()
    return encoded.dictionary, encoded.indices.to_numpy()


def as_dense(matrix: Array | SparseMatrix) -> Array:
    if isinstance(matrix, np.ndarray):
        return matrix.astype(np.float32, copy=False)
    dense = np.zeros(matrix.shape, np.float32)
    dense[np.repeat(np.arange(len(matrix)), np.diff(matrix.offsets)), matrix.indices] = matrix.values
    return dense

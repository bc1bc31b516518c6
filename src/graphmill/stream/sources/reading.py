"""Users' files as records. They are read as `graphmill import` reads them, but with ids kept as text."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from graphmill.ingest.feature_files import FeatureFile
from graphmill.ingest.features import build_features, check_length
from graphmill.ingest.tables import Batch, Table, open_table, values
from graphmill.ingest.tables.table import ID_NAMES, LABEL_NAMES, SOURCE_NAMES, SPLIT_NAMES, TARGET_NAMES, plain
from graphmill.ingest.tables.times import TimeColumn
from graphmill.ingest.triples import columns as triple_columns
from graphmill.ingest.triples.headings import TIME_NAMES
from graphmill.ingest.triples.ntriples import NTriplesTable, is_ntriples
from graphmill.ingest.triples.sniffing import Sniffer
from graphmill.ingest.vocabulary import Vocabulary, as_strings
from graphmill.ingest.workspace import Workspace
from graphmill.store import EDGE, FEATURES, LABEL, RELATION, TIME, WEIGHT, Categories, Graph, SparseMatrix
from graphmill.store.columns import names_to_arrow
from graphmill.store.records import Array, Records, hash_ids, join, strings
from graphmill.stream.config import Data
from graphmill.stream.ledger import FeatureSchema
from graphmill.support.errors import InputError

MAX_FEATURES = 1 << 16


class Parsed(NamedTuple):
    records: Records
    rows: int  # of the files


class TimedEdges(NamedTuple):
    records: Records
    times: Array | None  # [edges]


class TimedNodes(NamedTuple):
    records: Records  # whose `ids` are in the order of the table's rows
    times: Array | None  # [nodes]


class _EdgeColumns(NamedTuple):
    source: int
    target: int
    relation: int | None
    weight: int | None
    time: int | None


@dataclass
class Reader:
    """It holds every slice to the features of the first, so that a column that moved is not taken for another."""

    data: Data
    schema: FeatureSchema | None = None

    def read_slice(self, paths: Sequence[Path]) -> Parsed:
        """Of plain edges, files whose names begin with node, label or feature hold those."""
        parts, rows, schema = [], 0, self.schema
        try:
            for folder in dict.fromkeys(path.parent for path in paths):
                here = [path for path in paths if path.parent == folder and path.stat().st_size]
                nodes, features = (self._named(here, *words) for words in (("node", "label"), ("feature",)))
                for path in (path for path in here if path not in (*nodes, *features)):
                    parts.append(self.read_edges(path).records)
                    rows += len(parts[-1].sources)
                paired = len(nodes) == len(features) == 1
                for pair in (
                    [(*nodes, *features)] if paired else [(n, None) for n in nodes] + [(None, f) for f in features]
                ):
                    parts.append(self.read_nodes(*pair).records)
                    rows += len(parts[-1].ids)
        except InputError:
            self.schema = schema  # A slice that is set aside settles nothing.
            raise
        return Parsed(join(parts), rows)

    def read_edges(self, path: Path, timed: bool = False) -> TimedEdges:
        table, options = self._open_edges(path), self.data.options()
        if table.sample is None:
            return TimedEdges(Records(), np.empty(0, np.int64))
        columns = self._edge_columns(table, timed)
        clock = TimeColumn(table, columns.time, options.time_format) if timed and columns.time is not None else None

        def convert(batch: Batch) -> tuple[Any, ...]:
            named = (None if column is None else _ids(batch, column) for column in columns[:3])
            return *named, _weights(batch, columns.weight), clock and clock.read(batch, required=True)

        sources, targets, relations, weights, times = zip(
            *table.read([column for column in columns if column is not None], convert), strict=True
        )
        ids, ends = _coded([*sources, *targets])
        count = len(ends) // 2
        names, codes = (strings([EDGE]), np.zeros(count, np.int32)) if columns.relation is None else _coded(relations)
        records = Records(ids, hash_ids(ids), ends[:count], ends[count:], codes, np.concatenate(weights))
        return TimedEdges(replace(records, relation_names=names).at(0), np.concatenate(times) if clock else None)

    def read_nodes(self, nodes: Path | None, features: Path | None) -> TimedNodes:
        table = open_table(nodes, "nodes", self.data.options(), Workspace()) if nodes else None
        found = self._read_node_table(table, features is None) if table and table.sample else None
        records, times = found or (Records(), None)
        return TimedNodes(self._with_feature_file(records, nodes, features) if features else records, times)

    def read_graph(self, graph: Graph) -> Records:
        """An imported store, but for what it holds out."""
        edges, ids = graph.edges, names_to_arrow(graph.ids).cast(pa.large_string())
        relations, weights, labels = edges.columns.get(RELATION), edges.columns.get(WEIGHT), graph.columns.get(LABEL)
        if isinstance(relations, Categories) != (self.data.kind == "triples"):
            raise InputError(f"{graph.name}: does not hold {self.data.kind}, as the stream does. Give another store.")
        count = len(edges.sources)
        records = Records(
            ids,
            hash_ids(ids),
            edges.sources.astype(np.int32),
            np.repeat(np.arange(len(ids), dtype=np.int32), np.diff(edges.offsets)),
            relations.codes if isinstance(relations, Categories) else np.zeros(count, np.int32),
            weights if isinstance(weights, np.ndarray) else np.ones(count, np.float32),
            relation_names=_texts(relations) if isinstance(relations, Categories) else strings([EDGE]),
        ).at(0)
        if edges.undirected and self.data.undirected:  # The stream mirrors them again.
            records = records.select(edges=np.flatnonzero(records.sources <= records.targets))
        if isinstance(labels, Categories) and labels.codes.ndim == 1:
            nodes = np.flatnonzero(labels.codes >= 0).astype(np.int32)
            records = replace(records, label_nodes=nodes, labels=labels.codes[nodes], label_names=_texts(labels))
        if isinstance(features := graph.columns.get(FEATURES), np.ndarray | SparseMatrix):
            records = self._with_features(records, np.arange(len(ids)), _dense(features), graph.name, None)
        return records.at(0)

    def _named(self, paths: Sequence[Path], *words: str) -> list[Path]:
        return [path for path in paths if self.data.kind != "triples" and path.name.lower().startswith(words)]

    def _open_edges(self, path: Path) -> Table:
        options, workspace = self.data.options(), Workspace()
        if self.data.kind != "triples":
            return open_table(path, "edges", options, workspace)
        if is_ntriples(path):
            return NTriplesTable(path, options.encoding, workspace)
        sniffer = Sniffer(options, partial(triple_columns.is_header, options), self.data.header)
        return sniffer.open(path, "triples", workspace)

    def _edge_columns(self, table: Table, timed: bool) -> _EdgeColumns:
        options = self.data.options()
        if self.data.kind == "triples":
            found = triple_columns.training_columns(table, options, may_split=False, holds_relations=None)
            columns = _EdgeColumns(found.head, found.tail, found.relation, *map(found.extras.get, (WEIGHT, TIME)))
        else:
            weight = table.choose(options.weight, "`weight`", ())
            time = table.choose(options.time, "`time`", (*TIME_NAMES, "year") if timed else ())
            target = table.choose(options.dst, "`dst`", ())
            source = table.choose(options.src, "`src`", SOURCE_NAMES, [target, time, weight])
            target = table.choose(options.dst, "`dst`", TARGET_NAMES, [source, time, weight])
            others = [at for at in range(len(table.names)) if at not in (source, target, time, weight)]
            others.sort(key=table.is_row_counter)
            if len(others) < [source, target].count(None):
                raise InputError(
                    f"{table.path}: has {len(table.names)} column, and an edge needs two. Set `delimiter`."
                )
            source, target = (others.pop(0) if column is None else column for column in (source, target))
            columns = _EdgeColumns(source, target, None, weight, time)
        if timed and columns.time is None:
            raise InputError(f"{table.path}: has no column that is plainly of times. Name one with `time` in `data`.")
        return columns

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
            return batch, _ids(batch, key), labels, matrix, clock and clock.read(batch, required=True)

        used = [column for column in (key, label, time, *numeric) if column is not None]
        batches, names, labels, matrices, times = zip(*table.read(used, convert), strict=True)
        ids, rows = _coded(names)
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
            classes, codes = _coded([texts.filter(known)])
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

    def _with_feature_file(self, records: Records, nodes: Path | None, path: Path) -> Records:
        workspace = Workspace()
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
        matrix = _dense(build_features(rows, len(ids), workspace))[given]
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


def _ids(batch: Batch, column: int) -> pa.Array:
    return as_strings(values.ids(batch, column)).cast(pa.large_string())


def _coded(parts: Sequence[pa.Array]) -> tuple[pa.Array, Array]:
    encoded = pa.concat_arrays(parts).dictionary_encode()
    return encoded.dictionary, encoded.indices.to_numpy()


def _weights(batch: Batch, column: int | None) -> Array:
    weights = np.ones(len(batch), np.float32) if column is None else values.weights(batch, column)
    if column is not None and weights.min() < 0:
        raise batch.fault(int(np.argmax(weights < 0)), column, "the weight is negative. Give 0 or more.")
    return weights


def _texts(categories: Categories) -> pa.Array:
    return names_to_arrow(categories.names).cast(pa.large_string())


def _dense(matrix: Array | SparseMatrix) -> Array:
    if isinstance(matrix, np.ndarray):
        return matrix.astype(np.float32, copy=False)
    dense = np.zeros(matrix.shape, np.float32)
    dense[np.repeat(np.arange(len(matrix)), np.diff(matrix.offsets)), matrix.indices] = matrix.values
    return dense

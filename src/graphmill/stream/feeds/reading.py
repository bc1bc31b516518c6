"""Users' files as records. They are read as `graphmill import` reads them, but with ids kept as text."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from graphmill.ingest.column_names import kinds_of
from graphmill.ingest.edge_ends import choose_ends
from graphmill.ingest.encoding import store_encodings
from graphmill.ingest.tables import RowBatch, TableReader, open_table, values
from graphmill.ingest.tables.headings import TIME_NAMES
from graphmill.ingest.triples import columns as triple_columns
from graphmill.ingest.triples.files import open_triples
from graphmill.ingest.workspace import Workspace
from graphmill.sources.triples import KnowledgeGraph, Triples
from graphmill.store import EdgeSet, Graph, PackedMatrix
from graphmill.store.columns import Categories, SparseMatrix, names_to_arrow
from graphmill.store.records import ALL, UNDATED, Array, Records, hash_ids, join, strings
from graphmill.store.row_tables import each_table
from graphmill.store.segments import by_target
from graphmill.store.sets import EDGE, FEATURES, LABEL, NODE, RELATION, TIME, WEIGHT
from graphmill.stream.feeds.growing import new_rows, prefix_of, row_hashes
from graphmill.stream.feeds.meanings import SETTLED_ROWS
from graphmill.stream.feeds.nodes import NodeReader, as_dense, coded, id_column
from graphmill.stream.feeds.wording import in_config_words
from graphmill.stream.ledger import FilePrefix
from graphmill.support.errors import InputError


class ParsedSlice(NamedTuple):
    records: Records
    rows: int  # of the files
    prefixes: dict[Path, FilePrefix | None]  # None for a file that no longer has the rows that were taken from it


class EdgeColumns(NamedTuple):
    source: int
    target: int
    relation: int | None
    weight: int | None
    time: int | None


class SliceReader(NodeReader):
    def read_slice(self, paths: Sequence[Path], taken: Mapping[Path, FilePrefix] | None = None) -> ParsedSlice:
        """But for the rows that were `taken` before."""
        parts, count, prefixes, settled = [], 0, dict[Path, FilePrefix | None](), self.settled
        try:
            for files, records in self._read_files([path for path in paths if path.stat().st_size]):
                hashes = row_hashes(records)
                rows = new_rows(hashes, (taken or {}).get(files[0]))
                prefixes |= dict.fromkeys(files, None if rows is None else prefix_of(hashes))
                if rows is not None:
                    parts.append(records if len(rows) == len(hashes) else _some_rows(records, rows))
                    count += len(rows)
        except InputError:
            self.settled = settled  # A slice that is set aside settles nothing.
            raise
        if self._gained_fractions and settled[2] and settled[2].ids is None:  # The first slice has both spellings.
            self.settled, self._gained_fractions = (
                (*settled[:2], msgspec.structs.replace(settled[2], ids="whole")),
                False,
            )
            return self.read_slice(paths, taken)
        return ParsedSlice(join(parts), count, prefixes)

    def _read_files(self, paths: Sequence[Path]) -> Iterator[tuple[list[Path], Records]]:
        """Of plain edges, files whose names begin with node, label or feature hold those."""
        for folder in dict.fromkeys(path.parent for path in paths):
            here = [path for path in paths if path.parent == folder]
            nodes, features = (self._named(here, *words) for words in (("node", "label"), ("feature",)))
            for path in (path for path in here if path not in (*nodes, *features)):
                yield [path], self.read_edges(path)
            paired = len(nodes) == len(features) == 1
            for pair in [(*nodes, *features)] if paired else [(n, None) for n in nodes] + [(None, f) for f in features]:
                yield [path for path in pair if path], self.read_nodes(*pair)

    @in_config_words()
    def read_edges(self, path: Path, timed: bool = False) -> Records:
        """Unless `timed`, they need no times."""
        table = self._open_edges(path)
        if table.sample is None:
            return Records()
        columns = self._edge_columns(table, timed)
        column = columns.time if timed or self.keeps_times or self.data.kind != "triples" else None
        clock = self._clock(table, column, required=timed)

        def convert(batch: RowBatch) -> tuple[Any, ...]:
            named = (None if column is None else id_column(batch, column) for column in columns[:3])
            weights = values.example_weights(batch, columns.weight)
            return *named, weights, clock and clock(batch)

        sources, targets, relations, weights, times = zip(
            *table.read([column for column in columns if column is not None], convert), strict=True
        )
        ids, ends = coded(self._spelled(pa.concat_arrays(sources), pa.concat_arrays(targets)))
        count = len(ends) // 2
        if self.data.kind != "triples" and self.reading and table.named and not self.data.one_sided:
            check_one_kind(table, columns, ids, np.split(ends, 2))
        names, codes = (strings([EDGE]), np.zeros(count, np.int32)) if columns.relation is None else coded(relations)
        records = Records(ids, hash_ids(ids), ends[:count], ends[count:], codes, np.concatenate(weights))
        records, moments = replace(records, relation_names=names).at(UNDATED), self._moments(table.path, times, timed)
        return records if moments is None else replace(records, edge_times=moments)

    def read_graph(self, graph: Graph) -> Records:
        """An imported store, but for the edges that it holds out."""
        edges, [ids] = graph.edges, self._spelled(names_to_arrow(graph.ids).cast(pa.large_string()))
        relations, weights = edges.columns.get(RELATION), edges.columns.get(WEIGHT)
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
        ).at(UNDATED)
        if self.data.kind != "triples":
            records = self._with_nodes_of(graph, records)
        of_edges, of_nodes = (
            self._moments(graph.name, [times if isinstance(times, np.ndarray) else None], required=False)
            for times in (edges.columns.get(TIME), graph.columns.get(TIME))
        )
        if of_edges is not None:
            records = replace(records, edge_times=of_edges)
        if of_edges is not None and of_nodes is not None:
            labels, features = of_nodes[records.label_nodes], of_nodes[records.feature_nodes]
            records = replace(records, label_times=labels, feature_times=features)
        if edges.undirected and self.data.undirected:  # The stream mirrors them again.
            records = records.select(edges=np.flatnonzero(records.sources <= records.targets), features=ALL, labels=ALL)
        return records

    def _with_nodes_of(self, graph: Graph, records: Records) -> Records:
        labels, features = graph.columns.get(LABEL), graph.columns.get(FEATURES)
        if isinstance(labels, Categories):
            if labels.codes.ndim != 1:
                raise InputError(f"{graph.name}: has several labels a node, and a stream has one. Give another store.")
            nodes = np.flatnonzero(labels.codes >= 0)
            codes, names = labels.codes[nodes], _texts(labels)
        elif isinstance(labels, np.ndarray):
            nodes = np.flatnonzero(~np.isnan(labels))
            names, codes = coded([pa.array(labels[nodes]).cast(pa.large_string())])
        if labels is not None:
            records = replace(records, label_nodes=nodes.astype(np.int32), labels=codes, label_names=names)
            numeric, first = isinstance(labels, np.ndarray), names[:SETTLED_ROWS].to_pylist()
            settled = {"labels": first[: 3 if numeric else None], "label_rows": SETTLED_ROWS, "numeric_labels": numeric}
            self.reading = self.reading and msgspec.structs.replace(self.reading, **settled)
        features = np.asarray(features) if isinstance(features, PackedMatrix) else features
        if isinstance(features, np.ndarray | SparseMatrix):
            encoding = store_encodings(graph).nodes.get(NODE)
            headings = encoding and [one.name for one in encoding.fields]
            headings = None if not headings or all(map(str.isdigit, headings)) else headings
            everyone = np.arange(len(records.ids))
            records = self._with_features(records, everyone, as_dense(features), graph.name, headings, encoding)
        return records.at(UNDATED)

    def _named(self, paths: Sequence[Path], *words: str) -> list[Path]:
        return [path for path in paths if self.data.kind != "triples" and path.name.lower().startswith(words)]

    def _open_edges(self, path: Path) -> TableReader:
        if self.data.kind == "triples":
            return open_triples(path, self._options(), Workspace())
        return open_table(path, "edges", self._options(), Workspace())

    def _edge_columns(self, table: TableReader, timed: bool) -> EdgeColumns:
        options = self.data.options()
        if self.data.kind == "triples":
            found = triple_columns.training_columns(table, options, may_split=False, holds_relations=None)
            columns = EdgeColumns(found.head, found.tail, found.relation, *map(found.extras.get, (WEIGHT, TIME)))
        else:
            weight = table.choose(options.weight, "`weight`", ())
            time = table.choose(options.time, "`time`", TIME_NAMES if timed or len(table.names) > 2 else ())
            src, dst = self._heading(table, "src", options.src), self._heading(table, "dst", options.dst)
            if table.named:
                source, target = choose_ends(table, replace(options, src=src, dst=dst), {time, weight}, False)
            else:  # By position alone, since what the values suggest may differ from slice to slice.
                source, target = ends_by_position(table, src, dst, {time, weight})
            self._remember(table, src=source, dst=target)
            columns = EdgeColumns(source, target, None, weight, time)
            self._note_unused(table, columns, "a stream's edges have no features and no labels")
        if timed and columns.time is None:
            raise InputError(f"{table.path}: has no column that is plainly of times. Name one with `time` in `data`.")
        return columns


def with_held_out(graph: Graph) -> Graph:
    """A knowledge graph with the triples of every split as its edges, as a finished search reads it."""
    if not graph.edges.held_out or RELATION not in graph.edges.columns:
        return graph
    whole = KnowledgeGraph(graph)
    triples = Triples.joined(whole.known())
    offsets, order = by_target(triples.tails, whole.entities)
    columns: dict[str, Any] = {RELATION: Categories(triples.relations[order], whole.relation_names)}
    columns |= {} if triples.times is None else {TIME: triples.times[order]}
    return replace(graph, edge_sets={EDGE: EdgeSet(offsets, triples.heads[order], columns)})


def ends_by_position(table: TableReader, src: str | None, dst: str | None, taken: set[int | None]) -> tuple[int, int]:
    named = table.choose(src, "`src`", ()), table.choose(dst, "`dst`", ())
    others = [at for at in range(len(table.names)) if at not in {*named, *taken}]
    if len(others) < named.count(None):
        raise InputError(f"{table.path}: has {len(table.names)} column, and an edge needs two. Set `delimiter`.")
    source, target = (others.pop(0) if column is None else column for column in named)
    return source, target


def check_one_kind(table: TableReader, columns: EdgeColumns, ids: pa.Array, ends: list[Array]) -> None:
    """User 1 must not be taken for item 1, here or in a later slice."""
    source, target = table.names[columns.source], table.names[columns.target]
    if (kinds := kinds_of(source, target)) == "one" or not len(ids):
        return
    if pc.all(pc.match_substring_regex(ids, "^[0-9]{1,18}$")).as_py():
        sources, targets = (ids.cast(pa.int64()).to_numpy()[own] for own in ends)
        overlap = max(sources.min(), targets.min()) <= min(sources.max(), targets.max())
    else:
        overlap = kinds == "two" and len(np.intersect1d(ends[0], ends[1])) > 0
    if overlap:
        raise InputError(
            f"{table.path}: the ids of {source!r} and {target!r} overlap. If they are "
            "two kinds of node, add `data.two_sided: true`. If they are one, add `data.one_sided: true`."
        )


def _some_rows(records: Records, rows: Array) -> Records:
    if records.tables:
        return Records(tables=each_table(records.tables, lambda table: table.take(rows)))
    if len(records.sources):
        return records.select(edges=rows)
    features, labels = (np.flatnonzero(np.isin(nodes, rows)) for nodes in (records.feature_nodes, records.label_nodes))
    return records.select(features=features, labels=labels)


def _texts(categories: Categories) -> pa.Array:
    return names_to_arrow(categories.names).cast(pa.large_string())

"""A stream's rows, or some of them, as the graph that `graphmill import` would make of the same tables."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from graphmill.store.columns import Column, SparseMatrix
from graphmill.store.database import REFERENCE, VALUES, reference_edges
from graphmill.store.edge_types import reverse_name
from graphmill.store.graph import Graph, imported
from graphmill.store.manifest import DIGEST_COVERS, ENCODING, TABLES, TableFormat, TableFormats
from graphmill.store.records import as_text, hash_ids, strings
from graphmill.store.row_columns import from_arrow, labels_of, to_arrow
from graphmill.store.row_tables import (
    ARRIVAL,
    ID,
    KNOWN,
    LABEL_TEXT,
    LABELS_OF,
    LATEST,
    SOURCE,
    TARGET,
    UNDATED,
    Array,
    RowTables,
    with_column,
)
from graphmill.store.segments import by_target
from graphmill.store.sets import (
    AS_OF,
    EDGE_ID,
    FEATURES,
    LABEL,
    LABEL_TIME,
    ROW,
    TIME,
    UNCODED,
    WEIGHT,
    EdgeSet,
    NodeSet,
)


class LabelTimes(NamedTuple):
    """Which of a row's labels counts, by when they were known."""

    until: int = LATEST  # Those from then on are left out.
    settled: int = UNDATED  # A row that had one before then keeps it.
    anew: int = LATEST  # From then on, one that only repeats the last is new too.


def rows_as_graph(
    tables: RowTables,
    formats: TableFormats,
    *,
    labels: LabelTimes = LabelTimes(),  # noqa: B008
    first_ids: Mapping[str, pa.Array] | None = None,
    held_out: tuple[float, float] = (0.1, 0.1),
) -> Graph:
    """Nodes are numbered as they arrived, after the `first_ids` of their type. `held_out` are the shares of labelled
    nodes that validate and test."""
    builder = _Builder(tables, formats, labels, first_ids or {})
    nodes = {name: builder.nodes(name, held_out) for name in builder.ids}
    edges = {name: one for table in formats.tables for name, one in builder.edges(table, nodes).items()}
    return imported(Graph(nodes, dict(sorted(edges.items()))), _report(formats))


class _Builder:
    def __init__(
        self, tables: RowTables, formats: TableFormats, labels: LabelTimes, first: Mapping[str, pa.Array]
    ) -> None:
        self.formats, self.rows, self._times = formats, dict[str, pa.Table](), dict[str, Array]()
        for name, format in formats.tables.items():
            rows = tables[name] if name in tables else _no_rows(format)
            apart = None if formats.examples_delay is not None else tables.get(LABELS_OF + name)
            self.rows[name] = _once_each(rows, apart, format, labels)
        named: dict[str, list[pa.Array]] = {}
        for name, format in sorted(formats.tables.items(), key=lambda item: (item[1].kind == "edges", item[0])):
            ends = format.references if format.kind == "edges" else {ID: name}
            for column, kind in ends.items():
                named.setdefault(kind, [first[kind]] if kind in first else [])
                named[kind] += self.rows[name][column].chunks if column in self.rows[name].column_names else []
        self.ids: dict[str, pa.Array | None] = {}
        for name, parts in sorted(named.items()):
            format = formats.tables.get(name, TableFormat("nodes"))
            has_ids = format.kind == "nodes" or (format.schema or {}).get("id")
            self.ids[name] = ids = pc.unique(pa.chunked_array(parts, pa.large_string())) if has_ids else None
            if ids is not None and name in self.rows and (len(ids) > len(self.rows[name]) or name in first):
                self.rows[name] = self.rows[name].take(pc.index_in(ids, _column(self.rows[name], ID)))

    def nodes(self, name: str, held_out: tuple[float, float]) -> NodeSet:
        ids, format = self.ids[name], self.formats.tables.get(name)
        if format is None:
            assert ids is not None
            return NodeSet(len(ids), as_text(ids))
        rows, splits = self.rows[name], dict[str, Array]()
        columns = self._columns(rows, format) | ({TIME: self.times(name)} if format.timed else {})
        columns |= {column: self._referred(name, column) for column in format.references}
        if LABEL in columns:
            if not format.timed and any(one.timed for one in self.formats.tables.values()):
                known = self._own_times(rows[KNOWN].fill_null(UNDATED).to_numpy())
                own = np.asarray(columns.get(AS_OF, known))
                columns[AS_OF] = np.where(own == own, own, known)
            times = columns.get(AS_OF, columns.get(TIME))
            splits = _splits(ids, np.flatnonzero(rows[LABEL_TEXT].is_valid()), times, held_out)
        return NodeSet(len(rows), None if ids is None else as_text(ids), dict(sorted(columns.items())), splits)

    def edges(self, name: str, nodes: Mapping[str, NodeSet]) -> dict[str, EdgeSet]:
        format, rows = self.formats.tables[name], self.rows[name]
        if format.kind != "edges":
            return {
                key: one for column in format.references for key, one in self._reference(name, column, nodes).items()
            }
        kinds = source, target = format.references[SOURCE], format.references[TARGET]
        sources, targets = self._referred(name, SOURCE), self._referred(name, TARGET)
        listed = np.arange(len(rows))
        if format.undirected:
            back = np.flatnonzero(sources != targets)
            sources, targets = np.append(sources, targets[back]), np.append(targets, sources[back])
            listed = np.append(listed, ~back)
        offsets, order = _by_pair(sources, targets, nodes[source].count, nodes[target].count)
        own = np.where(listed < 0, ~listed, listed)[order]
        described = [one for one in rows.column_names if one in (ID, LABEL_TEXT, KNOWN) or not one.startswith(":")]
        columns = self._columns(rows.select([ARRIVAL, *described]).take(own), format) | {ROW: listed[order]}
        columns |= {TIME: self.times(name)[own]} if format.timed else {}
        found = {name: EdgeSet(offsets, sources[order], columns, *kinds, format.undirected)}
        if format.reverse:
            offsets, turned = _by_pair(targets[order], sources[order], nodes[target].count, nodes[source].count)
            carried: dict[str, Column] = {
                key: np.asarray(columns[key])[turned] for key in (TIME, WEIGHT) if key in columns
            }
            found[reverse_name(name, *kinds)] = EdgeSet(offsets, targets[order][turned], carried, target, source)
        return found

    def times(self, name: str) -> Array:
        """A row without one takes the latest of those that it refers to, and of its arrival."""
        if name not in self._times:
            rows, format = self.rows[name], self.formats.tables[name]
            own = np.asarray(from_arrow(_column(rows, TIME))) if TIME in rows.column_names else None
            if own is None or (own != own).any():
                found = self._times[name] = self._own_times(rows[ARRIVAL].fill_null(UNDATED).to_numpy())
                for column, parent in format.references.items() if format.kind == "rows" else ():
                    if self.formats.tables[parent].timed and len(self.rows[parent]):
                        referred = self._referred(name, column)
                        found = np.where(referred < 0, found, np.fmax(found, self.times(parent)[referred]))
                own = found if own is None else np.where(own == own, own, found)
            self._times[name] = own
        return self._times[name]

    def _own_times(self, moments: Array) -> Array:
        if self.formats.dates:
            return moments.view("datetime64[us]")  # UNDATED is NaT.
        return np.where(moments == UNDATED, np.nan, moments / self.formats.ticks)

    def _referred(self, name: str, column: str) -> Array:
        ids = self.ids[self.formats.tables[name].references[column]]
        return np.asarray(pc.index_in(_column(self.rows[name], column), ids).fill_null(-1), np.int32)

    def _columns(self, rows: pa.Table, format: TableFormat) -> dict[str, Column]:
        kinds, columns = (format.schema or {}).get("columns", {}), dict[str, Column]()
        for name in rows.column_names:
            if not name.startswith((":", REFERENCE)) and name != TIME:
                is_category = kinds.get(name.removeprefix(VALUES), "category") == "category"
                gap = {FEATURES: 0, UNCODED: np.inf}.get(name, np.nan)
                columns[name] = from_arrow(_column(rows, name), categories=is_category, gap=gap)
        if format.kind == "edges" and ID in rows.column_names:
            columns[EDGE_ID] = from_arrow(_column(rows, ID))
        if WEIGHT in columns:
            columns[WEIGHT] = np.nan_to_num(np.asarray(columns[WEIGHT]), nan=1)
        if LABEL_TEXT in rows.column_names and rows[LABEL_TEXT].null_count < len(rows):
            known = np.asarray(rows[KNOWN].fill_null(UNDATED))
            columns[LABEL] = labels_of(_column(rows, LABEL_TEXT), format.label_kind)
            columns[LABEL_TIME] = np.where(known == UNDATED, np.nan, known / self.formats.ticks)
        return columns

    def _reference(self, name: str, column: str, nodes: Mapping[str, NodeSet]) -> dict[str, EdgeSet]:
        """The edges into a row are in order of time."""
        parent, referred = self.formats.tables[name].references[column], np.asarray(nodes[name].columns[column])
        children = np.flatnonzero(referred >= 0).astype(np.int32)
        back = EdgeSet(np.append(0, np.cumsum(referred >= 0)), referred[children], {}, parent, name)
        if self.formats.tables[name].timed:
            children = children[np.argsort(self.times(name)[children], kind="stable")]
        offsets, order = by_target(referred[children], nodes[parent].count)
        key = reference_edges(name, column.removeprefix(REFERENCE), parent)
        return {key: EdgeSet(offsets, children[order], {}, name, parent), reverse_name(key, name, parent): back}


def _column(rows: pa.Table, name: str) -> pa.Array:
    return rows[name].combine_chunks()


def _no_rows(format: TableFormat) -> pa.Table:
    """Edges that have all expired keep the columns that a model reads."""
    columns = {ARRIVAL: np.empty(0, np.int64), **dict.fromkeys(format.references, strings())}
    if format.kind != "edges":
        return pa.table(columns | {ID: strings()})
    sparse = SparseMatrix(np.zeros(1, np.int64), np.empty(0, np.int32), np.empty(0, np.float32), format.width)
    if format.width:
        columns[FEATURES] = to_arrow(sparse if format.sparse else np.empty((0, format.width), np.float32))
    if format.uncoded:
        columns[UNCODED] = to_arrow(np.empty((0, len(format.uncoded))))
    return pa.table(columns | ({WEIGHT: np.empty(0, np.float32)} if format.weighted else {}))


def _once_each(rows: pa.Table, apart: pa.Table | None, format: TableFormat, when: LabelTimes) -> pa.Table:
    """A row that comes again keeps its first cells, since later ones would tell earlier examples the future. Its label
    is the last, and dates from when it was first given: an export may list all the labels so far."""
    count, firsts = len(rows), None
    if ID in rows.column_names and pc.count_distinct(rows[ID]).as_py() < count - rows[ID].null_count:
        same = [one for one in (ID, SOURCE, TARGET, TIME) if one in rows.column_names][
            : 1 if format.kind != "edges" else 4
        ]
        listed = with_column(rows.select(same), "row", np.arange(count))
        groups = listed.group_by(same, use_threads=False).aggregate([("row", "list")])["row_list"].combine_chunks()
        members, firsts = np.asarray(groups.flatten()), np.empty(count, np.int64)
        firsts[members] = members[np.asarray(groups.offsets)[np.asarray(pc.list_parent_indices(groups))]]
        firsts = np.where(np.asarray(rows[ID].is_valid()), firsts, np.arange(count))
    given = [(rows, np.arange(count) if firsts is None else firsts)] if LABEL_TEXT in rows.column_names else []
    if apart is not None and format.kind == "nodes":  # Such a node may be known by its edges alone.
        new = pc.unique(apart[ID].filter(pc.invert(pc.is_in(apart[ID], _column(rows, ID)))))
        rows = pa.concat_tables([rows, pa.table({ID: new})], promote_options="permissive")
        firsts = None if firsts is None else np.append(firsts, np.arange(count, len(rows)))
    if apart is not None and ID in rows.column_names:
        given.append((apart, np.asarray(pc.index_in(apart[ID], _column(rows, ID)).fill_null(-1))))
    if given:
        owners = np.concatenate([own for _, own in given])
        known = np.concatenate([np.asarray(one[KNOWN].fill_null(UNDATED)) for one, _ in given])
        valid = np.flatnonzero((owners >= 0) & (known != UNDATED) & (known < when.until))
        texts = pa.concat_arrays([_column(one, LABEL_TEXT) for one, _ in given])
        if np.bincount(owners[valid]).max(initial=0) > 1:
            valid = _changes(valid, owners, known, texts, when)
        chosen = np.full(len(rows), -1)
        chosen[owners[valid]] = valid
        rows = with_column(rows, LABEL_TEXT, texts.take(pa.array(chosen, mask=chosen < 0)))
        rows = with_column(rows, KNOWN, np.append(known, UNDATED)[chosen])
    return rows if firsts is None else rows.filter(firsts == np.arange(len(rows)))


def _changes(given: Array, owners: Array, known: Array, texts: pa.Array, when: LabelTimes) -> Array:
    """The labels that differ from their row's last, by row and time."""
    given = given[np.lexsort((known[given], owners[given]))]
    is_early = known[given] < when.settled
    given = given[is_early | ~np.isin(owners[given], owners[given[is_early]])]
    later, last = given[1:], given[:-1]
    is_same = (owners[later] == owners[last]) & np.asarray(pc.equal(texts.take(later), texts.take(last)), bool)
    return np.append(given[:1], later[~is_same | (known[later] >= when.anew)])


def _by_pair(sources: Array, targets: Array, source_count: int, target_count: int) -> tuple[Array, Array]:
    by_source = by_target(sources, source_count)[1]
    offsets, order = by_target(targets[by_source], target_count)
    return offsets, by_source[order]


def _splits(ids: pa.Array | None, labelled: Array, times: Any, held_out: tuple[float, float]) -> dict[str, Array]:
    """The latest are held out, or without enough different times, a sample by their ids."""
    order = None if times is None else np.asarray(times)[labelled]
    if order is None or len(np.unique(order)) < 10:
        order = hash_ids(pa.array(labelled).cast(pa.large_string()) if ids is None else ids.take(labelled))
    shares = np.sort(order).searchsorted(order) / max(1, len(order))  # Equal times stay together.
    codes = np.searchsorted([1 - sum(held_out), 1 - held_out[1]], shares, "right")
    return {name: labelled[codes == code].astype(np.int32) for code, name in enumerate(("train", "valid", "test"))}


def _report(formats: TableFormats) -> dict[str, Any]:
    report: dict[str, Any] = {}
    for name, format in formats.tables.items():
        side = "edges" if format.kind == "edges" else "nodes"
        for key, value in (ENCODING, format.encoding), (UNCODED, format.uncoded):
            if value:
                report.setdefault(key, {}).setdefault(side, {})[name] = value
        if format.schema is not None:
            report.setdefault(TABLES, {})[name] = format.schema
    return report | {DIGEST_COVERS: sorted(report)}

"""An imported store as a stream's first rows, and the formats that all later ones are held to."""

from __future__ import annotations

from typing import Any

import msgspec
import numpy as np
import pyarrow as pa

from graphmill.features.cells import feature_columns, is_wide
from graphmill.ingest.encoding import Encoding, store_encodings
from graphmill.ingest.fields import NO_ROW, Category, Number
from graphmill.sources.edge_lists import EdgePairs
from graphmill.sources.edge_rows import given_edges
from graphmill.sources.ids import ids_of
from graphmill.store import FEATURES, LABEL, TIME, WEIGHT, Categories, EdgeSet, Graph, NodeSet, SparseMatrix
from graphmill.store.database import REFERENCE, database_of
from graphmill.store.edge_types import REVERSE, relation_of, reverse_type
from graphmill.store.manifest import TableFormat, TableFormats
from graphmill.store.records import Array, Records, hash_ids, strings
from graphmill.store.row_columns import label_texts, texts_of, to_arrow
from graphmill.store.row_tables import ARRIVAL, ID, KEY, KNOWN, LABEL_TEXT, SOURCE, TARGET, UNDATED, stacked
from graphmill.store.sets import EDGE_ID, LABEL_TIME, LEVELS, ROW, UNCODED
from graphmill.store.times import time_columns
from graphmill.stream.clock import SECOND, Interval
from graphmill.stream.feeds.meanings import SETTLED_ROWS
from graphmill.stream.feeds.times import moments_of
from graphmill.support.errors import InputError

_NOT_KEPT = LABEL, LABEL_TIME, ROW, EDGE_ID, UNCODED, "split"


def rows_of_store(graph: Graph, interval: Interval) -> tuple[Records, TableFormats]:
    """With the edges that it holds out. Nodes keep their order."""
    tables, formats = dict[str, pa.Table](), dict[str, TableFormat]()
    schemas, ids = database_of(graph), {name: texts_of(ids_of(nodes)) for name, nodes in graph.node_sets.items()}
    for name, nodes in graph.node_sets.items():
        columns, format = _cells(graph, "nodes", name, nodes)
        if schema := schemas.get(name):
            format |= {"kind": "rows", "schema": msgspec.to_builtins(schema), "uncoded": []}
            format["references"] = {REFERENCE + column: parent for column, parent in schema.references.items()}
            for column, parent in format["references"].items():
                referred = np.asarray(nodes.columns[column])
                columns[column] = ids[parent].take(pa.array(referred, mask=referred < 0))
            columns = {key: one for key, one in columns.items() if key != UNCODED and not key.startswith(LEVELS)}
        elif not columns:  # Its first table may yet come.
            format["settled"] = False
        columns |= {ID: ids[name]} if not schema or schema.id else {}
        formats[name], tables[name] = TableFormat(**format), pa.table(columns | {ARRIVAL: np.zeros(nodes.count, int)})
    for name, edges in {} if schemas else graph.edge_sets.items():
        if relation_of(name).startswith(REVERSE) and reverse_type(graph, name) not in (None, name):
            continue
        (columns, format), pairs = _cells(graph, "edges", name, edges), EdgePairs.of(graph, name)
        ends = {SOURCE: edges.source_type, TARGET: edges.target_type}
        format |= {"references": ends, "undirected": edges.undirected, "weighted": WEIGHT in edges.columns}
        formats[name] = TableFormat(**format, reverse=reverse_type(graph, name) not in (None, name))
        if EDGE_ID in edges.columns:
            columns[ID] = texts_of(edges.columns[EDGE_ID])  # type: ignore[arg-type]
        parts = []
        for one, own in [(pairs, columns), *((EdgePairs.listed(held), {}) for held in edges.held_out.values())]:
            own = own | {SOURCE: ids[ends[SOURCE]].take(one.sources), TARGET: ids[ends[TARGET]].take(one.targets)}
            parts.append(pa.table(own | ({} if one.times is None else {TIME: one.times})))
        tables[name] = stacked([parts[0].take(given_edges(graph, name)), *parts[1:]])
    dates, ticks = _unit_of_times(graph, interval)
    tables = {name: with_keys(_dated(table, interval, graph.name), formats[name]) for name, table in tables.items()}
    return Records(tables=tables), TableFormats(formats, dates, ticks)


def with_keys(table: pa.Table, format: TableFormat) -> pa.Table:
    for column in ID, *format.references:
        if column in table.column_names:
            coded = table[column].fill_null("").combine_chunks().dictionary_encode()
            table = table.append_column(KEY + column, pa.array(hash_ids(coded.dictionary)[np.asarray(coded.indices)]))
    return table


def uncoded_fields(encoding: Encoding, of_nodes: bool) -> list[str]:
    """Every number is kept as it was written, since an encoding that early rows settled may not suit later ones."""
    names = [] if is_wide(encoding) else [one.name for one in encoding.fields if isinstance(one, Number)]
    return names or [NO_ROW] * of_nodes


def level_fields(encoding: Encoding) -> list[str]:
    """Likewise every category, so that trees and filters know those that come later."""
    return [] if is_wide(encoding) else [one.name for one in encoding.fields if isinstance(one, Category)]


def _cells(graph: Graph, side: str, name: str, part: NodeSet | EdgeSet) -> tuple[dict[str, Any], dict[str, Any]]:
    columns = {key: to_arrow(column) for key, column in part.columns.items() if key not in _NOT_KEPT}
    format: dict[str, Any] = {"kind": side, "timed": TIME in columns, "settled": True}
    if (features := part.columns.get(FEATURES)) is not None:
        format |= {"width": features.shape[1], "sparse": isinstance(features, SparseMatrix)}  # type: ignore[union-attr]
    if features is not None and (encoding := getattr(store_encodings(graph), side).get(name)):
        format |= {"encoding": msgspec.to_builtins(encoding), "uncoded": uncoded_fields(encoding, side == "nodes")}
        cells, rows = feature_columns(graph, side, name, part, np.take), np.arange(len(features))
        for field in level_fields(encoding):
            codes = cells[field].read(rows)
            named = pa.array(np.nan_to_num(codes).astype(int), mask=~(codes >= 0))
            columns[LEVELS + field] = strings(cells[field].levels()).take(named)
        if format["uncoded"]:
            values = np.column_stack([cells[one].read(rows) if one else rows * 0.0 for one in format["uncoded"]])
            if isinstance(earlier := part.columns.get(UNCODED), np.ndarray):
                values[np.isinf(earlier[:, 0])] = np.inf  # It had no row.
            columns[UNCODED] = to_arrow(values.astype(np.float64))
    if (labels := part.columns.get(LABEL)) is not None:
        columns[LABEL_TEXT], format["label_kind"] = label_texts(labels), "numbers"
        format["labels"] = {"label_rows": SETTLED_ROWS, "numeric_labels": not isinstance(labels, Categories)}
        if isinstance(labels, Categories):
            format["label_kind"] = "classes" if labels.codes.ndim == 1 else "several"
            format["labels"]["labels"] = texts_of(labels.names)[:SETTLED_ROWS].to_pylist()
    return columns, format


def _dated(table: pa.Table, interval: Interval, where: str) -> pa.Table:
    arrival = np.full(len(table), UNDATED)
    if TIME in table.column_names:
        times: Array = table[TIME].to_numpy()
        arrival[times == times] = moments_of(times[times == times], interval, where)
    table = table.drop_columns([ARRIVAL] * (ARRIVAL in table.column_names)).append_column(ARRIVAL, pa.array(arrival))
    return table.append_column(KNOWN, pa.array(arrival)) if LABEL_TEXT in table.column_names else table


def _unit_of_times(graph: Graph, interval: Interval) -> tuple[bool, int]:
    """A run reads times as its store had them."""
    times = np.concatenate([one[one == one][:1000] for one in time_columns(graph)] or [np.empty(0)])
    if not len(times) or not interval.dated or times.dtype.kind == "M":
        return interval.dated, 1
    moments = moments_of(times, interval, graph.name)
    for ticks in SECOND, 1000, 1:
        if (np.abs(moments / ticks - times) <= 1).all():
            return False, ticks
    raise InputError(
        f"{graph.name}: has times such as {times[0]}, which import took for plain numbers. Import it with "
        "--time-format, or give the interval as a bare number."
    )

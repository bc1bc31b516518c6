"""What must wait until a graph's splits are known: encoding its tables' columns, and the rest of the report."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from graphmill.ingest.dates import AS_OF, check_time_kinds, record_dates
from graphmill.ingest.edge_examples import EdgeExampleRows, table_rows
from graphmill.ingest.edges import ROW
from graphmill.ingest.encoding import Encoding, Encodings
from graphmill.ingest.features import FeatureRows, build_features, take_dense
from graphmill.ingest.fields import NO_ROW
from graphmill.ingest.labels import take_labels
from graphmill.ingest.options import Options
from graphmill.ingest.splits import BY_TIME, RANDOM, SPLIT_OF_EDGES
from graphmill.ingest.training_rows import TrainingRows
from graphmill.ingest.workspace import Array, Workspace, log
from graphmill.store import (
    EDGE,
    FEATURES,
    LABEL,
    NODE,
    EdgeSet,
    Graph,
    NodeSet,
)
from graphmill.store.database import TABLES
from graphmill.store.graph import imported
from graphmill.store.manifest import DIGEST_COVERS, ENCODING
from graphmill.store.sets import UNCODED
from graphmill.store.whole_graphs import GRAPH, are_whole_graphs, graph_of_each_node

if TYPE_CHECKING:
    from graphmill.ingest.parts import Parts

_Encoded = tuple[Encoding, list[str]]  # with the fields in the column UNCODED


def finish_graph(
    graph: Graph,
    parts: Mapping[str, Parts],
    examples: Mapping[str, EdgeExampleRows],
    options: Options,
    workspace: Workspace,
) -> Graph:
    """`parts` and `examples` are by type."""
    report, typed = workspace.report, list(graph.edge_sets) != [EDGE]
    check_time_kinds(graph, next(iter(parts.values())).where)
    record_dates(graph, parts, report)
    asked: dict[str, object] = {"split": options.split} if options.split in (RANDOM, BY_TIME) else {}
    asked |= {"split_fractions": options.split_fractions} if options.fractions_given else {}
    if asked and not any(LABEL in nodes.columns for nodes in graph.node_sets.values()):
        report[SPLIT_OF_EDGES] = asked  # Where no node has a label, the rule can only be meant for the edges.
    visible = TrainingRows(graph, report, {kind: one.split_dates for kind, one in parts.items()})
    workspace.seen_nodes = lambda kind: visible.of_nodes(kind)[0]

    encodings = Encodings()
    if are_whole_graphs(graph.edge_sets) and (labels := parts[GRAPH].labels) is not None:  # A copy of it is no feature.
        parts = {**parts, NODE: replace(parts[NODE], labels=take_labels(labels, graph_of_each_node(graph)))}

    def keep(side: str, name: str, encoded: _Encoded) -> None:
        getattr(encodings, side)[name] = encoded[0]
        if encoded[1]:
            report.setdefault(UNCODED, {}).setdefault(side, {})[name] = encoded[1]

    for kind, nodes in graph.node_sets.items():
        with workspace.about(kind if typed else None):
            found = _encode_nodes(nodes, parts[kind], *visible.of_nodes(kind), workspace) if parts[kind].table else None
        if found:
            keep("nodes", kind, found)
            report["nodes_without_features"] -= nodes.count if typed else 0  # They were counted as such till now.
    for name, given in examples.items():
        with workspace.about(name if typed else None):
            found = (
                _encode_edges(graph.edge_sets[name], given, visible.of_edges(name), workspace)
                if given.features
                else None
            )
        if found:
            keep("edges", name, found)
    report |= encodings.entry() if encodings.nodes or encodings.edges else {}
    if covered := [key for key in (ENCODING, UNCODED, AS_OF, TABLES) if key in report]:
        report[DIGEST_COVERS] = covered
    return imported(graph, report)


def _encode_nodes(nodes: NodeSet, parts: Parts, seen: Array, trained: Array, workspace: Workspace) -> _Encoded | None:
    assert parts.table
    _, where, node_of = parts.table
    encoder, labels = parts.table.encoder(), None if parts.labels is None else take_labels(parts.labels, node_of)
    found = encoder.encode(labels, np.append(seen, False)[node_of], np.append(trained, False)[node_of])
    if found is None:
        log.info("the nodes have no features")
        return None
    nodes.columns[FEATURES] = build_features(FeatureRows(found[0], where, node_of), nodes.count, workspace, seen)
    row_of = np.full(nodes.count + 1, -1, np.int32)  # The spare last place takes the rows of no node.
    row_of[node_of] = np.arange(len(node_of))
    names, values = encoder.uncoded(found[1]) or (
        [NO_ROW] if (row_of[:-1] < 0).any() else [],
        np.zeros((len(node_of), 1)),
    )
    if names:
        nodes.columns[UNCODED] = _take(values, row_of[:-1], workspace)
    for name in sorted(nodes.columns):
        nodes.columns[name] = nodes.columns.pop(name)
    return found[1], names


def _encode_edges(edges: EdgeSet, given: EdgeExampleRows, visible: Array, workspace: Workspace) -> _Encoded | None:
    assert given.features
    encoder, rows, seen = given.features.encoder(), table_rows(edges), np.zeros(given.count, bool)
    seen[rows[visible & (np.asarray(edges.columns[ROW]) >= 0)]] = True
    if (found := encoder.encode(given.labels, seen, seen)) is None:
        return None
    edges.columns[FEATURES] = take_dense(found[0], rows, workspace)
    if lost := encoder.uncoded(found[1]):
        edges.columns[UNCODED] = _take(lost[1], rows, workspace)
    return found[1], lost[0] if lost else []


def _take(values: Array, rows: Array, workspace: Workspace) -> Array:
    """The row -1 is infinite."""
    out = workspace.new_array(values.dtype, values.shape[1:])
    step = 16 * workspace.rows_per_piece(values[:1].nbytes + 32)
    for some in np.split(rows, range(step, len(rows), step)):
        out.append(np.where(some[:, None] < 0, np.inf, workspace.take(values, np.maximum(some, 0))))
    return out.finish()

"""The last step of every import: what a reader found, with nodes numbered, becomes a `Graph`."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from graphmill.ingest.dates import AS_OF
from graphmill.ingest.edges import MIRRORED, EdgeRules, build_edges, check_node_count
from graphmill.ingest.features import build_features, check_length
from graphmill.ingest.finishing import finish_graph
from graphmill.ingest.labels import known
from graphmill.ingest.options import Options
from graphmill.ingest.parts import Parts
from graphmill.ingest.splits import BY_TIME, build_splits, has_three_values
from graphmill.ingest.spool import EdgeBatch
from graphmill.ingest.workspace import Array, Workspace, log
from graphmill.store import (
    EDGE,
    FEATURES,
    LABEL,
    NODE,
    RELATION,
    TIME,
    Categories,
    Column,
    EdgeSet,
    Graph,
    NodeSet,
)
from graphmill.store.sets import not_held_out
from graphmill.support.errors import InputError


def assemble(parts: Parts, options: Options, workspace: Workspace) -> Graph:
    """Nodes come first: their faults are found in moments, and the edges may take minutes."""
    nodes = assemble_nodes(parts, options, workspace)
    rules = EdgeRules.of(replace(options, undirected=True) if parts.undirected else options, parts.mirrored)
    edges = build_edges(parts.edges, nodes.count, replace(rules, triples=parts.relations is not None), workspace)
    workspace.report |= {MIRRORED: [EDGE]} if rules.mirror else {}
    if parts.relations is not None and isinstance(codes := edges.columns.get(RELATION), np.ndarray):
        edges.columns[RELATION] = Categories(codes, parts.relations)
    edges.held_out.update(parts.held_out)
    if parts.examples:
        parts.examples.attach(edges)
    split_by_edge_times(parts, nodes, [edges], options, workspace)
    if not edges.undirected and options.undirected is None:
        log.info("the edges are directed: a node hears only from the sources of its edges. --undirected adds reverses")
    examples = {EDGE: parts.examples} if parts.examples else {}
    return finish_graph(Graph({NODE: nodes}, {EDGE: edges}), {NODE: parts}, examples, options, workspace)


def assemble_nodes(parts: Parts, options: Options, workspace: Workspace, *, features_follow: bool = False) -> NodeSet:
    count = parts.num_nodes
    if count == 0:
        raise InputError(f"{parts.where}: has no nodes and no edges. Check that this is the right input.")
    check_node_count(count, parts.where)
    columns: dict[str, Column] = {name: _storable(column, name, parts.where) for name, column in parts.columns.items()}
    if parts.times is not None:
        columns[TIME] = parts.times
    for name, column in columns.items():
        check_length(len(column), f"{parts.where}, node column {name!r}", count, "the graph")
    labelled = None
    workspace.report.update(nodes_without_features=count, nodes_without_labels=count)
    if parts.labels is not None:
        check_length(len(parts.labels), f"{parts.where}, labels", count, "the graph")
        columns[LABEL], labelled = parts.labels, known(parts.labels)
        if not labelled.any():
            raise InputError(f"{parts.where}: every label is blank. Fill some in, or name another column with --label.")
        workspace.count("nodes_without_labels", count - np.count_nonzero(labelled), "nodes without a label")
    parts.split_dates = _split_dates(parts, labelled)
    later = _dated_by_edges(parts, options)
    splits = {} if later else build_splits(parts.splits, labelled, parts.split_dates, options, workspace)
    if parts.features is not None:
        if parts.features.nodes is None:
            check_length(len(parts.features.matrix), parts.features.where, count, parts.where)
        columns[FEATURES] = build_features(parts.features, count, workspace, not_held_out(splits, count))
    elif parts.table is None and not features_follow:
        log.info("the nodes have no features")
    return NodeSet(count, parts.ids, dict(sorted(columns.items())), splits)


def split_by_edge_times(
    parts: Parts, nodes: NodeSet, edge_sets: list[EdgeSet], options: Options, workspace: Workspace, kind: str = NODE
) -> None:
    """Fill in the splits that had to wait for the edges. `kind` is the nodes' type."""
    if _dated_by_edges(parts, options) and parts.labels is not None:
        parts.split_dates = _first_edge_times(edge_sets, kind, nodes.count, workspace)
        nodes.splits.update(build_splits(None, known(parts.labels), parts.split_dates, options, workspace))


def _split_dates(parts: Parts, labelled: Array | None) -> Array | None:
    """When each label holds, unless that is the same for nearly all, as in a snapshot; else the nodes' own times."""
    dates = parts.columns.get(AS_OF)
    if dates is None or labelled is None:
        return parts.times
    return dates if has_three_values(dates[labelled & (dates == dates)]) else parts.times


def _dated_by_edges(parts: Parts, options: Options) -> bool:
    return options.split == BY_TIME and parts.split_dates is None and parts.splits is None


def numbered_edges(
    src: Array,
    dst: Array,
    num_nodes: int | tuple[int, int],
    where: str,
    workspace: Workspace,
    columns: dict[str, Array] | None = None,
) -> Iterator[EdgeBatch]:
    """Batches from arrays of node numbers, which may be mapped. Sources and targets may have a count each."""
    counts = num_nodes if isinstance(num_nodes, tuple) else (num_nodes, num_nodes)
    columns = {name: _storable(column, name, where) for name, column in (columns or {}).items()}
    for name, column in {"targets": dst, **columns}.items():
        if len(column) != len(src):
            raise InputError(f"{where}: has {len(src):,} sources and {len(column):,} {name}. Give one for each edge.")
    for start, piece in workspace.pieces(src):
        span = slice(start, start + len(piece))
        ends = (node_numbers(end, count, where, start) for end, count in zip((piece, dst[span]), counts, strict=True))
        batch = EdgeBatch(next(ends), next(ends), {name: column[span] for name, column in columns.items()})
        if workspace.writer:  # A view would keep its file's pages resident.
            batch = EdgeBatch(batch.src.copy(), batch.dst.copy(), {k: v.copy() for k, v in batch.columns.items()})
            workspace.release(dst, *columns.values())
        yield batch


def node_numbers(ends: Array, num_nodes: int, where: str, first_edge: int = 0) -> Array:
    if ends.dtype.kind not in "iuf":
        raise InputError(f"{where}: the edges hold {ends.dtype} values. Give node numbers, which are integers.")
    fractions = ends.dtype.kind == "f" and (ends != np.floor(ends)).any()
    if len(ends) and (fractions or ends.min() < 0 or ends.max() >= num_nodes):
        edge = int(np.argmax((ends < 0) | (ends >= num_nodes) | (ends != np.floor(ends))))
        raise InputError(
            f"{where}, edge {first_edge + edge} (counted from 0): {ends[edge]} is not a node. "
            f"There are {num_nodes:,} nodes: number them from 0 to {num_nodes - 1}."
        )
    return np.ascontiguousarray(ends, np.int32)


def _storable(column: Array, name: str, where: str) -> Array:
    if column.dtype.kind not in "biufM" or not 1 <= column.ndim <= 4:
        raise InputError(f"{where}: {name!r} is {column.dtype} of shape {column.shape}. Give rows of numbers.")
    return column


def _first_edge_times(edge_sets: list[EdgeSet], kind: str, count: int, workspace: Workspace) -> Array | None:
    """When each node first has an edge, as floats, with NaN for never."""
    first, timed = np.full(count, np.inf), False
    for edges in edge_sets:
        times = edges.columns.get(TIME)
        if not isinstance(times, np.ndarray) or times.ndim != 1:
            continue
        timed = True
        for start, piece in workspace.pieces(times):
            rows = np.arange(start, start + len(piece))
            if edges.source_type == kind:
                np.minimum.at(first, workspace.take(edges.sources, rows), piece.astype(np.float64))
            if edges.target_type == kind:
                np.minimum.at(first, np.searchsorted(edges.offsets, rows, "right") - 1, piece.astype(np.float64))
    return np.where(np.isinf(first), np.nan, first) if timed else None

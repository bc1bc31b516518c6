"""Edges as nodes of their own, so that messages can carry an edge's features, its age and its label.

Such a node is to its two ends what a row of a database is to the rows that it refers to.
"""

import numpy as np

from graphmill.ingest.edges import ROW
from graphmill.ingest.splits import scramble
from graphmill.kernels.cpu.jit import Array
from graphmill.sampling.edge_columns import ID_HASHES
from graphmill.sampling.shards import NodeShard, ShardedNodeSet, held_nodes, is_whole
from graphmill.sources.edge_lists import EdgePairs, edge_features, edge_listing, edge_set
from graphmill.sources.times import id_hashes
from graphmill.store import FEATURES, TIME, Column, Graph, NodeSet
from graphmill.store.edge_types import edge_type_name, reverse_name
from graphmill.store.times import times_of

ENDS = "\0source", "\0target"  # columns of the rows
_SUFFIX = " (edges)"
_LATEST_DATE = np.datetime64(1 << 62, "us")


def row_type(edge_type: str) -> str:
    return edge_type.replace(":", "/") + _SUFFIX


def is_row_type(node_type: str) -> bool:
    return node_type.endswith(_SUFFIX)


def with_edge_rows(graph: Graph, names: list[str]) -> Graph:
    """Node i of `row_type(name)` is the edge at position i. The mirrored copy of an undirected edge joins nothing."""
    node_sets, edge_sets = dict(graph.node_sets), dict(graph.edge_sets)
    for name in names:
        edges, pairs, kind = graph.edge_sets[name], EdgePairs.of(graph, name), row_type(name)
        node_sets[kind], given = _as_nodes(graph, name, pairs), np.flatnonzero(_is_given(graph, name))
        rows = held_nodes(nodes := Graph(node_sets, {}), kind, given.astype(pairs.sources.dtype))
        sources, targets = (EdgePairs(rows, ends[given], {}) for ends in (pairs.sources, pairs.targets))
        sides = {"source": (edges.source_type, [sources]), "target": (edges.target_type, [targets])}
        for relation, (end, lists) in (
            {"end": (edges.source_type, [sources, targets])} if edges.undirected else sides
        ).items():
            edge_sets[outward := edge_type_name(kind, relation, end)] = edge_set(nodes, lists, kind, end)
            edge_sets[reverse_name(outward, kind, end)] = edge_set(nodes, [one.turned() for one in lists], end, kind)
    return Graph(node_sets, dict(sorted(edge_sets.items())), graph.path)


def given_edges(graph: Graph, name: str) -> Array:
    """The positions of those that the user gave, without mirrored copies, in the order of the user's table."""
    listing = edge_listing(graph, name)
    if isinstance(rows := graph.edge_sets[name].columns.get(ROW), np.ndarray):
        given = np.flatnonzero((rows := listing.array(rows)[:]) >= 0)
        places = np.full(int(rows.max(initial=-1)) + 1, -1)  # No two have the same row, so this sorts them.
        places[rows[given]] = given
        return places[places >= 0]
    return np.flatnonzero(listing.array(_is_given(graph, name))[:])


def _is_given(graph: Graph, name: str) -> Array:
    edges = graph.edge_sets[name]
    if isinstance(rows := edges.columns.get(ROW), np.ndarray):
        return np.asarray(rows >= 0)
    if not edges.undirected:
        return np.ones(len(edges.sources), bool)
    pairs = EdgePairs.of(graph, name)
    return np.asarray(pairs.sources <= pairs.targets)


def _as_nodes(graph: Graph, name: str, pairs: EdgePairs) -> NodeSet:
    """On a divided graph each lies with its target."""
    columns, listing = _columns(graph, name, pairs), edge_listing(graph, name)
    if pairs.shards is None:
        return NodeSet(len(pairs), None, columns)
    columns |= {key: listing.array(np.asarray(own))[:] for key, own in columns.items() if is_whole(key)}
    targets, holder, held = np.asarray(columns[ENDS[1]]), pairs.shards[1].holder, np.asarray(listing.positions)
    shard = NodeShard(graph.name, listing.ranks, listing.count, lambda: held, lambda rows: holder(targets[rows]))
    return ShardedNodeSet(listing.count, None, columns, shard=shard)


def _columns(graph: Graph, name: str, pairs: EdgePairs) -> dict[str, Column]:
    edges = graph.edge_sets[name]
    ends = (graph.node_sets[edges.source_type], pairs.sources), (graph.node_sets[edges.target_type], pairs.targets)
    first, second = (id_hashes(nodes)[numbers] for nodes, numbers in ends)
    columns: dict[str, Column] = {ID_HASHES: scramble(first << 32 | second, 0).astype(np.int64)}
    columns |= dict(zip(ENDS, (pairs.sources, pairs.targets), strict=True))
    if FEATURES in edges.columns:
        columns[FEATURES] = edge_features(graph, name)
    # An edge is no earlier than its ends, and one whose own time is missing may be from the future.
    times = [own[numbers] for nodes, numbers in ends if (own := times_of(nodes)) is not None]
    if (own := pairs.times) is not None:
        missing = own != own
        times.append(
            np.where(missing, _LATEST_DATE if own.dtype.kind == "M" else np.inf, own) if missing.any() else own
        )
    return columns | ({TIME: np.fmax.reduce(np.stack(times))} if times else {})

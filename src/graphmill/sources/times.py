"""A graph's times: which edges were there at a time, and an order of edges that later ones cannot disturb."""

from dataclasses import replace
from typing import Any

import numpy as np

from graphmill.ingest.splits import scramble
from graphmill.kernels.cpu.jit import Array
from graphmill.kernels.cpu.neighbors.indexes import order_by_time
from graphmill.kernels.cpu.strings import hash_strings
from graphmill.sampling.edge_columns import ID_HASHES, plain_times, time_column, time_order
from graphmill.sources.edge_lists import EdgePairs, kept_edges, taken_columns
from graphmill.sources.sharding import extreme, gathered, ranks_of
from graphmill.store import TIME, EdgeSet, Graph, NodeSet
from graphmill.store.columns import names_to_arrow
from graphmill.store.database import REFERENCE, VALUES
from graphmill.store.edge_types import REVERSE, relation_of
from graphmill.store.times import check_comparable, time_columns, times_of
from graphmill.support.errors import InputError

_EARLIEST_DATE = np.datetime64(-(1 << 62), "us")


def dated_types(graph: Graph) -> list[str]:
    parts: list[tuple[str, NodeSet | EdgeSet]] = [*graph.node_sets.items(), *graph.edge_sets.items()]
    return [name for name, part in parts if times_of(part) is not None]


def end_of_time(graph: Graph) -> Any:
    """A time after all that the graph holds."""
    check_comparable(graph)
    columns = time_columns(graph)
    if not columns:
        raise InputError(f"{graph.name}: has no times, which --temporal needs. Import it again with --time.")
    lasts = [(extreme(ranks_of(graph), np.fmax.reduce, one), np.zeros((), one.dtype)) for one in columns]
    last = np.fmax.reduce(np.array([zero if own is None else own for own, zero in lasts]))
    return np.nextafter(last, np.inf) if last.dtype.kind == "f" else last + 1


def period_of(graph: Graph, until: Any) -> tuple[float, float]:
    """The earliest time and the latest, up to `until`, with dates as microseconds."""
    last, bounds = 2.0**61 if until is None else plain_times(np.array([until]))[0], []
    for times in map(plain_times, time_columns(graph)):
        known = times[(times > -(2.0**61)) & (times <= last)]
        bounds += [float(known.min()), float(known.max())] if len(known) else []
    bounds = gathered(ranks_of(graph), np.array(bounds, np.float64)).tolist()
    return min(bounds, default=0.0), max(bounds, default=0.0)


def nodes_before(nodes: NodeSet, time: Any, *, strict: bool) -> Array:
    """A mask. A node without a time has always been there."""
    times = times_of(nodes)
    if times is None or time is None:
        return np.ones(nodes.count, bool)
    return np.asarray(~(times >= time if strict else times > time))


def edges_before(graph: Graph, name: str, time: Any, *, strict: bool) -> Array:
    """A mask. An edge is no earlier than its ends, and one whose own time is missing may be from the future."""
    times, there = times_of(graph.edge_sets[name]), graph.node_sets.items()
    early = edges_among(graph, name, {kind: nodes_before(nodes, time, strict=strict) for kind, nodes in there})
    return early if times is None or time is None else early & (times < time if strict else times <= time)


def edges_among(graph: Graph, name: str, nodes: dict[str, Array]) -> Array:
    """A mask, from one for each node type."""
    edges = graph.edge_sets[name]
    sources, targets = nodes[edges.source_type], nodes[edges.target_type]
    if sources.all() and targets.all():
        return np.ones(len(edges.sources), bool)
    pairs = EdgePairs.of(graph, name)
    return np.asarray(sources[pairs.sources] & targets[pairs.targets])


def graph_until(graph: Graph, time: Any) -> Graph:
    """With the edges up to and including `time`. Later nodes keep their numbers, and have no edge."""
    sets = graph.edge_sets.items()
    edge_sets = {name: kept_edges(edges, edges_before(graph, name, time, strict=False)) for name, edges in sets}
    return Graph(graph.node_sets, edge_sets, graph.path)


def in_time_order(graph: Graph) -> Graph:
    """For a temporal sampler, such that what it draws before a time depends on nothing after it, node numbers included.

    No edge is earlier than its source. A node's edges are sorted by time and then by their sources' ids, and draws
    are keyed by id.
    """
    check_comparable(graph)
    node_sets = {kind: _keyed_by_id(nodes) for kind, nodes in graph.node_sets.items()}
    return Graph(node_sets, {name: _sorted_edges(graph, node_sets, name) for name in graph.edge_sets}, graph.path)


def always_there(graph: Graph) -> Graph:
    """A graph without times, for a temporal sampler."""
    dated = {
        kind: replace(nodes, columns=nodes.columns | {TIME: np.full(nodes.count, _EARLIEST_DATE)})
        for kind, nodes in graph.node_sets.items()
    }
    return Graph(dated, graph.edge_sets, graph.path)


def id_hashes(nodes: NodeSet) -> Array:
    """32 bits for each node. A database's row without an id goes by its time, since later rows may renumber it."""
    from graphmill.ingest.tables.values import string_buffers  # It loads Arrow, which most training does without.

    if ID_HASHES in nodes.columns:
        return np.asarray(nodes.columns[ID_HASHES])
    is_table = any(key.startswith((VALUES, REFERENCE)) for key in nodes.columns)
    if nodes.ids is None and is_table and (times := times_of(nodes)) is not None:
        return scramble(plain_times(times).view(np.int64), 0).astype(np.int64)
    ids = names_to_arrow(np.arange(nodes.count) if nodes.ids is None else nodes.ids)
    return hash_strings(*string_buffers(ids.cast("large_string")))


def _keyed_by_id(nodes: NodeSet) -> NodeSet:
    columns = nodes.columns | {ID_HASHES: id_hashes(nodes)}
    if (times := times_of(nodes)) is not None and (missing := times != times).any():
        columns[TIME] = np.where(missing, _EARLIEST_DATE if times.dtype.kind == "M" else -np.inf, times)
    return replace(nodes, columns=columns)


def _sorted_edges(graph: Graph, node_sets: dict[str, NodeSet], name: str) -> EdgeSet:
    edges, pairs = graph.edge_sets[name], EdgePairs.of(graph, name)
    parents, children = (times_of(node_sets[kind]) for kind in (edges.source_type, edges.target_type))
    relation = relation_of(name)
    refers = REFERENCE + relation.removeprefix(REVERSE) in node_sets[edges.target_type].columns
    if relation.startswith(REVERSE) and refers and parents is not None and children is not None:
        # A row that is seen brings along what it refers to, if that is of its own time.
        theirs, always = parents[pairs.sources], _EARLIEST_DATE if parents.dtype.kind == "M" else -np.inf
        return replace(edges, columns={TIME: np.where(theirs == children[pairs.targets], always, theirs)})
    sources, targets = (
        np.asarray(node_sets[kind].columns[ID_HASHES]) for kind in (edges.source_type, edges.target_type)
    )
    if pairs.times is not None and (times := times_of(node_sets[edges.source_type])) is not None:
        edges = replace(edges, columns=edges.columns | {TIME: np.maximum(pairs.times, times[pairs.sources])})
    # By both ends, so that equal times do not give every target the same few sources.
    ties = scramble(sources[pairs.sources] << 32 | targets[pairs.targets], 0).astype(np.int64)
    edges = _reordered(edges, order_by_time(edges.offsets, ties).order)
    alone = Graph(node_sets, {name: edges}, graph.path)
    column = time_column(alone, name)
    return edges if column is None else _reordered(edges, time_order(alone, name, column).order)


def _reordered(edges: EdgeSet, order: Array) -> EdgeSet:
    """`order` is that of a `TimeOrder`."""
    if not len(order):
        return edges
    places = np.repeat(edges.offsets[:-1], np.diff(edges.offsets)) + order
    return replace(edges, sources=edges.sources[places], columns=taken_columns(edges, places))

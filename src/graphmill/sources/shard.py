"""The nodes that a rank answers for, with their features and incoming edges."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from graphmill.kernels.cpu import sampling as kernels
from graphmill.kernels.cpu.jit import Array
from graphmill.kernels.cpu.partition.rows import NodeIndex
from graphmill.partition import GraphPart, Partition, PartitionedGraph
from graphmill.runtime.ranks import Ranks
from graphmill.sampling.checks import damaged, in_range
from graphmill.sampling.edge_columns import WEIGHTED_DEGREES, weighted_degrees
from graphmill.sampling.neighborhoods import Neighborhoods
from graphmill.sampling.rows import Table, feature_table
from graphmill.store import EDGE, FEATURES, NODE, WEIGHT, EdgeSet, Graph, NodeSet, PackedMatrix, SparseMatrix
from graphmill.support.errors import InputError
from graphmill.support.memory import format_size, machine_memory

_EDGES_A_NODE = 16  # A node's product takes about as long as reading this many neighbours.


@dataclass(eq=False)
class LocalShard:
    graph: Graph  # the whole one, or the outline of a partition
    ranks: Ranks
    own: Graph  # A row for each node held, in ascending order, with its features. Its edges' sources are `graph`'s.
    list_nodes: Callable[[], Array]
    holder: Callable[[Array], Array]  # each node's rank: uint16

    @classmethod
    def of_whole(cls, graph: Graph, ranks: Ranks) -> LocalShard:
        """Each rank has all of it, and takes a range of nodes with an even share of inference's work."""
        features, edges, count = feature_table(graph), graph.edges, graph.nodes.count

        def work_before(node: int) -> int:
            return int(edges.offsets[node]) + _EDGES_A_NODE * node

        shares = [work_before(count) * rank // ranks.size for rank in range(1, ranks.size)]
        bounds = [0, *(bisect_left(range(count), share, key=work_before) for share in shares), count]
        start, stop = bounds[ranks.rank : ranks.rank + 2]
        own = graph
        if ranks.size > 1:
            if isinstance(features, SparseMatrix):
                features = replace(features, offsets=features.offsets[start : stop + 1])
            elif isinstance(features, PackedMatrix):
                features = features.part(start, stop)
            else:
                features = features[start:stop]
            own = _own_graph(graph, features, edges.offsets[start : stop + 1], edges.sources)

        def holder(nodes: Array) -> Array:
            return np.searchsorted(bounds[1:], nodes, "right").astype(np.uint16)

        return cls(graph, ranks, own, lambda: np.arange(start, stop, dtype=edges.sources.dtype), holder)

    @classmethod
    def of_partition(cls, partition: Partition, ranks: Ranks) -> LocalShard:
        graph, holders = partition.graph, partition.holders(ranks.size).astype(np.uint16)
        if partition.manifest.kind != "graph":
            raise InputError(f"{graph.name}: is a knowledge graph, divided by relations. Train on its store.")
        numbers = np.flatnonzero(holders == ranks.rank).tolist()
        size, memory = sum(partition.manifest.parts[number].bytes for number in numbers), machine_memory()
        if len(numbers) > 1 and 2 * size * ranks.local_size > memory:
            raise InputError(
                f"{graph.name}: has {partition.parts} parts for {ranks.size} ranks. A rank joins its parts in memory, "
                f"and {len(numbers)} of {format_size(size)} in all do not fit. Start a rank for each part."
            )
        blank = None
        if FEATURES in graph.blank_columns:
            blank = feature_table(_own_graph(graph, graph.blank_columns[FEATURES], np.zeros(1, np.int64), _no(graph)))
        parts = [partition.part(number, verify=size * ranks.local_size <= memory // 2) for number in numbers]
        if not in_range(partition.owner, partition.parts):
            raise damaged(graph, "a node belongs to a part that does not exist")
        nodes, own = _joined(graph, parts, blank)
        return cls(graph, ranks, own, lambda: nodes, lambda wanted: holders[partition.owner[wanted]])

    @property
    def is_partition(self) -> bool:
        return isinstance(self.graph, PartitionedGraph)

    @property
    def features(self) -> Table:
        return feature_table(self.own)

    @cached_property
    def nodes(self) -> Array:
        """The whole graph's number for each row of `own`."""
        return self.list_nodes()

    @cached_property
    def with_all_nodes(self) -> Graph:
        """The held edges and their weights under the whole graph's numbers, so that any sampler takes them. On a
        partition that costs 8 to 12 bytes a node, which uniform sampling does without. It is a collective."""
        if not self.is_partition:
            return self.graph
        offsets = np.zeros(self.graph.nodes.count + 1, np.int64)
        offsets[self.nodes + 1] = np.diff(self.own.edges.offsets)
        edges = replace(self.own.edges, offsets=np.cumsum(offsets, out=offsets))
        nodes = NodeSet(self.graph.nodes.count)
        if WEIGHT in edges.columns:  # GCN reads those of the neighbours too.
            degrees = nodes.columns[WEIGHTED_DEGREES] = np.zeros(nodes.count, np.float32)
            degrees[self.nodes] = weighted_degrees(self.own, EDGE, WEIGHT)
            self.ranks.all_reduce(degrees)
        return Graph({NODE: nodes}, {EDGE: edges}, self.graph.path)

    def rows_of(self, nodes: Array) -> Array:
        """For nodes that this rank holds."""
        rows = self.index.find(nodes)
        if not in_range(rows, self.own.nodes.count):
            raise damaged(self.graph, "a part lacks a node that belongs to it")
        return rows

    def draw(self, rows: Array, fanout: int, key: np.uint64) -> tuple[Array, Array]:
        """The offsets and neighbours of a sample for some of `own`'s rows. It is drawn by the whole graph's numbers,
        so it is the one that `Neighborhoods.sample` would draw there."""
        edges = self.own.edges
        try:
            offsets = kernels.sample_offsets(edges.offsets, len(edges.sources), rows, fanout)
        except IndexError:
            raise damaged(self.graph, "a node's edges lie outside the edge list") from None
        return offsets, kernels.sample(edges.offsets, edges.sources, rows, offsets, key, self.nodes[rows])

    def sample_own(self, targets: Array, fanout: int, key: np.uint64) -> Neighborhoods:
        return Neighborhoods(self.graph, targets, *self.draw(self.rows_of(targets), fanout, key))

    def gather_range(self, rows: Array, start: int, stop: int) -> Array:
        """Each rank gives the rows of its nodes among `start:stop`. Rank 0 gets all in order, and the others none."""
        received = np.concatenate(self.ranks.gather(rows))
        if self.ranks.rank:
            return received
        out = np.empty_like(received)
        out[np.argsort(self.holder(np.arange(start, stop)), kind="stable")] = received
        return out

    @cached_property
    def index(self) -> NodeIndex:
        """Of `nodes`."""
        try:
            return NodeIndex(self.graph.nodes.count, self.nodes)
        except IndexError:
            raise damaged(self.graph, "a part has a node that does not exist") from None


def reorder(offsets: Array, values: Array, rows: Array) -> tuple[Array, Array]:
    """The `rows` of lists that lie one after another, laid out the same way. IndexError if one is out of range."""
    new_offsets = kernels.sample_offsets(offsets, len(values), rows, kernels.ALL)
    as_integers = values.view(f"i{values.itemsize}")  # One compiled kernel serves both.
    return new_offsets, kernels.sample(offsets, as_integers, rows, new_offsets).view(values.dtype)


def join_offsets(pieces: list[Array]) -> Array:
    """The offsets of several sets of lists, laid end to end."""
    return np.cumsum(np.concatenate([[0], *map(np.diff, pieces)]), dtype=np.int64)


def join_sparse(pieces: list[SparseMatrix], rows: Array) -> SparseMatrix:
    """The `rows` of the pieces, one under another."""
    offsets = join_offsets([piece.offsets for piece in pieces])
    new_offsets, indices = reorder(offsets, np.concatenate([piece.indices for piece in pieces]), rows)
    values = reorder(offsets, np.concatenate([piece.values for piece in pieces]), rows)[1]
    return SparseMatrix(new_offsets, indices, values, pieces[0].width)


def _no(graph: Graph) -> Array:
    return graph.edges.sources[:0]


def _own_graph(graph: Graph, features: object, offsets: Array, sources: Array, weights: object = None) -> Graph:
    nodes = NodeSet(len(offsets) - 1, columns={} if features is None else {FEATURES: features})  # type: ignore[dict-item]
    edges = EdgeSet(offsets, sources, {} if weights is None else {WEIGHT: weights})  # type: ignore[dict-item]
    return Graph({NODE: nodes}, {EDGE: edges}, graph.path)


def _joined(graph: Graph, parts: list[GraphPart], blank: Table | None) -> tuple[Array, Graph]:
    """One part stays mapped. Several are copied into one, in the order of their nodes."""
    if len(parts) == 1:
        (part,) = parts
        weights = part.edge_columns.get(WEIGHT)
        return part.nodes, _own_graph(graph, part.columns.get(FEATURES), part.offsets, part.sources, weights)
    nodes = np.concatenate([_no(graph), *(part.nodes for part in parts)])
    order, tables = np.argsort(nodes), [part.columns.get(FEATURES) for part in parts]
    nodes, features, weights = nodes[order], blank, graph.edges.columns.get(WEIGHT)
    try:
        sources = np.concatenate([_no(graph), *(part.sources for part in parts)])
        joined = join_offsets([part.offsets for part in parts])
        offsets, sources = reorder(joined, sources, order)
        if isinstance(weights, np.ndarray) and weights.ndim == 1:
            pieces = [weights, *(np.asarray(part.edge_columns[WEIGHT]) for part in parts)]
            weights = reorder(joined, np.concatenate(pieces, dtype=np.float32), order)[1]
        if isinstance(blank, SparseMatrix):
            features = join_sparse([blank, *tables], order)  # type: ignore[list-item]
        elif blank is not None:
            features = np.empty((len(nodes), blank.shape[1]), np.float32)
            for part, table in zip(parts, tables, strict=True):
                features[np.searchsorted(nodes, part.nodes)] = table
    except IndexError:
        raise damaged(graph, "a node's edges or features lie outside their array") from None
    return nodes, _own_graph(graph, features, offsets, sources, weights)

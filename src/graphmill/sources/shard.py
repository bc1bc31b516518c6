"""The nodes that a rank answers for, with their features and incoming edges."""

from __future__ import annotations

from bisect import bisect_left
from dataclasses import dataclass, replace
from functools import cached_property, partial

import numpy as np

from graphmill.kernels.cpu import sampling as kernels
from graphmill.kernels.cpu.jit import Array
from graphmill.partition import PartitionedGraph
from graphmill.runtime.ranks import Ranks
from graphmill.sampling.checks import damaged
from graphmill.sampling.edge_columns import WEIGHTED_DEGREES, weighted_degrees
from graphmill.sampling.neighborhoods import Neighborhoods
from graphmill.sampling.rows import Table, feature_table
from graphmill.sampling.shards import NodeShard, shard_of
from graphmill.sources.sharding import by_node, whole_offsets
from graphmill.store import EDGE, FEATURES, NODE, WEIGHT, EdgeSet, Graph, NodeSet, PackedMatrix, SparseMatrix

_EDGES_A_NODE = 16  # A node's product takes about as long as reading this many neighbours.


@dataclass(eq=False)
class LocalShard(NodeShard):
    """Of a graph with one type of node and one of edge."""

    graph: Graph  # the whole one, or the outline of a divided one
    own: Graph  # A row for each node held, in ascending order, with its features. Its edges' sources are `graph`'s.
    sharded: Graph | None = None  # what this rank holds of a divided one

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

        nodes = partial(np.arange, start, stop, dtype=edges.sources.dtype)
        return cls(graph.name, ranks, count, nodes, holder, graph, own)

    @classmethod
    def of_sharded(cls, graph: Graph) -> LocalShard:
        """A collective."""
        shard, edges = shard_of(graph, graph.node_type(None)), graph.edges
        assert shard is not None
        own = _own_graph(graph, graph.columns.get(FEATURES), edges.offsets, edges.sources, edges.columns.get(WEIGHT))
        return cls(graph.name, shard.ranks, shard.count, shard.list_nodes, shard.holder, outline_of(graph), own, graph)

    @property
    def is_partition(self) -> bool:
        return self.sharded is not None

    @property
    def features(self) -> Table:
        return feature_table(self.own)

    @cached_property
    def with_weights(self) -> Graph:
        """`graph`, with the weights of the held edges and the weighted degrees of all nodes. It is a collective."""
        if self.sharded is None:
            return self.graph
        outline, own = outline_of(self.sharded, weighted=True), self.own.edges
        edges = replace(outline.edges, sources=own.sources, columns=own.columns)
        return Graph(outline.node_sets, dict.fromkeys(outline.edge_sets, edges), outline.path)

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


def outline_of(graph: Graph, weighted: bool = False) -> Graph:
    """A divided graph without its edges. With one type of edge it has all nodes' degrees, which a GCN reads of the
    neighbours too. It is a collective."""
    node_sets = {kind: NodeSet(nodes.count, nodes.ids) for kind, nodes in graph.node_sets.items()}
    edge_sets, count = {}, 0
    for name, edges in graph.edge_sets.items():
        shard, offsets = shard_of(graph, edges.target_type), edges.offsets[:0]
        if shard and len(graph.edge_sets) == 1:
            offsets = shard.remembered(edges.offsets, partial(whole_offsets, shard, edges.offsets))
            count = int(offsets[-1])
            if weighted and WEIGHT in edges.columns:
                own = by_node(graph, edges.target_type, weighted_degrees(graph, name, WEIGHT))
                whole = shard.remembered(edges.columns[WEIGHT], partial(own.__getitem__, slice(None)))
                node_sets[edges.target_type].columns[WEIGHTED_DEGREES] = whole
        edge_sets[name] = replace(edges, offsets=offsets, sources=edges.sources[:0], columns={}, held_out={})
    return PartitionedGraph(node_sets, edge_sets, graph.path, graph.digest, count)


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


def _own_graph(graph: Graph, features: object, offsets: Array, sources: Array, weights: object = None) -> Graph:
    nodes = NodeSet(len(offsets) - 1, columns={} if features is None else {FEATURES: features})  # type: ignore[dict-item]
    edges = EdgeSet(offsets, sources, {} if weights is None else {WEIGHT: weights})  # type: ignore[dict-item]
    return Graph({NODE: nodes}, {EDGE: edges}, graph.path)

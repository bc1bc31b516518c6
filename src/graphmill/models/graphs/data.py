"""Some whole graphs with their features, from a store or from a request."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from graphmill.kernels.cpu.jit import Array
from graphmill.sampling.shards import held_rows
from graphmill.sampling.whole_graphs import GraphUnion, WholeGraphs
from graphmill.store import NODE
from graphmill.store.whole_graphs import EDGES, GRAPH


class GraphData(NamedTuple):
    """Features are float32 rows as the import encoded them, of width 0 where there are none."""

    union: GraphUnion
    of_nodes: Array
    of_edges: Array
    of_graphs: Array

    @classmethod
    def of(cls, whole: WholeGraphs, graphs: Array) -> GraphData:
        union, nodes, edges = whole.take(graphs)
        of_graphs = whole.features(GRAPH, held_rows(whole.graph, GRAPH, graphs))
        return cls(union, whole.features(NODE, nodes), whole.features(EDGES, edges), of_graphs)

    @classmethod
    def from_pairs(cls, sizes: Sequence[int] | Array, sources: Array, targets: Array, *features: Array) -> GraphData:
        """Nodes are numbered over all the graphs. `features` are the nodes', the edges' and the graphs'."""
        starts, order = np.append(0, np.cumsum(sizes)).astype(np.int64), np.lexsort((sources, targets))
        offsets = np.searchsorted(targets[order], np.arange(starts[-1] + 1))
        union = GraphUnion(starts, offsets, sources[order].astype(np.int32))
        return cls(union, features[0], features[1][order], features[2])

    def take(self, graphs: Array) -> GraphData:
        union, nodes, edges = self.union.take(graphs)
        return GraphData(union, self.of_nodes[nodes], self.of_edges[edges], self.of_graphs[graphs])

    def with_only(self, nodes: Array, edges: Array | bool = True) -> GraphData:
        """Both are masks. A node that goes takes its edges along."""
        union, numbers = self.union, np.cumsum(nodes) - 1
        kept = nodes[union.sources] & nodes[targets := union.targets] & edges
        sizes = np.bincount(union.owners[nodes], minlength=union.graphs)
        ends = numbers[union.sources[kept]], numbers[targets[kept]]
        return GraphData.from_pairs(sizes, *ends, self.of_nodes[nodes], self.of_edges[kept], self.of_graphs)

"""The rows that training may see. Scaling, means for gaps and lists of categories are fitted on those alone."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from graphmill.ingest.encoding import Encoding, store_encodings
from graphmill.ingest.recoding import refit_encodings, with_encodings
from graphmill.kernels.cpu.jit import Array
from graphmill.sources.edge_lists import edge_listing
from graphmill.sources.edge_rows import row_type
from graphmill.sources.sharding import Listing
from graphmill.sources.times import edges_among, edges_before, nodes_before
from graphmill.store import FEATURES, EdgeSet, Graph, NodeSet, SparseMatrix


@dataclass(frozen=True)
class Visibility:
    until: Any = None  # Nothing later is seen.
    strict: bool = False  # Nor is anything of that very time, but the training examples themselves.
    labelled: str | None = None  # the node type whose validation and test nodes are held out
    edges: dict[str, Array] = field(default_factory=dict)  # the training examples, where those are edges
    links: dict[str, Array] = field(default_factory=dict)  # or links: a mask of the edges that this rank holds

    def node_rows(self, graph: Graph, kind: str) -> Array:
        return np.flatnonzero(self._nodes(graph, kind))

    def edge_rows(self, graph: Graph, name: str) -> Array:
        """Positions among those that this rank holds."""
        if name in self.links:
            return np.flatnonzero(self.links[name])
        if name in self.edges:
            return np.sort(edge_listing(graph, name).find(self.edges[name])[1])
        among = edges_among(graph, name, {kind: self._nodes(graph, kind) for kind in graph.node_sets})
        return np.flatnonzero(among & edges_before(graph, name, self.until, strict=self.strict))

    def encoded(self, graph: Graph) -> Graph:
        """Import fitted its encoding for the default split. For another it is fitted anew, and the features follow."""
        encodings = store_encodings(graph)
        kinds, names = _refittable(encodings.nodes, graph.node_sets), _refittable(encodings.edges, graph.edge_sets)
        listings = {("nodes", kind): Listing.of_nodes(graph, kind) for kind in kinds}
        listings |= {("edges", name): edge_listing(graph, name) for name in names}
        nodes = {kind: listings["nodes", kind].find(self.node_rows(graph, kind))[1] for kind in kinds}
        edges = {name: self.edge_rows(graph, name) for name in names}
        return with_encodings(graph, refit_encodings(graph, nodes, edges, listings))

    def _nodes(self, graph: Graph, kind: str) -> Array:
        nodes = graph.node_sets[kind]
        seen = nodes_before(nodes, self.until, strict=self.strict)
        for split, members in nodes.splits.items() if kind == self.labelled else ():
            seen[members] = split == "train"
        for name in (name for name in self.edges if row_type(name) == kind):
            seen = np.isin(np.arange(nodes.count), self.edges[name])
        return seen


def _refittable(encodings: dict[str, Encoding], parts: Mapping[str, NodeSet | EdgeSet]) -> list[str]:
    """Numbers that are stored as they were need no fit, and a narrow table or one on disk is too large to copy."""
    tables = {name: parts[name].columns.get(FEATURES) for name, one in encodings.items() if one.prepared}
    return [name for name, table in tables.items() if isinstance(table, np.ndarray | SparseMatrix)]


def visible_nodes(graph: Graph) -> Array:
    """Where the labels are those of a graph's only type of node, and hold at the end."""
    kind = graph.node_type(None)
    return Visibility(labelled=kind).node_rows(graph, kind)

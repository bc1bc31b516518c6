"""A store of many small graphs, such as molecules. Each is a node of the type `graph`, with an edge from its nodes."""

from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from graphmill.store.edge_types import edge_type_name
from graphmill.store.graph import Graph
from graphmill.store.sets import NODE

GRAPH = "graph"  # the node type that has the labels and the splits
WITHIN, MEMBERSHIP = (NODE, "to", NODE), (NODE, "in", GRAPH)
EDGES, MEMBERS = edge_type_name(*WITHIN), edge_type_name(*MEMBERSHIP)


def are_whole_graphs(edge_types: Iterable[str]) -> bool:
    return set(edge_types) == {EDGES, MEMBERS}


def graph_of_each_node(graph: Graph) -> NDArray[Any]:
    members, owners = graph.edge_sets[MEMBERS], np.full(graph.node_sets[NODE].count, -1, np.int32)
    owners[members.sources] = np.repeat(np.arange(len(members.offsets) - 1), np.diff(members.offsets))
    return owners

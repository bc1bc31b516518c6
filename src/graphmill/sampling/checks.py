"""Checks of what comes from a store or a user, before a kernel trusts it."""

from __future__ import annotations

import numpy as np
from numpy.typing import ArrayLike

from graphmill.kernels.cpu.jit import Array
from graphmill.sampling.shards import held_count
from graphmill.store import EdgeSet, Graph
from graphmill.store.edge_types import find_edge_type
from graphmill.support.errors import InputError


def damaged(graph: Graph, what: str) -> InputError:
    return InputError(f"{graph.name}: is corrupt: {what}. `graphmill info --verify` names the file; import it again.")


def in_range(numbers: Array, count: int) -> bool:
    # Seen as unsigned, a negative number is a huge one, so one pass finds both.
    return not numbers.size or int(numbers.view(f"u{numbers.itemsize}").max()) < count


def is_typed(graph: Graph) -> bool:
    return len(graph.node_sets) != 1 or len(graph.edge_sets) != 1


def edge_type_of(graph: Graph, name: str | None) -> str:
    """None stands for the only one, and a relation's name for its type."""
    if name is None and len(graph.edge_sets) != 1:
        raise InputError(f"{graph.name}: has the edge types {', '.join(graph.edge_sets)}. Name one with edge_type=.")
    if name is None:
        return next(iter(graph.edge_sets))
    return name if name in graph.edge_sets else find_edge_type(graph, str(name))


def end_types(graph: Graph, edges: EdgeSet) -> tuple[str, str]:
    """(source type, target type)"""
    if len(graph.node_sets) == 1:
        return (next(iter(graph.node_sets)),) * 2
    return edges.source_type, edges.target_type


def check_nodes(nodes: Array, graph: Graph, node_type: str | None = None) -> Array:
    name = graph.node_type(node_type)
    count = graph.node_sets[name].count
    if not in_range(nodes, count):
        wrong, what = nodes[(nodes < 0) | (nodes >= count)][0], name if len(graph.node_sets) > 1 else "node"
        raise InputError(f"{graph.name}: has no {what} {wrong}. Seeds are node numbers, from 0 to {count - 1}.")
    return nodes


def check_offsets(graph: Graph, edges: EdgeSet) -> None:
    """All of them, for work on a whole edge set."""
    offsets, targets = edges.offsets, held_count(graph, end_types(graph, edges)[1])
    if len(offsets) != targets + 1 or offsets[0] or offsets[-1] != len(edges.sources):
        raise damaged(graph, "a node's edges lie outside the edge list")
    if (offsets[1:] < offsets[:-1]).any():
        raise damaged(graph, "a node's edges lie outside the edge list")


def node_numbers(nodes: ArrayLike, what: str) -> Array:
    array = np.asarray(nodes)
    if array.ndim != 1 or (array.size and array.dtype.kind not in "iu"):
        raise InputError(f"{what} must be a list of node numbers, not {array.dtype} of shape {array.shape}.")
    return array.astype(np.int64)

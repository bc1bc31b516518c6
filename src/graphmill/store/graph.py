"""The graph, wherever its arrays live."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from graphmill.store.columns import Column, Names, SparseMatrix
from graphmill.store.packed import PackedMatrix
from graphmill.support.errors import InputError, suggest

NODE, EDGE = "node", "edge"  # The types of a graph that has only one of each.
FEATURES, LABEL = "feat", "label"  # The node columns that training reads.
RELATION, WEIGHT, TIME = "relation", "weight", "time"  # Edge columns. With RELATION, edges are triples.
ENTITY_TYPE = "type"  # The node column of a knowledge graph's entity types.
UNCODED = "uncoded"  # A column of the values that the features' encoding loses, and the report's key for their names.

_Set = TypeVar("_Set")


def id_dtype(count: int) -> np.dtype[Any]:
    """Node numbers are 32-bit while they fit. Offsets into edges are always 64-bit."""
    return np.dtype(np.int32 if count < 2**31 else np.int64)


@dataclass(frozen=True, eq=False)
class NodeSet:
    """The nodes of one type, numbered from 0."""

    count: int
    ids: Names | None = None  # None where each node's id is its number
    columns: dict[str, Column] = field(default_factory=dict)
    splits: dict[str, NDArray[Any]] = field(default_factory=dict)  # "train", "valid", "test": node numbers


@dataclass(frozen=True, eq=False)
class EdgeList:
    """Edges in the order in which they were given. Of a triple, the head is the source and the tail the target."""

    sources: NDArray[Any]  # [edges]
    targets: NDArray[Any]  # [edges]
    columns: dict[str, Column] = field(default_factory=dict)

    def __len__(self) -> int:
        return len(self.sources)


@dataclass(frozen=True, eq=False)
class EdgeSet:
    """The edges of one type, by target: those into node v come from `sources[offsets[v]:offsets[v + 1]]`."""

    offsets: NDArray[np.int64]  # [targets + 1]
    sources: NDArray[Any]  # [edges]
    columns: dict[str, Column] = field(default_factory=dict)  # in the order of `sources`
    source_type: str = NODE
    target_type: str = NODE
    undirected: bool = False  # Every edge is stored in both directions.
    held_out: dict[str, EdgeList] = field(default_factory=dict)  # "valid", "test": kept apart from the edges above


def not_held_out(splits: Mapping[str, NDArray[Any]], count: int) -> NDArray[np.bool_]:
    """The mask of the nodes that are in neither valid nor test."""
    seen = np.ones(count, bool)
    for name in ("valid", "test"):
        seen[splits.get(name, [])] = False
    return seen


def feature_values(part: NodeSet | EdgeSet) -> NDArray[Any] | None:
    """The array behind the features, which stays the same object when a table is left on disk."""
    table = part.columns.get(FEATURES)
    if isinstance(table, PackedMatrix | SparseMatrix):
        return table.values
    return table if isinstance(table, np.ndarray) else None


@dataclass(frozen=True, eq=False, repr=False)
class Graph:
    """Nodes and edges by type. Where there is one type, `ids`, `columns` and `splits` are that type's."""

    node_sets: dict[str, NodeSet]
    edge_sets: dict[str, EdgeSet]
    path: Path | None = None  # of the store, if the graph was opened from one
    digest: str | None = None  # Stores with the same digest have the same content.
    _report: dict[str, Any] = field(default_factory=dict, kw_only=True)  # the import's, with the features' encoding
    _imported: tuple[NDArray[Any], ...] = field(default=(), kw_only=True)  # the values that this encoding made

    @property
    def num_nodes(self) -> int:
        return sum(nodes.count for nodes in self.node_sets.values())

    @property
    def num_edges(self) -> int:
        """Directed edges, as stored."""
        return sum(len(edges.sources) for edges in self.edge_sets.values())

    @property
    def nodes(self) -> NodeSet:
        return self._only(self.node_sets, "node")

    @property
    def edges(self) -> EdgeSet:
        return self._only(self.edge_sets, "edge")

    @property
    def ids(self) -> Names:
        """Each node's id as the user wrote it."""
        return np.arange(self.nodes.count) if self.nodes.ids is None else self.nodes.ids

    @property
    def columns(self) -> dict[str, Column]:
        return self.nodes.columns

    @property
    def splits(self) -> dict[str, NDArray[Any]]:
        return self.nodes.splits

    @property
    def name(self) -> str:
        """What messages call the graph."""
        return str(self.path or "the graph")

    def node_type(self, name: str | None) -> str:
        """`name`, once it is certain that there is such a type. None stands for the only one."""
        if name is None and len(self.node_sets) != 1:
            raise InputError(f"{self.name}: has the node types {', '.join(self.node_sets)}. Name one with node_type=.")
        if name is not None and name not in self.node_sets:
            raise InputError(f"{self.name}: has no node type {name!r}. {suggest(str(name), self.node_sets)}")
        return next(iter(self.node_sets)) if name is None else name

    def save(self, path: str | Path, *, force: bool = False, feature_type: str | None = None) -> None:
        """Write the graph as a store. Only with `force` does it replace another.

        `feature_type` stores the nodes' dense features as "float32", "float16", "bfloat16" or "int8".
        """
        from graphmill.store.writer import save_store

        save_store(self, Path(path), force=force, feature_type=feature_type)

    def _only(self, sets: dict[str, _Set], what: str) -> _Set:
        if len(sets) != 1:
            raise InputError(
                f"{self.name}: has {len(sets)} {what} types ({', '.join(sets)}), and this needs a graph with one. "
                "Import the type that you want on its own."
            )
        return next(iter(sets.values()))

    def __repr__(self) -> str:
        return f"<Graph of {self.num_nodes:,} nodes and {self.num_edges:,} edges>"


def imported(graph: Graph, report: dict[str, Any]) -> Graph:
    """The graph with the report of the import that made its features."""
    tables = *map(feature_values, graph.node_sets.values()), *map(feature_values, graph.edge_sets.values())
    made = tuple(values for values in tables if values is not None)
    return Graph(graph.node_sets, graph.edge_sets, graph.path, graph.digest, _report=report, _imported=made)

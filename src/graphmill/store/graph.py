"""The graph, wherever its arrays live."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from graphmill.store.columns import Column, Names
from graphmill.store.manifest import ENCODING, TABLES
from graphmill.store.packed import check_element
from graphmill.store.sets import EdgeSet, NodeSet, feature_values
from graphmill.store.writer import StoreWriter
from graphmill.support.errors import InputError, suggest
from graphmill.support.notebooks import html_table

_Set = TypeVar("_Set")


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
        """Of all types together."""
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
        """The edges, where there is one type of them. Otherwise see `edge_sets`."""
        return self._only(self.edge_sets, "edge")

    @property
    def ids(self) -> Names:
        """Each node's id as the user wrote it."""
        return np.arange(self.nodes.count) if self.nodes.ids is None else self.nodes.ids

    @property
    def columns(self) -> dict[str, Column]:
        """The nodes' columns by name, such as `feat` and `label`."""
        return self.nodes.columns

    @property
    def splits(self) -> dict[str, NDArray[Any]]:
        """The node numbers of `train`, `valid` and `test`."""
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
        element = None if feature_type is None else check_element(feature_type)
        with StoreWriter.create(Path(path), force=force) as writer:
            writer.commit(writer.with_features_as(self, element), _report_of_copy(self))

    def _only(self, sets: dict[str, _Set], what: str) -> _Set:
        if len(sets) != 1:
            raise InputError(
                f"{self.name}: has {len(sets)} {what} types ({', '.join(sets)}), and this needs a graph with one. "
                "Import the type that you want on its own."
            )
        return next(iter(sets.values()))

    def _repr_html_(self) -> str:
        """Of a database, the keys that its import found. Of another graph, its types."""
        if tables := self._report.get(TABLES):
            header, rows = ["table", "rows", "id", "time", "references"], list[list[object]]()
            for name, own in tables.items():
                references = ", ".join(f"{column} to {parent}" for column, parent in own.get("references", {}).items())
                rows.append([name, f"{self.node_sets[name].count:,}", own.get("id"), own.get("time"), references])
            return html_table(header, rows)
        rows = [[name, f"{one.count:,} nodes", ", ".join(one.columns)] for name, one in self.node_sets.items()]
        rows += [[name, f"{len(one.sources):,} edges", ", ".join(one.columns)] for name, one in self.edge_sets.items()]
        return html_table(["type", "size", "columns"], rows)

    def __repr__(self) -> str:
        return f"<Graph of {self.num_nodes:,} nodes and {self.num_edges:,} edges>"


def imported(graph: Graph, report: dict[str, Any]) -> Graph:
    """The graph with the report of the import that made its features."""
    tables = *map(feature_values, graph.node_sets.values()), *map(feature_values, graph.edge_sets.values())
    made = tuple(values for values in tables if values is not None)
    return Graph(graph.node_sets, graph.edge_sets, graph.path, graph.digest, _report=report, _imported=made)


def _report_of_copy(graph: Graph) -> dict[str, Any]:
    """The import's report, which training reads, less the encoding of features that were replaced since."""
    if ENCODING not in graph._report:
        return graph._report
    imported = set(map(id, graph._imported))
    parts: dict[str, Mapping[str, NodeSet | EdgeSet]] = {"nodes": graph.node_sets, "edges": graph.edge_sets}
    kept = {}
    for side, encodings in graph._report[ENCODING].items():
        unchanged = {kind for kind, part in parts[side].items() if id(feature_values(part)) in imported}
        kept[side] = {kind: encoding for kind, encoding in encodings.items() if kind in unchanged}
    return graph._report | {ENCODING: kept}

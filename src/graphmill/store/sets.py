"""The nodes, or the edges, of one type, and the names of their usual columns."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from graphmill.store.columns import Column, Names, SparseMatrix
from graphmill.store.packed import PackedMatrix

NODE, EDGE = "node", "edge"  # The types of a graph that has only one of each.
FEATURES, LABEL = "feat", "label"  # The node columns that training reads.
RELATION, WEIGHT, TIME = "relation", "weight", "time"  # Edge columns. With RELATION, edges are triples.
ROW, EDGE_ID = (
    "row",
    "id",
)  # Columns of edges that are examples in their own right: the row of the user's table, its id.
AS_OF = "as_of"  # A node column of when each label holds. In a store's report, as text: one time for all, or "end".
LABEL_TIME = "label_time"  # float64, in a stream's store: when each label became known. Dates are microseconds.
LEVELS = "levels:"  # There too, ahead of a feature's name: its categories, with those that came after the encoding.
ENTITY_TYPE = "type"  # The node column of a knowledge graph's entity types.
UNCODED = "uncoded"  # A column of the values that the features' encoding loses, and the report's key for their names.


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

"""The columns of times in a graph."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from graphmill.store.graph import Graph
from graphmill.store.sets import TIME, EdgeSet, NodeSet
from graphmill.support.errors import InputError


def times_of(part: NodeSet | EdgeSet) -> NDArray[Any] | None:
    column = part.columns.get(TIME)
    return column if isinstance(column, np.ndarray) and column.ndim == 1 else None


def time_columns(graph: Graph) -> list[NDArray[Any]]:
    """Those of the node types and the edge types that have one."""
    parts: list[NodeSet | EdgeSet] = [*graph.node_sets.values(), *graph.edge_sets.values()]
    return [times for times in map(times_of, parts) if times is not None]


def check_comparable(graph: Graph, *others: Any) -> None:
    if len({np.asarray(times).dtype.kind == "M" for times in (*time_columns(graph), *others)}) > 1:
        what = "its times and --as-of" if others else "its tables' times"
        raise InputError(f"{graph.name}: of {what}, some are dates and some are numbers. Give them all in one way.")

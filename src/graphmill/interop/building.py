"""Between other libraries' arrays and a graph's edge sets and columns."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from importlib import import_module
from typing import Any

import numpy as np

from graphmill.kernels.cpu.adjacency import build_adjacency
from graphmill.kernels.cpu.jit import Array
from graphmill.store import Categories, Column, EdgeSet, Graph, Names, NodeSet, PackedMatrix, SparseMatrix, Text
from graphmill.store.sets import UNCODED
from graphmill.support.errors import InputError


def library(name: str, install: str | None = None) -> Any:
    try:
        return import_module(name)
    except ModuleNotFoundError as error:
        package = install or name.partition(".")[0]
        raise ModuleNotFoundError(
            f"this needs {package}, which graphmill does not. Run `pip install {package}`."
        ) from error


def sorted_edges(
    src: Array, dst: Array, counts: tuple[int, int], types: tuple[str, str], columns: Mapping[str, Array], where: str
) -> tuple[EdgeSet, Array]:
    """The edge set, and where each of its edges stood among those given. No edge is added, merged or dropped."""
    for ends, count in zip((src, dst), counts, strict=True):
        if ends.size and (ends.dtype.kind not in "iu" or ends.min() < 0 or ends.max() >= count):
            at = int(np.argmax((ends < 0) | (ends >= count)))
            raise InputError(f"{where}, edge {at}: {ends[at]} is not a node. Give integers from 0 to {count - 1}.")
    ends_of = src.astype(np.int64, copy=False), dst.astype(np.int64, copy=False)
    offsets, sources, order = build_adjacency([ends_of], *counts, with_order=True)
    assert order is not None
    return EdgeSet(offsets, sources, {name: column[order] for name, column in columns.items()}, *types), order


def marked_if_undirected(edges: EdgeSet) -> EdgeSet:
    """It is undirected if turning every edge round, with its columns, changes nothing."""
    count = len(edges.offsets) - 1
    if edges.source_type != edges.target_type or not len(edges.sources):
        return edges
    turned = build_adjacency([(targets_of(edges), edges.sources)], count, count, with_order=bool(edges.columns))
    same = np.array_equal(turned.offsets, edges.offsets) and np.array_equal(turned.sources, edges.sources)
    arrays = [np.asarray(column) for column in edges.columns.values()]
    return replace(edges, undirected=same and all(np.array_equal(array[turned.order], array) for array in arrays))


def targets_of(edges: EdgeSet) -> Array:
    return np.repeat(np.arange(len(edges.offsets) - 1), np.diff(edges.offsets))


def ids_of(graph: Graph, node_type: str) -> Names:
    nodes = graph.node_sets[node_type]
    return np.arange(nodes.count) if nodes.ids is None else nodes.ids


def own_columns(part: NodeSet | EdgeSet) -> dict[str, Column]:
    """Without the one that only the features' encoding can read."""
    return {name: column for name, column in part.columns.items() if name != UNCODED}


def as_array(column: Array | SparseMatrix | PackedMatrix | Categories) -> Array:
    """Features as dense float32 rows, and categories as their codes."""
    if isinstance(column, SparseMatrix):
        return column.dense()
    return column.codes if isinstance(column, Categories) else np.asarray(column)


def as_values(column: Column) -> list[Any]:
    """A Python value for each row, as the user wrote it. A row of numbers stays an array, and no label is None."""
    if isinstance(column, Categories) and column.codes.ndim == 1:
        names = [*column.names.tolist(), None]
        return [names[code] for code in column.codes.tolist()]
    if isinstance(column, Text):
        return column.tolist()
    array = as_array(column)
    return array.tolist() if array.ndim == 1 and array.dtype.kind != "M" else list(array)

"""SciPy's sparse matrices. The entry [u, v] is an edge from u to v, as in `scipy.sparse.csgraph`."""

from __future__ import annotations

from typing import Any

import numpy as np

from graphmill.ingest.arrays import from_arrays
from graphmill.interop.building import library, marked_if_undirected, sorted_edges
from graphmill.sampling.checks import edge_type_of, end_types
from graphmill.sampling.edge_columns import edge_array
from graphmill.store import EDGE, NODE, WEIGHT, Graph
from graphmill.support.errors import InputError


def from_scipy(matrix: Any, **nodes: Any) -> Graph:
    """A graph in memory from a square matrix. Values other than 1 become the edge column "weight"; a zero is no edge.

    `features`, `labels`, `splits`, `ids` and `seed` are those of `from_arrays`.
    """
    if not hasattr(matrix, "tocoo") or len(set(matrix.shape)) != 1 or matrix.dtype.kind not in "biuf":
        raise InputError(
            f"from_scipy: got {type(matrix).__name__} of shape {getattr(matrix, 'shape', ())}. Give a square sparse "
            "matrix of real numbers. Edges between two kinds of node go to from_pandas or from_pyg."
        )
    if "undirected" in nodes:
        raise InputError("from_scipy: a symmetric matrix is undirected. Give `matrix.maximum(matrix.T)`.")
    entries, count = matrix.tocsr(copy=True), matrix.shape[0]
    entries.sum_duplicates()
    entries.eliminate_zeros()
    entries = entries.tocoo()
    columns = {} if (entries.data == 1).all() else {WEIGHT: entries.data.astype(np.float32)}
    edges, _ = sorted_edges(entries.row, entries.col, (count, count), (NODE, NODE), columns, "from_scipy")
    none = np.empty(0, np.int64)
    return Graph(from_arrays(none, none, num_nodes=count, **nodes).node_sets, {EDGE: marked_if_undirected(edges)})


def to_scipy(graph: Graph, edge_type: str | None = None, *, weight: str | None = WEIGHT) -> Any:
    """A `csr_array` of [sources, targets], with the edge column `weight`, or with ones. Repeated edges add up."""
    name = edge_type_of(graph, edge_type)
    edges = graph.edge_sets[name]
    unweighted = weight is None or (weight == WEIGHT and WEIGHT not in edges.columns)
    values = np.ones(len(edges.sources), np.float32) if unweighted else edge_array(graph, name, str(weight))
    shape = [graph.node_sets[kind].count for kind in end_types(graph, edges)]
    by_target = library("scipy.sparse").csc_array((values, edges.sources, edges.offsets), tuple(shape), copy=True)
    by_target.check_format(full_check=True)
    matrix = by_target.tocsr()
    matrix.sum_duplicates()
    return matrix

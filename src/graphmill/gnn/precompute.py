"""Every node's exact mean of its neighbours' features. With it, a first layer samples nothing."""

from collections.abc import Callable

import numpy as np

from graphmill.gnn.layers import CHUNK_ROWS, GraphLayer
from graphmill.kernels.cpu import means, sparse
from graphmill.kernels.cpu.sparse import Csr
from graphmill.sampling import Neighborhoods
from graphmill.sampling.rows import Table, sparse_rows
from graphmill.store import Graph, SparseMatrix
from graphmill.store.sharing import Team
from graphmill.support.threads import parallel_ranges

_WHAT = "the table of precomputed means"


def neighbor_means(layer: GraphLayer, graph: Graph, features: Table, team: Team) -> Table:
    """The layer's aggregation of `features`, sparse if they are. The team divides the work and shares the result."""
    count, width = features.shape

    def for_each_piece(work: Callable[[Csr, int, int], object]) -> None:
        def piece(start: int, stop: int) -> None:
            if start // CHUNK_ROWS % team.size == team.index:
                work(layer.adjacency(Neighborhoods.of_range(graph, start, stop), True), start, stop)

        parallel_ranges(piece, count, CHUNK_ROWS)
        team.wait()

    if not isinstance(features, SparseMatrix):
        table = team.zeros((count, width), np.float32, _WHAT)
        for_each_piece(lambda matrix, start, stop: sparse.multiply(matrix, features, table[start:stop]))
        return table

    rows = sparse_rows(graph, features, np.arange(count, dtype=graph.edges.sources.dtype))
    offsets = team.zeros((count + 1,), np.int64, _WHAT)
    for_each_piece(lambda matrix, a, b: np.copyto(offsets[a + 1 : b + 1], means.count_product(matrix, rows, width)))
    if team.index == 0:
        np.cumsum(offsets, out=offsets)
    team.wait()
    indices, values = (team.zeros((int(offsets[-1]),), dtype, _WHAT) for dtype in (np.int32, np.float32))

    def fill(matrix: Csr, start: int, stop: int) -> None:
        entries = slice(offsets[start], offsets[stop])
        means.fill_product(matrix, rows, width, indices[entries], values[entries])

    for_each_piece(fill)
    return SparseMatrix(offsets, indices, values, width)  # Its rows are not sorted, which no product needs.

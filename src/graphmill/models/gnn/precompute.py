"""Every node's exact mean of its neighbours' features. With it, a first layer samples nothing."""

from collections.abc import Callable
from itertools import pairwise
from typing import Any

import numpy as np

from graphmill.kernels.cpu import means, sparse
from graphmill.kernels.cpu.sampling import ALL, relabel
from graphmill.kernels.cpu.sparse import Csr
from graphmill.layers.base import CHUNK_ROWS
from graphmill.layers.graph_layer import GraphLayer
from graphmill.sampling import Neighborhoods
from graphmill.sampling.rows import PlacedRows, Table, sparse_rows
from graphmill.sources.remote_features import RemoteFeatures
from graphmill.sources.shard import LocalShard, join_offsets
from graphmill.store import Graph, SparseMatrix
from graphmill.store.sharing import LocalGroup
from graphmill.support.threads import parallel_ranges

_WHAT = "the table of precomputed means"
_ROUND_FLOATS = 1 << 25  # On a partition, the means are made in rounds that each read about this many.


def neighbor_means(layer: GraphLayer, graph: Graph, features: Table, team: LocalGroup) -> Table:
    """The layer's aggregation of `features`, sparse if they are. The team divides the work and shares the result."""
    count, width = features.shape

    def for_each_piece(work: Callable[[Csr, int, int], object]) -> None:
        def piece(start: int, stop: int) -> None:
            if start // CHUNK_ROWS % team.size == team.index:
                work(layer.adjacency(Neighborhoods.of_range(graph, start, stop), True), start, stop)

        parallel_ranges(piece, count, CHUNK_ROWS)
        team.wait()

    if not isinstance(features, SparseMatrix):
        table, dense = team.zeros((count, width), np.float32, _WHAT), np.asarray(features)
        for_each_piece(lambda matrix, start, stop: sparse.multiply(matrix, dense, table[start:stop]))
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


def own_neighbor_means(layer: GraphLayer, shard: LocalShard, scale: Callable[[Any], Any]) -> Table:
    """The same of the scaled features, for the nodes that this rank holds. A collective."""
    ranks, own, offsets = shard.ranks, shard.features, shard.own.edges.offsets
    count, width = own.shape
    floats = len(own.values) / max(1, count) if isinstance(own, SparseMatrix) else width
    edges = int(offsets[-1] - offsets[0])
    rounds = int(ranks.all_gather_equal(np.array([edges * floats // _ROUND_FLOATS + 1])).max())
    bounds = [0, *offsets.searchsorted([offsets[0] + edges * at // rounds for at in range(1, rounds)]).tolist(), count]
    features = RemoteFeatures(shard, ranks, shard.nodes[:0], scale, int(np.diff(offsets[bounds]).max()))
    table, pieces = np.empty((0 if isinstance(own, SparseMatrix) else count, width), np.float32), []
    for start, stop in pairwise(bounds):
        matrix = layer.adjacency(shard.sample_own(shard.nodes[start:stop], ALL, np.uint64(0)), True)
        nodes, places = relabel(matrix.indices[:0], matrix.indices, shard.graph.nodes.count)
        rows = features.fetch(nodes)
        if isinstance(rows, PlacedRows):
            sparse.multiply(matrix._replace(indices=rows.places[places]), rows.table, table[start:stop])
        else:
            matrix = matrix._replace(indices=places)
            ends = np.cumsum(np.concatenate([[0], means.count_product(matrix, rows, width)]))
            pieces.append((ends, np.empty(ends[-1], np.int32), np.empty(ends[-1], np.float32)))
            means.fill_product(matrix, rows, width, *pieces[-1][1:])
    if not pieces:
        return table
    all_ends, indices, values = zip(*pieces, strict=True)
    return SparseMatrix(join_offsets(list(all_ends)), np.concatenate(indices), np.concatenate(values), width)

"""A batch's feature rows, from this rank's part, from its cache of hot remote rows, and from the other ranks."""

from __future__ import annotations

from collections.abc import Callable, Iterable

import numpy as np

from graphmill.kernels import buffers
from graphmill.kernels.cpu.jit import Array
from graphmill.kernels.cpu.partition.rows import NodeIndex, copy_rows
from graphmill.runtime.ranks import Ranks
from graphmill.runtime.remote.holdings import Holdings, join_sparse
from graphmill.runtime.remote.requests import Request
from graphmill.sampling.rows import Table, sparse_rows
from graphmill.store import SparseMatrix

_PIECE_NODES = 1 << 18
_PRIOR_SIGHTINGS = 1.0  # A node's degree weighs as much as having seen it this often.


class RemoteFeatures:
    """`table` has a row for each node that this rank holds. Features never change, so the cache is filled once."""

    def __init__(self, holdings: Holdings, ranks: Ranks, table: Table) -> None:
        self.holdings, self.ranks, self.table = holdings, ranks, table
        self.cache: tuple[NodeIndex, Table] | None = None
        self.rows_from_cache = self.rows_from_others = 0

    def fill_cache(self, nodes: Array) -> None:
        """With the rows of `nodes`, which ascend."""
        self.cache = None
        rows = self.fetch(nodes, buffers.fresh)
        self.cache = (NodeIndex(self.holdings.graph.nodes.count, nodes), rows) if len(nodes) else None
        self.rows_from_others = 0

    def fetch(self, nodes: Array, allocate: Callable[[tuple[int, int]], Array] = buffers.empty) -> Table:
        slots = self.cache[0].find(nodes) if self.cache else np.full(len(nodes), -1, nodes.dtype)
        hits, misses = (np.flatnonzero(which).astype(nodes.dtype) for which in (slots >= 0, slots < 0))
        request = Request(self.holdings, self.ranks, nodes[misses])
        self.rows_from_cache += len(hits)
        self.rows_from_others += len(misses) - int(request.counts[self.ranks.rank])
        cached = self.cache[1] if self.cache else self.table
        if isinstance(self.table, SparseMatrix):
            assert isinstance(cached, SparseMatrix)
            offsets, indices, values = sparse_rows(self.holdings.graph, cached, slots[hits])
            pieces = [request.sparse_rows(self.table), SparseMatrix(offsets, indices, np.asarray(values), cached.width)]
            return join_sparse(pieces, np.argsort(np.concatenate([misses, hits])).astype(nodes.dtype))
        out = allocate((len(nodes), self.table.shape[1]))
        copy_rows(np.asarray(cached), slots[hits], out, hits)
        request.fill(self.table, out, misses)
        return out


def hottest_remote_nodes(holdings: Holdings, samples: Iterable[Array], most: int) -> Array:
    """The `most` nodes of other ranks that this one's batches are likeliest to read, ascending.

    `samples` are the distinct input nodes of up to 255 batches. They show what lies near this rank's seeds, but are too
    few to tell rare nodes apart. So each node's rate is estimated from them and from a prior that follows its degree.
    """
    graph = holdings.graph
    count, offsets = graph.nodes.count, graph.edges.offsets
    seen, batches, reads = np.zeros(count, np.uint8), 0, 0
    for nodes in samples:
        seen[nodes] += 1
        batches, reads = batches + 1, reads + len(nodes)
    rate_an_edge = max(1, reads) / max(1, batches) / (graph.num_edges + count)
    best, rates = np.zeros(0, graph.edges.sources.dtype), np.zeros(0)
    piece = max(_PIECE_NODES, most)
    for start in range(0, count if most else 0, piece):
        nodes = np.arange(start, min(start + piece, count), dtype=best.dtype)
        nodes = nodes[holdings.holder(nodes) != holdings.ranks.rank]
        prior = rate_an_edge * (offsets[nodes + 1] - offsets[nodes] + 1)
        best = np.concatenate([best, nodes])
        rates = np.concatenate([rates, (seen[nodes] + _PRIOR_SIGHTINGS) / (batches + _PRIOR_SIGHTINGS / prior)])
        if len(best) > most:
            kept = np.argpartition(rates, -most)[-most:]
            best, rates = best[kept], rates[kept]
    return np.sort(best)

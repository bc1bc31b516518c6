"""A batch's feature rows, from this rank's part, from its cache of hot remote rows, and from the other ranks."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from itertools import cycle
from typing import Any

import numpy as np

from graphmill.kernels import buffers
from graphmill.kernels.cpu.jit import Array
from graphmill.kernels.cpu.partition.rows import NodeIndex
from graphmill.kernels.cpu.sampling import relabel
from graphmill.kernels.cpu.sparse import Csr
from graphmill.runtime.ranks import Ranks
from graphmill.sampling.rows import PlacedRows, sparse_rows
from graphmill.sources.requests import RowRequest
from graphmill.sources.shard import LocalShard, join_sparse
from graphmill.store import SparseMatrix
from graphmill.store.arrays import release_pages
from graphmill.store.tensors import row_ranges

_PIECE_NODES = 1 << 18
_PRIOR_SIGHTINGS = 1.0  # A node's degree weighs as much as having seen it this often.


class RemoteFeatures:
    """Features never change, so the cache is filled once, with the rows of the `hot` nodes, which ascend.

    `scale` is applied to each row once, where it lives. A batch has at most `batch_rows` input nodes, and its rows stay
    valid until `batches_at_once` more have been fetched.
    """

    def __init__(
        self,
        shard: LocalShard,
        ranks: Ranks,
        hot: Array,
        scale: Callable[[Any], Any],
        batch_rows: int,
        batches_at_once: int = 1,
    ) -> None:
        self.shard, self.ranks, self.hot = shard, ranks, NodeIndex(shard.graph.nodes.count, hot)
        self.rows_from_cache = self.rows_from_others = 0
        features, request = shard.features, RowRequest(shard, ranks, hot)
        if isinstance(features, SparseMatrix):
            self.own = scale(features)
            self._cache: Any = request.sparse_rows(self.own)
            return
        # One table of [own | cached | fetched] rows lets a layer aggregate from all three without copying any.
        own, held = len(features), len(features) + len(hot)
        room = min(batch_rows, shard.graph.nodes.count - held)
        self._table = buffers.fresh((held + batches_at_once * room, features.shape[1]))
        self.own, self._cache = self._table[:own], self._table[own:held]
        self._landings = cycle(slice(held + at * room, held + (at + 1) * room) for at in range(batches_at_once))
        for rows in row_ranges(features):
            self.own[rows] = scale(features[rows])
            release_pages(features[rows])
        if isinstance(features, np.ndarray):
            release_pages(features)  # The system maps pages around those that are read.
        request.fill(self.own, self._cache)

    def fetch(self, nodes: Array) -> PlacedRows | Csr:
        """A row for each of `nodes`. One that is named many times travels once."""
        rows = self.shard.index.find(nodes)
        elsewhere = np.flatnonzero(rows < 0)
        slots = self.hot.find(nodes.take(elsewhere))
        misses = elsewhere.compress(slots < 0)
        wanted, uses = relabel(nodes[:0], nodes[misses], self.shard.graph.nodes.count)
        request = RowRequest(self.shard, self.ranks, wanted)
        self.rows_from_cache += len(elsewhere) - len(misses)
        self.rows_from_others += len(misses)
        if isinstance(self.own, SparseMatrix):
            own, hits = np.flatnonzero(rows >= 0), slots >= 0
            pieces = [self._take(self.own, rows[own]), self._take(self._cache, slots[hits])]
            here = np.concatenate([own, elsewhere[hits]])
            rows[here], rows[misses] = np.arange(len(here)), len(here) + uses
            joined = join_sparse([*pieces, request.sparse_rows(self.own)], rows)
            return Csr(joined.offsets, joined.indices, joined.values)
        landing = next(self._landings)
        if len(wanted) > landing.stop - landing.start:
            raise ValueError(f"a batch with {len(wanted):,} remote nodes is larger than was announced")
        rows[elsewhere] = len(self.own) + slots
        rows[misses] = landing.start + request.land(self.own, self._table[landing]).take(uses)
        return PlacedRows(self._table, rows)

    def _take(self, table: SparseMatrix, rows: Array) -> SparseMatrix:
        offsets, indices, values = sparse_rows(self.shard.graph, table, rows)
        return SparseMatrix(offsets, indices, np.asarray(values), table.width)


def hottest_remote_nodes(shard: LocalShard, samples: Iterable[Array], most: int) -> Array:
    """The `most` nodes of other ranks that this one's batches are likeliest to read, ascending.

    `samples` are the distinct input nodes of up to 255 batches. They show what lies near this rank's seeds, but are too
    few to tell rare nodes apart. So each node's rate is estimated from them and from a prior that follows its degree.
    """
    graph = shard.graph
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
        nodes = nodes[shard.holder(nodes) != shard.ranks.rank]
        prior = rate_an_edge * (offsets[nodes + 1] - offsets[nodes] + 1)
        best = np.concatenate([best, nodes])
        rates = np.concatenate([rates, (seen[nodes] + _PRIOR_SIGHTINGS) / (batches + _PRIOR_SIGHTINGS / prior)])
        if len(best) > most:
            kept = np.argpartition(rates, -most)[-most:]
            best, rates = best[kept], rates[kept]
    release_pages(offsets)
    return np.sort(best)

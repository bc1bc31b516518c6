"""Asking each node's rank about it: one all-to-all exchange for a whole batch of nodes, and one for the answers."""

from __future__ import annotations

from dataclasses import replace
from functools import partial

import numpy as np

from graphmill.kernels import buffers
from graphmill.kernels.cpu import sampling as kernels
from graphmill.kernels.cpu import sparse
from graphmill.kernels.cpu.jit import Array
from graphmill.kernels.cpu.partition.rows import copy_rows
from graphmill.runtime.ranks import Ranks
from graphmill.sampling import Neighborhoods
from graphmill.sampling.checks import damaged
from graphmill.sampling.edge_columns import edge_weights
from graphmill.sampling.rows import sparse_rows
from graphmill.sampling.sampler import Sampler
from graphmill.sources.shard import LocalShard, join_sparse, reorder
from graphmill.store import WEIGHT, SparseMatrix

_ROUND_BYTES = 2 << 20  # Rows travel in rounds of about this size, which bounds the buffers and keeps them in cache.


class RowRequest:
    """Once it is made, every rank knows what the others want of it, and can answer that again and again."""

    def __init__(self, shard: LocalShard, ranks: Ranks, nodes: Array) -> None:
        self.shard, self.ranks, self.size = shard, ranks, len(nodes)
        holders = shard.holder(nodes)
        self.order = np.argsort(holders, kind="stable").astype(nodes.dtype)  # positions in `nodes`, rank by rank
        self.counts = np.bincount(holders, minlength=ranks.size)
        ones, remote = np.ones(ranks.size, np.int64), len(nodes) - self.counts[ranks.rank]
        heard = ranks.all_to_all(np.stack([self.counts, remote * ones], 1), ones, ones)[0]
        self.asked_counts, self.most_remote = heard[:, 0], int(heard[:, 1].max())
        self.asked_rows = shard.rows_of(ranks.all_to_all(nodes[self.order], self.counts, self.asked_counts)[0])

    def fill(self, table: Array, out: Array) -> None:
        """Each rank's `table` has a row for each node that it holds. Those asked for go to `out`, in order."""
        rank, width = self.ranks.rank, table.shape[1]
        places = np.split(self.order, np.cumsum(self.counts)[:-1])
        asked = np.split(self.asked_rows, np.cumsum(self.asked_counts)[:-1])
        copy_rows(table, asked[rank], out, places[rank])
        places[rank], asked[rank] = places[rank][:0], asked[rank][:0]
        rounds = -(-4 * width * self.most_remote // _ROUND_BYTES)
        for turn in range(rounds):
            to, rows = (
                [a[len(a) * turn // rounds : len(a) * (turn + 1) // rounds] for a in s] for s in (places, asked)
            )
            received = buffers.empty((sum(map(len, to)), width))
            sent = sparse.gather(table, np.concatenate(rows))
            self.ranks.all_to_all(sent, list(map(len, rows)), list(map(len, to)), received)
            copy_rows(received, np.arange(len(received), dtype=self.order.dtype), out, np.concatenate(to))

    def send_back(self, rows: Array) -> Array:
        """The reverse of `fill`: each node's row goes to its rank. Returns one for each of `asked_rows`."""
        return self.ranks.all_to_all(rows[self.order], self.counts, self.asked_counts)[0]

    def sparse_rows(self, table: SparseMatrix) -> SparseMatrix:
        """The rows asked for, in the order of the nodes."""
        answer = sparse_rows(self.shard.graph, table, self.asked_rows)
        offsets = self._incoming_offsets(answer.offsets)
        entries = np.stack([answer.indices, np.asarray(answer.weights).view(np.int32)], 1)
        indices, values = self._reply(answer.offsets, entries, offsets).T
        return join_sparse([SparseMatrix(offsets, indices, values.view(np.float32), table.width)], self._inverse())

    def neighbors(self, targets: Array, fanout: int, key: np.uint64) -> Neighborhoods:
        """A sample for each of the nodes, `targets`, which their ranks draw."""
        graph, (drawn_offsets, drawn) = self.shard.graph, self.shard.draw(self.asked_rows, fanout, key)
        try:
            offsets = kernels.sample_offsets(graph.edges.offsets, graph.num_edges, targets[self.order], fanout)
        except IndexError:
            raise damaged(graph, "a node's edges lie outside the edge list") from None
        return Neighborhoods(
            graph, targets, *reorder(offsets, self._reply(drawn_offsets, drawn, offsets), self._inverse())
        )

    def neighbors_by(
        self, sampler: Sampler, with_weights: bool, targets: Array, fanout: int, key: np.uint64
    ) -> Neighborhoods:
        """The same by any method, for which the samples' sizes travel too. `sampler` is of `with_all_nodes`."""
        graph, inverse = self.shard.graph, self._inverse()
        drawn = sampler.neighborhoods(self.shard.nodes[self.asked_rows], fanout, key)
        incoming = self._incoming_offsets(drawn.offsets)
        offsets, neighbors = reorder(incoming, self._reply(drawn.offsets, drawn.neighbors, incoming), inverse)
        if with_weights:  # Layers look weights up by edge id, so the sample becomes the edge list of their graph.
            weights = edge_weights(sampler.graph, drawn.edge_type, WEIGHT)[drawn.edge_ids]
            weights = reorder(incoming, self._reply(drawn.offsets, weights, incoming), inverse)[1]
            sampled = replace(graph.edges, sources=neighbors, columns={WEIGHT: weights})
            graph = replace(sampler.graph, edge_sets={drawn.edge_type: sampled})
        edge_ids = partial(np.arange, len(neighbors)) if with_weights else None
        return Neighborhoods(graph, targets, offsets, neighbors, edge_ids=edge_ids)

    def _incoming_offsets(self, offsets: Array) -> Array:
        """Of the lists that will come, from those of the lists that this rank will send."""
        lengths = self.ranks.all_to_all(np.diff(offsets).astype(np.int32), self.asked_counts, self.counts)[0]
        return np.cumsum(np.concatenate([[0], lengths]), dtype=np.int64)

    def _reply(self, offsets: Array, entries: Array, incoming_offsets: Array) -> Array:
        """Send a list of entries for each row that was asked for, and get one for each node, rank by rank."""
        sent = np.diff(offsets[np.cumsum([0, *self.asked_counts])])
        return self.ranks.all_to_all(entries, sent, np.diff(incoming_offsets[np.cumsum([0, *self.counts])]))[0]

    def _inverse(self) -> Array:
        inverse = np.empty_like(self.order)
        inverse[self.order] = np.arange(self.size)
        return inverse

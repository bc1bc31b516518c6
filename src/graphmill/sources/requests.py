"""Asking each node's rank about it: one all-to-all exchange for a whole batch of nodes, and one for the answers."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from graphmill.kernels import buffers
from graphmill.kernels.cpu import sparse
from graphmill.kernels.cpu.jit import Array
from graphmill.kernels.cpu.partition.rows import copy_rows
from graphmill.runtime.ranks import Ranks
from graphmill.sampling.neighborhoods import Frontier
from graphmill.sampling.rows import Table, sparse_rows
from graphmill.sampling.shards import NodeShard, shard_of
from graphmill.sources.shard import join_sparse
from graphmill.sources.sharding import own_rows
from graphmill.store import Graph, SparseMatrix
from graphmill.store.arrays import gather_mapped

_ROUND_BYTES = 2 << 20  # Rows travel in rounds of about this size, which bounds the buffers and keeps them in cache.


class RowRequest:
    """Once it is made, every rank knows what the others want of it, and can answer that again and again."""

    def __init__(self, shard: NodeShard, ranks: Ranks, nodes: Array) -> None:
        self.shard, self.ranks, self.size = shard, ranks, len(nodes)
        holders = shard.holder(nodes)
        self.order = np.argsort(holders, kind="stable").astype(nodes.dtype)  # positions in `nodes`, rank by rank
        self.counts = np.bincount(holders, minlength=ranks.size)
        remote = len(nodes) - self.counts[ranks.rank]
        heard = ranks.swap(np.array([(count, remote) for count in self.counts]))
        self.asked_counts, self.most_remote = heard[:, 0], int(heard[:, 1].max())
        self.asked_nodes = self.send_back(nodes)
        self.asked_rows = shard.rows_of(self.asked_nodes)

    def fill(self, table: Array, out: Array) -> None:
        """Each rank's `table` has a row for each node that it holds. Those asked for go to `out`, in order."""
        places, asked = self._by_rank()
        copy_rows(table, asked[self.ranks.rank], out, places[self.ranks.rank])
        for to, receive in self._rounds(table):
            receive(received := buffers.empty((len(to), table.shape[1])))
            copy_rows(received, np.arange(len(to), dtype=to.dtype), out, to)

    def land(self, table: Array, out: Array) -> Array:
        """`fill` for nodes of other ranks, whose rows stay in `out` as they arrive. Returns where each one lies."""
        landed, first = np.empty_like(self.order), 0
        for to, receive in self._rounds(table):
            receive(out[first : first + len(to)])
            landed[to], first = np.arange(first, first + len(to)), first + len(to)
        return landed

    def _by_rank(self) -> tuple[list[Array], list[Array]]:
        """The positions of the nodes that each rank holds, and the rows that each asked for."""
        places = np.split(self.order, np.cumsum(self.counts)[:-1])
        return places, np.split(self.asked_rows, np.cumsum(self.asked_counts)[:-1])

    def _rounds(self, table: Array) -> Iterator[tuple[Array, Callable[[Array], object]]]:
        """The positions of the nodes whose rows come in each, and the exchange that puts those into an array."""
        rank, (places, asked) = self.ranks.rank, self._by_rank()
        places[rank], asked[rank] = places[rank][:0], asked[rank][:0]
        rounds = -(-4 * table.shape[1] * self.most_remote // _ROUND_BYTES)
        for turn in range(rounds):
            to, rows = (
                [a[len(a) * turn // rounds : len(a) * (turn + 1) // rounds] for a in s] for s in (places, asked)
            )
            sent = sparse.gather(table, np.concatenate(rows))
            yield np.concatenate(to), partial(self.ranks.all_to_all, sent, list(map(len, rows)), list(map(len, to)))

    def send_back(self, rows: Array) -> Array:
        """The reverse of `reply`: each node's row goes to its rank. Returns one for each of `asked_rows`."""
        return self.ranks.all_to_all(rows[self.order], self.counts, self.asked_counts)[0]

    def reply(self, answers: Array) -> Array:
        """From a row of any kind for each of `asked_rows` to one for each node."""
        came = self.ranks.all_to_all(answers, self.asked_counts, self.counts)[0]
        (out := np.empty_like(came))[self.order] = came
        return out

    def rows(self, table: Any) -> Table:
        """A row for each node, of a table of features of which each rank has its own nodes' rows."""
        if isinstance(table, SparseMatrix):
            return self.sparse_rows(table)
        self.fill(np.asarray(table), out := buffers.empty((self.size, table.shape[1])))
        return out

    def sparse_rows(self, table: SparseMatrix) -> SparseMatrix:
        answer = sparse_rows(Graph({}, {}, Path(self.shard.name)), table, self.asked_rows)
        offsets = self._incoming_offsets(answer.offsets)
        entries = np.stack([answer.indices, np.asarray(answer.weights).view(np.int32)], 1)
        indices, values = self._reply(answer.offsets, entries, offsets).T
        return join_sparse([SparseMatrix(offsets, indices, values.view(np.float32), table.width)], self._inverse())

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


def at_holders(
    graph: Graph, kind: str, rows: Frontier, moments: Array | None, compute: Callable[[Frontier, Array | None], Array]
) -> Array:
    """`compute(rows, moments)`, for what needs a node's edges or columns. On a divided graph its rank does that."""
    if (shard := shard_of(graph, kind)) is None:
        return compute(rows, moments)
    request = RowRequest(shard, shard.ranks, rows.nodes)
    if moments is None:
        return request.reply(compute(Frontier(request.asked_nodes), None))
    times = request.send_back(moments[rows.tags])
    return request.reply(compute(Frontier(request.asked_nodes, np.arange(len(times), dtype=np.int32)), times))


def rows_at(graph: Graph, kind: str, table: Array, nodes: Array) -> Array:
    """Of a float32 table with a row for every node. Each rank may name other nodes."""
    if (shard := shard_of(graph, kind)) is None:
        return gather_mapped(table, nodes)
    return np.asarray(RowRequest(shard, shard.ranks, nodes).rows(own_rows(table)))

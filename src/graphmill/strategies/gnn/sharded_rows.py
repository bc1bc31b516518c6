"""A table with a row for each node, of which each rank has those of its own nodes, as a checkpoint sees it."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from graphmill.kernels.cpu.jit import Array
from graphmill.sampling.shards import NodeShard
from graphmill.store.arrays import release_pages
from graphmill.store.tensors import row_ranges


@dataclass(frozen=True)
class ShardedRows:
    """It passes through rank 0 a piece at a time, so reading and loading are collectives."""

    shard: NodeShard
    local: Array

    @property
    def shape(self) -> tuple[int, ...]:
        return self.shard.count, *self.local.shape[1:]

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.local.dtype

    def __getitem__(self, rows: slice) -> Array:
        """On rank 0. The others get none."""
        return self.shard.gather_range(self.local[self._own(rows)], rows.start, rows.stop)

    def copy(self) -> ShardedRows:
        return ShardedRows(self.shard, self.local.copy())

    def load(self, values: Array | ShardedRows | None) -> None:
        """Only rank 0 needs `values`, unless they are a `copy`."""
        if isinstance(values, ShardedRows):
            self.local[...] = values.local
            return
        ranks = self.shard.ranks
        for rows in row_ranges(self):
            sent, counts = self.local[:0], np.zeros(ranks.size, np.int64)
            if ranks.rank == 0:
                assert values is not None
                holders = self.shard.holder(np.arange(rows.start, rows.stop))
                piece, counts = values[rows], np.bincount(holders, minlength=ranks.size)
                sent = piece[holders.argsort(kind="stable")]
                release_pages(piece)
            self.local[self._own(rows)] = ranks.all_to_all(sent, counts)[0]

    def _own(self, rows: slice) -> slice:
        nodes = self.shard.nodes
        return slice(*nodes.searchsorted(np.array([rows.start, rows.stop], nodes.dtype)))

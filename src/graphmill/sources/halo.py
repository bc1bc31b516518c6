"""Products of a sparse matrix with a table of rows, where the ranks divide both by their nodes."""

import numpy as np

from graphmill.kernels.cpu import sparse
from graphmill.kernels.cpu.embedding.rows import add_rows
from graphmill.kernels.cpu.jit import Array
from graphmill.kernels.cpu.partition.rows import NodeIndex
from graphmill.runtime.ranks import Ranks
from graphmill.sampling.shards import NodeShard
from graphmill.sources.requests import RowRequest

_LEAST_SLAB = 16


class HaloMatrix:
    """A rank's rows of a matrix with a column for every node. Its *halo* is the nodes that those rows read.

    That may be most nodes, so a slab of their columns travels at a time. Making one and using it are collectives.
    """

    def __init__(self, matrix: sparse.Csr, shard: NodeShard, ranks: Ranks) -> None:
        halo = NodeIndex(shard.count, matrix.indices)
        self._matrix, self._request = (
            matrix._replace(indices=halo.find(matrix.indices)),
            RowRequest(shard, ranks, halo.members(matrix.indices.dtype)),
        )
        self._transposed: sparse.Csr | None = None

    def times(self, table: Array) -> Array:
        """`table` has a row for each held node."""
        out = np.empty((self._matrix.rows, table.shape[1]), np.float32)
        for slab in self._slabs(table):
            halo = np.asarray(self._request.rows(np.ascontiguousarray(table[:, slab])))
            out[:, slab] = sparse.multiply(self._matrix, halo)
        return out

    def transposed_times(self, rows: Array) -> Array:
        """From one for each of the matrix's rows to one for each held node."""
        request = self._request
        self._transposed = self._transposed or sparse.transpose(self._matrix, request.size)
        out, asked = (
            np.empty((len(request.shard.nodes), rows.shape[1]), np.float32),
            request.asked_rows.astype(np.int64),
        )
        for slab in self._slabs(rows):
            came = request.send_back(sparse.multiply(self._transposed, np.ascontiguousarray(rows[:, slab])))
            add_rows(came, asked, sums := np.zeros((len(out), came.shape[1]), np.float32))
            out[:, slab] = sums
        return out

    def _slabs(self, table: Array) -> list[slice]:
        step = max(_LEAST_SLAB, -(-table.shape[1] // self._request.ranks.size))
        return [slice(start, start + step) for start in range(0, table.shape[1], step)]

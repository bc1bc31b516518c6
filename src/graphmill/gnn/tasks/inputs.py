"""What the first layer reads of one type of node: its features, rows of an embedding table, or both."""

import math

import numpy as np
import torch
from torch import Tensor, nn

from graphmill.gnn.layers import ops
from graphmill.gnn.models.scaling import Scaler, Scaling
from graphmill.kernels.cpu.embedding.rows import fill_uniform
from graphmill.kernels.cpu.jit import Array
from graphmill.kernels.cpu.random import derive_key
from graphmill.runtime.embedding import EmbeddingTable, sum_by_id
from graphmill.runtime.ranks import Ranks
from graphmill.runtime.remote.holdings import Holdings
from graphmill.sampling import Rows
from graphmill.sampling.neighborhoods import Numbering
from graphmill.sampling.rows import Table, dense_rows, sparse_rows
from graphmill.store import Graph, SparseMatrix

_FIRST_VALUES = -3  # Stands where a hop's number would, so that the first rows have a stream of their own.
_FIRST_LENGTH = 0.5
_PIECE_FLOATS = 1 << 22


class NodeInput(nn.Module):
    """With both, the features are projected to the rows' width and added to them.

    The rows are a buffer and no parameter: they are saved with the model, but a step touches only those it read.
    """

    rows: Tensor

    def __init__(self, features: int, scaling: Scaling, count: int, width: int, held: int | None = None) -> None:
        """`held` is how many of the `count` rows this rank has, if not all."""
        super().__init__()
        self.features, self.learns, self.width = features, count > 0, width if count else features
        self.scaler = Scaler(features, scaling)
        self._read: list[tuple[Array, Tensor]] = []  # the rows that await their gradients
        if count:
            held = count if held is None else held
            self.register_buffer("rows", torch.from_numpy(np.zeros((held, width), np.float32)))
            self.accumulators = np.zeros(held, np.float32)
        if count and features:
            self.projection = nn.Parameter(nn.init.xavier_uniform_(torch.empty(features, width)))

    def table(self, lr: float = 0.0) -> EmbeddingTable:
        return EmbeddingTable(self.rows.numpy(), self.accumulators, lr)

    def start(self, features: Table | Holdings | None, seed: int, number: int, nodes: Array | None = None) -> None:
        """Before the first step. `number` is the type's, and `nodes` are those whose rows are held, if not all."""
        if features is not None:
            self.scaler.fit(features)
        if self.learns:
            key, scale = derive_key(seed, 0, _FIRST_VALUES, number), _FIRST_LENGTH * math.sqrt(3 / self.width)
            if nodes is None:
                self.table().randomize(key, scale)
            else:
                fill_uniform(self.rows.numpy(), nodes.astype(np.int64), key, scale)

    def forward(self, inputs: Numbering, features: Rows | None) -> Tensor | Rows:
        """For a batch's input nodes."""
        scaled: Rows | None = self.scaler(features) if self.features else None
        if not self.learns:
            assert scaled is not None
            return scaled
        rows = self.read(inputs.sources)
        return rows if scaled is None else rows + self.projected(inputs.graph, scaled.table, inputs.sources)

    def read(self, nodes: Array) -> Tensor:
        nodes = nodes.astype(np.int64)
        rows = torch.from_numpy(self.table().gather(nodes))
        if torch.is_grad_enabled():
            self._read.append((nodes, rows.requires_grad_()))
        return rows

    def whole(self, graph: Graph, features: Table | None) -> Table:
        """A row for every node."""
        if features is None:
            return self.rows.numpy()
        scaled = self.scaler.scale(features)
        if not self.learns:
            return scaled
        out, step = self.rows.numpy().copy(), max(1, _PIECE_FLOATS // self.features)
        for start in range(0, len(out), step):  # The features may be on disk.
            nodes = np.arange(start, min(start + step, len(out)), dtype=np.int32)
            out[start : start + step] += self.projected(graph, scaled, nodes).detach().numpy()
        return out

    def update(self, lr: float, ranks: Ranks) -> None:
        """Every rank takes the same step, on the rows that any of them read."""
        read = [(nodes, rows.grad.numpy()) for nodes, rows in self._read if rows.grad is not None]
        self._read.clear()
        nothing = np.empty(0, np.int64), np.empty((0, self.width), np.float32)
        nodes, gradients = sum_by_id(*zip(nothing, *read, strict=True))
        if ranks.size > 1:
            nodes, gradients = sum_by_id(ranks.all_gather(nodes), ranks.all_gather(gradients))
        self.table(lr).update(nodes, gradients)

    def renumber(self, earlier: Array) -> None:
        """For another graph, whose node i had the row `earlier[i]`. A node that had none, -1, gets the mean row."""
        rows = self.rows.numpy()
        moved = rows[np.maximum(earlier, 0)]
        moved[earlier < 0] = rows.mean(0, dtype=np.float64)
        self.rows = torch.from_numpy(moved)

    def projected(self, graph: Graph, table: Table, nodes: Array) -> Tensor:
        if isinstance(table, SparseMatrix):
            return ops.aggregate(sparse_rows(graph, table, nodes), self.projection)
        return ops.linear(dense_rows(graph, table, nodes), [self.projection])

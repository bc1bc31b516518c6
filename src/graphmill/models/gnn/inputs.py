"""What the first layer reads of one type of node: its features, rows of an embedding table, its edges' features."""

import math
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor, nn

from graphmill.kernels.cpu.embedding.rows import fill_uniform
from graphmill.kernels.cpu.jit import Array
from graphmill.kernels.cpu.random import derive_key
from graphmill.layers import ops
from graphmill.layers.scaling import Scaler
from graphmill.models.gnn.columns import ColumnEncoder
from graphmill.models.spec import NodeInputSpec
from graphmill.runtime.embedding import EmbeddingTable, sum_by_id
from graphmill.runtime.ranks import Ranks
from graphmill.sampling import Rows
from graphmill.sampling.neighborhoods import Numbering
from graphmill.sampling.rows import Table, dense_rows, sparse_rows
from graphmill.store import Graph, SparseMatrix

_FIRST_VALUES = -3  # Stands where a hop's number would, so that the first rows have a stream of their own.
_FIRST_LENGTH = 0.5
_PIECE_FLOATS = 1 << 22


class NodeInput(nn.Module):
    """[rows + features @ projection | pooled edge features]. Without rows, dense features stand as they are.
    With an `encoder`, it is what that makes of them all.

    The rows are a buffer and no parameter: they are saved with the model, but a step touches only those it read.
    """

    rows: Tensor

    def __init__(
        self,
        kind: NodeInputSpec,
        width: int,
        held: int | None = None,
        pooled: int = 0,
        encoder: ColumnEncoder | None = None,
        projects: bool = False,
    ) -> None:
        """`held` is how many of the rows this rank has, if not all. `pooled` is the width of `EdgePooling`."""
        super().__init__()
        features, count = kind.features, kind.rows
        self.features, self.learns = features, count > 0
        self.projects = projects or self.learns or (pooled > 0 and kind.sparse)
        self.is_plain = not (self.projects or pooled)  # The first layer then reads the feature table itself.
        self.width, self.scaler = (width if self.projects else features) + pooled, Scaler(features, kind.scaling)
        self.encoder = encoder
        if encoder:
            self.projects, self.is_plain, self.width = False, False, width
        self._read: list[tuple[Array, Tensor]] = []  # the rows that await their gradients
        if count:
            held = count if held is None else held
            self.register_buffer("rows", torch.from_numpy(np.zeros((held, width), np.float32)))
            self.accumulators = np.zeros(held, np.float32)
        if self.projects and features:
            self.projection = nn.Parameter(nn.init.xavier_uniform_(torch.empty(features, width)))

    def table(self, lr: float = 0.0) -> EmbeddingTable:
        return EmbeddingTable(self.rows.numpy(), self.accumulators, lr)

    def start_rows(self, seed: int, number: int, nodes: Array | None = None) -> None:
        """Before the first step. `number` is the type's, and `nodes` are those whose rows are held, if not all."""
        if self.learns:
            key, scale = derive_key(seed, 0, _FIRST_VALUES, number), _FIRST_LENGTH * math.sqrt(3 / self.rows.shape[1])
            if nodes is None:
                self.table().randomize(key, scale)
            else:
                fill_uniform(self.rows.numpy(), nodes.astype(np.int64), key, scale)

    def forward(
        self, inputs: Numbering, features: Rows | None, pooled: Array | None = None, rows: Tensor | None = None
    ) -> Tensor | Rows:
        """For a batch's input nodes. `rows` are their learned ones, if this rank does not hold the whole table."""
        scaled: Rows | None = self.scaler(features) if self.features else None
        if self.is_plain:
            assert scaled is not None
            return scaled
        rows = self.read(inputs.sources) if self.learns and rows is None else rows
        if scaled is None:
            return self.join(rows, inputs.graph, None, inputs.sources, pooled)
        return self.join(rows, inputs.graph, scaled.table, scaled.neighborhoods.sources, pooled)

    def join(
        self, rows: Tensor | None, graph: Graph, table: Table | None, nodes: Array, pooled: Array | None
    ) -> Tensor:
        """`table` is the scaled features. `rows` and `pooled` are those of `nodes`."""
        if self.encoder:
            assert pooled is not None
            return self.encoder.forward(graph, table, nodes, pooled, rows)
        if table is not None:
            own = self.projected(graph, table, nodes) if self.projects else dense_rows(graph, table, nodes)
            rows = own if rows is None else rows + own
        assert rows is not None
        return rows if pooled is None else torch.cat([rows, torch.from_numpy(pooled)], 1)

    def read(self, nodes: Array) -> Tensor:
        nodes = nodes.astype(np.int64)
        rows = torch.from_numpy(self.table().gather(nodes))
        if torch.is_grad_enabled():
            self._read.append((nodes, rows.requires_grad_()))
        return rows

    def whole(self, graph: Graph, features: Table | None, pooled: Callable[[Array], Array] | None = None) -> Table:
        """A row for every node. `pooled` gives some nodes' pooled edge features."""
        scaled = None if features is None else self.scaler.scale(features)
        if scaled is not None and self.is_plain:
            return scaled
        if scaled is None and pooled is None:
            return self.rows.numpy()
        count = (
            graph.node_sets[self.encoder.name].count if self.encoder else len(self.rows if scaled is None else scaled)
        )
        out, pieces = np.empty((count, self.width), np.float32), len(self.encoder.dense.weight) if self.encoder else 0
        dense = 0 if self.encoder and isinstance(scaled, SparseMatrix) else self.features
        step = max(1, _PIECE_FLOATS // (dense + pieces + self.width))
        for start in range(0, len(out), step):  # The features may be on disk.
            nodes, span = np.arange(start, min(start + step, len(out)), dtype=np.int32), slice(start, start + step)
            rows = self.rows[span] if self.learns else None
            out[span] = self.join(rows, graph, scaled, nodes, pooled(nodes) if pooled else None).detach().numpy()
        return out

    def update(self, lr: float, ranks: Ranks) -> None:
        """Every rank takes the same step, on the rows that any of them read."""
        read = [(nodes, rows.grad.numpy()) for nodes, rows in self._read if rows.grad is not None]
        self._read.clear()
        nothing = np.empty(0, np.int64), np.empty((0, self.rows.shape[1]), np.float32)
        nodes, gradients = sum_by_id(*zip(nothing, *read, strict=True))
        if ranks.size > 1:
            nodes, gradients = sum_by_id(ranks.all_gather(nodes), ranks.all_gather(gradients))
        self.table(lr).update(nodes, gradients)

    def renumber(self, earlier: Array) -> None:
        """For another graph, whose node i had the row `earlier[i]`. A node that had none, -1, gets the mean row."""
        moved = self.rows.numpy()[np.maximum(earlier, 0)]
        moved[earlier < 0] = self.mean_row()
        self.rows = torch.from_numpy(moved)

    def mean_row(self) -> Array:
        return np.asarray(self.rows.numpy().mean(0, dtype=np.float64), np.float32)

    def projected(self, graph: Graph, table: Table, nodes: Array) -> Tensor:
        if isinstance(table, SparseMatrix):
            return ops.aggregate(sparse_rows(graph, table, nodes), self.projection)
        return ops.linear(dense_rows(graph, table, nodes), [self.projection])

"""What the first layer reads of one type of node: its features, rows of an embedding table, its edges' features."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from graphmill.kernels.cpu.embedding.rows import fill_uniform
from graphmill.kernels.cpu.jit import Array
from graphmill.kernels.cpu.random import derive_key
from graphmill.layers import ops
from graphmill.layers.scaling import Scaler
from graphmill.models.gnn.columns import ColumnEncoder
from graphmill.models.gnn.heads import take_rows
from graphmill.models.spec import NodeInputSpec
from graphmill.runtime.embedding import EmbeddingTable, sum_by_id
from graphmill.runtime.ranks import Ranks
from graphmill.sampling import Rows
from graphmill.sampling.neighborhoods import Numbering
from graphmill.sampling.rows import Table, dense_rows, sparse_rows
from graphmill.sampling.shards import held_count
from graphmill.sources.partition import InputRequest
from graphmill.store import Graph, NodeSet, SparseMatrix

_FIRST_VALUES = -3  # Stands where a hop's number would, so that the first rows have a stream of their own.
_FIRST_LENGTH = 0.5
_PIECE_FLOATS = 1 << 22

BORROWED = "borrowed rows"  # in a batch on a divided graph, by type


class Borrowed(NamedTuple):
    """What a batch's input nodes of one type have on their own ranks, besides their features."""

    inputs: InputRequest
    rows: Tensor | None  # the learned ones: one for each node of the request
    texts: Graph  # its columns of words, likewise

    def of_inputs(self) -> Tensor | None:
        return take_rows(self.rows, self.inputs.places) if self.rows is not None and self.inputs.repeats else self.rows


class NodeInput(nn.Module):
    """[rows + features @ projection | pooled edge features]. Without rows, dense features stand as they are.
    With an `encoder`, it is what that makes of them all.

    The rows are a buffer and no parameter: they are saved with the model, but a step touches only those it read.
    """

    rows: Tensor
    saved_rows: Array | None = None  # On parts: a run's whole table, which rank 0 maps until it has been divided.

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
        self._returned: list[tuple[Array, Array]] = []  # the gradients of those that were lent
        self.is_sharded = held is not None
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
        self, inputs: Numbering, features: Rows | None, pooled: Array | None = None, borrowed: Borrowed | None = None
    ) -> Tensor | Rows:
        """For a batch's input nodes."""
        scaled: Rows | None = self.scaler(features) if self.features else None
        if self.is_plain:
            assert scaled is not None
            return scaled
        if borrowed:
            table = None if scaled is None else scaled.table
            return self.join(
                borrowed.of_inputs(), borrowed.texts, table, borrowed.inputs.places, pooled, inputs.sources
            )
        rows = self.read(inputs.sources) if self.learns else None
        if scaled is None:
            return self.join(rows, inputs.graph, None, inputs.sources, pooled)
        return self.join(rows, inputs.graph, scaled.table, scaled.neighborhoods.sources, pooled)

    def join(
        self,
        rows: Tensor | None,
        graph: Graph,
        table: Table | None,
        nodes: Array,
        pooled: Array | None,
        names: Array | None = None,
    ) -> Tensor:
        """`table` is the scaled features. `rows` and `pooled` are those of `nodes`. Where `table` and `graph` were
        fetched, `names` are the nodes' own numbers, which decide the dropout."""
        if self.encoder:
            assert pooled is not None
            return self.encoder.forward(graph, table, nodes, pooled, rows, nodes if names is None else names)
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

    def borrow(self, graph: Graph, inputs: InputRequest) -> Borrowed:
        """A collective, as is `take_back`."""
        request, rows, texts = inputs.request, None, {}
        if self.learns:
            rows = torch.from_numpy(request.rows(self.rows.numpy())).requires_grad_()
        if encoder := self.encoder:
            words = {key: request.rows(graph.node_sets[encoder.name].columns[key]) for key in encoder.spec.texts}
            texts[encoder.name] = NodeSet(request.size, None, dict(words))
        return Borrowed(inputs, rows, Graph(texts, {}, graph.path))

    def take_back(self, borrowed: Borrowed) -> None:
        """Before `update`: the gradients go to the ranks that lent the rows."""
        rows, request = borrowed.rows, borrowed.inputs.request
        assert rows is not None
        gradients = torch.zeros_like(rows) if rows.grad is None else rows.grad
        self._returned.append((request.asked_rows.astype(np.int64), request.send_back(gradients.numpy())))

    def whole(self, graph: Graph, features: Table | None, pooled: Callable[[Array], Array] | None = None) -> Table:
        """A row for every held node. `pooled` gives some of those rows' pooled edge features."""
        scaled = None if features is None else self.scaler.scale(features)
        if scaled is not None and self.is_plain:
            return scaled
        if scaled is None and pooled is None:
            return self.rows.numpy()
        count = held_count(graph, self.encoder.name) if self.encoder else len(self.rows if scaled is None else scaled)
        out, pieces = np.empty((count, self.width), np.float32), len(self.encoder.dense.weight) if self.encoder else 0
        dense = 0 if self.encoder and isinstance(scaled, SparseMatrix) else self.features
        step = max(1, _PIECE_FLOATS // (dense + pieces + self.width))
        for start in range(0, len(out), step):  # The features may be on disk.
            nodes, span = np.arange(start, min(start + step, len(out)), dtype=np.int32), slice(start, start + step)
            rows = self.rows[span] if self.learns else None
            out[span] = self.join(rows, graph, scaled, nodes, pooled(nodes) if pooled else None).detach().numpy()
        return out

    def update(self, lr: float, ranks: Ranks) -> None:
        """On the rows that any rank read. All take the same step, or of a sharded table that of their own rows."""
        read = [(nodes, rows.grad.numpy()) for nodes, rows in self._read if rows.grad is not None]
        read, self._read, self._returned = read + self._returned, [], []
        nothing = np.empty(0, np.int64), np.empty((0, self.rows.shape[1]), np.float32)
        nodes, gradients = sum_by_id(*zip(nothing, *read, strict=True))
        if ranks.size > 1 and not self.is_sharded:
            nodes, gradients = sum_by_id(ranks.all_gather(nodes), ranks.all_gather(gradients))
        self.table(lr).update(nodes, gradients)

    def mean_row(self) -> Array:
        return np.asarray(self.rows.numpy().mean(0, dtype=np.float64), np.float32)

    def projected(self, graph: Graph, table: Table, nodes: Array) -> Tensor:
        if isinstance(table, SparseMatrix):
            return ops.aggregate(sparse_rows(graph, table, nodes), self.projection)
        return ops.linear(dense_rows(graph, table, nodes), [self.projection])

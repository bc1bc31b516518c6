"""The layers of gcn_ns, gcn_cv and graphsage_cv, which take plain means. docs/control-variates.md has the formulas."""

import numpy as np
import torch
from torch import Tensor, nn

from graphmill.kernels import buffers
from graphmill.kernels.cpu import means, sparse
from graphmill.kernels.cpu.activation import Activation, drop_entries
from graphmill.kernels.cpu.jit import Array
from graphmill.kernels.cpu.sparse import Csr
from graphmill.layers import ops, row_ops
from graphmill.layers.graph_layer import GraphLayer
from graphmill.sampling import Block, Neighborhoods, Rows
from graphmill.sampling.checks import damaged
from graphmill.sampling.rows import Placed, Table, dense_rows, sparse_rows
from graphmill.store import Graph, PackedMatrix, SparseMatrix


class MeanLayer(GraphLayer):
    """z[v] = mean(x[u] for u in neighbours of v) @ weight + bias. With `skip` the output is [z | relu(z)].

    `self_loop` makes v one more of its own neighbours. Its row is in every block anyway, so it is always counted,
    and the sample stands for the others.
    """

    _has_own_weight = False
    self_loop = False
    without_own = False  # Whether v's own row is left out of the sum, though not out of the count.

    def __init__(
        self, in_features: int, width: int, *, relu: bool = False, skip: bool = False, input_dropout: float = 0.0
    ) -> None:
        super().__init__(in_features, width, activation="relu" if relu else None, input_dropout=input_dropout)
        self.skip, self.out_features = skip, width * (1 + skip)

    def adjacency(self, hoods: Neighborhoods, by_node: bool) -> Csr:
        sample = Csr(hoods.offsets, hoods.neighbors if by_node else hoods.positions)
        if not (self.self_loop or self.without_own):
            return sample
        own = hoods.targets if by_node else np.arange(sample.rows, dtype=sample.indices.dtype)
        degrees_from = hoods.graph.edges.offsets
        return means.mean_matrix(
            sample, own, hoods.targets, hoods.neighbors, degrees_from, self.self_loop, self.without_own
        )

    def _after(self, z: Tensor, targets: Array) -> Tensor:
        return row_ops.with_relu(z) if self.skip else z


class HistoryLayer(MeanLayer):
    """A `MeanLayer` whose input dropout follows the mean, and which in training can correct a sample by a history g:

    mean(x[u] - g[u] for u in the sample) + mean(g[u] for u in all neighbours)
    """

    def forward(self, block: Block, x: Tensor | Rows | Placed | Csr, history: Array | None = None) -> Tensor:
        if not self.training or isinstance(x, Placed | Csr):  # Those are input features, which have no history.
            return super().forward(block, x)
        hoods, x = block.host, x.tensor().to(self.weight) if isinstance(x, Rows) else x
        self._check_shape(x.shape, block.num_src)
        pooled = ops.aggregate(self.adjacency(hoods, False), x, self._has_own_weight)
        correction = None if history is None else self.history_term(hoods, history).to(pooled)
        return self.corrected(pooled, correction, hoods.targets)

    def corrected(self, pooled: Tensor, correction: Tensor | None, targets: Array) -> Tensor:
        """The output, from the sample's mean and the `history_term`."""
        return self.finish(ops.activate(pooled, None, self._input_mask(targets), correction), targets)

    def history_term(self, hoods: Neighborhoods, history: Array) -> Tensor:
        """All of the estimate that does not depend on x, laid out like the rows that `finish` takes."""
        edges, width = hoods.graph.edges, self.in_features
        out = buffers.empty((len(hoods.targets), width * (1 + self._has_own_weight)))
        out[:, :-width] = 0
        whole, sample = Csr(edges.offsets, edges.sources), Csr(hoods.offsets, hoods.neighbors)
        try:
            means.history_term(whole, hoods.targets, sample, history, self.self_loop, self.without_own, out[:, -width:])
        except IndexError:
            raise damaged(hoods.graph, "an edge comes from a node that does not exist") from None
        return torch.from_numpy(out)

    def from_means(
        self, graph: Graph, nodes: Array, pooled: Table, own: Table | None, places: Array | None = None
    ) -> Tensor:
        """The output for `nodes`, from tables of every node's mean input and, for `weight_self`, its own. `places` are
        their rows in tables that hold only some of the nodes."""
        tables, places = [pooled] if own is None else [own, pooled], nodes if places is None else places
        if not self.has_kernels():
            rows = torch.cat([dense_rows(graph, table, places) for table in tables], 1).to(self.weight)
        elif isinstance(pooled, SparseMatrix):
            pairs = zip(tables, self._weights(), strict=True)
            products = [self._sparse_product(graph, nodes, places, *pair) for pair in pairs]
            return self.finish_projected(None if own is None else products[0], products[-1], nodes)
        else:
            gathered = buffers.empty((len(nodes), len(tables) * self.in_features))
            for table, columns in zip(tables, np.hsplit(gathered, len(tables)), strict=True):
                if isinstance(table, PackedMatrix):
                    columns[:] = dense_rows(graph, table, places).numpy()
                else:
                    sparse.gather(np.asarray(table), places, columns)
            rows = torch.from_numpy(gathered)
        mask = self._input_mask(nodes)
        return self.finish(ops.activate(rows, None, mask) if mask.dropout else rows, nodes)

    def _sparse_product(self, graph: Graph, nodes: Array, places: Array, table: Table, weight: Tensor) -> Tensor:
        assert isinstance(table, SparseMatrix)
        rows, mask = sparse_rows(graph, table, places), self._input_mask(nodes)
        if mask.dropout:
            rows = rows._replace(weights=drop_entries(*rows, mask))  # type: ignore[arg-type]
        return ops.aggregate(rows, weight)

    def _input_mask(self, nodes: Array) -> Activation:
        return ops.draw_activation(False, self.input_dropout if self.training else 0, nodes)


class NormedSAGELayer(HistoryLayer):
    """[x[v] | the mean] through linear, layer norm, ReLU, dropout, linear and, unless `last`, layer norm, ReLU."""

    _has_own_weight = True

    def __init__(
        self, in_features: int, hidden: int, out_features: int, *, last: bool, dropout: float, input_dropout: float
    ) -> None:
        super().__init__(in_features, hidden, input_dropout=input_dropout)
        self.out_features, self.inner_dropout = out_features, dropout
        self.norm, self.second_norm = nn.LayerNorm(hidden), None if last else nn.LayerNorm(out_features)
        self.second_weight = nn.Parameter(nn.init.xavier_uniform_(torch.empty(hidden, out_features)))
        self.second_bias = nn.Parameter(torch.zeros(out_features))

    def reset_parameters(self) -> None:
        for parameter in self.parameters(recurse=False):
            nn.init.zeros_(parameter) if parameter.ndim == 1 else nn.init.xavier_uniform_(parameter)
        for norm in self.children():
            norm.reset_parameters()  # type: ignore[operator]

    def _after(self, z: Tensor, targets: Array) -> Tensor:
        activation = ops.draw_activation(True, self.inner_dropout if self.training else 0, targets)
        h = ops.activate(row_ops.layer_norm(z, self.norm.weight), self.norm.bias, activation)
        h = ops.linear(h, [self.second_weight], self.second_bias, narrow=self._is_narrow())
        if self.second_norm is None:
            return h
        return ops.activate(row_ops.layer_norm(h, self.second_norm.weight), self.second_norm.bias, Activation(True))

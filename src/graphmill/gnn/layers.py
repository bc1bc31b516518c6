"""GraphSAGE and GCN layers. Each is a sparse matrix over the block's edges, and one or two weights."""

from abc import ABC, abstractmethod
from typing import Literal

import numpy as np
import torch
from torch import Tensor, nn

from graphmill.gnn import ops
from graphmill.kernels import buffers
from graphmill.kernels.cpu.activation import Activation, drop_entries
from graphmill.kernels.cpu.jit import Array
from graphmill.kernels.cpu.sparse import Csr, gather, normalise_symmetrically
from graphmill.sampling import Block, Neighborhoods, Rows
from graphmill.sampling.rows import PlacedRows, sparse_rows
from graphmill.store import SparseMatrix
from graphmill.support.errors import InputError
from graphmill.support.threads import parallel_ranges

CHUNK_ROWS = 2048  # Of a whole graph, a thread works on this many nodes at a time: their rows stay in cache.
_READ_COST = 32  # Adding a float from a random row takes about as long as this many multiplications in a product.


class GraphLayer(nn.Module, ABC):
    """out = dropout(activation(x @ weight_self + (A @ x) @ weight + bias)), where a subclass says what A is.

    `activation` and `dropout` are arguments so that they run inside the product's kernel. `input_dropout` applies to
    x, and keeps sparse features sparse. Weights are [in_features, out_features].
    """

    weight_self: nn.Parameter | None
    bias: nn.Parameter | None
    _has_own_weight: bool

    def __init__(
        self,
        in_features: int,
        out_features: int,
        *,
        bias: bool = True,
        activation: Literal["relu"] | None = None,
        dropout: float = 0.0,
        input_dropout: float = 0.0,
    ) -> None:
        super().__init__()
        if min(in_features, out_features) < 1:
            raise InputError(f"a layer of {in_features} to {out_features} features cannot be made. Give at least 1.")
        if activation not in ("relu", None):
            raise InputError(f"activation={activation!r} is not fused. Give 'relu', or apply it to the layer's output.")
        if not (0 <= dropout < 1 and 0 <= input_dropout < 1):
            raise InputError("a dropout is a share of at least 0 and below 1.")
        self.in_features, self.out_features = in_features, out_features
        self.activation, self.dropout, self.input_dropout = activation, dropout, input_dropout
        shape = in_features, out_features
        self.weight = nn.Parameter(torch.empty(shape))
        self.register_parameter("weight_self", nn.Parameter(torch.empty(shape)) if self._has_own_weight else None)
        self.register_parameter("bias", nn.Parameter(torch.empty(out_features)) if bias else None)
        self.reset_parameters()

    @property
    def projected_features(self) -> int:
        """The width of the product. It is `out_features` unless `_after` changes that."""
        return self.weight.shape[1]

    def reset_parameters(self) -> None:
        for parameter in self.parameters():
            nn.init.zeros_(parameter) if parameter is self.bias else nn.init.xavier_uniform_(parameter)

    @abstractmethod
    def adjacency(self, hoods: Neighborhoods, by_node: bool) -> Csr:
        """A, with a row for each target. Its columns are node numbers if `by_node`, else positions in the block."""

    def forward(self, block: Block, x: Tensor | Rows | PlacedRows | Csr) -> Tensor:
        """From x of [block.num_src, in_features] to [block.num_dst, out_features]."""
        hoods = block.host
        if isinstance(x, PlacedRows):
            if not ((self.training and self.input_dropout) or self._projects_first(hoods)):
                return self._from_places(hoods, x)
            x = torch.from_numpy(gather(*x))
        inputs = self._inputs(hoods, x)
        if isinstance(inputs, Csr) or self._projects_first(hoods):
            inputs = x.tensor() if isinstance(inputs, np.ndarray) else inputs  # type: ignore[union-attr]
            own, messages = self.project(inputs, block.num_dst)
            return self.finish_projected(own, ops.aggregate(self.adjacency(hoods, False), messages), hoods.targets)
        if hoods.whole and not (self.training or torch.is_grad_enabled()) and self.has_kernels():
            return self._over_whole_graph(
                hoods, inputs.detach().contiguous().numpy() if isinstance(inputs, Tensor) else inputs
            )
        if isinstance(inputs, Tensor):
            return self.finish(ops.aggregate(self.adjacency(hoods, False), inputs, self._has_own_weight), hoods.targets)
        return self.from_table(hoods, inputs)

    # A and the weight commute, so there are two orders. Layer-wise inference calls their halves one by one.

    def from_table(self, hoods: Neighborhoods, table: Array) -> Tensor:
        """Aggregate first, straight from a table with a row for every node of the graph."""
        own_rows = hoods.targets if self._has_own_weight else None
        matrix = self.adjacency(hoods, True)
        if self.training or torch.is_grad_enabled():
            return self.finish(ops.aggregate_table(matrix, table, own_rows), hoods.targets)
        z = ops.layer_without_gradient(matrix, table, own_rows, self._weights(), self.bias, self.activation == "relu")
        return self._after(z, hoods.targets)

    def finish(self, pooled: Tensor, targets: Array) -> Tensor:
        """`pooled` is A @ x, or [x | A @ x] for a layer with `weight_self`."""
        return self._after(ops.linear(pooled, self._weights(), self.bias, self._activation(targets)), targets)

    def project(self, x: Tensor | Csr, targets: int) -> tuple[Tensor | None, Tensor]:
        """Multiply first: (x[:targets] @ weight_self, x @ weight)."""
        if isinstance(x, Tensor):
            own = (
                None
                if self.weight_self is None
                else ops.linear(x if targets == len(x) else x[:targets], [self.weight_self])
            )
            return own, ops.linear(x, [self.weight])
        first = Csr(x.offsets[: targets + 1], *(part[: x.offsets[targets]] for part in x[1:]))  # type: ignore[index]
        own = None if self.weight_self is None else ops.aggregate(first, self.weight_self)
        return own, ops.aggregate(x, self.weight)

    def finish_projected(self, own: Tensor | None, pooled: Tensor, targets: Array) -> Tensor:
        """`pooled` is A @ (x @ weight)."""
        return self._after(ops.activate(pooled, self.bias, self._activation(targets), own), targets)

    def extra_repr(self) -> str:
        return f"{self.in_features}, {self.out_features}, activation={self.activation}, dropout={self.dropout}"

    def has_kernels(self) -> bool:
        return self.weight.is_cpu and self.weight.dtype == torch.float32

    def _after(self, z: Tensor, targets: Array) -> Tensor:
        """What a subclass does to each row at the end, in whichever order the rest ran."""
        return z

    def _from_places(self, hoods: Neighborhoods, x: PlacedRows) -> Tensor:
        matrix, own_rows = self.adjacency(hoods, False), x.places[: len(hoods.targets)]
        matrix = matrix._replace(indices=x.places.take(matrix.indices))
        pooled = ops.aggregate_table(matrix, x.table, own_rows if self._has_own_weight else None)
        return self.finish(pooled, hoods.targets)

    def _weights(self) -> list[Tensor]:
        return [self.weight] if self.weight_self is None else [self.weight_self, self.weight]

    def _activation(self, targets: Array) -> Activation:
        return ops.draw_activation(self.activation == "relu", self.dropout if self.training else 0, targets)

    def _inputs(self, hoods: Neighborhoods, x: Tensor | Rows | Csr) -> Tensor | Csr | Array:
        """x after input dropout, as the block's dense rows, as its sparse rows, or as the whole graph's table."""
        dropout = self.input_dropout if self.training else 0
        if isinstance(x, Rows) and x.gathered is None and x.neighborhoods is hoods and self.has_kernels():
            self._check_shape(x.table.shape, hoods.graph.nodes.count)
            if isinstance(x.table, SparseMatrix):
                x = sparse_rows(hoods.graph, x.table, hoods.sources)
            elif not dropout:
                return x.table
        if isinstance(x, Csr):
            mask = ops.draw_activation(False, dropout, hoods.sources)
            return x._replace(weights=drop_entries(*x, mask)) if dropout else x  # type: ignore[arg-type]
        x = x.tensor().to(self.weight) if isinstance(x, Rows) else x
        self._check_shape(x.shape, len(hoods.sources))
        return ops.activate(x, None, ops.draw_activation(False, dropout, hoods.sources)) if dropout else x

    def _check_shape(self, shape: tuple[int, ...], rows: int) -> None:
        if tuple(shape) != (rows, self.in_features):
            raise InputError(
                f"{self._get_name()} got rows of shape {tuple(shape)}, and its block and width need "
                f"{rows, self.in_features}. Give each layer its own block, in order, and match the widths."
            )

    def _projects_first(self, hoods: Neighborhoods) -> bool:
        """Multiplying first works on more rows, but aggregates narrower ones."""
        targets, edges = len(hoods.targets), len(hoods.neighbors)
        extra_rows = min(edges, max(0, hoods.graph.nodes.count - targets))
        saved = _READ_COST * edges * (self.in_features - self.projected_features)
        return saved > extra_rows * self.in_features * (self.projected_features + _READ_COST)

    def _over_whole_graph(self, hoods: Neighborhoods, table: Array) -> Tensor:
        count = len(hoods.targets)
        out = buffers.empty((count, self.out_features))

        @torch.no_grad()
        def fill(start: int, stop: int) -> None:
            out[start:stop] = self.from_table(Neighborhoods.of_range(hoods.graph, start, stop), table).numpy()

        parallel_ranges(fill, count, CHUNK_ROWS)
        return torch.from_numpy(out)


class SAGEConv(GraphLayer):
    """GraphSAGE with the mean (Hamilton, Ying and Leskovec, 2017):

        out[v] = x[v] @ weight_self + mean(x[u] for u in neighbours of v) @ weight + bias

    The mean over no neighbours is zero.
    """

    _has_own_weight = True

    def adjacency(self, hoods: Neighborhoods, by_node: bool) -> Csr:
        return Csr(hoods.offsets, hoods.neighbors if by_node else hoods.positions)


class GCNConv(GraphLayer):
    """The graph convolution of Kipf and Welling (2017):

        out[v] = sum(x[u] / sqrt(d[u] * d[v]) for u in v and its neighbours) @ weight + bias

    d is the in-degree in the whole graph, plus one for the self-loop that the layer adds. A sample of neighbours is
    scaled up to all of them, so the sum is unbiased, and exact at fanout -1.
    """

    _has_own_weight = False

    def adjacency(self, hoods: Neighborhoods, by_node: bool) -> Csr:
        columns = hoods.neighbors if by_node else hoods.positions
        own = hoods.targets if by_node else np.arange(len(hoods.targets), dtype=columns.dtype)
        degrees_from = hoods.graph.edges.offsets
        return normalise_symmetrically(Csr(hoods.offsets, columns), own, hoods.targets, hoods.neighbors, degrees_from)

"""What every layer of one type is: a sparse matrix over the block's edges, and one or two weights."""

from abc import ABC, abstractmethod
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor, nn

from graphmill.kernels import buffers
from graphmill.kernels.cpu import bfloat16
from graphmill.kernels.cpu.activation import Activation
from graphmill.kernels.cpu.jit import Array
from graphmill.kernels.cpu.narrow_dense import LEAST_WIDTH
from graphmill.kernels.cpu.pooling.maximum import maximum
from graphmill.kernels.cpu.sparse import Csr, gather, multiply
from graphmill.kernels.gpu.tables import Matrix
from graphmill.layers import common, ops
from graphmill.layers.common import FusedLayer, Normaliser
from graphmill.layers.pooling import PooledColumns, first_rows, side_by_side
from graphmill.runtime.modes import NARROW
from graphmill.sampling import Block, Neighborhoods, Rows
from graphmill.sampling.device.block import DeviceBlock
from graphmill.sampling.packed_rows import Picks
from graphmill.sampling.read_ahead import Inputs
from graphmill.sampling.rows import Placed, PlacedMatrix, PlacedRows, dense_rows, densify
from graphmill.store import PackedMatrix
from graphmill.support.errors import InputError
from graphmill.support.threads import parallel_ranges

CHUNK_ROWS = 2048  # Of a whole graph, a thread works on this many nodes at a time: their rows stay in cache.


class HostLayer(FusedLayer, ABC):
    """out = dropout(activation(norm(x @ weight_self + (A @ x) @ weight + bias))), where a subclass says what A is.

    `input_dropout` applies to x, and keeps sparse features sparse. `residual` adds each target's x to its output.
    Weights are [in_features, out_features].
    """

    weight_self: nn.Parameter | None
    bias: nn.Parameter | None
    _has_own_weight: bool
    normaliser: Normaliser | None
    edge_weight: str | None = None
    takes_largest = False  # The maximum over A's entries stands for the product, so the weight must come after it.
    pools_by_column = True  # Whether a column of the pooled rows depends on that column of the input alone.
    is_read_at_random = False  # Its stack sets this where the next layer aggregates this one's wide rows as they are.

    def __init__(
        self, in_features: int, out_features: int, *, product_features: int | None = None, **options: Any
    ) -> None:
        super().__init__(**options)
        width = out_features if product_features is None else product_features
        common.check_options(in_features, width, None)
        self._check_widths(in_features, out_features)
        self.in_features, self.out_features = in_features, out_features
        self.normaliser = None if self._norm is None else Normaliser(self._norm, out_features)
        shape = in_features, width
        self.weight = nn.Parameter(torch.empty(shape))
        self.register_parameter("weight_self", nn.Parameter(torch.empty(shape)) if self._has_own_weight else None)
        self.register_parameter("bias", nn.Parameter(torch.empty(width)) if self._has_bias else None)
        self.reset_parameters()

    @property
    def projected_features(self) -> int:
        """The width of the product. It is `out_features` unless `_after` changes that."""
        return self.weight.shape[1]

    @property
    def _narrow(self) -> bool:
        return self._is_narrow()

    @property
    def rounds_output(self) -> bool:
        """In evaluation, to bfloat16. Inference then keeps it in half the room, and gives what a batch would."""
        return self.is_read_at_random and self.precision == NARROW and self.has_kernels()

    def reset_parameters(self) -> None:
        for parameter in self.parameters(recurse=False):
            self._reset(parameter)
        if self.normaliser is not None:
            self.normaliser.reset_parameters()

    @abstractmethod
    def adjacency(self, hoods: Neighborhoods, by_node: bool) -> Csr:
        """A, with a row for each target. Its columns are node numbers if `by_node`, else positions in the block."""

    def device_adjacency(self, block: DeviceBlock, means: Matrix) -> Matrix:
        """A for a block that the GPU sampled, from the matrix of its means. It counts only beside `adjacency`."""
        raise NotImplementedError

    def forward(self, block: Block, x: Tensor | Rows | Placed | Csr) -> Tensor:
        """From x of [block.num_src, in_features] to [block.num_dst, out_features]."""
        hoods = block.host
        if hoods.source_type != hoods.target_type:
            raise InputError(
                f"{hoods.edge_type!r} joins two node types, and {self._get_name()} one. Take a typed layer."
            )
        if isinstance(x, PlacedMatrix):
            return self.rounded(self._on_table(*x, hoods.targets))
        out = self._convolve(hoods, x)
        return self.rounded(self.add_residual(out, self._own_rows(hoods, x)) if self.residual else out)

    def _convolve(self, hoods: Neighborhoods, x: Tensor | Rows | PlacedRows | Csr) -> Tensor:
        if isinstance(x, PlacedRows):
            if not ((self.training and self.input_dropout) or self._projects_first(hoods)):
                return self._from_places(hoods, x)
            x = torch.from_numpy(gather(*x))
        if isinstance(x, Rows) and self._pools_packed(hoods, x):
            return self.finish(x.packed(self, self._picks), hoods.targets)
        inputs = self._inputs(hoods, x)
        if isinstance(inputs, Csr) or self._projects_first(hoods):
            inputs = x.tensor() if isinstance(inputs, np.ndarray) else inputs  # type: ignore[union-attr]
            return self.pool_projected(hoods, False, *self.project(inputs, len(hoods.targets)))
        if hoods.whole and not (self.training or torch.is_grad_enabled()) and self.has_kernels():
            return self._over_whole_graph(
                hoods, inputs.detach().contiguous().numpy() if isinstance(inputs, Tensor) else inputs
            )
        if isinstance(inputs, Tensor):
            return self.finish(self._pooled(self.adjacency(hoods, False), inputs, hoods.targets), hoods.targets)
        return self.from_table(hoods, inputs)

    # A and the weight commute, so there are two orders. Layer-wise inference calls their halves one by one.

    def in_order(self, hoods: Neighborhoods, x: Tensor | Csr, projects_first: bool) -> Tensor:
        """The whole layer on a block's rows, in the order that is given. Sparse rows are multiplied first."""
        if projects_first or isinstance(x, Csr):
            out = self.pool_projected(hoods, False, *self.project(x, len(hoods.targets)))
        else:
            out = self.finish(self._pooled(self.adjacency(hoods, False), x, hoods.targets), hoods.targets)
        return self.rounded(self.add_residual(out, self._own_rows(hoods, x)) if self.residual else out)

    def from_table(self, hoods: Neighborhoods, table: Array) -> Tensor:
        """Aggregate first, straight from a table with a row for every node of the graph."""
        matrix, targets = self.adjacency(hoods, True), hoods.targets
        return self._on_table(matrix, table, targets, targets)

    def pool(self, matrix: Csr, table: Array) -> Array:
        """A @ table, or what stands for it, on any columns of the layer's input."""
        return maximum(matrix, table) if self.takes_largest else multiply(matrix, table)

    def finish(self, pooled: Tensor, targets: Array) -> Tensor:
        """`pooled` is A @ x, or [x | A @ x] for a layer with `weight_self`."""
        return self._after(
            ops.linear(pooled, self._weights(), self.bias, self._first_activation(targets), self._narrow), targets
        )

    def project(self, x: Tensor | Csr, targets: int) -> tuple[Tensor | None, Tensor]:
        """Multiply first: (x[:targets] @ weight_self, x @ weight)."""
        if isinstance(x, Tensor):
            if self.weight_self is None:
                return None, ops.linear(x, [self.weight], narrow=self._narrow)
            return ops.project(x, targets, self.weight_self, self.weight, self._narrow)
        first = common.leading_rows(x, targets)
        own = None if self.weight_self is None else ops.aggregate(first, self.weight_self)
        return own, ops.aggregate(x, self.weight)

    def pool_projected(
        self, hoods: Neighborhoods, by_node: bool, own: Tensor | None, messages: Tensor | Array
    ) -> Tensor:
        """The rest of the layer after `project`."""
        matrix = self.adjacency(hoods, by_node)
        if isinstance(messages, Tensor):
            return self.finish_projected(own, ops.aggregate(matrix, messages), hoods.targets)
        return self.finish_projected(own, ops.aggregate_table(matrix, messages, None), hoods.targets)

    def finish_projected(self, own: Tensor | None, pooled: Tensor, targets: Array) -> Tensor:
        """`pooled` is A @ (x @ weight)."""
        return self._after(ops.activate(pooled, self.bias, self._first_activation(targets), own), targets)

    def add_residual(self, out: Tensor, own: Tensor) -> Tensor:
        return ops.activate(out, None, Activation(), own)

    def rounded(self, out: Tensor) -> Tensor:
        """The layer's last step, in place. A gradient passes it unchanged."""
        if self.rounds_output and not self.training:
            bfloat16.round_in_place(out.detach().numpy())
        return out

    def extra_repr(self) -> str:
        return f"{self.in_features}, {self.out_features}, activation={self.activation}, dropout={self.dropout}"

    def has_kernels(self) -> bool:
        return self.weight.is_cpu and self.weight.dtype == torch.float32

    def _reset(self, parameter: Tensor) -> None:
        if parameter.ndim == 1:
            nn.init.zeros_(parameter)
        else:
            nn.init.xavier_uniform_(parameter.view(-1, parameter.shape[-1]))

    def _first_activation(self, targets: Array) -> Activation:
        """What is fused with the product. A norm must come before the layer's activation."""
        return self._activation(targets) if self.normaliser is None else Activation()

    def _after(self, z: Tensor, targets: Array) -> Tensor:
        """What is done to each row at the end, in whichever order the rest ran."""
        return z if self.normaliser is None else cast(Tensor, self.normaliser(z, self._activation(targets)))

    def _on_table(self, matrix: Csr, table: Array, own_rows: Array, targets: Array) -> Tensor:
        if self.takes_largest or not self.has_kernels():
            return self.finish(self._pooled(matrix, table, own_rows), targets)
        own, activation = own_rows if self._has_own_weight else None, self._first_activation(targets)
        return self._after(
            ops.layer_on_table(matrix, table, own, self._weights(), self.bias, activation, self._narrow), targets
        )

    def _pooled(self, matrix: Csr, x: Tensor | Array, own_rows: Array) -> Tensor:
        if self.takes_largest:
            return side_by_side([PooledColumns(x, own_rows), PooledColumns(x, matrix, largest=True)])
        if isinstance(x, Tensor):
            return ops.aggregate(matrix, x, self._has_own_weight)
        return ops.aggregate_table(matrix, x, own_rows if self._has_own_weight else None)

    def _pools_packed(self, hoods: Neighborhoods, x: Rows) -> bool:
        """From the disk it always pays, since the sums take far less room than the rows."""
        if not (isinstance(x.table, PackedMatrix) and x.neighborhoods is hoods and x.gathered is None):
            return False
        self._check_shape(x.table.shape, hoods.graph.nodes.count)
        linear = not (self.takes_largest or (self.training and self.input_dropout))
        return linear and self.has_kernels() and bool(x.table.file or not self._projects_first(hoods))

    def _picks(self, hoods: Inputs) -> Picks:
        assert isinstance(hoods, Neighborhoods)
        matrix = self.adjacency(hoods, True)
        return [hoods.targets, matrix] if self._has_own_weight else [matrix]

    def _from_places(self, hoods: Neighborhoods, x: PlacedRows) -> Tensor:
        matrix, own_rows = self.adjacency(hoods, False), x.places[: len(hoods.targets)]
        matrix = matrix._replace(indices=x.places.take(matrix.indices))
        return self._on_table(matrix, x.table, own_rows, hoods.targets)

    def _own_rows(self, hoods: Neighborhoods, x: Tensor | Rows | PlacedRows | Csr) -> Tensor:
        count = len(hoods.targets)
        if isinstance(x, PlacedRows):
            return torch.from_numpy(gather(x.table, x.places[:count]))
        if isinstance(x, Csr):
            return densify(common.leading_rows(x, count), self.in_features)
        if isinstance(x, Rows) and x.stands_for(hoods.numbering):
            return dense_rows(hoods.graph, x.table, hoods.targets).to(self.weight)
        return first_rows(x.tensor().to(self.weight) if isinstance(x, Rows) else x, count)

    def _weights(self) -> list[Tensor]:
        return [self.weight] if self.weight_self is None else [self.weight_self, self.weight]

    def _activation(self, targets: Array) -> Activation:
        return ops.draw_activation(self.activation == "relu", self.dropout if self.training else 0, targets)

    def _inputs(self, hoods: Neighborhoods, x: Tensor | Rows | Csr) -> Tensor | Csr | Array:
        x = densify(x, self.in_features) if self.takes_largest and isinstance(x, Csr) else x
        dropout = self.input_dropout if self.training else 0
        return common.layer_inputs(self, x, hoods.numbering, self.weight, dropout, dense=self.takes_largest)

    def _check_shape(self, shape: tuple[int, ...], rows: int) -> None:
        common.check_shape(self, shape, rows, self.in_features)

    def _projects_first(self, hoods: Neighborhoods) -> bool:
        widths = self.in_features, self.projected_features
        if self._narrow and not self.training and widths[1] >= LEAST_WIDTH:  # The orders round differently.
            return not self.takes_largest and widths[1] < widths[0]
        return not self.takes_largest and common.projecting_first_pays(hoods, *widths)

    def _over_whole_graph(self, hoods: Neighborhoods, table: Array) -> Tensor:
        count = len(hoods.targets)
        out = buffers.empty((count, self.out_features))

        @torch.no_grad()
        def fill(start: int, stop: int) -> None:
            part = Neighborhoods.of_range(hoods.graph, start, stop, hoods.edge_type)
            out[start:stop] = self.from_table(part, table).numpy()

        parallel_ranges(fill, count, CHUNK_ROWS)
        return torch.from_numpy(out)

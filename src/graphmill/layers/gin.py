"""The graph isomorphism network's layer."""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from graphmill.kernels.cpu.activation import Activation
from graphmill.kernels.cpu.jit import Array
from graphmill.kernels.cpu.pooling.entries import with_own_first
from graphmill.kernels.cpu.sparse import Csr
from graphmill.kernels.gpu.tables import Matrix
from graphmill.layers import ops
from graphmill.layers.common import check_aggregation, pooling_matrix
from graphmill.layers.graph_layer import GraphLayer
from graphmill.sampling import Neighborhoods
from graphmill.sampling.device.block import DeviceBlock


class GINConv(GraphLayer):
    """GIN (Xu, Hu, Leskovec and Jegelka, 2019), with its perceptron of two layers:

        z[v] = (1 + eps) * x[v] + sum(x[u] for u in neighbours of v)
        out[v] = relu(z[v] @ weight + bias) @ second_weight + second_bias

    The perceptron is `hidden` wide, by default `out_features`. A sample is scaled up to all neighbours, and
    `edge_weight` names an edge column that multiplies each term.
    """

    _has_own_weight = False

    def __init__(
        self,
        in_features: int,
        out_features: int,
        *,
        hidden: int | None = None,
        eps: float = 0.0,
        edge_weight: str | None = None,
        **options: Any,
    ) -> None:
        check_aggregation("sum", edge_weight)
        super().__init__(in_features, out_features, product_features=hidden, **options)
        self.eps, self.edge_weight = float(eps), edge_weight
        self.second_weight = nn.Parameter(nn.init.xavier_uniform_(torch.empty(self.projected_features, out_features)))
        self.second_bias = None if self.bias is None else nn.Parameter(torch.zeros(out_features))

    def adjacency(self, hoods: Neighborhoods, by_node: bool) -> Csr:
        own = hoods.targets if by_node else np.arange(len(hoods.targets))
        return with_own_first(pooling_matrix(hoods, by_node, "sum", self.edge_weight), own, 1 + self.eps)

    def device_adjacency(self, block: DeviceBlock, means: Matrix) -> Matrix:
        return block.sums(means)._replace(own_weights=torch.full_like(block.targets, 1 + self.eps, dtype=torch.float32))

    def _first_activation(self, targets: Array) -> Activation:
        return Activation(relu=True)

    def _after(self, z: Tensor, targets: Array) -> Tensor:
        z = ops.linear(z, [self.second_weight], self.second_bias, super()._first_activation(targets), self._is_narrow())
        return super()._after(z, targets)

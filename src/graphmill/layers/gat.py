"""Graph attention. The scores, the softmax over each node's edges and the weighted sum are one kernel."""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from graphmill.kernels.cpu import narrow_dense
from graphmill.kernels.cpu.activation import Activation
from graphmill.kernels.cpu.jit import Array
from graphmill.kernels.cpu.pooling.attention import Heads
from graphmill.kernels.cpu.pooling.entries import with_own_first
from graphmill.kernels.cpu.sparse import Csr, gather
from graphmill.layers import ops
from graphmill.layers.attention_ops import attend, linear_by_heads, project_and_attend
from graphmill.layers.common import check_options, unseen_rows
from graphmill.layers.graph_layer import GraphLayer
from graphmill.sampling import Neighborhoods, Rows
from graphmill.sampling.rows import PlacedRows
from graphmill.support.errors import InputError

_ATTENTION_COST = 6  # An edge's work on one float of one head, in the multiplications of a product.


class GATConv(GraphLayer):
    """Graph attention (Veličković et al., 2018). For each head, with h = x @ weight cut into `heads` parts:

        score[u] = leaky_relu(attention[0] . h[u] + attention[1] . h[v])
        out[v] = sum(softmax(score)[u] * h[u] for u in v and its neighbours) + bias

    `out_features` is the width of the whole output: the heads share it, or with `concat=False` each has it and they
    are averaged. v counts once whatever loops the graph has; with `self_loops=False` it is only what its edges make it.
    """

    _has_own_weight = False
    pools_by_column = False

    def __init__(
        self,
        in_features: int,
        out_features: int,
        *,
        heads: int = 1,
        concat: bool = True,
        negative_slope: float = 0.2,
        attention_dropout: float = 0.0,
        self_loops: bool = True,
        **options: Any,
    ) -> None:
        check_options(in_features, out_features, None, attention_dropout)
        if heads < 1 or (concat and out_features % heads):
            raise InputError(f"{heads} heads cannot share {out_features} features. Give a number that divides them.")
        if not 0 <= negative_slope <= 1:
            raise InputError(f"negative_slope={negative_slope} cannot be used. Give a number from 0 to 1.")
        super().__init__(in_features, out_features, product_features=out_features * (1 if concat else heads), **options)
        self.heads, self.concat, self.self_loops = int(heads), concat or heads == 1, bool(self_loops)
        self.negative_slope, self.attention_dropout = float(negative_slope), attention_dropout
        self.bias = None if self.bias is None else nn.Parameter(torch.zeros(out_features))
        self.attention = nn.Parameter(torch.empty(2 - self._has_own_weight, heads, self.projected_features // heads))
        self._reset(self.attention)

    @property
    def _narrow(self) -> bool:
        return self._is_narrow(one_order=self._has_own_weight)  # GATv2 always multiplies first.

    def adjacency(self, hoods: Neighborhoods, by_node: bool) -> Csr:
        raise TypeError(f"{self._get_name()} has no fixed matrix: the weights of its edges depend on the rows")

    def pool_projected(
        self, hoods: Neighborhoods, by_node: bool, own: Tensor | None, messages: Tensor | Array
    ) -> Tensor:
        """`own` is each target's x @ weight_self, and `messages` x @ weight."""
        width = self.attention.shape[2]
        return self._finish_heads(
            attend(self._matrix(hoods, by_node), messages, own, self.attention, *self._rule(hoods, width, width)), hoods
        )

    def _finish_heads(self, z: Tensor, hoods: Neighborhoods) -> Tensor:
        width = self.attention.shape[2]
        if not self.concat:
            z = ops.linear(z, [torch.eye(width).to(z).repeat(self.heads, 1) / self.heads])
        return self.finish_projected(None, z, hoods.targets)

    def _convolve(self, hoods: Neighborhoods, x: Tensor | Rows | PlacedRows | Csr) -> Tensor:
        x = torch.from_numpy(gather(*x)) if isinstance(x, PlacedRows) else x
        inputs = self._inputs(hoods, x)
        if not (isinstance(inputs, Csr) or self._projects_first(hoods)):
            return self._attend_first(hoods, inputs)
        inputs = x.tensor() if isinstance(inputs, np.ndarray) else inputs  # type: ignore[union-attr]
        if (
            isinstance(inputs, Tensor)
            and self.training
            and self._narrow
            and not inputs.requires_grad
            and self._suits_narrow()
        ):
            first, width = inputs[: len(hoods.targets)], self.attention.shape[2]
            own = None if self.weight_self is None else ops.linear(first, [self.weight_self], narrow=True)
            z = project_and_attend(
                self._matrix(hoods, False), inputs, self.weight, own, self.attention, *self._rule(hoods, width, width)
            )
            return self._finish_heads(z, hoods)
        return self.pool_projected(hoods, False, *self.project(inputs, len(hoods.targets)))

    def _attend_first(self, hoods: Neighborhoods, x: Tensor | Array) -> Tensor:
        """A score is linear in x until the leaky ReLU, and so is the sum. So each head may pool the input rows
        themselves, straight from a table, and only the targets' sums are multiplied by the weight."""
        by_head = self.weight.view(self.in_features, self.heads, -1).transpose(0, 1)  # [heads, in, width]
        vectors = (by_head * self.attention[:, :, None]).sum(3)
        pooled = attend(
            self._matrix(hoods, not isinstance(x, Tensor)), x, None, vectors, *self._rule(hoods, self.in_features, 0)
        )
        activation = self._first_activation(hoods.targets)
        if self.concat and self.heads > 1:
            return self._after(linear_by_heads(pooled, by_head, self.bias, activation), hoods.targets)
        return self._after(
            ops.linear(pooled, [by_head.flatten(0, 1) / self.heads], self.bias, activation, self._narrow), hoods.targets
        )

    def _projects_first(self, hoods: Neighborhoods) -> bool:
        wider = (len(hoods.neighbors) + len(hoods.targets)) * (self.heads * self.in_features - self.projected_features)
        return _ATTENTION_COST * wider > unseen_rows(hoods) * self.in_features * self.projected_features

    def _suits_narrow(self) -> bool:
        return self.has_kernels() and narrow_dense.suits(*self.weight.shape)

    def _matrix(self, hoods: Neighborhoods, by_node: bool) -> Csr:
        edges = Csr(hoods.offsets, hoods.neighbors if by_node else hoods.positions)
        own = hoods.targets if by_node else np.arange(len(hoods.targets))
        return with_own_first(edges, own, loops=(hoods.targets, hoods.neighbors) if self.self_loops else None)

    def _rule(self, hoods: Neighborhoods, width: int, step: int) -> tuple[Heads, Activation]:
        mask = ops.draw_activation(False, self.attention_dropout if self.training else 0, hoods.targets)
        return Heads(self.heads, width, step, self.negative_slope, self.self_loops), mask


class GATv2Conv(GATConv):
    """GATv2 (Brody, Alon and Yahav, 2022). It is `GATConv` with scores whose order can depend on the target:

    score[u] = attention[0] . leaky_relu(x[u] @ weight + x[v] @ weight_self)
    """

    _has_own_weight = True

    def _projects_first(self, hoods: Neighborhoods) -> bool:
        return True

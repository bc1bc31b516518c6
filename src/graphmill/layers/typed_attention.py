"""Graph attention on a graph with node and edge types."""

from collections.abc import Mapping
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor, nn

from graphmill.kernels.cpu.activation import Activation
from graphmill.kernels.cpu.pooling.attention import Heads
from graphmill.kernels.cpu.pooling.entries import with_own_first
from graphmill.kernels.cpu.sparse import Csr
from graphmill.layers import common, ops, pooling
from graphmill.layers.attention_ops import attend
from graphmill.layers.typed import Input, Schema, TypedLayer, dense_input, glorot
from graphmill.sampling import Neighborhoods, Rows
from graphmill.sampling.neighborhoods import Hop
from graphmill.support.errors import InputError

_SLOPE = 0.2


class TypedGATConv(TypedLayer):
    """`GATConv` for each edge type. For a node v of type t, with own = x[v] @ weight_self[t] and h = x @ weight[r]:

        score[u] = leaky_relu(attention[r, 0] . h[u] + attention[r, 1] . own)
        out[v] = own + mean(sum(softmax(score)[u] * h[u] for v's neighbours u by r) for each r into t) + bias[t]

    The heads share `out_features`. With `v2`, `score[u] = attention[r, 0] . leaky_relu(h[u] + own)`.
    """

    def __init__(
        self,
        graph: Schema,
        in_features: int | Mapping[str, int],
        out_features: int,
        *,
        heads: int = 1,
        attention_dropout: float = 0.0,
        v2: bool = False,
        **options: Any,
    ) -> None:
        common.check_options(1, out_features, None, attention_dropout)
        if heads < 1 or out_features % heads:
            raise InputError(f"{heads} heads cannot share {out_features} features. Give a number that divides them.")
        super().__init__(graph, in_features, out_features, **options)
        self.heads, self.attention_dropout, self.v2, width = heads, attention_dropout, v2, out_features // heads
        self.weight = nn.ParameterList(glorot(self.in_features[s], out_features) for s, _ in self.edge_types.values())
        self.attention = nn.ParameterList(glorot((2 - v2) * heads, width).view(-1, heads, width) for _ in self.weight)

    def relation_weight(self, edge_type: str) -> Tensor:
        return cast(Tensor, self.weight[list(self.edge_types).index(edge_type)])

    def _for_type(
        self, hop: Hop, kind: str, into: list[Neighborhoods], x: Mapping[str, Tensor | Rows], inputs: dict[str, Input]
    ) -> Tensor:
        targets, at = hop.targets[kind], self.node_types.index(kind)
        z = own = self._project(x[kind], inputs[kind], self.weight_self[at], len(targets))
        # A mask for every edge type, sampled or not, so that ranks with different samples draw the same keys.
        dropout = self.attention_dropout if self.training else 0
        names = [name for name, (_, target) in self.edge_types.items() if target == kind]
        masks = {name: ops.draw_activation(False, dropout, targets) for name in names}
        for hoods in into:
            source = hoods.source_type
            messages = self._project(
                x[source], inputs[source], self.relation_weight(hoods.edge_type), len(hoods.sources)
            )
            z = z + self._attend(hoods, messages, own, masks[hoods.edge_type]) / len(names)
        activation = ops.draw_activation(self.activation == "relu", self.dropout if self.training else 0, targets)
        z = ops.activate(z, self.bias[at] if self.bias else None, Activation() if self.normalisers else activation)
        z = cast(Tensor, self.normalisers[at](z, activation)) if self.normalisers else z
        return z + pooling.first_rows(dense_input(x[kind], z), len(targets)) if self.residual else z

    def _attend(self, hoods: Neighborhoods, messages: Tensor, own: Tensor, mask: Activation) -> Tensor:
        """The kernel finds a target's own row among the messages, so those rows are put behind them."""
        matrix = with_own_first(Csr(hoods.offsets, hoods.positions), len(messages) + np.arange(len(own)))
        vectors = self.attention[list(self.edge_types).index(hoods.edge_type)]
        heads = Heads(self.heads, vectors.shape[2], vectors.shape[2], _SLOPE, attends_own=False)
        return attend(matrix, torch.cat([messages, own]), own if self.v2 else None, vectors, heads, mask)

    def _project(self, x: Tensor | Rows, inputs: Input, weight: Tensor, count: int) -> Tensor:
        """The first `count` input rows @ weight."""
        if isinstance(inputs, Csr):
            return ops.aggregate(common.leading_rows(inputs, count), weight)
        rows = inputs if isinstance(inputs, Tensor) else dense_input(x, weight)
        return ops.linear(pooling.first_rows(rows, count), [weight], narrow=self._is_narrow())

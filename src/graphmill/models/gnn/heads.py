"""From nodes' embeddings to what a task predicts. Each head's `outputs` are for a batch's examples."""

from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor, nn

from graphmill.kernels.cpu.activation import Activation
from graphmill.kernels.cpu.jit import Array
from graphmill.kernels.cpu.sparse import Csr
from graphmill.layers import ops
from graphmill.layers.common import Normaliser
from graphmill.sampling import Batch
from graphmill.sources.base import items_of
from graphmill.tasks.examples.edges import EDGES
from graphmill.tasks.links import LinkScores


def take_rows(x: Tensor, rows: Tensor | Array) -> Tensor:
    """x[rows], with a gradient whose sums do not depend on the number of threads."""
    if isinstance(rows, Tensor) and not rows.is_cpu:  # in a captured step
        return x.index_select(0, rows)
    return ops.aggregate(Csr(np.arange(len(rows) + 1), np.asarray(rows).astype(np.int32)), x)


class Dense(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(nn.init.xavier_uniform_(torch.empty(inputs, outputs)))
        self.bias = nn.Parameter(torch.zeros(outputs))

    def forward(self, x: Tensor, activation: Activation | None = None) -> Tensor:
        return ops.linear(x, [self.weight], self.bias, activation)


class NodeHead(nn.Module):
    """logits = dropout(relu(h)) @ weight + bias. Where h sums many layers, a `norm` stands for ReLU and dropout."""

    def __init__(self, width: int, outputs: int, dropout: float, norm: bool = False) -> None:
        super().__init__()
        self.out, self.dropout, self.norm = Dense(width, outputs), dropout, Normaliser("layer", width) if norm else None

    def forward(self, h: Tensor, nodes: Array) -> Tensor:
        if self.norm:
            return self.out.forward(self.norm(h, Activation()))
        mask = ops.draw_activation(True, self.dropout if self.training else 0, nodes)
        return self.out.forward(ops.activate(h, None, mask))

    def outputs(self, h: Mapping[str, Tensor], batch: Batch) -> Tensor:
        return self.forward(h[batch.node_type or next(iter(h))], batch.seeds.numpy().astype(np.int32))


class EdgeHead(nn.Module):
    """A hidden layer over [h[u] | h[v] | h[u] * h[v]] and the edge's own features."""

    def __init__(self, width: int, features: int, outputs: int, dropout: float, norm: bool = False) -> None:
        super().__init__()
        self.norm = Normaliser("layer", width) if norm else None
        self.ends, self.out, self.dropout = Dense(3 * width, width), Dense(width, outputs), dropout
        self.own = Dense(features, width) if features else None

    def forward(self, sources: Tensor, targets: Tensor, features: Tensor | None, edges: Array) -> Tensor:
        """`edges` are their numbers, which decide the dropout."""
        if self.norm:
            sources, targets = self.norm(sources, Activation()), self.norm(targets, Activation())
        hidden = self.ends(torch.cat([sources, targets, sources * targets], 1))
        mask = ops.draw_activation(True, self.dropout if self.training else 0, edges)
        return self.out.forward(ops.activate(hidden, None, mask, self.own(features) if self.own else None))

    def outputs(self, h: Mapping[str, Tensor], batch: Batch) -> Tensor:
        (rows, features), pairs = batch[EDGES], batch.pairs
        assert pairs is not None and pairs.source_rows is not None and pairs.target_rows is not None
        ends = take_rows(h[pairs.source_type], pairs.source_rows), take_rows(h[pairs.target_type], pairs.target_rows)
        edges = rows[items_of(batch)]
        own = None if features is None else torch.from_numpy(features[edges])
        return self.forward(*ends, own, edges.astype(np.int32))


class LinkHead(nn.Module):
    """logit(u, v) = query(h[u]) · h[v] + bias, so that one product scores the whole catalogue.

    The query is h[u] itself, unless the links have a direction between nodes of one type.
    """

    def __init__(self, width: int, directed: bool) -> None:
        super().__init__()
        self.bias = nn.Parameter(torch.zeros(1))
        self.turn = nn.Parameter(torch.eye(width)) if directed else None

    def forward(self, sources: Tensor) -> Tensor:
        return sources if self.turn is None else ops.linear(sources, [self.turn])

    def outputs(self, h: Mapping[str, Tensor], batch: Batch, others: Tensor | None = None) -> LinkScores:
        """`others` are the negatives' embeddings, where `h` has only some of them."""
        pairs = batch.pairs
        assert pairs is not None
        assert pairs.source_rows is not None and pairs.target_rows is not None and pairs.negative_rows is not None
        queries, targets = self.forward(take_rows(h[pairs.source_type], pairs.source_rows)), h[pairs.target_type]
        positive = (queries * take_rows(targets, pairs.target_rows)).sum(1)
        others = take_rows(targets, pairs.negative_rows.reshape(-1)) if others is None else others
        if pairs.times is None:  # The links share their negatives.
            return LinkScores(positive, ops.linear(queries, [others.T]), self.bias)
        own = others.view(*pairs.negative_rows.shape, others.shape[1])  # as they were at each link's time
        return LinkScores(positive, (queries[:, None] * own).sum(2), self.bias)

"""The network for whole graphs: residual graph layers, pooling, and a perceptron."""

from __future__ import annotations

from typing import Annotated, Any

import numpy as np
import torch
from msgspec import Meta, Struct
from torch import Tensor, nn

from graphmill.kernels.cpu.jit import Array
from graphmill.layers import ops
from graphmill.layers.global_pooling import mean_and_maximum
from graphmill.layers.stack import Stack, evaluating
from graphmill.models.gnn.heads import Dense
from graphmill.models.gnn.stacks import GAT, GCN, GIN, GATv2, GraphSAGE
from graphmill.models.graphs.encoder import Encoded
from graphmill.sampling.whole_graphs import GraphUnion, in_pieces
from graphmill.settings.gnn import MAX_HIDDEN, MAX_LAYERS

STACKS: dict[str, type[Stack]] = {"gin": GIN, "sage": GraphSAGE, "gcn": GCN, "gat": GAT, "gatv2": GATv2}
_PIECE_NODES = 1 << 13
_FIRST_GAIN = 0.2  # At 1, the layers' random outputs drown the nodes' own features.
_Positive = Annotated[int, Meta(ge=1)]


class NetworkSettings(Struct, kw_only=True):
    model: str = "gin"
    hidden: Annotated[int, Meta(ge=1, le=MAX_HIDDEN)] = 64
    layers: Annotated[int, Meta(ge=1, le=MAX_LAYERS)] = 3
    dropout: Annotated[float, Meta(ge=0, lt=1)] = 0.1
    lr: Annotated[float, Meta(gt=0, le=1e30)] = 0.005
    weight_decay: Annotated[float, Meta(ge=0, le=1e30)] = 0.0
    batch_size: _Positive = 32  # graphs
    epochs: _Positive = 50
    max_steps: _Positive | None = None
    patience: Annotated[int, Meta(ge=0)] = 0


class GraphNetwork(nn.Module):
    """With h = body(input(x)), a graph is relu(hidden([mean(h) | max(h) | sum(h) / usual_size | context]))."""

    usual_size: Tensor

    def __init__(
        self, settings: NetworkSettings, features: int, context: int, outputs: int, usual_size: float = 1.0
    ) -> None:
        super().__init__()
        width, self.dropout = settings.hidden, settings.dropout
        self.input, self.hidden, self.out = (
            Dense(features, width),
            Dense(3 * width + context, width),
            Dense(width, outputs),
        )
        options: dict[str, Any] = {"norm": "layer", "residual": True, "all_hidden": True}
        options |= {"aggregation": "sum"} if settings.model == "sage" else {}  # A mean cannot count.
        self.body = STACKS[settings.model](
            width, width, width, layers=settings.layers, dropout=settings.dropout, **options
        )
        for layer in self.body.graph_layers():
            layer.is_read_at_random = False  # A graph's rows lie together.
            nn.init.constant_(layer.get_parameter("normaliser.weight"), _FIRST_GAIN)
        self.register_buffer("usual_size", torch.tensor([usual_size]))

    def embed(self, batch: Encoded, share: slice = slice(None)) -> Tensor:
        """A `share` of the graphs gets the dropout that it has in the whole batch."""
        union, width = batch.union, len(self.out.weight)
        low, high, _ = share.indices(union.graphs)
        first, end = union.starts[[low, high]].tolist()
        if first < end:
            blocks = [union.block(nodes=(first, end))] * len(self.body.layers)
            h = self.body(blocks, self.input(torch.from_numpy(batch.x[first:end])))
            pooled = mean_and_maximum(h, union.starts[low : high + 1] - first)
        else:
            pooled = torch.zeros(high - low, 2 * width)
        shares = torch.from_numpy(self.shares(union)[share, None])
        rows = torch.cat([pooled, pooled[:, :width] * shares, torch.from_numpy(batch.context[share])], 1)
        mask = ops.draw_activation(True, self.dropout if self.training else 0, np.arange(low, high))
        return self.hidden.forward(rows, mask)

    def shares(self, union: GraphUnion) -> Array:
        return np.asarray(union.sizes / self.usual_size.numpy(), np.float32)

    def forward(self, batch: Encoded, share: slice = slice(None)) -> Tensor:
        return self.out.forward(self.embed(batch, share))

    def infer(self, graphs: Encoded, embeddings: bool = False) -> Array:
        """Logits or embeddings, in evaluation mode."""
        out = np.empty((graphs.union.graphs, self.out.weight.shape[0 if embeddings else 1]), np.float32)
        with evaluating(self):
            for some in in_pieces(np.arange(len(out)), graphs.union.sizes, _PIECE_NODES) if len(out) else ():
                out[some] = (self.embed if embeddings else self)(graphs.take(some)).numpy()
        return out

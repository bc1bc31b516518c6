"""The built-in models: stacks of the public layers."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import pairwise
from typing import cast

import torch
from torch import Tensor, nn

from graphmill.gnn.layers import GCNConv, GraphLayer, SAGEConv
from graphmill.gnn.scaling import Scaler, Scaling
from graphmill.kernels.cpu.sparse import Csr
from graphmill.sampling import Block, Rows
from graphmill.sampling.rows import PlacedRows
from graphmill.support.errors import InputError


class Stack(nn.Module):
    """Graph layers one after another, with ReLU and dropout between them. The output is logits."""

    layer_type: type[GraphLayer]

    def __init__(
        self,
        in_features: int,
        hidden: int,
        out_features: int,
        *,
        layers: int = 3,
        dropout: float = 0.5,
        input_dropout: float = 0.0,
        scaling: Scaling = "none",
    ) -> None:
        super().__init__()
        if layers < 1:
            raise InputError(f"a model of {layers} layers cannot be made. Give at least 1.")
        self.scaler = Scaler(in_features, scaling)
        widths = [in_features, *[hidden] * (layers - 1), out_features]
        self.layers = nn.ModuleList(self._make_layers(widths, dropout, input_dropout))

    def _make_layers(self, widths: Sequence[int], dropout: float, input_dropout: float) -> Iterator[GraphLayer]:
        for at, (inputs, outputs) in enumerate(pairwise(widths)):
            is_hidden = at < len(widths) - 2
            yield self.layer_type(
                inputs,
                outputs,
                activation="relu" if is_hidden else None,
                dropout=dropout if is_hidden else 0.0,
                input_dropout=0.0 if at else input_dropout,
            )

    def graph_layers(self) -> Iterator[GraphLayer]:
        return cast(Iterator[GraphLayer], iter(self.layers))

    def forward(self, blocks: Sequence[Block], x: Tensor | Rows) -> Tensor:
        if len(blocks) != len(self.layers):
            raise InputError(f"{len(self.layers)} layers got {len(blocks)} blocks. Give a fanout for each layer.")
        return self.through_layers(blocks, self.scaler(x))

    def through_layers(self, blocks: Sequence[Block], scaled: Tensor | Rows | PlacedRows | Csr) -> Tensor:
        h = scaled
        for layer, block in zip(self.layers, blocks, strict=True):
            h = layer(block, h)
        return cast(Tensor, h)


class GraphSAGE(Stack):
    """A stack of `SAGEConv`."""

    layer_type = SAGEConv


class GCN(Stack):
    """A stack of `GCNConv`."""

    layer_type = GCNConv


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    modes = [(module, module.training) for module in model.modules()]
    try:
        with torch.no_grad():
            model.eval()
            yield
    finally:
        for module, training in modes:
            module.training = training

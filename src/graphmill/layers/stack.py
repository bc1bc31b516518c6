"""Graph layers one after another. The built-in models are such stacks, and layer-wise inference takes any."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import pairwise
from typing import Any, cast

import torch
from torch import Tensor, nn

from graphmill.kernels.cpu.sparse import Csr
from graphmill.layers.common import Norm
from graphmill.layers.compiling import as_operator
from graphmill.layers.graph_layer import GraphLayer
from graphmill.layers.scaling import Scaler, Scaling
from graphmill.layers.typed import Schema, TypedLayer
from graphmill.sampling import Block, Rows
from graphmill.sampling.rows import Placed
from graphmill.sampling.tracing import HasHandle
from graphmill.support.errors import InputError

_WIDE = 128  # Below this many floats, a random read of a row costs little more than its first cache line.


class Stack(HasHandle, nn.Module):
    """Graph layers one after another, with ReLU and dropout between them. The output is logits.

    Args:
        layers: Their number, which is that of the blocks and of the fanout's entries.
        scaling: With "standard", call `model.scaler.fit(features, rows)` before training.
        norm: "batch" or "layer", on the hidden layers.
        residual: Add its input to each layer between two hidden widths.
        all_hidden: For a stack between an encoder and a head: the last layer is a hidden one too.
        **options: They go to each layer.
    """

    layer_type: type[GraphLayer]
    keeps_narrow_rows = True  # See `GraphLayer.rounds_output`.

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
        norm: Norm | None = None,
        residual: bool = False,
        all_hidden: bool = False,
        **options: Any,
    ) -> None:
        super().__init__()
        self.scaler, self._options, self.out_features = Scaler(in_features, scaling), options, out_features
        self._by_layer = _options_by_layer(layers, dropout, input_dropout, norm, residual, all_hidden)
        widths = [in_features, *[hidden] * (layers - 1), out_features]
        self.layers = nn.ModuleList(self._make_layers(widths, dropout, input_dropout))
        for layer, following in pairwise(self.graph_layers() if self.keeps_narrow_rows else ()):
            as_they_are = following.pools_by_column and not following.takes_largest
            layer.is_read_at_random = as_they_are and _WIDE <= following.in_features <= following.projected_features

    def _make_layers(self, widths: Sequence[int], dropout: float, input_dropout: float) -> Iterator[GraphLayer]:
        for (inputs, outputs), own in zip(pairwise(widths), self._by_layer, strict=True):
            yield self.layer_type(inputs, outputs, **own, **self._layer_options("activation" in own, widths[1]))

    def _layer_options(self, is_hidden: bool, hidden: int) -> dict[str, Any]:
        return self._options

    def graph_layers(self) -> Iterator[GraphLayer]:
        return cast(Iterator[GraphLayer], iter(self.layers))

    @as_operator
    def forward(self, blocks: Sequence[Block], x: Tensor | Rows) -> Tensor:
        """From the rows of `blocks[0]`'s input nodes to those of `blocks[-1]`'s output nodes, which are the seeds."""
        if len(blocks) != len(self.layers):
            raise InputError(f"{len(self.layers)} layers got {len(blocks)} blocks. Give a fanout for each layer.")
        return self.through_layers(blocks, self.scaler(x))

    def through_layers(self, blocks: Sequence[Block], scaled: Tensor | Rows | Placed | Csr) -> Tensor:
        h = scaled
        for layer, block in zip(self.layers, blocks, strict=True):
            h = layer(block, h)
        return cast(Tensor, h)


class TypedStack(HasHandle, nn.Module):
    """As `Stack`, with a width of input for each node type. Further options go to each layer."""

    layer_type: type[TypedLayer]

    def __init__(
        self,
        graph: Schema,
        in_features: int | Mapping[str, int],
        hidden: int,
        out_features: int,
        *,
        layers: int = 2,
        dropout: float = 0.5,
        input_dropout: float = 0.0,
        norm: Norm | None = None,
        residual: bool = False,
        all_hidden: bool = False,
        **options: Any,
    ) -> None:
        super().__init__()
        self.layers, self.out_features = nn.ModuleList(), out_features
        for at, own in enumerate(_options_by_layer(layers, dropout, input_dropout, norm, residual, all_hidden)):
            layer = self.layer_type(graph, in_features, hidden if at < layers - 1 else out_features, **own, **options)
            self.layers.append(layer)
            in_features = dict.fromkeys(layer.node_types, hidden)

    @as_operator
    def forward(self, blocks: Sequence[Block], x: Mapping[str, Tensor | Rows]) -> dict[str, Tensor]:
        """By node type, from the rows of `blocks[0]`'s input nodes to those of `blocks[-1]`'s output nodes."""
        if len(blocks) != len(self.layers):
            raise InputError(f"{len(self.layers)} layers got {len(blocks)} blocks. Give a fanout for each layer.")
        h: Any = x
        for layer, block in zip(self.layers, blocks, strict=True):
            h = layer(block, h)
        return dict(h)


def _options_by_layer(
    layers: int, dropout: float, input_dropout: float, norm: Norm | None, residual: bool, all_hidden: bool
) -> list[dict[str, Any]]:
    if layers < 1:
        raise InputError(f"a model of {layers} layers cannot be made. Give at least 1.")
    hidden = {"activation": "relu", "dropout": dropout, "norm": norm}
    options: list[dict[str, Any]] = [*({**hidden, "residual": residual and at > 0} for at in range(layers - 1)), {}]
    if all_hidden:
        options = [{**hidden, "residual": residual} for _ in options]
    options[0]["input_dropout"] = input_dropout
    return options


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

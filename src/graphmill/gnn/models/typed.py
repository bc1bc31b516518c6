"""The built-in typed models: stacks of the typed layers."""

from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor, nn

from graphmill.gnn.layers.common import Norm
from graphmill.gnn.layers.typed import RGCNConv, Schema, TypedLayer, TypedSAGEConv
from graphmill.gnn.layers.typed_attention import TypedGATConv
from graphmill.sampling import Block, Rows
from graphmill.support.errors import InputError


class TypedStack(nn.Module):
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
        **options: Any,
    ) -> None:
        super().__init__()
        if layers < 1:
            raise InputError(f"a model of {layers} layers cannot be made. Give at least 1.")
        self.layers = nn.ModuleList()
        for at in range(layers):
            is_hidden = at < layers - 1
            layer = self.layer_type(
                graph,
                in_features,
                hidden if is_hidden else out_features,
                activation="relu" if is_hidden else None,
                dropout=dropout if is_hidden else 0.0,
                input_dropout=0.0 if at else input_dropout,
                norm=norm if is_hidden else None,
                residual=residual and is_hidden and at > 0,
                **options,
            )
            self.layers.append(layer)
            in_features = dict.fromkeys(layer.node_types, hidden)

    def forward(self, blocks: Sequence[Block], x: Mapping[str, Tensor | Rows]) -> dict[str, Tensor]:
        if len(blocks) != len(self.layers):
            raise InputError(f"{len(self.layers)} layers got {len(blocks)} blocks. Give a fanout for each layer.")
        h: Any = x
        for layer, block in zip(self.layers, blocks, strict=True):
            h = layer(block, h)
        return dict(h)


class RGCN(TypedStack):
    """A stack of `RGCNConv`."""

    layer_type = RGCNConv


class TypedGraphSAGE(TypedStack):
    """A stack of `TypedSAGEConv`."""

    layer_type = TypedSAGEConv


class TypedGAT(TypedStack):
    """A stack of `TypedGATConv`. The heads share the output, too."""

    layer_type = TypedGATConv

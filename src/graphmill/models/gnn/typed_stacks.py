"""The built-in typed models: stacks of the typed layers."""

from graphmill.layers.stack import TypedStack
from graphmill.layers.typed import RGCNConv, TypedSAGEConv
from graphmill.layers.typed_attention import TypedGATConv


class RGCN(TypedStack):
    """A stack of `RGCNConv`."""

    layer_type = RGCNConv


class TypedGraphSAGE(TypedStack):
    """A stack of `TypedSAGEConv`."""

    layer_type = TypedSAGEConv


class TypedGAT(TypedStack):
    """A stack of `TypedGATConv`. The heads share the output, too."""

    layer_type = TypedGATConv

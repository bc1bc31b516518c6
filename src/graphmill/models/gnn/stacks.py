"""The built-in models: stacks of the public layers."""

from typing import Any

from graphmill.layers.gat import GATConv, GATv2Conv
from graphmill.layers.gcn import GCNConv
from graphmill.layers.gin import GINConv
from graphmill.layers.sage import SAGEConv
from graphmill.layers.stack import Stack


class GraphSAGE(Stack):
    """A stack of `SAGEConv`."""

    layer_type = SAGEConv


class GCN(Stack):
    """A stack of `GCNConv`."""

    layer_type = GCNConv


class GIN(Stack):
    """A stack of `GINConv`."""

    layer_type = GINConv

    def _layer_options(self, is_hidden: bool, hidden: int) -> dict[str, Any]:
        """The last perceptron is as wide as the others: a ReLU over a few logits could lose a class."""
        return self._options if is_hidden else {"hidden": hidden} | self._options


class GAT(Stack):
    """A stack of `GATConv`. `heads`, by default 4, share each hidden layer's width; the last layer has one."""

    layer_type = GATConv

    def _layer_options(self, is_hidden: bool, hidden: int) -> dict[str, Any]:
        return self._options | {"heads": self._options.get("heads", 4) if is_hidden else 1}


class GATv2(GAT):
    """A stack of `GATv2Conv`."""

    layer_type = GATv2Conv

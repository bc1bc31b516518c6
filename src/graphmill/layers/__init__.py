"""The graph layers, one or two to a module, over the differentiable kernels of `ops`, `row_ops` and `pooling`."""

from graphmill.layers.base import GraphLayer
from graphmill.layers.gcn import GCNConv
from graphmill.layers.sage import SAGEConv

__all__ = ["GCNConv", "GraphLayer", "SAGEConv"]

"""The graph layers, one or two to a module, over the differentiable kernels of `ops`, `row_ops` and `pooling`."""

from graphmill.gnn.layers.base import GraphLayer
from graphmill.gnn.layers.gcn import GCNConv
from graphmill.gnn.layers.sage import SAGEConv

__all__ = ["GCNConv", "GraphLayer", "SAGEConv"]

"""Layers and models, for use in any `torch.nn.Module`."""

from graphmill.gnn.layers import GCNConv, SAGEConv
from graphmill.gnn.mean_models import ControlVariateGCN, ControlVariateSAGE, SampledGCN
from graphmill.gnn.models import GCN, GraphSAGE

__all__ = ["GCN", "ControlVariateGCN", "ControlVariateSAGE", "GCNConv", "GraphSAGE", "SAGEConv", "SampledGCN"]

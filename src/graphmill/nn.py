"""Layers and models, for use in any `torch.nn.Module`."""

from graphmill.gnn.layers import GCNConv, SAGEConv
from graphmill.gnn.layers.gat import GATConv, GATv2Conv
from graphmill.gnn.layers.gin import GINConv
from graphmill.gnn.layers.typed import RGCNConv, TypedSAGEConv
from graphmill.gnn.layers.typed_attention import TypedGATConv
from graphmill.gnn.models import GAT, GCN, GIN, GATv2, GraphSAGE
from graphmill.gnn.models.means import ControlVariateGCN, ControlVariateSAGE, SampledGCN
from graphmill.gnn.models.node2vec import Node2Vec
from graphmill.gnn.models.typed import RGCN, TypedGraphSAGE

__all__ = [
    "GAT",
    "GCN",
    "GIN",
    "RGCN",
    "ControlVariateGCN",
    "ControlVariateSAGE",
    "GATConv",
    "GATv2",
    "GATv2Conv",
    "GCNConv",
    "GINConv",
    "GraphSAGE",
    "Node2Vec",
    "RGCNConv",
    "SAGEConv",
    "SampledGCN",
    "TypedGATConv",
    "TypedGraphSAGE",
    "TypedSAGEConv",
]

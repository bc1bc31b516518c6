"""Layers and models, for use in any `torch.nn.Module`."""

from graphmill.layers.common import set_precision
from graphmill.layers.gat import GATConv, GATv2Conv
from graphmill.layers.gcn import GCNConv
from graphmill.layers.gin import GINConv
from graphmill.layers.global_pooling import global_add_pool, global_max_pool, global_mean_pool
from graphmill.layers.sage import SAGEConv
from graphmill.layers.typed import RGCNConv, TypedSAGEConv
from graphmill.layers.typed_attention import TypedGATConv
from graphmill.models.gnn.control_variates import ControlVariateGCN, ControlVariateSAGE, SampledGCN
from graphmill.models.gnn.node2vec import Node2Vec
from graphmill.models.gnn.stacks import GAT, GCN, GIN, GATv2, GraphSAGE
from graphmill.models.gnn.typed_stacks import RGCN, TypedGraphSAGE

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
    "global_add_pool",
    "global_max_pool",
    "global_mean_pool",
    "set_precision",
]

"""The built-in models, which are stacks of the public layers. `building` makes one from a run's settings."""

from graphmill.gnn.models.stacks import GAT, GCN, GIN, GATv2, GraphSAGE, Stack, evaluating

__all__ = ["GAT", "GCN", "GIN", "GATv2", "GraphSAGE", "Stack", "evaluating"]

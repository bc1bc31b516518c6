"""A NetworkX graph goes to PyG, whose own model trains on graphmill's loader. It needs networkx and torch_geometric.

python examples/with_pyg.py
"""

import networkx as nx
import numpy as np
import torch
import torch.nn.functional as F
from torch_geometric.nn import GraphSAGE, SAGEConv

import graphmill as gm
from graphmill.pyg import NeighborLoader  # was: from torch_geometric.loader import NeighborLoader

network, random = nx.planted_partition_graph(3, 200, 0.05, 0.005, seed=0), np.random.default_rng(0)
for attributes in network.nodes.values():
    attributes["feat"] = np.eye(3)[attributes["block"]] + random.normal(0, 0.8, 3)
graph = gm.from_networkx(network, label="block")
data = gm.to_pyg(graph)
print(data, gm.to_scipy(graph).shape, gm.to_arrow(graph)[1].column_names)

# One of PyG's layers on a block of graphmill's own pipeline.
(batch,) = gm.batches([0, 1], 2).sample_neighbors(graph, [5]).fetch("feat")
print(SAGEConv(3, 8)(*batch.blocks[0].to_pyg(batch["feat"])).shape)

# From here on it is a PyG script.
torch.manual_seed(0)
model = GraphSAGE(3, 32, num_layers=2, out_channels=3)
optimizer = torch.optim.Adam(model.parameters(), lr=0.02)
loader = NeighborLoader(data, num_neighbors=[10, 5], input_nodes=data.train_mask, batch_size=128, shuffle=True)
for _ in range(10):
    for batch in loader:
        loss = F.cross_entropy(model(batch.x, batch.edge_index)[: batch.batch_size], batch.y[: batch.batch_size])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
right = model(data.x, data.edge_index).argmax(1) == data.y
print(f"test accuracy {right[data.test_mask].float().mean():.3f}")

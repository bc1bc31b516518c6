"""A module and a loop of your own, on graphmill's layers and batches.

python examples/own_model.py STORE
"""

import sys

import torch
import torch.nn.functional as F

import graphmill as gm
from graphmill.nn import SAGEConv


class Residual(torch.nn.Module):
    def __init__(self, features, hidden, classes):
        super().__init__()
        self.first = SAGEConv(features, hidden, activation="relu", dropout=0.2)
        self.second = SAGEConv(hidden, hidden, activation="relu", dropout=0.2)
        self.head = torch.nn.Sequential(torch.nn.LayerNorm(hidden), torch.nn.Linear(hidden, classes))

    def forward(self, blocks, x):
        h = self.first(blocks[0], x)
        # A block's first input rows are its output nodes.
        return self.head(h[: blocks[1].num_dst] + self.second(blocks[1], h))


graph = gm.open(sys.argv[1])
labels = graph.columns["label"]
torch.manual_seed(0)
model = Residual(graph.columns["feat"].shape[1], 64, len(labels.names))
optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
batches = (
    gm.batches(graph.splits["train"], size=256, shuffle=True, seed=0)
    .sample_neighbors(graph, fanout=[10, 10])
    .fetch("feat", "label")
    .prefetch(workers=1)
)
for epoch in range(10):
    for batch in batches:
        loss = F.cross_entropy(model(batch.blocks, batch["feat"]), batch["label"])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    print(f"epoch {epoch + 1}: loss {loss.item():.3f}")

right = gm.infer(model, graph).argmax(1).numpy() == labels.codes
print(f"test accuracy {right[graph.splits['test']].mean():.3f}")

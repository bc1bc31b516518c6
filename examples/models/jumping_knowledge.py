"""A network of your own for `gnn train`: jumping knowledge (Xu and others, 2018), which reads every layer's output.

export GRAPHMILL_MODELS=examples/models/jumping_knowledge.py
graphmill gnn train STORE --out run --model jknet
"""

import torch

import graphmill as gm
from graphmill.nn import SAGEConv


@gm.register_model("jknet")
class JumpingKnowledge(torch.nn.Module):
    def __init__(self, in_features, hidden, out_features, *, layers, dropout):
        super().__init__()
        self.layers = torch.nn.ModuleList(
            SAGEConv(hidden if at else in_features, hidden, activation="relu", dropout=dropout) for at in range(layers)
        )
        self.mix = torch.nn.Linear(layers * hidden, out_features)

    def forward(self, blocks, x):
        outputs = []
        for layer, block in zip(self.layers, blocks, strict=True):
            x = layer(block, x)
            outputs.append(x[: blocks[-1].num_dst])  # A block's first rows are the seeds.
        return self.mix(torch.cat(outputs, 1))

"""A model without gradients for `gnn train`: ridge regression on a node's features and its neighbours' mean.

export GRAPHMILL_MODELS=examples/models/neighbor_ridge.py
graphmill gnn train STORE --out run --model ridge
"""

import numpy as np
import torch

import graphmill as gm


def own_and_mean(blocks, x):
    if x is None or isinstance(x, dict):
        raise gm.InputError("--model ridge needs one type of node, with features.")
    block = blocks[-1]
    sources, targets = block.edge_index
    sums = torch.zeros(block.num_dst, x.shape[1]).index_add(0, targets, x[sources])
    counts = torch.bincount(targets, minlength=block.num_dst).clamp(min=1)
    return torch.cat([x[: block.num_dst], sums / counts[:, None], torch.ones(block.num_dst, 1)], 1)


@gm.register_model("ridge")
class NeighborRidge(gm.Estimator):
    def fit(self, source, nodes, labels):
        x = source.map_nodes(own_and_mean, nodes).astype(np.float64)
        wanted = np.eye(self.outputs)[labels] if labels.dtype.kind == "i" else labels.reshape(len(x), -1)
        self.state["weight"] = np.linalg.solve(x.T @ x + np.eye(x.shape[1]), x.T @ wanted)

    def logits(self, source, nodes):
        return source.map_nodes(own_and_mean, nodes) @ self.state["weight"]

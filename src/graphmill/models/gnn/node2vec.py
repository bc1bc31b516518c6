"""Embeddings from random walks."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from graphmill.support.errors import InputError


class Node2Vec(nn.Module):
    """The skip-gram model of node2vec (Grover and Leskovec, 2016) and DeepWalk. Called on walks, it gives the loss:

        mean(-log sigmoid(e[u] . c[v]) - negatives * mean(log sigmoid(-e[u] . c[n]) for n drawn uniformly))

    over the u and v that stand within `window` steps on a walk. e is `embedding.weight`, the result, and c is
    `context.weight`. A walk's nodes share their draws. Gradients are sparse: train with `torch.optim.SparseAdam`.
    """

    def __init__(self, num_nodes: int, width: int, *, window: int = 5, negatives: int = 5) -> None:
        super().__init__()
        if min(num_nodes, width, window, negatives) < 1:
            raise InputError("Node2Vec needs at least 1 node, 1 feature, a window of 1 and 1 negative.")
        self.window, self.negatives = window, negatives
        self.embedding = nn.Embedding(num_nodes, width, sparse=True)
        self.context = nn.Embedding(num_nodes, width, sparse=True)
        nn.init.uniform_(self.embedding.weight, -0.5 / width, 0.5 / width)
        nn.init.zeros_(self.context.weight)

    def forward(self, walks: Tensor) -> Tensor:
        """`walks` is [walks, length + 1]. A node is not its own context, so a walk that is stuck teaches nothing."""
        steps, own = torch.arange(walks.shape[1], device=walks.device), self.embedding(walks)
        near = ((steps[:, None] - steps).abs() <= self.window) & (walks[:, :, None] != walks[:, None])
        drawn = torch.randint_like(walks, self.context.num_embeddings)
        pulled = F.logsigmoid(own @ self.context(walks).transpose(1, 2)) * near
        pushed = F.logsigmoid(-own @ self.context(drawn).transpose(1, 2)).mean(2) * near.sum(2)
        return -(pulled.sum() + self.negatives * pushed.sum()) / near.sum().clamp(min=1)

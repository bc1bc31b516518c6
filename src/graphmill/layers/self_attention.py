"""Transformer blocks over sequences that lie end to end."""

import torch
from torch import Tensor, nn

from graphmill.kernels.cpu.activation import Activation
from graphmill.kernels.cpu.jit import Array
from graphmill.layers import ops, row_ops
from graphmill.layers.recommender_ops import causal_attention


class SelfAttentionBlock(nn.Module):
    """x += attention(norm(x)), then x += mlp(norm(x)). Each position attends to those up to itself.

    With one head, the keys' and the values' matrices fold into the queries' and the output's. Positions are
    relative: a learned term for each distance, which starts by favouring the latest.
    """

    def __init__(self, width: int, longest: int, dropout: float) -> None:
        super().__init__()
        self.dropout, self.gains = dropout, nn.Parameter(torch.ones(2, width))
        self.by_distance = nn.Parameter(-torch.arange(1.0, longest + 1).log())
        self.query, self.output = nn.Parameter(torch.zeros(width, width)), nn.Parameter(torch.eye(width))
        self.hidden = nn.Parameter(nn.init.xavier_uniform_(torch.empty(width, width)))
        self.back, self.biases = nn.Parameter(torch.zeros(width, width)), nn.Parameter(torch.zeros(2, width))

    def forward(self, x: Tensor, offsets: Array, keys: Array) -> Tensor:
        """Sequence s has the rows `offsets[s]:offsets[s + 1]`. A row's dropout goes by its key."""
        dropout, plain = self.dropout if self.training else 0, Activation()
        z = row_ops.layer_norm(x, self.gains[0])
        heard = causal_attention(offsets, ops.linear(z, [self.query / len(self.query)]), z, self.by_distance)
        x = ops.activate(
            x, None, plain, ops.linear(heard, [self.output], None, ops.draw_activation(False, dropout, keys))
        )
        z = row_ops.layer_norm(x, self.gains[1])
        z = ops.linear(z, [self.hidden], self.biases[0], ops.draw_activation(True, dropout, keys))
        return ops.activate(x, self.biases[1], plain, ops.linear(z, [self.back]))


class SequenceEncoder(nn.Module):
    def __init__(self, width: int, blocks: int, longest: int, dropout: float) -> None:
        super().__init__()
        self.dropout, self.start = dropout, nn.Parameter(torch.randn(1, width) / 10)  # It stands before a first link.
        self.blocks = nn.ModuleList(SelfAttentionBlock(width, longest, dropout) for _ in range(blocks))

    def forward(self, x: Tensor, offsets: Array, keys: Array) -> Tensor:
        x = ops.activate(x, None, ops.draw_activation(False, self.dropout if self.training else 0, keys))
        for block in self.blocks:
            x = block(x, offsets, keys)
        return x

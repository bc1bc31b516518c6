"""A step of the GIN for whole graphs without autograd."""

from collections.abc import Iterator

import numpy as np
import torch
from torch import nn

from graphmill.kernels import buffers
from graphmill.kernels.cpu.dense import total_of_groups
from graphmill.kernels.cpu.graphs import gin
from graphmill.kernels.cpu.jit import Array
from graphmill.layers import ops
from graphmill.layers.gin import GINConv
from graphmill.models.graphs.encoder import Encoded
from graphmill.models.graphs.network import GraphNetwork
from graphmill.runtime.modes import NARROW
from graphmill.runtime.ranks import Ranks
from graphmill.sources.sharding import ALONE, gathered
from graphmill.tasks.targets import MultiLabel, Regression, Target


def can_fuse(network: GraphNetwork) -> bool:
    return isinstance(network.body.layers[0], GINConv) and gin.suits(len(network.out.weight))


class FusedGin(nn.Module):
    """Its one parameter holds all of the network's, which become views of it."""

    def __init__(self, network: GraphNetwork, target: Target) -> None:
        super().__init__()
        self._networks = [network]  # In a list, so that it is no part of this module.
        width, layers = len(network.out.weight), len(network.body.layers)
        heads = [(len(one.weight) + 1, len(one.bias)) for one in (network.input, network.hidden, network.out)]
        like = gin.Weights(*map(np.empty, [heads[0], (layers, 2, width + 1, width), (layers, 2, width), *heads[1:]]))
        self.flat = nn.Parameter(torch.from_numpy(buffers.fresh((sum(one.size for one in like),))))
        self._weights = gin.split(self.flat.detach().numpy(), like)
        self._loss = (
            gin.SQUARES
            if isinstance(target, Regression)
            else gin.SIGMOIDS
            if isinstance(target, MultiLabel)
            else gin.SOFTMAX
        )
        for parameter, place in self.places(self.flat.detach().numpy()):
            place[:] = parameter.detach().numpy()
            parameter.data = torch.from_numpy(place)

    def places(self, flat: Array) -> Iterator[tuple[torch.Tensor, Array]]:
        """Each parameter of the network, with its part of the flat weights or gradient."""
        (network,), weights = self._networks, gin.split(flat, self._weights)
        for dense, place in (
            (network.input, weights.input),
            (network.hidden, weights.hidden),
            (network.out, weights.out),
        ):
            yield from ((dense.weight, place[:-1]), (dense.bias, place[-1]))
        for layer, (first, second), (gain, bias) in zip(
            network.body.layers, weights.layers, weights.norms, strict=True
        ):
            own = dict(layer.named_parameters())
            yield from ((own["weight"], first[:-1]), (own["bias"], first[-1]), (own["second_weight"], second[:-1]))
            yield from (
                (own["second_bias"], second[-1]),
                (own["normaliser.weight"], gain),
                (own["normaliser.bias"], bias),
            )

    def backward(self, batch: Encoded, labels: torch.Tensor, ranks: Ranks = ALONE) -> float:
        """Returns this rank's part of the sum of the losses, and leaves the gradient of their mean, which is that of
        one process bit for bit. It draws the network's own masks."""
        (network,), union = self._networks, batch.union
        layers = list(network.body.graph_layers())
        masks = [ops.draw_activation(True, network.dropout, union.starts[:0]) for _ in range(len(layers) + 1)]
        wanted = labels.numpy().astype(np.float32).reshape(union.graphs, -1)
        graphs = gin.Graphs(*union, batch.x, batch.context, network.shares(union), wanted)
        keys, narrow = np.array([mask.key for mask in masks]), layers[0].precision == NARROW
        how = self._loss, network.dropout, keys, narrow, ranks.local_slice
        loss, terms = gin.loss_and_gradients(self._weights, graphs, *how)
        self.flat.grad = torch.from_numpy(total_of_groups(gathered(ranks, terms)))
        return loss

"""An encoder on several ranks, which divide the negatives that a batch's links share, as they do the links."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from graphmill.kernels.cpu.jit import Array
from graphmill.models.gnn.encoder_model import EncoderModel
from graphmill.models.gnn.heads import LinkHead, take_rows
from graphmill.runtime.ranks import Ranks
from graphmill.sampling import Batch, Batches
from graphmill.settings.gnn import RECOMMENDERS
from graphmill.sources.base import GraphSource
from graphmill.strategies.gnn.base import Resources
from graphmill.strategies.gnn.data_parallel import DataParallel

_ALL_NEGATIVES = "all negatives"  # in a batch, rank by rank


def divides_negatives(model: EncoderModel, ranks: Ranks) -> bool:
    """Links that are sampled as of their times each have negatives of their own."""
    settings = model.settings
    of_pairs = model.spec.head == "link" and settings.model not in (*RECOMMENDERS, "node2vec")
    return of_pairs and not settings.temporal and 1 < ranks.size <= settings.negatives


class SharedNegatives(DataParallel):
    """Each rank embeds some of the negatives, and all score their links against all of them. Otherwise every rank would
    embed every negative, and with many ranks do little else."""

    model: EncoderModel
    looks_ahead = True

    def __init__(self, model: EncoderModel, source: GraphSource, resources: Resources) -> None:
        super().__init__(model, source, resources)
        self._divides = divides_negatives(model, self.ranks)
        self.needs_every_rank = self._divides or model.exchanges_in_layers
        self._negatives_channel = self.ranks.channel() if self._divides else Ranks()  # Gradients travel meanwhile.

    def shared(self, seeds: Batches) -> Batches:
        return super().shared(seeds).map(self._take_negatives) if self._divides else super().shared(seeds)

    def outputs(self, batch: Batch) -> Any:
        if not self._divides:
            return super().outputs(batch)
        h, pairs, head = self.model.embed(batch), batch.pairs, self.model.module.head
        assert pairs is not None and pairs.negative_rows is not None and isinstance(head, LinkHead)
        pairs.negatives = batch[_ALL_NEGATIVES]
        own = take_rows(h[pairs.target_type], pairs.negative_rows.reshape(-1))
        every = _AllGather.apply(own, self._negatives_channel, self.model.settings.negatives)
        return head.outputs(h, batch, every)

    def _take_negatives(self, batch: Batch) -> None:
        pairs = batch.pairs
        assert pairs is not None and pairs.negatives is not None
        ordered = batch[_ALL_NEGATIVES] = pairs.negatives[
            :, self._by_rank(pairs.target_type, pairs.negatives[0].numpy())
        ]
        pairs.negatives = ordered[:, self.ranks.local_slice(ordered.shape[1])]

    def _by_rank(self, kind: str, nodes: Array) -> Array:
        """An order of the nodes in which each rank had best take its slice."""
        return np.arange(len(nodes))


class _AllGather(torch.autograd.Function):
    """From each rank's slice of `count` rows to all of them."""

    @staticmethod
    def forward(context: Any, own: Tensor, ranks: Ranks, count: int) -> Tensor:
        context.ranks, rows = ranks, np.zeros((count, own.shape[1]), np.float32)
        rows[ranks.local_slice(count)] = own.numpy()
        ranks.all_reduce(rows)
        return torch.from_numpy(rows)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        context.ranks.all_reduce(sums := np.array(gradient.numpy(), order="C"))
        return torch.from_numpy(sums[context.ranks.local_slice(len(sums))]), None, None

"""The loss of a chunk."""

from __future__ import annotations

from typing import NamedTuple

from graphmill.kernels.cpu.embedding.losses import margin_loss, mask_positives, softmax_loss
from graphmill.kernels.cpu.jit import Array
from graphmill.models.kge.chunks import Chunk
from graphmill.settings.kge import KgeSettings


class Loss(NamedTuple):
    settings: KgeSettings
    gamma: float
    chunk: Chunk

    def __call__(
        self,
        positives: Array,
        negatives: Array,
        d_positives: Array,
        d_negatives: Array,
        queries: Array | slice = slice(None),
    ) -> float:
        """The sum over `queries`, whose scores these are. It writes their gradients."""
        settings, chunk, count = self.settings, self.chunk, len(self.chunk.slots)
        # A distance's gradient needs the scores without their bonuses. Only softmax has any, and it works in place.
        shown = d_negatives if settings.loss == "softmax" else negatives
        mask_positives(
            negatives, chunk.places[2 * count :], chunk.bonuses, chunk.places[count : 2 * count][queries], shown
        )
        scores = positives, shown, chunk.weights[queries], len(chunk.bonuses)
        if settings.loss == "softmax":
            return softmax_loss(*scores, settings.margin, d_positives, d_negatives)
        form = settings.loss in ("margin", "hinge"), settings.loss in ("margin", "pairwise_logistic")
        return margin_loss(*scores, *form, settings.margin, self.gamma, settings.temperature, d_positives, d_negatives)

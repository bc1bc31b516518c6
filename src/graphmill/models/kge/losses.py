"""The loss of a chunk."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from graphmill.kernels.cpu.embedding.losses import LossForm, margin_loss, softmax_loss
from graphmill.kernels.cpu.jit import Array
from graphmill.models.kge.chunks import Chunk
from graphmill.settings.kge import KgeSettings


def loss_kernel(settings: KgeSettings, gamma: float) -> tuple[Callable[..., float], LossForm]:
    hinge, pairwise = settings.loss in ("margin", "hinge"), settings.loss in ("margin", "pairwise_logistic")
    form = LossForm(float(settings.margin), hinge, pairwise, float(gamma), float(settings.temperature))
    return softmax_loss if settings.loss == "softmax" else margin_loss, form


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
        (kernel, form), chunk, count = loss_kernel(self.settings, self.gamma), self.chunk, len(self.chunk.slots)
        rivals = chunk.places[count : 2 * count][queries], chunk.places[2 * count :], chunk.bonuses
        return kernel(form, positives, negatives, *rivals, chunk.weights[queries], d_positives, d_negatives)

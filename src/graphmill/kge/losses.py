"""The loss of a chunk."""

from dataclasses import dataclass

import numpy as np

from graphmill.kernels.cpu.embedding.losses import hide_answers, margin_loss, softmax_loss
from graphmill.kernels.cpu.jit import Array
from graphmill.kge.settings import Settings


@dataclass(frozen=True)
class Loss:
    settings: Settings
    gamma: float  # what the model's scores lack
    answers: Array  # [Q] entity numbers
    candidates: Array  # [K] entity numbers
    bonuses: Array  # [K]
    weights: Array  # [Q]
    key: np.uint64  # for a score function that draws random numbers

    def __call__(
        self,
        positives: Array,
        negatives: Array,
        d_positives: Array,
        d_negatives: Array,
        queries: Array | slice = slice(None),
    ) -> float:
        """The sum over `queries`, whose scores these are. It writes their gradients."""
        name, margin = self.settings.loss, self.settings.margin
        # A distance's gradient needs the scores without their bonuses. Only softmax has any, and it works in place.
        shown = d_negatives if name == "softmax" else negatives
        hide_answers(negatives, self.candidates, self.bonuses, self.answers[queries], shown)
        scores = positives, shown, self.weights[queries], len(self.candidates)
        if name == "softmax":
            return softmax_loss(*scores, margin, d_positives, d_negatives)
        hinge, pairwise = name in ("margin", "hinge"), name in ("margin", "pairwise_logistic")
        temperature = self.settings.temperature
        return margin_loss(*scores, hinge, pairwise, margin, self.gamma, temperature, d_positives, d_negatives)

"""A linear term that corrects a ranker's scores. Trees cannot learn from one more slice, and this can."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from threadpoolctl import threadpool_limits

from graphmill.kernels.cpu.jit import Array

_PRIOR = 300.0  # the precision of each weight, about 0
_HALF_LIFE = 20_000  # answers, of what earlier lists have shown
_HALVINGS = 8


class Correction(NamedTuple):
    """score + weights . asinh(signal / scale) / spread, where the score itself is one more signal, as it is."""

    scales: Array  # [signals]; inf for one that is not read
    spreads: Array  # [signals + 1]
    weights: Array  # [signals + 1]

    @classmethod
    def none(cls, signals: Array, scores: Array, categories: Sequence[int]) -> Correction:
        """One that changes nothing yet, scaled for such rows."""
        scales = np.array([np.median(one[one > 0]) if (one > 0).any() else 1 for one in np.abs(signals).T], np.float32)
        scales[list(categories)] = np.inf
        ones = np.ones(len(scales) + 1, np.float32)
        return cls(scales, cls(scales, ones, ones).inputs(signals, scores).std(0).clip(0.5), 0 * ones)

    def inputs(self, signals: Array, scores: Array) -> Array:
        with np.errstate(all="ignore"):
            squashed = np.nan_to_num(np.arcsinh(signals / self.scales), posinf=0, neginf=0)
        return np.asarray(np.column_stack([squashed, scores]).astype(np.float32) / self.spreads)

    def corrected(self, signals: Array, scores: Array) -> Array:
        return np.asarray(scores + (self.inputs(signals, scores) * self.weights).sum(1))

    def learned(
        self, signals: Array, scores: Array, sizes: Array, right: Array, seen: Array
    ) -> tuple[Correction, Array]:
        """By a Newton step on the softmax of these lists, which have `sizes` rows and a mask of `right` ones.

        `seen` is the curvature of all earlier lists, which stands in for them. It is returned with that of these.
        """
        from graphmill.models.ranker import RankingData, log_shares  # It loads LightGBM.

        inputs, now = self.inputs(signals, scores), self.corrected(signals, scores)
        lists, firsts = RankingData(sizes, inputs, right * 1.0, 0 * now), np.cumsum(sizes) - sizes
        slopes, shares = lists.derivatives(now)[0], np.exp(log_shares(now, sizes))
        centred = inputs - np.add.reduceat(inputs * shares[:, None], firsts).repeat(sizes, 0)
        centred *= np.sqrt(np.maximum(slopes + right, 0), dtype=np.float32)[:, None]
        earlier = seen * 0.5 ** (right.sum() / _HALF_LIFE)
        prior = earlier + _PRIOR * np.eye(len(seen))
        with threadpool_limits(1, "blas"):  # Its sums depend on the threads.
            curvature = centred.T @ centred
            step = -np.linalg.solve(prior + curvature, slopes @ inputs)
            for _ in range(_HALVINGS):
                if (lists.loss(now) - lists.loss(now + inputs @ step)) * right.sum() > step @ prior @ step / 2:
                    return self._replace(weights=(self.weights + step).astype(np.float32)), earlier + curvature
                step /= 2
        return self, earlier + curvature

"""Trees that rank a source's candidates, by a softmax over them. Only a sample of the wrong ones is read."""

from __future__ import annotations

import time
from collections.abc import Sequence
from typing import Any, NamedTuple

import lightgbm
import numpy as np

from graphmill.kernels.cpu.jit import Array
from graphmill.models.trees import QUIET, Boosted, Trees
from graphmill.sources.histories import offsets_of, spans
from graphmill.support.threads import thread_count

_PATIENCE = 25


class RankingData(NamedTuple):
    """A query's rows lie together, and some of them are right."""

    sizes: Array  # [queries]
    signals: Array  # float32 [rows, signals]
    weights: Array  # [rows] of a right answer, and 0 for a wrong one
    offsets: Array  # [rows] added to a score: the trees' starting point, and the log of how many rows it stands for

    @classmethod
    def joined(cls, parts: Sequence[RankingData]) -> RankingData:
        return cls(*map(np.concatenate, zip(*parts, strict=True)))

    def take(self, queries: Array) -> RankingData:
        offsets = offsets_of(self.sizes)
        rows = spans(offsets[queries], offsets[queries + 1])[0]
        return RankingData(self.sizes[queries], *(one[rows] for one in self[1:]))

    def first(self, queries: int) -> RankingData:
        return RankingData(self.sizes[:queries], *(one[: self.sizes[:queries].sum()] for one in self[1:]))

    def loss(self, scores: Array) -> float:
        """The mean negative log share of the right answers."""
        return float(-(self.weights * log_shares(scores + self.offsets, self.sizes)).sum() / self.weights.sum())

    def derivatives(self, scores: Array) -> tuple[Array, Array]:
        shares = np.exp(log_shares(scores + self.offsets, self.sizes))
        expected = shares * np.repeat(np.add.reduceat(self.weights, np.cumsum(self.sizes) - self.sizes), self.sizes)
        return expected - self.weights, expected * (1 - shares) + 1e-9


def log_shares(scores: Array, sizes: Array) -> Array:
    """The log softmax within each run of rows, of which none is empty."""
    firsts = np.cumsum(sizes) - sizes
    scores = scores - np.repeat(np.maximum.reduceat(scores, firsts), sizes)
    return np.asarray(scores - np.repeat(np.log(np.add.reduceat(np.exp(scores), firsts)), sizes))


def fit_ranker(
    train: RankingData,
    valid: RankingData | None,
    categorical: Sequence[int],
    settings: dict[str, Any],
    rounds: int,
    deadline: float,
) -> Boosted:
    """With `valid`, they keep the rounds whose loss is least there. `settings` are LightGBM's."""
    parameters = QUIET | settings | {"num_threads": thread_count(), "metric": "None"}
    data = lightgbm.Dataset(train.signals, train.weights, categorical_feature=list(categorical), params=parameters)
    booster = lightgbm.Booster(parameters | {"objective": "none"}, data)
    losses, late = list[float](), False
    if valid:
        booster.add_valid(data.create_valid(valid.signals, valid.weights, params=parameters), "valid")
    for done in range(1, rounds + 1):
        if booster.update(fobj=lambda scores, _: train.derivatives(scores.astype(np.float32))):
            break  # Nothing is left to split.
        if valid:
            losses.append(booster.eval_valid(lambda scores, _: ("loss", valid.loss(scores), False))[0][2])
            if done - 1 - np.argmin(losses) >= _PATIENCE:
                break
        if late := done >= _PATIENCE and done < rounds and time.monotonic() > deadline:
            break
    kept = int(np.argmin(losses)) + 1 if losses else max(1, booster.current_iteration())
    booster = lightgbm.Booster(model_str=booster.model_to_string(num_iteration=kept))
    return Boosted(Trees([booster], list(range(train.signals.shape[1])), False), kept, late)


def fit_linear(data: RankingData, least: Sequence[float]) -> Array:
    """A weight for each signal, by the same loss."""
    from scipy.optimize import minimize

    signals, bounds = data.signals.astype(np.float64), [(one, None) for one in least]

    def objective(weights: Array) -> tuple[float, Array]:
        scores, total = signals @ weights, data.weights.sum()
        return data.loss(scores), data.derivatives(scores)[0] @ signals / total

    best: Array = minimize(objective, np.maximum(least, 0), jac=True, method="L-BFGS-B", bounds=bounds).x
    return best.round(4)

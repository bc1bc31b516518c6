"""A weighted sum of several models' logits, its calibration, and the threshold between two classes."""

from __future__ import annotations

from collections.abc import Callable, Mapping

import numpy as np
from msgspec import Struct
from scipy.optimize import minimize

from graphmill.kernels.cpu.jit import Array
from graphmill.tasks.targets import Binary, MultiLabel, Regression, Target, sigmoid

_RESAMPLES, _PICKS = 24, 6
_LEAST_WEIGHT = 0.08  # A member with less is not worth its time.
_PRIOR = 2.0  # Calibration leaves a model as it is unless the validation examples say otherwise.


class Blend(Struct):
    weights: dict[str, float]  # by member; they add up to 1
    scales: dict[str, float]  # each member's inverse temperature
    shift: float = 0.0  # of the last of two classes, or of every label

    def factor(self, name: str) -> float:
        return self.weights[name] * self.scales[name]

    def logits(self, members: Mapping[str, Array], target: Target) -> Array:
        total = np.sum([self.factor(name) * members[name] for name in self.weights], 0, np.float32)
        return _shifted(np.asarray(total), self.shift, target)


def _shifted(logits: Array, shift: float, target: Target) -> Array:
    if not shift:
        return logits
    return np.asarray(logits + (np.array([0, shift], np.float32) if isinstance(target, Binary) else shift))


def example_losses(target: Target, rows: Array, metric: str) -> Callable[[Array], Array]:
    """From the logits of those examples to each one's loss."""
    labels = target.wanted(target.take(rows)).numpy()

    def losses(logits: Array) -> Array:
        if isinstance(target, Regression):
            return np.asarray(np.abs(logits[:, 0] - labels) ** (1 if metric == "mae" else 2))
        if isinstance(target, MultiLabel):
            return np.asarray((np.logaddexp(0, np.where(labels == 1, -logits, logits)) * (labels >= 0)).mean(1))
        lowered = logits - logits.max(1, keepdims=True)
        return np.asarray(np.log(np.exp(lowered).sum(1)) - lowered[np.arange(len(labels)), labels])

    return losses


def calibrated(weights: dict[str, float], members: Mapping[str, Array], target: Target, rows: Array) -> Blend:
    """Platt scaling, or for many classes a temperature."""
    if isinstance(target, Regression):
        return Blend(weights, dict.fromkeys(weights, 1.0))
    scales = {name: _calibration(members[name], target, rows)[0] if len(weights) > 1 else 1.0 for name in weights}
    scale, shift = _calibration(Blend(weights, scales).logits(members, target), target, rows)
    return Blend(weights, {name: own * scale for name, own in scales.items()}, shift)


def _calibration(logits: Array, target: Target, rows: Array) -> tuple[float, float]:
    losses, shifts, logits = (
        example_losses(target, rows, ""),
        isinstance(target, Binary | MultiLabel),
        logits.astype(float),
    )

    def loss(point: Array) -> float:
        own = _shifted(np.exp(point[0]) * logits, float(point[1]) * shifts, target)
        return float((losses(own).sum() + _PRIOR * np.square(point).sum()) / len(rows))

    best = minimize(loss, np.zeros(2), method="L-BFGS-B", bounds=[(-3, 3), (-5, 5)], options={"eps": 1e-4}).x
    return float(np.exp(best[0])), float(best[1]) * shifts


def blend_weights(
    members: Mapping[str, Array], target: Target, rows: Array, owners: Array, metric: str, seed: int
) -> dict[str, float]:
    """Ensemble selection (Caruana and others, 2004) by the loss, averaged over resamples against noise.

    `owners` numbers each example's entity, which is what is resampled.
    """
    losses, names, random = example_losses(target, rows, metric), list(members), np.random.default_rng(seed)
    own = [calibrated({name: 1.0}, members, target, rows).logits(members, target) for name in names]
    known: dict[tuple[int, ...], Array] = {}

    def loss_of(picks: tuple[int, ...]) -> Array:
        if picks not in known:
            known[picks] = losses(np.mean([own[at] for at in picks], 0)).astype(np.float32)
        return known[picks]

    counts = np.zeros(len(names))
    for _ in range(_RESAMPLES):
        drawn, picks = random.poisson(1.0, owners.max() + 1)[owners].astype(np.float32), tuple[int, ...]()
        for _ in range(_PICKS):
            picks = min((tuple(sorted((*picks, at))) for at in range(len(names))), key=lambda one: loss_of(one) @ drawn)
        counts += np.bincount(picks, minlength=len(names))
    counts[counts < min(_LEAST_WEIGHT * counts.sum(), counts.max())] = 0
    return {name: float(count / counts.sum()) for name, count in zip(names, counts, strict=True) if count}


def best_threshold(target: Binary, logits: Array, rows: Array, metric: str) -> float:
    """For F1 or accuracy if that is the metric. Else for the mean of both classes' F1, so that neither is given up."""
    probabilities, truth = sigmoid(target.margins(logits)).astype(np.float64), target.take(rows) == target.positive
    order = np.argsort(-probabilities, kind="stable")
    ends = np.flatnonzero(np.diff(probabilities[order], append=-1))
    if len(ends) < 2 or truth.all() or not truth.any():
        return 0.5
    hits, predicted, actual, count = np.cumsum(truth[order])[ends], ends + 1, truth.sum(), len(rows)
    rejected = count - predicted - actual + hits
    f1, other = 2 * hits / (predicted + actual), 2 * rejected / (2 * count - predicted - actual)
    scores = {"f1": f1, "accuracy": (hits + rejected) / count}.get(metric, (f1 + other) / 2)[:-1]
    # The middle of the plateau carries over to new examples better than its noisy peak.
    plateau = np.flatnonzero(scores >= scores.max() - 0.2 / np.sqrt(min(actual, count - actual)) * (1 - scores.max()))
    at = ends[plateau[len(plateau) // 2]]
    return float(probabilities[order][at : at + 2].mean())

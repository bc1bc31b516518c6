"""Metrics of classes and of ranks. A metric that the examples leave undefined is None."""

from collections.abc import Iterable

import numpy as np

from graphmill.kernels.cpu.jit import Array

RANK_METRICS = ("mrr", "mr", "hits@1", "hits@3", "hits@10")


def _curve(truth: Array, scores: Array) -> tuple[Array, Array]:
    """Positives and negatives at or above each distinct score, from the highest down. Ties move together."""
    order = np.argsort(-scores)
    ends = np.flatnonzero(np.diff(scores[order], append=-np.inf))
    positives = np.cumsum(truth[order], dtype=np.float64)[ends]
    return positives, ends + 1 - positives


def ranking_metrics(truth: Array, scores: Array) -> tuple[float, float] | None:
    """(ROC AUC, average precision) for booleans and their scores, if both classes are there."""
    if truth.all() or not truth.any():
        return None
    positives, negatives = _curve(truth, scores)
    gained = np.diff(positives, prepend=0)
    area = (np.diff(negatives, prepend=0) * (positives - gained / 2)).sum() / (positives[-1] * negatives[-1])
    return float(area), float((gained * positives / (positives + negatives)).sum() / positives[-1])


def f1(hits: Array, predicted: Array, actual: Array) -> float | None:
    """The mean F1 of the classes that are predicted or present, from each one's counts."""
    seen = predicted + actual > 0
    return float((2 * hits[seen] / (predicted + actual)[seen]).mean()) if seen.any() else None


def rank_metrics(ranks: Array, names: Iterable[str] = RANK_METRICS) -> dict[str, float]:
    """Of `mrr`, the mean reciprocal rank; `mr`, the mean rank; and `hits@K`, the share of ranks up to K."""

    def values(name: str) -> Array:
        return 1 / ranks if name == "mrr" else ranks if name == "mr" else ranks <= int(name.removeprefix("hits@"))

    return {name: float(np.mean(values(name))) for name in names}

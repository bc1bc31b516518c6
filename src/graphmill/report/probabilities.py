"""How well predictions rank, how true their probabilities are, and what another threshold would give."""

from __future__ import annotations

import numpy as np

from graphmill.report.experiment import Array, Curve
from graphmill.tasks.targets import Binary, MultiLabel, Regression, Target, sigmoid

_BINS, _POINTS = 10, 200


def curves_of(target: Target, logits: Array, rows: Array) -> dict[str, Curve]:
    """By title."""
    truth = target.take(rows)
    if isinstance(target, Regression):
        predicted = np.asarray(target.predictions(logits)["prediction"])
        return {"Calibration: the mean label by prediction": _calibration("prediction", predicted, truth)}
    if isinstance(target, Binary):
        probabilities, truth = sigmoid(target.margins(logits)), truth == target.positive
        threshold = 0.5 if target.threshold is None else target.threshold
    elif isinstance(target, MultiLabel):  # Every pair of an example and a label counts as one.
        probabilities, truth, threshold = sigmoid(logits[truth >= 0]), truth[truth >= 0] == 1, 0.5
    else:
        scores = np.asarray(target.predictions(logits)["score"])
        return {"Calibration: the accuracy by score": _calibration("score", scores, logits.argmax(1) == truth)}
    calibration = {
        "Calibration: the share of positives by probability": _calibration("probability", probabilities, truth)
    }
    if truth.all() or not truth.any():
        return calibration
    ordered, positives = np.sort(probabilities), np.sort(probabilities[truth])

    def counts(cuts: Array) -> tuple[Array, Array]:
        """Of the examples at or above each: the positives, and all."""
        return len(positives) - positives.searchsorted(cuts), len(ordered) - ordered.searchsorted(cuts)

    hits, chosen = counts(np.unique(ordered[np.linspace(0, len(ordered) - 1, _POINTS).astype(int)])[::-1])
    recall, wrong = hits / len(positives), (chosen - hits) / (len(ordered) - len(positives))
    roc = Curve("false positive rate", np.append(0, wrong), {"recall": np.append(0, recall)}, diagonal=True)
    ranking = {"ROC: the recall by false positive rate": roc}
    ranking["Precision by recall"] = Curve("recall", recall, {"precision": hits / chosen})
    hits, chosen = counts(cuts := np.unique(np.append(np.linspace(0, 1, 101), threshold)))
    figures = {"f1": 2 * hits / (chosen + len(positives)), "recall": hits / len(positives)}
    figures["precision"] = np.where(chosen > 0, hits / np.maximum(chosen, 1), np.nan)
    title = f"By threshold, with a ring at {threshold:.3f}, the run's own"
    return ranking | calibration | {title: Curve("threshold", cuts, figures, ringed=threshold)}


def _calibration(axis: str, predicted: Array, truth: Array) -> Curve:
    """In bins of about as many examples each. Equal predictions share a bin."""
    bins = np.unique(np.quantile(predicted, np.arange(1, _BINS) / _BINS)).searchsorted(predicted)
    sizes = np.bincount(bins)
    x, y = (np.bincount(bins, values)[sizes > 0] / sizes[sizes > 0] for values in (predicted, truth))
    return Curve(axis, x, {"found": y}, diagonal=True)

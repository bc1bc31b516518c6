"""Metrics against scikit-learn's."""

import numpy as np
import pytest
import torch
from sklearn import metrics

from graphmill.store import Categories
from graphmill.tasks.targets import Target

random = np.random.default_rng(0)
NODES = np.arange(500)


def score(codes, logits):
    target = Target.of(Categories(codes, np.arange(logits.shape[1])))
    return target.score(target.condense(logits, NODES), NODES)


def tied_logits(classes):
    return (random.integers(-4, 5, (500, classes)) / 2).astype(np.float32)


def test_multi_class():
    codes, logits = random.integers(4, size=500), tied_logits(5)
    assert score(codes, logits) == pytest.approx(
        {
            "accuracy": metrics.accuracy_score(codes, logits.argmax(1)),
            "f1": metrics.f1_score(codes, logits.argmax(1), average="macro"),
            "loss": metrics.log_loss(codes, torch.tensor(logits).double().softmax(1), labels=range(5)),
        }
    )


def test_binary_with_ties():
    logits = tied_logits(2)
    margin = logits[:, 1] - logits[:, 0]
    codes = (margin + random.normal(-1, 2, 500) > 0).astype(np.int32)
    result = score(codes, logits)
    assert result["auc"] == pytest.approx(metrics.roc_auc_score(codes, margin))
    assert result["ap"] == pytest.approx(metrics.average_precision_score(codes, margin))
    assert result["f1"] == pytest.approx(metrics.f1_score(codes, margin > 0))
    assert score(codes, 0 * logits)["auc"] == 0.5
    assert score(0 * codes, logits)["auc"] is None


def test_multi_label():
    logits = tied_logits(4)
    codes = (logits + random.normal(0, 2, logits.shape) > 0).astype(np.int8)
    assert score(codes, logits) == pytest.approx(
        {
            "accuracy": 1 - metrics.hamming_loss(codes, logits > 0),
            "f1": metrics.f1_score(codes, logits > 0, average="macro"),
            "micro_f1": metrics.f1_score(codes, logits > 0, average="micro"),
            "auc": metrics.roc_auc_score(codes, logits),
            "ap": metrics.average_precision_score(codes, logits),
            "loss": metrics.log_loss(codes.ravel(), torch.tensor(logits).sigmoid().ravel()),
        }
    )


def test_unknown_labels_count_nowhere():
    codes, logits = random.integers(-1, 2, (500, 3)).astype(np.int8), tied_logits(3)
    assert score(codes, logits) == score(codes, np.where(codes < 0, 9, logits))
    tensor = torch.tensor(logits, requires_grad=True)
    Target.of(Categories(codes, np.arange(3))).loss_sum(tensor, torch.tensor(codes).float(), None).backward()
    assert ((tensor.grad == 0).numpy() == (codes < 0)).all()

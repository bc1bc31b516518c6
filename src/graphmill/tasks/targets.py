"""The four kinds of label, each with its loss, its metrics and its columns of prediction."""

from __future__ import annotations

import re
from abc import ABC, abstractmethod
from collections.abc import Sequence
from copy import copy
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from graphmill.ingest.fields import category_text
from graphmill.kernels.cpu.jit import Array
from graphmill.store import Categories, Text
from graphmill.store.arrays import release_pages
from graphmill.store.columns import names_to_arrow
from graphmill.support.errors import InputError, suggest
from graphmill.tasks.metrics import f1, ranking_metrics

if TYPE_CHECKING:
    import pyarrow as pa

Metrics = dict[str, float | None]

_POSITIVE_WORDS = ("true", "yes", "positive", "pos", "fraud", "fraudulent", "spam", "churn", "churned")
_NEGATIVE_WORDS = ("false", "no", "negative", "neg")
_PAIRS = (("1", "0"), ("1", "-1"), ("t", "f"), ("y", "n"), ("+", "-"))  # Alone, these say nothing: f may be female.


class Target(ABC):
    kind: ClassVar[str]
    metrics: ClassVar[tuple[str, ...]]  # The first picks the best epoch, unless the user names another.

    def __init__(self, labels: Categories) -> None:
        self.codes, self.names, self.classes = labels.codes, labels.names, len(labels.names)

    @staticmethod
    def of(labels: Categories | Array) -> Target:
        if not isinstance(labels, Categories):
            return Regression(labels)
        return (MultiLabel if labels.codes.ndim == 2 else Binary if len(labels.names) == 2 else MultiClass)(labels)

    @staticmethod
    def described(model: dict[str, Any]) -> Target:
        """The reverse of `describe`. It has no labels, so it can only predict."""
        if model["kind"] == Regression.kind:
            return Regression(np.empty(0, np.float32), model["centre"], model["spread"])
        classes, shape = model["classes"], (0, 0) if model["kind"] == MultiLabel.kind else (0,)
        names = Text.of(classes) if isinstance(classes[0], str) else np.array(classes)
        target = Target.of(Categories(np.empty(shape, np.int32), names))
        target.name_positive(model.get("positive"))
        if isinstance(target, Binary):
            target.threshold = model.get("threshold")
        return target

    def with_labels(self, labels: Categories | Array) -> Target:
        """One that reads logits as this does, of other examples with the same classes."""
        other = copy(self)
        vars(other).update(
            {"codes": labels.codes} if isinstance(labels, Categories) else {"values": labels, "_codes": None}
        )
        return other

    def describe(self) -> dict[str, Any]:
        """What a run records of its labels."""
        return {"kind": self.kind, "classes": self.names.tolist()}

    def fit(self, train: Array) -> None:  # noqa: B027
        """Learn what has to be known of the training labels before the first step."""

    def name_positive(self, name: object) -> None:
        if name is not None:
            raise InputError(f"--positive: names one of two classes, and this is a {self.kind} task. Leave it out.")

    def take(self, rows: Array) -> Array:
        """Their labels, as a copy: read from their column a few at a time, all of that would become resident."""
        labels: Array = self.codes[rows]
        release_pages(self.codes)
        return labels

    @abstractmethod
    def balancing_weights(self, nodes: Array) -> Tensor:
        """Weights that give each class the same total over `nodes`: [classes]."""

    def wanted(self, labels: Array) -> Tensor:
        """From labels of `take` to what `loss_sum` compares the logits with."""
        return torch.from_numpy(labels.astype(np.int64 if labels.ndim == 1 else np.float32))

    @abstractmethod
    def loss_sum(self, logits: Tensor, wanted: Tensor, weights: Tensor | None) -> Tensor: ...

    @abstractmethod
    def condense(self, logits: Array, nodes: Array) -> Array:
        """What `score` needs of each row, which for many classes is far less than the logits."""

    @abstractmethod
    def score(self, condensed: Array, nodes: Array) -> Metrics: ...

    @abstractmethod
    def predictions(self, logits: Array) -> dict[str, pa.Array | Array]: ...


class MultiClass(Target):
    kind: ClassVar[str] = "multi-class"
    metrics: ClassVar[tuple[str, ...]] = ("accuracy", "f1", "loss")

    def balancing_weights(self, nodes: Array) -> Tensor:
        counts = np.bincount(self.codes[nodes], minlength=self.classes)
        return torch.from_numpy(len(nodes) / np.count_nonzero(counts) / np.maximum(counts, 1)).float()

    def loss_sum(self, logits: Tensor, wanted: Tensor, weights: Tensor | None) -> Tensor:
        return F.cross_entropy(logits, wanted, weights, reduction="sum")

    def chosen(self, logits: Array) -> Array:
        """The class that is predicted."""
        return np.asarray(logits.argmax(1))

    def condense(self, logits: Array, nodes: Array) -> Array:
        """[rows, 3]: the predicted class, the loss, and the last class's logit less the first's."""
        shifted = logits - logits.max(1, keepdims=True)
        loss = np.log(np.exp(shifted).sum(1)) - shifted[np.arange(len(nodes)), self.codes[nodes]]
        return np.stack([self.chosen(logits), loss, logits[:, -1] - logits[:, 0]], 1, dtype=np.float32)

    def score(self, condensed: Array, nodes: Array) -> Metrics:
        truth, predicted = self.codes[nodes], condensed[:, 0].astype(np.int64)
        counts = [np.bincount(part, minlength=self.classes) for part in (truth[predicted == truth], predicted, truth)]
        loss = float(condensed[:, 1].mean(dtype=np.float64))
        return {"accuracy": float((predicted == truth).mean()), "f1": self._f1(*counts), "loss": loss}

    def _f1(self, hits: Array, predicted: Array, actual: Array) -> float | None:
        return f1(hits, predicted, actual)

    def predictions(self, logits: Array) -> dict[str, pa.Array | Array]:
        chosen, odds = self.chosen(logits), np.exp(logits - logits.max(1, keepdims=True))
        score = odds[np.arange(len(logits)), chosen] / odds.sum(1)
        return {"prediction": names_to_arrow(self.names).take(chosen), "score": score}


class Binary(MultiClass):
    """Two classes. F1, average precision and `probability` are those of the positive one."""

    kind = "binary"
    metrics = ("auc", "accuracy", "f1", "ap", "loss")
    positive = 1  # its code
    threshold: float | None = None  # the probability from which it is predicted; None for the likelier class

    def describe(self) -> dict[str, Any]:
        threshold = {} if self.threshold is None else {"threshold": self.threshold}
        return super().describe() | {"positive": self.names.tolist()[self.positive]} | threshold

    def margins(self, logits: Array) -> Array:
        """The log-odds of the positive class."""
        return np.asarray(logits[:, self.positive] - logits[:, 1 - self.positive])

    def chosen(self, logits: Array) -> Array:
        if self.threshold is None:
            return super().chosen(logits)
        return np.where(sigmoid(self.margins(logits)) >= self.threshold, self.positive, 1 - self.positive)

    def usual_positive(self, train: Array) -> str:
        names = self.names.tolist()
        return str(names[positive_class(names, np.bincount(self.codes[train], minlength=2).tolist())])

    def name_positive(self, name: object) -> None:
        if name is not None:
            self.positive = positive_class(self.names.tolist(), named=name)

    def score(self, condensed: Array, nodes: Array) -> Metrics:
        margins = condensed[:, 2] if self.positive else -condensed[:, 2]
        auc, ap = ranking_metrics(self.codes[nodes] == self.positive, margins) or (None, None)
        return super().score(condensed, nodes) | {"auc": auc, "ap": ap}

    def _f1(self, hits: Array, predicted: Array, actual: Array) -> float | None:
        return f1(hits[[self.positive]], predicted[[self.positive]], actual[[self.positive]])

    def predictions(self, logits: Array) -> dict[str, pa.Array | Array]:
        return super().predictions(logits) | {"probability": sigmoid(self.margins(logits))}


class MultiLabel(Target):
    """A yes or no for each class. Pairs whose answer is not known count in neither the loss nor the metrics."""

    kind = "multi-label"
    metrics = ("auc", "accuracy", "f1", "micro_f1", "ap", "loss")

    def balancing_weights(self, nodes: Array) -> Tensor:
        codes = self.codes[nodes]
        return torch.from_numpy(np.maximum((codes == 0).sum(0), 1) / np.maximum((codes == 1).sum(0), 1)).float()

    def loss_sum(self, logits: Tensor, wanted: Tensor, weights: Tensor | None) -> Tensor:
        known = (wanted >= 0).to(logits.dtype)
        total = F.binary_cross_entropy_with_logits(logits, wanted * known, known, reduction="sum", pos_weight=weights)
        return total / self.classes

    def condense(self, logits: Array, nodes: Array) -> Array:
        return logits.copy()

    def score(self, condensed: Array, nodes: Array) -> Metrics:
        codes = self.codes[nodes]
        known, truth = codes >= 0, codes == 1
        predicted = (condensed > 0) & known
        counts = [part.sum(0) for part in (predicted & truth, predicted, truth)]
        by_class = [ranking_metrics(truth[rows, at], condensed[rows, at]) for at, rows in enumerate(known.T)]
        ranked = [pair for pair in by_class if pair]
        auc, ap = np.mean(ranked, 0).tolist() if ranked else (None, None)
        return {
            "accuracy": float((predicted == truth)[known].mean()),
            "f1": f1(*counts),
            "micro_f1": f1(*(count.sum(keepdims=True) for count in counts)),
            "loss": float(np.logaddexp(0, np.where(truth, -condensed, condensed))[known].mean(dtype=np.float64)),
            "auc": auc,
            "ap": ap,
        }

    def predictions(self, logits: Array) -> dict[str, pa.Array | Array]:
        import pyarrow as pa
        import pyarrow.compute as pc

        names, chosen = names_to_arrow(self.names).cast(pa.string()), logits > 0
        offsets = np.concatenate([[0], np.cumsum(chosen.sum(1))]).astype(np.int32)
        lists = pa.ListArray.from_arrays(offsets, names.take(np.nonzero(chosen)[1]))
        columns = {"prediction": pc.binary_join(lists, "|"), "score": sigmoid(np.abs(logits)).mean(1)}
        return columns | {f"probability_{name}": sigmoid(logits[:, at]) for at, name in enumerate(names.to_pylist())}


class Regression(Target):
    """A number for each row. The model gives it in deviations from the training mean, and the loss is their square."""

    kind = "regression"
    metrics = ("rmse", "mae", "r2", "loss")

    def __init__(self, values: Array, centre: float = 0.0, spread: float = 1.0, codes: Array | None = None) -> None:
        """With `codes`, the labels were imported as classes, and `values` has a number for each class."""
        self.values, self.centre, self.spread, self.classes, self._codes = values, centre, spread, 1, codes

    def describe(self) -> dict[str, Any]:
        return {"kind": self.kind, "classes": [], "centre": self.centre, "spread": self.spread}

    def fit(self, train: Array) -> None:
        truth = self._truth(train)
        self.centre, self.spread = float(truth.mean()), float(truth.std()) or 1.0

    def take(self, rows: Array) -> Array:
        return self._truth(rows)

    def balancing_weights(self, nodes: Array) -> Tensor:
        raise InputError("--class-weights: a regression has no classes. Leave it out.")

    def wanted(self, labels: Array) -> Tensor:
        return torch.from_numpy(((labels - self.centre) / self.spread).astype(np.float32))

    def loss_sum(self, logits: Tensor, wanted: Tensor, weights: Tensor | None) -> Tensor:
        return (logits[:, 0] - wanted).square().sum()

    def condense(self, logits: Array, nodes: Array) -> Array:
        return logits.copy()

    def score(self, condensed: Array, nodes: Array) -> Metrics:
        truth = self._truth(nodes)
        errors = self._numbers(condensed) - truth
        square, variance = float(np.square(errors).mean()), float(truth.var())
        r2 = 1 - square / variance if variance else None
        return {"rmse": square**0.5, "mae": float(np.abs(errors).mean()), "r2": r2, "loss": square / self.spread**2}

    def predictions(self, logits: Array) -> dict[str, pa.Array | Array]:
        return {"prediction": self._numbers(logits)}

    def _truth(self, rows: Array) -> Array:
        return np.asarray(self.values[rows if self._codes is None else self._codes[rows]], np.float64)

    def _numbers(self, logits: Array) -> Array:
        return np.asarray(logits[:, 0].astype(np.float64) * self.spread + self.centre)


def positive_class(names: Sequence[object], counts: Sequence[int] = (0, 0), named: object = None) -> int:
    """Which of two classes is the positive one: that which is `named`, else by convention, else the rarer.

    `counts` are those of the training examples.
    """
    texts, words = [*map(str, names)], [*map(_word, names)]
    if named is not None:
        if str(named) not in texts and _word(named) not in words:
            raise InputError(f"--positive {named}: is neither of the two classes. {suggest(str(named), texts)}")
        return texts.index(str(named)) if str(named) in texts else words.index(_word(named))
    rarer = int(counts[1] <= counts[0])
    for code in rarer, 1 - rarer:
        own, other = words[code], words[1 - code]
        denies = re.fullmatch(rf"(not?|non)[ _-]?{re.escape(own)}", other)  # "not fraud"
        if (own, other) in _PAIRS or own in _POSITIVE_WORDS or other in _NEGATIVE_WORDS or denies:
            return code
    return rarer


def _word(name: object) -> str:
    return re.sub(r"^\+?(-?\d+)(\.0*)?$", r"\1", category_text(name).casefold())


def sigmoid(logits: Array) -> Array:
    probabilities: Array = np.exp(-np.logaddexp(0, -logits))
    return probabilities

"""The small network that orders a shortlist by its signals.

A score is that of two hidden layers, plus a weighted sum of the signals. Each relation and direction has its own
weights in that sum and its own bias in the first layer. They decay towards none, so a rare relation keeps the blend of
all.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from graphmill.kernels.cpu.embedding.products import product
from graphmill.kernels.cpu.jit import Array
from graphmill.models.completion.signals import LOG_SHARE_UNIT, OF_AN_EMBEDDING, OF_RULES
from graphmill.store.tensors import Arrays
from graphmill.support.threads import parallel_ranges

_WIDTHS = 48, 16
_BATCH, _SHARE = 64, 16  # lists in a step, and in one thread's part of it
OF_A_RELATION = "relation_bias", "relation_weights"
_FIRST_BLEND = 0.7, 0.4  # the powers of the rules' shares, and of the embeddings'
_SHRINKAGE = 4.0  # of those, against the summed loss of all examples


class Shortlists(NamedTuple):
    signals: Array  # [lists, size, signals]
    relations: Array  # [lists], with their direction
    labels: Array  # int8 [lists, size]: 1 for an answer, 0 for a wrong one, and -1 for what is passed over

    def take(self, rows: Array) -> Shortlists:
        return Shortlists(*(part[rows] for part in self))


@dataclass(frozen=True)
class Ranker:
    weights: Arrays

    @classmethod
    def create(cls, signals: int, relations: int, seed: int) -> Ranker:
        draws, (first, second) = np.random.default_rng(seed), _WIDTHS
        weights = {
            "first": draws.normal(0, signals**-0.5, (signals, first)),
            "first_bias": np.zeros(first),
            "second": draws.normal(0, (2 / first) ** 0.5, (first, second)),
            "second_bias": np.zeros(second),
            "last": draws.normal(0, 0.3 * second**-0.5, second),
            "direct": np.zeros(signals),
            "relation_bias": np.zeros((2 * relations, first)),
            "relation_weights": np.zeros((2 * relations, signals)),
        }
        return cls({name: array.astype(np.float32) for name, array in weights.items()})

    @property
    def signals(self) -> int:
        return len(self.weights["direct"])

    def widened(self, signals: int, relations: int) -> Ranker:
        """A copy that scores the same, with room for more of each."""
        more, others = (0, signals - self.signals), (0, 2 * relations - len(self.weights["relation_bias"]))
        pads = {"first": [more, (0, 0)], "direct": more, "relation_bias": [others, (0, 0)]}
        pads["relation_weights"] = [others, more]
        return Ranker({name: np.pad(array, pads.get(name, 0)) for name, array in self.weights.items()})  # type: ignore[arg-type]

    def with_embeddings(self, count: int) -> Ranker:
        """Where the blend starts: a product of the rules' shares and the embeddings', which needs no validation."""
        ranker = self.widened(OF_RULES + count * OF_AN_EMBEDDING, len(self.weights["relation_bias"]) // 2)
        for name in "last", "direct", "relation_weights":
            ranker.weights[name] *= _FIRST_BLEND[0]
        ranker.weights["direct"][OF_RULES::OF_AN_EMBEDDING] = _FIRST_BLEND[1] * LOG_SHARE_UNIT / count
        return ranker

    def scores(self, signals: Array, relations: Array) -> Array:
        """[lists, size]. A list's scores depend on no other list."""
        return self._forward(np.ascontiguousarray(signals[..., : self.signals]), relations)[0]

    def fitted(self, lists: Shortlists, rows: Array, epochs: int, rate: float, seed: int) -> Ranker:
        """A copy that has learned from those `rows` of the lists, by Adam at a `rate` that falls in a line."""
        ranker = Ranker({name: array.copy() for name, array in self.weights.items()})
        if not len(rows):
            return ranker
        draws, answers = np.random.default_rng(seed), np.count_nonzero(lists.labels[rows] == 1)
        order = np.concatenate([draws.permutation(rows) for _ in range(epochs)])
        moments = {name: (np.zeros_like(array), np.zeros_like(array)) for name, array in self.weights.items()}
        seen = np.bincount(lists.relations[rows], minlength=len(self.weights["relation_bias"])).astype(np.float32)
        for step, start in enumerate(range(0, len(order), _BATCH), 1):
            batch = order[start : start + _BATCH]
            now = rate * min(step / 20, 1 - start / len(order)) * (1 - 0.99**step) ** 0.5 / (1 - 0.9**step)
            relations, places, counts = np.unique(lists.relations[batch], return_inverse=True, return_counts=True)
            for name, gradient in ranker._gradients(lists, batch).items():
                (mean, square), weights = moments[name], ranker.weights[name]
                if name in OF_A_RELATION:  # Only the batch's rows move, each by its part of the shrinkage.
                    own = np.zeros((len(relations), gradient.shape[1]), np.float32)
                    np.add.at(own, places, gradient)
                    own += _SHRINKAGE * (counts / seen[relations])[:, None] * weights[relations]
                    square[relations] += own * own
                    weights[relations] -= 10 * now * own / np.sqrt(square[relations] + 10)
                    continue
                mean += 0.1 * (gradient - mean)
                square += 0.01 * (gradient * gradient - square)
                weights -= now * (mean / (np.sqrt(square) + 1e-6) + 1000 / (answers + 1000) * weights)
        return ranker

    def _forward(self, signals: Array, relations: Array) -> tuple[Array, Array, Array]:
        weights = self.weights
        first = _times(signals, weights["first"])
        first += (weights["first_bias"] + weights["relation_bias"][relations])[:, None]
        second = _times(np.maximum(first, 0, out=first), weights["second"])
        second += weights["second_bias"]
        np.maximum(second, 0, out=second)
        direct = weights["direct"] + weights["relation_weights"][relations]
        return np.einsum("qks,qs->qk", signals, direct) + np.einsum("qkh,h->qk", second, weights["last"]), first, second

    def _gradients(self, lists: Shortlists, batch: Array) -> Arrays:
        """Those of a relation have a row for each list. The parts are added in order, whatever the threads."""
        parts: dict[int, Arrays] = {}

        def work(start: int, stop: int) -> None:
            parts[start] = self._backward(lists.take(batch[start:stop]))

        parallel_ranges(work, len(batch), _SHARE)
        by_name = {name: [parts[start][name] for start in sorted(parts)] for name in self.weights}
        return {name: np.concatenate(own) if name in OF_A_RELATION else np.sum(own, 0) for name, own in by_name.items()}

    def _backward(self, lists: Shortlists) -> Arrays:
        """Of the cross-entropy of each answer among the wrong ones, summed."""
        weights, signals = self.weights, np.ascontiguousarray(lists.signals[..., : self.signals], np.float32)
        scores, first, second = self._forward(signals, lists.relations)
        powers = np.exp(
            np.maximum(scores - np.where(lists.labels >= 0, scores, -np.inf).max(1, keepdims=True), -60).clip(max=0)
        )
        wrong = powers * (lists.labels == 0)
        against = wrong.sum(1, keepdims=True)
        inverse = (lists.labels == 1) / (powers + against)
        slopes = wrong * inverse.sum(1, keepdims=True) - against * inverse
        slopes[np.abs(slopes) < 1e-9] = 0  # Subnormal numbers would be slow.
        d_second = (second > 0) * weights["last"]
        d_second *= slopes[..., None]
        d_first = _times(d_second, weights["second"], transposed=True)
        d_first *= first > 0
        by_list, direct = np.einsum("qkh->qh", d_first), np.einsum("qk,qks->qs", slopes, signals)
        return {
            "first": _outer(signals, d_first),
            "first_bias": by_list.sum(0),
            "second": _outer(first, d_second),
            "second_bias": np.einsum("qkh->h", d_second),
            "last": np.einsum("qk,qkh->h", slopes, second),
            "direct": direct.sum(0),
            "relation_bias": by_list,
            "relation_weights": direct,
        }


def _times(rows: Array, matrix: Array, transposed: bool = False) -> Array:
    out = np.empty((*rows.shape[:2], matrix.shape[not transposed]), np.float32)
    product(rows.reshape(-1, rows.shape[2]), False, matrix, transposed, out.reshape(-1, out.shape[2]))
    return out


def _outer(left: Array, right: Array) -> Array:
    out = np.empty((left.shape[2], right.shape[2]), np.float32)
    product(left.reshape(-1, left.shape[2]), True, right.reshape(-1, right.shape[2]), False, out)
    return out

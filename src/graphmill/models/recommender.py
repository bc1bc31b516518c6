"""Retrieve, then rank: the one way from sources to their best targets, for evaluation, files and the server."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from msgspec import Struct

from graphmill.kernels.cpu.jit import Array
from graphmill.kernels.cpu.paths.products import Csr, sampled_dots
from graphmill.models.correction import Correction
from graphmill.models.trees import Trees
from graphmill.retrieval.index import LinkIndex
from graphmill.retrieval.signals import Signals
from graphmill.retrieval.similarities import pairs_as_csr
from graphmill.sources.sharding import held_at

RANKER, FUSION = "ranker", "fusion"  # with the trees, and without
NETWORK_CANDIDATES = 20  # that each network adds
BATCH = 1024  # sources at a time

Pairs = tuple[Array, Array]  # positions among the sources that are asked about, and targets

_UNRETRIEVED = 1e-4  # is added to a fused score, which is 0 for a target that no retriever found


class NetworkVectors(NamedTuple):
    """Their products are a network's scores."""

    sources: Array  # float32 [source nodes, d]; on a divided graph a `ShardedArray`
    targets: Array  # float32 [target nodes, d]

    def of(self, signals: Signals) -> Array:
        """Zeros for a source whose links the network has not all seen, since the latest count most."""
        seen, out = (
            np.flatnonzero(signals.is_as_indexed),
            np.zeros((len(signals.sources), self.targets.shape[1]), np.float32),
        )
        out[seen] = held_at(self.sources, signals.sources[seen])
        return out


class RankerSpec(Struct):
    retrievers: dict[str, float]  # their weights in the fusion
    candidates: int
    blend: dict[str, float] = {}  # of the ranker's score and the networks'
    lift: float = 0.0  # for a candidate that only networks found, since the ranker has learned on none like it
    calibration: tuple[float, float] = (1.0, 0.0)  # slope and intercept


class Ranked(NamedTuple):
    best: Csr  # each source's targets, the best first, with their scores
    retrieved: Array  # [sources] how many of those the model has scored. The popular ones follow.
    pair_scores: Array


@dataclass(frozen=True)
class Recommender:
    """A score is a logit: at 0, a link and a uniform negative look alike. It is no probability."""

    spec: RankerSpec
    trees: Trees | None
    networks: Mapping[str, NetworkVectors] = field(default_factory=dict)
    correction: Correction | None = None  # of the ranker, by a stream's slices

    def lists(self, signals: Signals, k: int = NETWORK_CANDIDATES) -> dict[str, Csr]:
        """The candidates of the ranker and of each network. A source of which nothing is known has none."""
        found = {RANKER: signals.fused(self.spec.retrievers, self.spec.candidates)}
        for name, network in self.networks.items():
            found[name] = signals.nearest(network.of(signals), network.targets, k, positive=False)
        return {name: own.where(~signals.is_cold[own.rows()]) for name, own in found.items()}

    def features(self, signals: Signals, pairs: Csr) -> tuple[list[str], Array, Array]:
        """The signals' names, their values [pairs, signals], and the score that the trees start from."""
        named = dict(signals.signals(self.spec.retrievers, pairs))
        values = np.empty((len(named), len(pairs.columns)), np.float32)
        for row, one in zip(values, named.values(), strict=True):
            row[:] = one
        return list(named), np.ascontiguousarray(values.T), np.log(named["fused"] + np.float32(_UNRETRIEVED))

    def boosted(self, features: Array, start: Array) -> Array:
        return start + self.trees.logits(features)[:, 0] if self.trees and len(start) else start

    def member_scores(self, signals: Signals, pairs: Csr) -> dict[str, Array]:
        _, features, start = self.features(signals, pairs)
        own = self.boosted(features, start)
        found = {FUSION: start, RANKER: self.correction.corrected(features, own) if self.correction else own}
        for name, network in self.networks.items():
            found[name] = sampled_dots(network.of(signals)[:, None], network.targets, pairs)[:, 0]
        return found

    def rank(self, signals: Signals, k: int | None, pairs: Pairs | None = None) -> Ranked:
        """The `k` best of each source, or with None all its candidates. `pairs` are scored too."""
        candidates = union([*(lists := self.lists(signals)).values()])
        scored = with_pairs(candidates, pairs)
        scores = blended(self.member_scores(signals, scored), self.spec.blend or {RANKER: 1.0})
        if self.networks:
            scores += np.float32(self.spec.lift) * beyond(scored, candidates, lists[RANKER])
        best, retrieved, pair_scores = normalised(scored.having(scores), candidates, pairs, signals.index)
        if k is not None and retrieved.min(initial=k) < k:
            rest = signals.most_popular(k, union([signals.left_out, candidates]), unknown_too=True)
            lowest = np.append(best.values, 0)[np.where(retrieved > 0, best.offsets[1:] - 1, -1)]
            best = side_by_side(best, rest.having(lowest[rest.rows()] + signals.index.log_popularity[rest.columns]))
        best = best if k is None else best.head(k)
        return Ranked(best.having(self._calibrated(best.values)), retrieved, self._calibrated(pair_scores))

    def _calibrated(self, log_shares: Array) -> Array:
        slope, intercept = self.spec.calibration
        return np.asarray(np.float32(slope) * log_shares.astype(np.float32) + np.float32(intercept))


def blended(members: Mapping[str, Array], weights: Mapping[str, float]) -> Array:
    return np.asarray(sum(np.float32(weight) * members[name] for name, weight in weights.items() if name in members))


def beyond(scored: Csr, candidates: Csr, own: Csr) -> Array:
    """A mask of the candidates that the ranker's `own` list lacks."""
    return np.asarray(np.isin(pairs := keys(scored), keys(candidates)) & ~np.isin(pairs, keys(own)))


def with_pairs(candidates: Csr, pairs: Pairs | None) -> Csr:
    return candidates if pairs is None else union([candidates, pairs_as_csr(*pairs, candidates.count)])


def normalised(scored: Csr, candidates: Csr, pairs: Pairs | None, index: LinkIndex) -> Ranked:
    """As logs of a softmax over each source's candidates, which is their share of its next links.

    `scored` has those and the `pairs`, and each of its rows ascends.
    """
    chosen = scored if scored.columns is candidates.columns else scored.where(np.isin(keys(scored), keys(candidates)))
    order = np.lexsort((-chosen.values, rows := chosen.rows()))
    best, has_any = chosen._replace(columns=chosen.columns[order], values=chosen.values[order]), chosen.sizes > 0
    highest = np.where(has_any, np.append(best.values, 0)[best.offsets[:-1]], 0)
    totals = highest + np.log(np.where(has_any, best.sums(np.exp(best.values - highest[rows])), 1))
    pair_scores = np.empty(0, np.float32)
    if pairs is not None:
        own = scored.values[keys(scored).searchsorted(pairs[0].astype(np.int64) << 32 | pairs[1])] - totals[pairs[0]]
        pair_scores = np.where(has_any[pairs[0]], own, index.log_popularity[pairs[1]])
    return Ranked(best.having(best.values - totals[rows]), best.sizes, pair_scores)


def batches(count: int, k: int = 0, ranks: int = 1) -> Iterator[slice]:
    """There is at least one. Each is for so many `ranks` together."""
    size = ranks * max(1, min(BATCH, (1 << 21) // max(1, k)))
    return (slice(start, min(count, start + size)) for start in range(0, max(1, count), size))


def keys(pairs: Csr) -> Array:
    return np.asarray(pairs.rows() << 32 | pairs.columns)


def union(lists: list[Csr]) -> Csr:
    rows, ids = np.concatenate([one.rows() for one in lists]), np.concatenate([one.columns for one in lists])
    return pairs_as_csr(rows, ids, lists[0].count)


def side_by_side(first: Csr, second: Csr) -> Csr:
    order = np.argsort(np.concatenate([first.rows(), second.rows()]), kind="stable")
    return Csr.of(
        first.sizes + second.sizes, *(np.concatenate(two)[order] for two in zip(first[1:], second[1:], strict=True))
    )

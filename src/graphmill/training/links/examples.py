"""What the ranker learns from: in each snapshot, the links that came next among a sample of the candidates."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from graphmill.ingest.splits import scramble
from graphmill.kernels.cpu.jit import Array
from graphmill.kernels.cpu.paths.products import Csr
from graphmill.kernels.cpu.random import derive_key
from graphmill.models.ranker import RankingData
from graphmill.models.recommender import Recommender, batches, keys, union
from graphmill.retrieval.index import LinkIndex
from graphmill.retrieval.signals import POPULAR, Signals
from graphmill.retrieval.similarities import pairs_as_csr
from graphmill.sources.sharding import anywhere, gathered
from graphmill.tasks.examples.link_snapshots import Snapshot

HARDEST, DRAWN, UNIFORM = 12, 16, 3  # wrong rows of a query: the first candidates, some of the rest, and any targets
MAX_ANSWERS = 32  # of a query
# Of an answer that no retriever found. It cannot reach a top k, but it teaches the score of any pair.
MISSED_WEIGHT = 0.1

_FUSION_SOURCES, _LEAST_WEIGHT = 4096, 0.015


@dataclass(frozen=True)
class Queries:
    """Some of a snapshot's sources: of those that were drawn, the ones that this rank answers for."""

    index: LinkIndex
    sources: Array
    places: Array  # among all that were drawn
    answers: Csr
    offered: Array

    @classmethod
    def of(cls, snapshot: Snapshot, index: LinkIndex, most: int, seed: int) -> Queries:
        count, own = snapshot.known.node_sets[index.plan.link.start].count, snapshot.answers.of_sources(index.shard)
        answers = pairs_as_csr(own.sources, own.targets, count)
        sources = np.flatnonzero(anywhere(index.ranks, answers.sizes > 0))
        sources = sources[np.argsort(scramble(sources, seed), kind="stable")[:most]]
        places = index.own(sources)
        return cls(index, sources[places], places, answers.take(sources[places]), snapshot.offered)

    def batch(self, rows: slice) -> tuple[Signals, Csr]:
        """With the answers that could be recommended."""
        signals = Signals(self.index, self.sources[rows], self.offered, keep_known=self.index.plan.repeats)
        answers = self.answers.take(np.arange(rows.start, rows.stop))
        possible = ~np.isin(keys(answers), keys(signals.left_out)) & self.index.arrays["known"][answers.columns]
        return signals, answers.where(possible & ~signals.is_cold[answers.rows()])


def fusion_weights(steps: list[Queries]) -> dict[str, float]:
    """The mixture of the retrievers' lists under which the answers are likeliest. So what others find counts little."""
    found, names = [], list[str]()
    most = -(-_FUSION_SOURCES // len(steps))
    for queries, rows in ((one, rows) for one in steps for rows in batches(int(one.places.searchsorted(most)))):
        signals, answers = queries.batch(rows)
        names = list(signals.retrievers())
        found.append(signals.reciprocal_ranks(names, answers))
    ranks = gathered(steps[0].index.ranks, np.concatenate(found)).astype(np.float64)
    ranks, weights = ranks[ranks.any(1)], np.full(len(names), 1 / len(names))
    for _ in range(30):  # Expectation maximisation, as if each had found two more.
        counts = (ranks * weights / (ranks @ weights)[:, None]).sum(0) + 2
        weights = counts / counts.sum()
    steps[0].index.ranks.broadcast(weights)  # Processors round differently.
    kept = zip(names, weights.tolist(), strict=True)
    return {name: round(weight, 4) for name, weight in kept if weight >= _LEAST_WEIGHT or name == POPULAR}


def ranking_data(steps: list[Queries], model: Recommender, seed: int) -> tuple[list[str], RankingData]:
    """And the signals' names. Of several ranks, the first gets all the rows."""
    parts, places, names = [], [], list[str]()
    for at, queries, rows in ((at, one, rows) for at, one in enumerate(steps) for rows in batches(len(one.sources))):
        signals, answers = queries.batch(rows)
        pairs, weights, offsets = _sample(signals, answers, model, int(derive_key(seed, at)))
        names, features, start = model.features(signals, pairs)
        parts.append(RankingData(pairs.sizes[pairs.sizes > 0], features, weights, start + offsets))
        places.append(queries.places[rows][pairs.sizes > 0])
    data, ranks = RankingData.joined(parts), steps[0].index.ranks
    if ranks.size == 1:
        return names, data
    drawn, *arrays = (np.concatenate(ranks.gather(own)) for own in (np.concatenate(places), *data))
    return names, RankingData(*arrays).take(np.argsort(drawn))


def _sample(signals: Signals, answers: Csr, model: Recommender, seed: int) -> tuple[Csr, Array, Array]:
    """The pairs, their weights as answers, and the log of how many each stands for. A source's are the same in any
    batch."""

    def draws(rows: Array, columns: Array, stream: int) -> Array:
        return scramble(signals.sources[rows].astype(np.int64) << 32 | columns, seed + stream) / 2**32

    candidates, count = signals.fused(model.spec.retrievers, model.spec.candidates), answers.count
    rows, sizes = candidates.rows(), answers.sizes
    # A source with many answers counts for more than one with a few, and each of its links for less.
    shares = np.sqrt(sizes) / np.clip(sizes, 1, MAX_ANSWERS)
    right = answers.where(draws(answers.rows(), answers.columns, 0) * sizes[answers.rows()] <= MAX_ANSWERS)
    chance = np.where(
        candidates.places() < HARDEST, 1, np.minimum(1, DRAWN / np.maximum(candidates.sizes - HARDEST, 1))[rows]
    )
    offered = np.flatnonzero(signals.retrievable)
    whose, turns = np.divmod(np.arange(count * UNIFORM * bool(len(offered))), UNIFORM)
    uniform = pairs_as_csr(whose, offered[(draws(whose, turns, 1) * len(offered)).astype(np.int64)], count)
    uniform = uniform.where(~np.isin(keys(uniform), np.append(keys(candidates), keys(signals.left_out))))
    wrong = union([candidates.where(draws(rows, candidates.columns, 2) < chance), uniform])
    pairs = union([right, wrong.where(~np.isin(keys(wrong), keys(answers)))])
    pairs = pairs.where((right.sizes > 0)[pairs.rows()])
    order = np.argsort(listed := np.append(keys(candidates), np.iinfo(np.int64).max))
    places = order[listed[order].searchsorted(keys(pairs))]
    is_candidate, is_right = listed[places] == keys(pairs), np.isin(keys(pairs), keys(right))
    stands_for = np.where(is_candidate, 1 / np.append(chance, 1)[places], MISSED_WEIGHT * len(offered) / UNIFORM)
    weights = is_right * shares[pairs.rows()] * np.where(is_candidate, 1, MISSED_WEIGHT)
    offsets = np.log(np.where(is_right, np.where(is_candidate, 1, MISSED_WEIGHT), stands_for))
    return pairs, weights.astype(np.float32), offsets.astype(np.float32)

"""A recommender's figures on held-out links. They come from the very lists that `predict` writes."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from graphmill.kernels.cpu.jit import Array
from graphmill.kernels.cpu.paths.products import Csr
from graphmill.models.recommender import Pairs, Recommender, batches
from graphmill.ranking.decoder import Decoder
from graphmill.retrieval.index import LinkIndex
from graphmill.retrieval.sharded import all_rows, spread
from graphmill.retrieval.signals import Signals
from graphmill.settings.gnn import GnnSettings
from graphmill.sources.edge_lists import EdgePairs
from graphmill.sources.histories import spans
from graphmill.store import Graph
from graphmill.tasks.examples.links import LinkExamples
from graphmill.tasks.link_baselines import ListsThenPopular
from graphmill.tasks.link_evaluation import Intervals, LinkEvaluation
from graphmill.tasks.targets import Metrics
from graphmill.training.links.planning import Sizes

# What is worked out for a batch of sources, given the pairs to score: some lists, each with a row for each source.
Work = Callable[[Signals, Pairs], Sequence[Csr]]


@dataclass(frozen=True)
class HeldOutQueries:
    """A split's sources, asked of the index of what came before it. Each rank asks its own."""

    evaluation: LinkEvaluation
    index: LinkIndex

    @property
    def k(self) -> int:
        return self.evaluation.k

    @property
    def offered(self) -> Array:
        return np.isin(np.arange(self.index.targets), self.evaluation.candidates)

    @cached_property
    def pairs(self) -> Pairs:
        return self._pairs_of(self.evaluation.ranked)

    def _pairs_of(self, sources: Array) -> Pairs:
        """Those to score: their links, and then the links' negatives."""
        evaluation = self.evaluation
        own, offsets = spans(*(evaluation.sources.searchsorted(sources, side) for side in ("left", "right")))
        queries = np.repeat(np.arange(len(sources)), np.diff(offsets))
        return np.tile(queries, 2), np.append(evaluation.targets[own], evaluation.negatives[own])

    def lists(self, work: Work) -> list[Csr]:
        """For all the sources, on every rank."""
        ranked, offered, index, parts = self.evaluation.ranked, self.offered, self.index, []
        for rows in batches(len(own := index.own(ranked))):
            signals = Signals(index, ranked[own[rows]], offered, keep_known=index.plan.repeats)
            parts.append(work(signals, self._pairs_of(signals.sources)))
        whole = (spread(Csr.stacked([*same]), own, len(ranked)) for same in zip(*parts, strict=True))
        return [all_rows(one, index.ranks) for one in whole]

    def run(self, model: Recommender) -> RankedLists:
        def work(signals: Signals, pairs: Pairs) -> list[Csr]:
            ranked, (queries, targets) = model.rank(signals, None, pairs), (np.split(one, 2)[0] for one in pairs)
            sizes = np.bincount(queries, minlength=len(signals.sources))
            return [ranked.best, Csr.of(sizes, targets, ranked.pair_scores.reshape(2, -1).T)]

        best, scored = self.lists(work)
        return self.answers(best, scored.values.T.ravel())

    def answers(self, lists: Csr, pair_scores: Array) -> RankedLists:
        return RankedLists(self, lists, pair_scores)


@dataclass(frozen=True)
class RankedLists:
    asked: HeldOutQueries
    lists: Csr  # all the candidates, the best first. The rest of the catalogue follows by popularity.
    pair_scores: Array

    @cached_property
    def decoder(self) -> Decoder:
        lists = self.lists
        places = lists.sizes[lists.rows()] - lists.places()
        return ListsThenPopular.of(self.asked.index.popularity, self.asked.evaluation.ranked, lists, places)

    def judged(self) -> tuple[Metrics, Intervals]:
        return self.asked.evaluation.judge(self.decoder, self.asked.index.ranks, self.pair_scores)


def evaluation_of(links: LinkExamples, split: str, settings: GnnSettings, sizes: Sizes, known: Graph) -> LinkEvaluation:
    return LinkEvaluation(links, split, settings, sizes.ranked[split], EdgePairs.of(known, links.name))


def score_test(asked: HeldOutQueries, model: Recommender, known: Graph, metric: str) -> dict[str, Any]:
    """The baselines know the same links as the model."""
    evaluation, lists = asked.evaluation, asked.run(model)
    metrics, intervals = lists.judged()
    results: dict[str, Any] = {f"test_{name}": value for name, value in metrics.items()}
    return results | {
        "test_interval": intervals.get(metric),
        "ranked_sources": len(evaluation.ranked),
        "baselines": evaluation.baseline_metrics(EdgePairs.of(known, evaluation.links.name), asked.index.ranks),
    }

"""A recommender's figures on held-out links. They come from the very lists that `predict` writes."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from graphmill.kernels.cpu.jit import Array
from graphmill.kernels.cpu.paths.products import Csr
from graphmill.models.recommender import Pairs, Ranked, Recommender, batches
from graphmill.ranking.decoder import Decoder
from graphmill.retrieval.index import LinkIndex
from graphmill.retrieval.signals import Signals
from graphmill.settings.gnn import GnnSettings
from graphmill.sources.edge_lists import EdgePairs
from graphmill.store import Graph
from graphmill.tasks.examples.links import LinkExamples
from graphmill.tasks.link_baselines import ListsThenPopular
from graphmill.tasks.link_evaluation import Intervals, LinkEvaluation
from graphmill.tasks.targets import Metrics
from graphmill.training.links.planning import Sizes


@dataclass(frozen=True)
class HeldOutQueries:
    """A split's sources, asked of the index of what came before it."""

    evaluation: LinkEvaluation
    index: LinkIndex

    @property
    def k(self) -> int:
        return self.evaluation.k

    @property
    def offered(self) -> Array:
        return np.isin(np.arange(self.index.targets), self.evaluation.candidates)

    def batches(self) -> Iterator[tuple[Signals, Pairs]]:
        """Each with the pairs to score: its links, and then their negatives."""
        evaluation, offered = self.evaluation, self.offered
        for rows in batches(len(evaluation.ranked)):
            sources = evaluation.ranked[rows]
            own = slice(*evaluation.sources.searchsorted([sources[0], sources[-1] + 1]))
            queries = np.tile(sources.searchsorted(evaluation.sources[own]), 2)
            signals = Signals(self.index, sources, offered, keep_known=self.index.plan.repeats)
            yield signals, (queries, np.append(evaluation.targets[own], evaluation.negatives[own]))

    def run(self, model: Recommender) -> RankedLists:
        return self.answers([model.rank(signals, None, pairs) for signals, pairs in self.batches()])

    def answers(self, parts: list[Ranked]) -> RankedLists:
        halves = [np.split(one.pair_scores, 2) for one in parts]
        scores = np.concatenate([one[side] for side in (0, 1) for one in halves])
        return RankedLists(self, Csr.stacked([one.best for one in parts]), scores)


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
        return self.asked.evaluation.judge(self.decoder, scores=self.pair_scores)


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
        "baselines": evaluation.baseline_metrics(EdgePairs.of(known, evaluation.links.name)),
    }

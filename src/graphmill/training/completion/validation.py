"""The validation triples, which both fit the rankers and choose among the models. No query does both for one ranker."""

from __future__ import annotations

from dataclasses import replace
from functools import partial

import numpy as np

from graphmill.kernels.cpu.jit import Array
from graphmill.models.completion.completer import Completer
from graphmill.models.completion.facts import Facts, distinct, take
from graphmill.models.completion.ranker import Ranker, Shortlists
from graphmill.ranking.known import true_answers
from graphmill.runtime.ranks import Ranks
from graphmill.runtime.ranks.first_rank import on_first_rank
from graphmill.settings.completion import BLEND
from graphmill.sources.triples import KnowledgeGraph
from graphmill.tasks.triples import unseen_sample
from graphmill.training.completion.splits import queries_of

_FOLDS = 4
_ENOUGH = 4000  # queries, to choose by
_EPOCHS, _RATE = 8, 5e-3


def fit_ranker(ranks: Ranks, start: Ranker, lists: Shortlists, how: tuple[int, float, int], among: Array) -> Ranker:
    """On the first rank, which has the lists. `how` are the epochs, the rate and the seed."""
    return Ranker(on_first_rank(ranks, lambda: (None, start.fitted(lists, np.flatnonzero(among), *how).weights))[1])


class Validation:
    """The queries fall into folds. If one is enough to choose by, the rankers learn from the others. Else each fold is
    ranked by a ranker that the others have fitted, and the last ranker learns from them all."""

    def __init__(self, graph: KnowledgeGraph, facts: Facts, most: int, seed: int) -> None:
        self.triples, self.seed = unseen_sample(graph, "valid", most, seed)[0], seed
        self._queries, self._answers = queries_of(facts, graph, self.triples)
        self._others = true_answers(self.triples, graph.known(), graph.entities)
        different, places = distinct(self._queries)
        self._lots = np.random.default_rng(seed).random(len(different.anchors))[places]
        self._folds = (self._lots * _FOLDS).astype(np.int64)
        self._is_large = len(places) >= _FOLDS * _ENOUGH

    def ranks(self, completer: Completer, model: str, fold: int | None = None) -> Array:
        """Of the queries that choose."""
        fold = 0 if self._is_large else fold
        rows = np.arange(len(self._folds)) if fold is None else np.flatnonzero(self._folds == fold)
        return completer.ranks(model, take(self._queries, rows), self._answers[rows], self._others[rows])

    def fit(self, completer: Completer, model: str, start: Ranker) -> tuple[Ranker, Array]:
        """The ranker of RULES or of BLEND, and its `ranks`."""
        rows = np.flatnonzero(self._folds >= self._is_large)
        lists, places = completer.examples(
            take(self._queries, rows), self._answers[rows], self._others[rows], model == BLEND
        )
        folds, ranks = np.empty(len(lists.labels), np.int64), np.empty(len(self._folds))
        folds[places], has_answer = self._folds[rows], (lists.labels == 1).any(1)
        fit = partial(fit_ranker, completer.job, start, lists, (_EPOCHS, _RATE, self.seed))
        for fold in [0] if self._is_large else np.unique(self._folds).tolist():
            ranker = fit(has_answer & (folds != fold))
            trying = replace(completer, rankers={**completer.rankers, model: ranker})
            ranks[self._folds == fold] = self.ranks(trying, model, fold)
        if self._is_large:
            return ranker, ranks[self._folds == 0]
        return fit(has_answer), ranks

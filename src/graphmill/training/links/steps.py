"""Held-out links as a stream meets them: a slice at a time, each asked of the counts of all that came before it.

A ranker that learned to look weeks ahead would make too little of what happened yesterday.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from graphmill.kernels.cpu.jit import Array
from graphmill.kernels.cpu.paths.products import Csr
from graphmill.models.recommender import Pairs, batches, keys
from graphmill.retrieval.index import LinkIndex
from graphmill.retrieval.later_links import extended
from graphmill.retrieval.neighbors import float_times
from graphmill.sources.edge_lists import EdgePairs
from graphmill.store import TIME
from graphmill.tasks.examples.link_snapshots import Snapshot
from graphmill.tasks.link_evaluation import Intervals
from graphmill.tasks.targets import Metrics
from graphmill.training.links.examples import Queries
from graphmill.training.links.scoring import Work

_MOST_STEPS = 48  # of a snapshot, evenly apart


def steps_of(
    snapshot: Snapshot, index: LinkIndex, slice_of: Callable[[Array], Array], most: int, seed: int
) -> list[Queries]:
    """With about `most` sources in all."""
    answers, link = snapshot.answers, index.plan.link
    slices, sources = slice_of(answers.columns[TIME]), snapshot.known.node_sets[link.start].count
    counted_at = float(float_times(EdgePairs.of(snapshot.known, link.name).columns[TIME]).max(initial=0))
    every, steps = np.unique(slices), []
    for number in (chosen := every[:: -(-len(every) // _MOST_STEPS)]):
        earlier = answers.take(np.flatnonzero(slices < number))
        earlier = EdgePairs.joined([earlier, earlier.turned()]) if index.plan.undirected else earlier
        own = snapshot._replace(answers=answers.take(np.flatnonzero(slices == number)))
        now = extended(index, earlier, sources, index.targets, counted_at)
        steps.append(Queries.of(own, now, -(-most // len(chosen)), seed))
    return steps


class SteppedQueries:
    """It stands in for `HeldOutQueries`, and judges by the lists alone."""

    def __init__(self, steps: list[Queries], k: int, seed: int) -> None:
        self.index, self.k, draws = steps[0].index, k, np.random.default_rng(seed)
        self._batches = [step.batch(rows) for step in steps for rows in batches(len(step.sources))]
        self._negatives = [draws.integers(self.index.targets, size=len(one.columns)) for _, one in self._batches]
        self._wanted = Csr.stacked([wanted for _, wanted in self._batches])
        self.pairs = _pairs(self._wanted, np.concatenate(self._negatives))

    def lists(self, work: Work) -> list[Csr]:
        both = zip(self._batches, self._negatives, strict=True)
        parts = [work(signals, _pairs(wanted, negatives)) for (signals, wanted), negatives in both]
        return [Csr.stacked([*same]) for same in zip(*parts, strict=True)]

    def answers(self, lists: Csr, pair_scores: Array) -> SteppedLists:
        return SteppedLists(lists, self._wanted, self.k, pair_scores)


def _pairs(wanted: Csr, negatives: Array) -> Pairs:
    return np.tile(wanted.rows(), 2), np.append(wanted.columns, negatives)


@dataclass(frozen=True)
class SteppedLists:
    lists: Csr
    wanted: Csr
    k: int
    pair_scores: Array

    def judged(self) -> tuple[Metrics, Intervals]:
        figures = list_metrics(self.lists, self.wanted, self.k)
        return {name: float(values.mean()) if len(values) else None for name, values in figures.items()}, {}


def list_metrics(lists: Csr, wanted: Csr, k: int) -> dict[str, Array]:
    """Ranks are of each answer, among the targets that are none; the others are of each source that has an answer."""
    hits, places, rows = np.isin(keys(lists), keys(wanted)), lists.places(), lists.rows()
    earlier: Array = np.cumsum(hits) - hits
    ranks = (1 + places - earlier + earlier[lists.offsets[rows]])[hits]
    ranks = np.append(ranks, np.full(len(wanted.columns) - len(ranks), np.inf))
    asked, gains, early = wanted.sizes > 0, 1 / np.log2(np.arange(k) + 2), hits & (places < k)
    ideal = np.cumsum(gains)[np.minimum(wanted.sizes[asked], k) - 1]
    return {
        "mrr": 1 / ranks,
        "hits@1": ranks <= 1,
        f"hits@{k}": ranks <= k,
        f"recall@{k}": lists.sums(early)[asked] / wanted.sizes[asked],
        f"ndcg@{k}": lists.sums(early / np.log2(places + 2))[asked] / ideal,
    }

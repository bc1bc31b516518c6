"""The score of every entity as a query's answer, by any of the models that a search tries.

Rules and embeddings retrieve a shortlist, and a ranker orders it. All other entities follow, in the order of their
first scores. So a score depends on the query and the facts alone, and ranks, files and the server all read the same
rows.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from graphmill.kernels.cpu.jit import Array
from graphmill.kernels.cpu.rules import evidence, shortlists
from graphmill.kernels.cpu.rules.adjacency import Queries
from graphmill.kernels.cpu.rules.paths import RuleTable
from graphmill.models.completion import signals
from graphmill.models.completion.entity_scores import entity_scores
from graphmill.models.completion.facts import Facts, distinct, take
from graphmill.models.completion.ranker import Ranker, Shortlists
from graphmill.models.kge.embeddings import Embeddings
from graphmill.ranking.lists import CandidateLists
from graphmill.runtime.ranks import Ranks
from graphmill.settings.completion import BLEND, FREQUENCY, RECURRENCE, RULES
from graphmill.support.progress import progress
from graphmill.support.threads import parallel_ranges

SHORTLIST = 96
_BLOCK, _BLOCK_FLOATS = 48, 1 << 23  # queries that one thread scores at a time
_GATHERS = 16  # pieces in which the signals travel


class Coverage(NamedTuple):
    """What embeddings were trained on."""

    entities: Array  # bool
    relations: Array  # bool
    until: float = -np.inf  # the time of the latest triple. They must not answer for that time, or an earlier one.

    def suits(self, queries: Queries) -> Array:
        known = self.entities[queries.anchors] & self.relations[queries.relations >> 1]
        return np.asarray(known & (queries.before > self.until))


class Retrieved(NamedTuple):
    rows: Array  # [queries, entities] first scores
    ids: Array  # [queries, size], filled up with -1
    signals: Array  # [queries, size, signals]


@dataclass(frozen=True, eq=False)
class Completer:
    """Where the facts have only some entities as candidates, answers and embeddings are numbered as those are."""

    facts: Facts
    rules: RuleTable
    embeddings: Mapping[str, Embeddings] = field(default_factory=dict)
    coverage: Coverage | None = None
    rankers: Mapping[str, Ranker] = field(default_factory=dict)  # of RULES and of BLEND
    job: Ranks = field(default_factory=Ranks)  # They all ask alike, and divide the queries.

    def each_block(self, queries: Queries, work: Callable[[slice, Queries], object], label: str = "") -> Array:
        """Share out queries that are in the order of `distinct`. Returns a mask of those that this rank took."""
        size = min(_BLOCK, max(1, _BLOCK_FLOATS // self.facts.width))
        own: Array = np.arange(len(queries.anchors)) // size % self.job.size == self.job.rank
        with progress(label, int(own.sum()) * bool(label)) as advance:

            def one(start: int, stop: int) -> None:
                if own[start]:
                    work(slice(start, stop), take(queries, slice(start, stop)))
                    advance(stop - start)

            parallel_ranges(one, len(own), size)
        return own

    def scores(self, model: str, queries: Queries) -> Array:
        """float32 [queries, candidates], for one block. `shortlists` has the levels of those that are no candidates."""
        if model in (FREQUENCY, RECURRENCE):
            return self._demoted(self._frequencies(queries, model == RECURRENCE), queries)
        if model == RULES:
            return self._ranked(queries, False)
        assert self.coverage
        suits = self.coverage.suits(self._by_column(queries))
        if RULES not in self.rankers and not self.facts.timed:  # Then new entities go by the rows of their triples.
            suits = self.coverage.relations[queries.relations >> 1]
        if not suits.any():
            return self.scores(self.fallback, queries)
        if not suits.all():
            rows = np.empty((len(suits), self.facts.width), np.float32)
            for some in suits, ~suits:
                rows[some] = self.scores(model, take(queries, some))
            return rows
        if model == BLEND:
            return self._ranked(queries, True)
        rows = entity_scores(own := self.embeddings[model], queries.relations, self._by_column(queries).anchors)
        return self._demoted(np.add(rows, np.float32(own.bias), out=rows), queries)

    @property
    def fallback(self) -> str:
        """What answers where embeddings cannot."""
        return RULES if RULES in self.rankers else RECURRENCE if self.facts.timed else FREQUENCY

    def ranks(self, model: str, queries: Queries, answers: Array, others: CandidateLists, label: str = "") -> Array:
        """Of each query's answer among all entities but its `others`. A tie counts half."""
        different, places = distinct(queries)
        order, ranks = np.argsort(places, kind="stable"), np.empty(len(places))
        ascending = places[order]

        def rank(span: slice, block: Queries) -> None:
            rows = self.scores(model, block)
            for at in order[slice(*ascending.searchsorted([span.start, span.stop]))].tolist():
                row, passed = rows[places[at] - span.start], others.ids[others.starts[at] : others.stops[at]]
                level, passed = row[answers[at]], row[passed[passed != answers[at]]]
                ahead = np.count_nonzero(row > level) - np.count_nonzero(passed > level)
                ranks[at] = (1 + ahead + np.count_nonzero(row >= level) - np.count_nonzero(passed >= level)) / 2

        self.job.all_gather_rows(ranks, np.flatnonzero(self.each_block(different, rank, label)[places]))
        return ranks

    def examples(
        self, queries: Queries, answers: Array, others: CandidateLists, blend: bool
    ) -> tuple[Shortlists, Array]:
        """A list for each different query, and the place of each query among them. `others` are not called wrong.

        Only the first rank gets the signals of all.
        """
        different, places = distinct(queries)
        count, size = len(different.anchors), min(SHORTLIST, self.facts.width)
        width = signals.OF_RULES + blend * signals.OF_AN_EMBEDDING * len(self.embeddings)
        ids, found = np.empty((count, size), np.int64), np.empty((count, size, width), np.float16)

        def retrieve(span: slice, block: Queries) -> None:
            _, ids[span], found[span] = self.retrieve(block, blend)

        own = np.flatnonzero(self.each_block(different, retrieve, "shortlists"))
        self.job.all_gather_rows(ids, own)
        for some in np.array_split(own, _GATHERS) if self.job.size > 1 else ():
            found[np.concatenate(self.job.gather(some))] = np.concatenate(self.job.gather(found[some]))
        passed = (ids < 0) | others[np.unique(places, return_index=True)[1]].contain(ids)
        labels = np.where(CandidateLists.of(places, answers, count).contain(ids), 1, -1 * passed).astype(np.int8)
        if blend and self.coverage:
            labels[~(self.coverage.entities[ids] & self.coverage.suits(self._by_column(different))[:, None])] = -1
        return Shortlists(found, different.relations, labels), places

    def retrieve(self, queries: Queries, blend: bool) -> Retrieved:
        models = [*self.embeddings.values()] * blend
        scores = [entity_scores(model, queries.relations, self._by_column(queries).anchors) for model in models]
        rows = self._demoted(_mean(scores) if blend else self._frequencies(queries, False), queries)
        ids = np.full((len(rows), min(SHORTLIST, self.facts.width)), -1)
        found = np.zeros((*ids.shape, shortlists.COLUMNS), np.float32)
        shortlists.shortlist(self.facts.adjacency, self.rules, queries, self.facts.work, rows, ids, found)
        found = signals.of_rules(found)
        if blend and self.coverage:
            counts = (ids >= 0) & self.coverage.entities[ids]
            scores = [np.where(counts, np.take_along_axis(own, ids, 1), -np.inf) for own in scores]
            found = np.concatenate([found, signals.of_embeddings(models, scores, self._by_column(queries), ids)], 2)
        return Retrieved(rows, ids, found)

    def trace(self, queries: Queries, answer: int) -> Array:
        """For one query, a row for each rule that reaches `answer`, as `evidence` notes them."""
        work = self.facts.work
        work.state[evidence.TARGET] = answer
        try:
            self.retrieve(queries, blend=False)
            return np.array(work.trace[: work.state[evidence.TRACES]])
        finally:
            work.state[evidence.TARGET] = -1

    def _ranked(self, queries: Queries, blend: bool) -> Array:
        """A listed entity's score is the log of its share of the list. The rules alone judge those without
        embeddings."""
        rows, ids, found = self.retrieve(queries, blend)

        def shares(model: str, among: Array) -> Array:
            return signals.log_shares(np.where(among, self.rankers[model].scores(found, queries.relations), -np.inf))

        listed = ids >= 0
        if blend and self.coverage and (new := listed & ~self.coverage.entities[ids]).any():
            by_rules = shares(RULES, listed)
            left = np.log(np.maximum((np.exp(by_rules) * ~new).sum(1, keepdims=True), np.float32(1e-30)))
            scores = np.where(new, by_rules, shares(BLEND, listed & ~new) + left * new.any(1, keepdims=True))
        else:
            scores = shares(BLEND if blend else RULES, listed)
        scores, (query, place) = np.maximum(scores, -60), listed.nonzero()
        rows[query, ids[query, place]] = shortlists.KNOWN
        shifts = np.where(listed, scores, 0).min(1) - 1 - np.maximum(rows.max(1), -shortlists.LIMIT)
        np.add(rows, shifts[:, None], out=rows, where=rows > shortlists.ELIGIBLE)
        rows[query, ids[query, place]] = scores[query, place]
        return rows

    def _frequencies(self, queries: Queries, recurrence: bool) -> Array:
        rows = np.empty((len(queries.anchors), self.facts.width), np.float32)
        shortlists.frequencies(self.facts.adjacency, queries, recurrence, rows)
        return rows

    def _by_column(self, queries: Queries) -> Queries:
        return queries._replace(anchors=self.facts.adjacency.columns[queries.anchors].astype(np.int64))

    def _demoted(self, rows: Array, queries: Queries) -> Array:
        shortlists.demote(self.facts.adjacency, queries, self.facts.work, rows)
        return rows


def _mean(scores: Sequence[Array]) -> Array:
    total = scores[0] * np.float32(1 / len(scores))
    for own in scores[1:]:
        total += own * np.float32(1 / len(scores))
    return total

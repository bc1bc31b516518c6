"""A stream's triples as the `Facts` of its rules. They are built once, and each slice is added to them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from graphmill.kernels.cpu.jit import Array
from graphmill.kernels.cpu.rules.adjacency import Queries
from graphmill.models.completion.facts import Facts
from graphmill.models.completion.growing import grown
from graphmill.ranking.known import true_answers
from graphmill.ranking.lists import CandidateLists
from graphmill.runtime.keyed_columns import KeyedColumns
from graphmill.sources.segment_reader import SegmentReader
from graphmill.sources.triples import Triples
from graphmill.store.records import Records
from graphmill.tasks.triples import sample_triples


class Questions(NamedTuple):
    """Those of triples that are not yet facts. Answers are numbered as the candidates are."""

    facts: Facts  # with their candidates
    entities: Array  # the candidates' names
    relations: list[str]
    queries: Queries
    answers: Array
    others: CandidateLists  # each query's answers among all of the triples
    unknown: float  # the share of the triples with an end that has no fact

    @property
    def ranked(self) -> tuple[Queries, Array, CandidateLists]:
        return self.queries, self.answers, self.others


class StreamFacts:
    """Entities, and relations after the run's, are numbered as they first appear. So a restart has the same numbers."""

    def __init__(self, relations: list[str], unit: float, timed: bool, since: int) -> None:
        self.since = self.until = since
        self.entities, self.relations = KeyedColumns({}), KeyedColumns({})
        self.relations.add(relations)
        none = np.zeros(0, np.int32)
        self.facts = Facts(Triples(none, none, none, times=none if timed else None), 0, len(relations), None, unit)
        self._last_named, self._mentions = np.zeros(0, np.int64), 0

    def extend(self, history: SegmentReader, stop: int, types_of: Callable[[Array], Array]) -> Triples:
        """With all that arrived before `stop`. Returns what that added."""
        parts, self.until = arrived(history, self.until, stop) or [Records()], stop
        triples = Triples.joined([_numbered(one, self.entities.ensure, self.relations.ensure) for one in parts])
        self.facts.add(triples, self.entities.count, self.relations.count, triples.times)
        ends = np.column_stack([triples.heads, triples.tails]).ravel()
        self._last_named = grown(self._last_named, self.entities.count)
        np.maximum.at(self._last_named, ends, self._mentions + np.arange(len(ends)))
        self._mentions += len(ends)
        self.facts.set_types(named := np.unique(ends), types_of(self.entities["ids"][named]))
        return triples

    def questions(
        self, records: Records, others: int | None, most: int | None, seed: int, withhold: bool = False
    ) -> Questions:
        """Of at `most` so many triples. The candidates are their entities, and so many `others`: those that were last
        named. With `withhold`, only the latter are listed, so that being listed does not give an answer away."""
        count, entities, relations = self.entities.count, _Numbering(self.entities), _Numbering(self.relations)
        every = triples = replace(_numbered(records, entities.numbers, relations.numbers), times=None)
        sizes = count + len(entities.new), self.relations.count + len(relations.new)
        if not self.facts.timed:
            triples = every[np.flatnonzero(~self.facts.among(np.zeros(0), *sizes).have(every))]
        triples = sample_triples(triples, most, seed)
        recent = np.arange(count)
        if others is not None and others < count:
            recent = np.argpartition(self._last_named[:count], -others)[-others:]
        candidates = np.unique(np.concatenate([recent, triples.heads, triples.tails]))
        withheld = np.flatnonzero(~np.isin(candidates, recent)) if withhold else None
        facts, (old, new) = (
            self.facts.among(candidates, *sizes, withheld),
            np.split(candidates, [candidates.searchsorted(count)]),
        )
        names, columns = np.append(self.entities["ids"][old], entities.new[new - count]), facts.adjacency.columns
        keys, answers = (array.ravel() for array in triples.queries(facts.entities))
        listed = every[np.flatnonzero(np.minimum(columns[every.heads], columns[every.tails]) >= 0)]
        true = true_answers(triples, [listed], facts.entities)
        rivals = replace(true, ids=columns[true.ids].astype(np.int64))
        unknown = np.count_nonzero(np.maximum(triples.heads, triples.tails) >= count) / max(1, len(triples))
        kinds = [*self.relations["ids"], *relations.new]
        return Questions(facts, names, kinds, facts.queries(keys), columns[answers].astype(np.int64), rivals, unknown)


class _Numbering:
    """Names that are not `known` get the next numbers, and `known` stays as it is."""

    def __init__(self, known: KeyedColumns) -> None:
        self._known, self.new = known, np.zeros(0, object)

    def numbers(self, names: Sequence[str]) -> Array:
        found = self._known.find(names)
        self.new = np.array(names, object)[found < 0]
        found[found < 0] = self._known.count + np.arange(len(self.new))
        return found


def arrived(history: SegmentReader, start: int, stop: int) -> list[Records]:
    """The triples of each segment that has any from `start` up to `stop`."""
    parts = [segment.records for segment in history.segments]
    spans = (slice(*one.edge_times.searchsorted([max(start, history.since), stop])) for one in parts)
    return [one.select(edges=span) for one, span in zip(parts, spans, strict=True) if span.start < span.stop]


def _numbered(
    records: Records, entities: Callable[[Sequence[str]], Array], relations: Callable[[Sequence[str]], Array]
) -> Triples:
    """Those are asked for the numbers of different names, in the order of the rows."""
    found = []
    for codes, names, numbers in (
        (np.column_stack([records.sources, records.targets]).ravel(), records.ids, entities),
        (records.relations, records.relation_names, relations),
    ):
        used, firsts, places = np.unique(codes, return_index=True, return_inverse=True)
        order, own = np.argsort(firsts), np.empty(len(used), np.int32)
        own[order] = numbers(names.take(used[order]).to_pylist())
        found.append(own[places])
    return Triples(found[0][::2], found[1], found[0][1::2], times=records.edge_times)

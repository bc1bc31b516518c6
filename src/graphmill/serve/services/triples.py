"""Requests about a knowledge graph: their limits, and the index that narrows their candidates."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from graphmill.kernels.cpu.jit import Array
from graphmill.prediction.base import Predictor
from graphmill.prediction.id_tables import IdTable
from graphmill.prediction.kge.display import display_names, with_names
from graphmill.prediction.kge.explanation import explain_one, explain_triple
from graphmill.prediction.kge.predictor import BLANK, PARTS, TripleNames, TriplePredictor
from graphmill.prediction.names import DisplayNames
from graphmill.ranking.lists import CandidateLists
from graphmill.ranking.top_k import TopK
from graphmill.serve import messages
from graphmill.serve.index import SearchSpace
from graphmill.serve.limits import Refused
from graphmill.serve.services.base import (
    IdResolver,
    QueryNodes,
    Service,
    ServiceContext,
    as_refusal,
    check_work,
    matches,
    sample_rows,
)
from graphmill.sources.triples import query_keys
from graphmill.support.errors import InputError

_MOST_TYPES_LISTED = 1000


class KnowledgeService(Service):
    """What the services of any model of triples share."""

    def __init__(self, predictor: Predictor, context: ServiceContext) -> None:
        assert isinstance(predictor, TripleNames)
        super().__init__(predictor, context)
        self._entities, self._relations = predictor.tables.values()
        self.names = display_names(predictor, context.names, context.encoding)
        self._entity_types = predictor.types

    def form(self, route: str) -> messages.Form:
        form = super().form(route)
        if route in ("complete", "explain"):
            form.types |= {part: [(self._relations if part == "relation" else self._entities).name] for part in PARTS}
        if route == "complete":
            form.options["exclude_known"] = []
            if 0 < len(self._entity_types) <= _MOST_TYPES_LISTED:
                form.options["candidate_type"] = self._entity_types.arrow.to_pylist()
        return form

    def rankings(
        self, query_nodes: QueryNodes, id_table: IdTable, best: TopK, exact: bool, resolver: IdResolver
    ) -> messages.Rankings:
        results = [*map(messages.Ranking, query_nodes.ids, named_matches(id_table, best, self.names))]
        return messages.Rankings(self.version, exact, results, resolver.unknown)

    def _asked(self, request: messages.Predict, resolver: IdResolver) -> tuple[list[messages.Id], Array]:
        self.check_one_of(request)
        if request.ids is None:
            raise Refused("a knowledge graph predicts by `ids`. To score a triple, use /v1/complete.")
        return resolver.known(self._entities, request.ids)


class TripleService(KnowledgeService):
    # One reads the whole table for each relation, and the other needs the store. They have the kernels of the rest.
    cold_routes = "predict", "explain"

    def __init__(self, predictor: TriplePredictor, context: ServiceContext) -> None:
        super().__init__(predictor, context)
        self._predictor = predictor
        self._space = SearchSpace(
            "completions", predictor.decoder.similarity or "", self._entities, self._sample_vectors
        )

    def examples(self) -> dict[str, list[dict[str, Any]]]:
        head, relation = self._entities.example, self._relations.example
        tail = self._entities.ids(np.array([len(self._entities.rows) - 1]))[0]
        triples = [{"head": head, "relation": relation}, {"head": head, "relation": relation, "tail": tail}]
        return {
            "complete": [{"triples": [triple]} for triple in triples],
            "similar": [{"ids": [head]}],
            "embed": [{"ids": [head]}],
            "predict": [{"ids": [head]}],
            "explain": [{"triples": triples[1:]}, {"ids": [head]}],
        }

    def predict(self, request: messages.Predict) -> messages.Predictions:
        ids, heads = self._asked(request, resolver := IdResolver(request))
        check_work(len(ids), len(self._relations.rows) * self._entities.rows.size)
        rows = with_names(self._predictor.predictions(self._entities.ids(heads)), self.names).to_pylist()
        as_asked = [row | {"id": one} for row, one in zip(rows, ids, strict=True)]
        return messages.Predictions(self.version, as_asked, resolver.unknown)

    def complete(self, request: messages.Complete) -> messages.Completions:
        self.check_one_of(request)
        self.check_k(request.k, len(request.triples))
        resolver = IdResolver(request)
        triples, queries = read_triples(request, self._entities, self._relations, resolver)
        results = [messages.Completion(one.head, one.relation, one.tail, None, []) for one in triples]
        wants_relation, wants_entity = queries[:, 1] == BLANK, (queries[:, ::2] == BLANK).any(1)
        exact = True
        if len(rows := np.flatnonzero(wants_entity)):
            best, exact = self._best_entities(queries[rows], request, resolver)
            for at, found in zip(rows, named_matches(self._entities, best, self.names), strict=True):
                results[at].matches = found
        if len(rows := np.flatnonzero(wants_relation)):
            best = self._best_relations(queries[rows], request, resolver)
            for at, found in zip(rows, named_matches(self._relations, best, self.names), strict=True):
                results[at].matches = found
        if len(rows := np.flatnonzero(~(wants_entity | wants_relation))):
            for at, score in zip(rows, self._predictor.scores(queries[rows]).tolist(), strict=True):
                results[at].score = score
        return messages.Completions(self.version, exact, results, resolver.unknown)

    def explain(self, request: messages.Explain) -> messages.Explanations:
        self.check_explain(request, "ids", "triples")
        resolver, predictor = IdResolver(request), self._predictor
        with _needing_the_store("an explanation"):
            predictor.known.learned(np.zeros(1, np.int64))
        if request.ids is not None:
            ids, entities = resolver.known(self._entities, request.ids)
            with as_refusal():
                found = [explain_one(predictor, own, request.k) for own in self._entities.ids(entities)]
            found = [row | {"id": one} for one, row in zip(ids, found, strict=True)]
        elif ((triples := read_triples(request, self._entities, self._relations, resolver)[1]) == BLANK).any():
            raise Refused("embeddings explain a whole triple. Find its missing part with /v1/complete.")
        else:
            found = [explain_triple(predictor, triple, request.k) for triple in triples]
        if names := self.names:
            for fact in (fact for row in found for fact in (row["triple"], *row["support"])):
                fact |= {f"{part}_name": names.of([fact[part]])[0].as_py() for part in PARTS}
        return messages.Explanations(self.version, found, resolver.unknown)

    def _best_entities(self, queries: Array, request: messages.Complete, resolver: IdResolver) -> tuple[TopK, bool]:
        predictor, exclude = self._predictor, CandidateLists.empty(len(queries))
        if request.exclude_known:
            with _needing_the_store("`exclude_known`"):
                exclude = predictor.known_answers(queries, indexed=True)
        among = entity_candidates(predictor, self._entities, request, resolver)

        def vectors() -> Array:
            return predictor.decoder.query_vectors(predictor.keys(queries))

        def exactly(rows: slice, some: Array | None) -> TopK:
            return predictor.best_entities(queries[rows], request.k, exclude[rows], some)

        return self.best(self._space, vectors, exclude.sizes, exactly, among, request)

    def _best_relations(self, queries: Array, request: messages.Complete, resolver: IdResolver) -> TopK:
        among = resolver.among(self._relations, request.candidates)
        count = len(self._relations.rows if among is None else among)
        check_work(len(queries), 64 * count * self._relations.width)  # Each pair gathers its own rows.
        with _needing_the_store("`exclude_known`"):
            known = self._predictor.known.touching(queries[:, 0], indexed=True) if request.exclude_known else []
        return self._predictor.best_relations(queries, request.k, known, among)

    def _sample_vectors(self) -> Array:
        counts = len(self._entities.rows), len(self._relations.rows), 2
        anchors, relations, asks_head = (sample_rows(count, stream) for stream, count in enumerate(counts))
        return self._predictor.decoder.query_vectors(query_keys(anchors, relations, asks_head, counts[0]))


def read_triples(
    request: messages.Complete | messages.Explain, entities: IdTable, relations: IdTable, resolver: IdResolver
) -> tuple[list[messages.Triple], Array]:
    """Those whose ids are all known, and their numbers."""
    triples = request.triples or []
    for at, triple in enumerate(triples):
        if [getattr(triple, part) for part in PARTS].count(None) > 1:
            raise Refused(f"triples[{at}] lacks more than one part. Give two of head, relation and tail, or all.")
    queries, is_known = np.full((len(triples), 3), BLANK), np.ones(len(triples), bool)
    for column, part in enumerate(PARTS):
        rows = [at for at, triple in enumerate(triples) if getattr(triple, part) is not None]
        table = relations if part == "relation" else entities
        queries[rows, column] = resolver.numbers(table, [getattr(triples[at], part) for at in rows])
        is_known[rows] &= queries[rows, column] >= 0
    queries = queries[is_known]
    if (
        isinstance(request, messages.Complete)
        and (queries[:, 1] == BLANK).any()
        and (request.candidate_type is not None or (request.candidates and (queries[:, ::2] == BLANK).any()))
    ):
        raise Refused("the candidates are entities, and a triple asks for its relation. Ask for it apart.")
    return [triples[at] for at in np.flatnonzero(is_known)], queries


def entity_candidates(
    model: TripleNames, entities: IdTable, request: messages.Complete, resolver: IdResolver
) -> Array | None:
    among = resolver.among(entities, request.candidates)
    if request.candidate_type is None:
        return among
    with as_refusal():
        typed = model.of_types([request.candidate_type])
    return typed if among is None else np.intersect1d(among, typed)


def named_matches(id_table: IdTable, best: TopK, names: DisplayNames | None) -> list[list[messages.Match]]:
    found = matches(id_table, best)
    if names and (flat := [match for own in found for match in own]):
        for match, name in zip(flat, names.of(match.id for match in flat).to_pylist(), strict=True):
            match.name = name
    return found


@contextmanager
def _needing_the_store(what: str) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise Refused(f"{what} needs the run's store, which is gone. Start the server with --store.") from None

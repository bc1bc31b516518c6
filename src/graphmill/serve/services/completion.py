"""Requests to a search on triples. Every answer is exact: no index can narrow what rules retrieve."""

from __future__ import annotations

from typing import Any

import numpy as np

from graphmill.kernels.cpu.jit import Array
from graphmill.prediction.completion.explanation import Explainer
from graphmill.prediction.completion.predictor import RELATIONS_TRIED, ROLES_TRIED, Choice, CompletionPredictor
from graphmill.prediction.kge.display import with_names
from graphmill.prediction.kge.predictor import BLANK
from graphmill.serve import messages
from graphmill.serve.limits import Refused
from graphmill.serve.services.base import IdResolver, QueryNodes, ServiceContext, as_refusal, check_work
from graphmill.serve.services.triples import (
    KnowledgeService,
    entity_candidates,
    named_matches,
    read_triples,
)

_RULES_WORK = 1 << 25  # of one query, as multiplications that take as long


class CompletionService(KnowledgeService):
    takes_times = True

    def __init__(self, predictor: CompletionPredictor, context: ServiceContext, as_of: str | None) -> None:
        super().__init__(predictor, context)
        self._predictor, self._usual_time = predictor, predictor.time_of(as_of, "--as-of")
        floats = sum(model.entities.width for model in predictor.completer.embeddings.values())
        self._work = _RULES_WORK + predictor.graph.entities * (128 + floats)

    def examples(self) -> dict[str, list[dict[str, Any]]]:
        train = self._predictor.graph.train
        head, tail = self._entities.ids(np.array([train.heads[0], train.tails[0]]))
        query = {"head": head, "relation": self._relations.ids(train.relations[:1])[0]}
        own: dict[str, Any] = {
            "complete": [{"triples": [query]}, {"triples": [query | {"tail": tail}]}],
            "predict": [{"ids": [head]}],
        }
        own["explain"] = [{"triples": [query | {"tail": tail}]}]
        return own | (super().examples() if self._entities.width else {})

    def form(self, route: str) -> messages.Form:
        form = super().form(route)
        if not self._predictor.search.timed:
            form.options.pop("at", None)
        return form

    def query_nodes(self, request: messages.AboutNodes, id_table: Any, resolver: IdResolver) -> QueryNodes:
        if not id_table.width:
            raise Refused(f"this model {self._predictor.lacks_embeddings('rules', 'embeddings')}")
        return super().query_nodes(request, id_table, resolver)

    def predict(self, request: messages.Predict) -> messages.Predictions:
        ids, entities = self._asked(request, resolver := IdResolver(request))
        check_work(len(ids), ROLES_TRIED * self._work)
        table = with_names(self._predictor.about(entities, self._time(request.at), Choice(1)), self.names)
        found = {str(row["id"]): row for row in table.drop_columns("rank").to_pylist()}
        rows = [found.get(str(own), {"prediction": None, "score": None}) for own in self._entities.ids(entities)]
        as_asked = [{"id": one} | row | {"id": one} for one, row in zip(ids, rows, strict=True)]
        return messages.Predictions(self.version, as_asked, resolver.unknown)

    def complete(self, request: messages.Complete) -> messages.Completions:
        self.check_one_of(request)
        self.check_k(request.k, len(request.triples))
        predictor, resolver, time = self._predictor, IdResolver(request), self._time(request.at)
        triples, queries = read_triples(request, self._entities, self._relations, resolver)
        results = [messages.Completion(one.head, one.relation, one.tail, None, []) for one in triples]
        wants_relation, wants_entity = queries[:, 1] == BLANK, (queries[:, ::2] == BLANK).any(1)
        tried = 2 * min(max(RELATIONS_TRIED, request.k), predictor.graph.relations)
        check_work(len(queries), self._work * (tried if wants_relation.any() else 1))
        for wants, table in (wants_entity, self._entities), (wants_relation, self._relations):
            if not len(rows := np.flatnonzero(wants)):
                continue
            if table is self._entities:
                find, among = predictor.best_entities, entity_candidates(predictor, table, request, resolver)
            else:
                find, among = predictor.best_relations, resolver.among(table, request.candidates)
            best, known = find(
                queries[rows], np.full(len(rows), time), Choice(request.k, not request.exclude_known, among)
            )
            for at, found, marks in zip(rows, named_matches(table, best, self.names), known.tolist(), strict=True):
                results[at].matches = found
                for match, mark in zip(found, marks, strict=False):
                    match.known = mark
        if len(rows := np.flatnonzero(~(wants_entity | wants_relation))):
            for at, score in zip(rows, predictor.scores(queries[rows], time)[0].tolist(), strict=True):
                results[at].score = score
        return messages.Completions(self.version, True, results, resolver.unknown)

    def explain(self, request: messages.Explain) -> messages.Explanations:
        self.check_explain(request, "ids", "triples")
        resolver, time = IdResolver(request), self._time(request.at)
        explainer = Explainer(self._predictor, self.names, request.k)
        with as_refusal():
            if request.ids is None:
                queries: Array = read_triples(request, self._entities, self._relations, resolver)[1]
                found = [explainer.of_triple(query, time) for query in queries]
            else:
                named = zip(*resolver.known(self._entities, request.ids), strict=True)
                found = [explainer.of_entity(int(entity), time) | {"id": one} for one, entity in named]
        return messages.Explanations(self.version, found, resolver.unknown)

    def _time(self, at: object) -> float:
        with as_refusal():
            return self._usual_time if at is None else self._predictor.time_of(at, "at")

"""Knowledge graphs: of a run, and of a stream's version."""

from __future__ import annotations

import threading
from collections.abc import Callable
from contextlib import nullcontext
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from graphmill.kernels.cpu.jit import Array
from graphmill.models.kge import search
from graphmill.models.kge.embeddings import Embeddings
from graphmill.models.kge.scores.base import ENTITIES, RELATIONS
from graphmill.models.kge.scores.registry import built_in
from graphmill.prediction.base import run_version
from graphmill.prediction.id_tables import IdTable, PublishedTable, StoredTable
from graphmill.prediction.kge.trained import open_run
from graphmill.ranking.known import known_answers
from graphmill.ranking.lists import CandidateLists
from graphmill.ranking.measures import Dot, Euclidean
from graphmill.ranking.scratch import Scratch
from graphmill.ranking.top_k import TopK
from graphmill.ranking.vectors import QueryVectors
from graphmill.serve import messages
from graphmill.serve.index import Space
from graphmill.serve.limits import Refused
from graphmill.serve.messages import Id
from graphmill.serve.services.base import Finder, Service, Setup, check_work, matches, sample_rows
from graphmill.settings.kge import make_settings
from graphmill.sources.ids import IdIndex
from graphmill.sources.segment_reader import SegmentReader
from graphmill.sources.triples import Triples, query_keys
from graphmill.sources.vocabularies import Vocabularies, Vocabulary
from graphmill.store.records import hash_ids, strings
from graphmill.store.segments import by_target
from graphmill.stream.executors.learner import SETTINGS
from graphmill.stream.executors.working_set import table_names
from graphmill.stream.subscriber import PublishedModel
from graphmill.support.errors import InputError, suggest

Touching = Callable[[Array], list[Triples]]  # The store's triples that have one of these entities at either end.

_PARTS = ("head", "relation", "tail")
_ASKED, _UNKNOWN = -2, -1


class TripleService(Service):
    cold_routes = ("predict",)  # It reads the whole table for each relation, with the kernels of `complete`.

    def __init__(
        self,
        version: int | str,
        embeddings: Embeddings,
        catalogues: tuple[IdTable, IdTable],
        touching: Touching,
        names: Vocabularies | None,
        setup: Setup,
    ) -> None:
        settings = embeddings.model.settings
        super().__init__(version, f"{settings.model} embeddings of a knowledge graph", catalogues, setup)
        self._embeddings, self._touching, self._names = embeddings, touching, names
        self._entities, self._relations = catalogues
        self._turn = nullcontext() if embeddings.model.threaded else threading.Lock()  # for a user's score
        indexable = settings.model not in ("custom", "transr")  # Those do not compare a vector with the rows.
        measures: dict[type, str] = {Dot: "dot", Euclidean: "l2"} if indexable else {}
        similarity = measures.get(type(embeddings.model.measure), "")
        self._space = Space("completions", similarity, self._entities, self._sample_vectors)

    def examples(self) -> dict[str, list[dict[str, Any]]]:
        head, relation = self._entities.example, self._relations.example
        tail = self._entities.ids(np.array([len(self._entities.rows) - 1]))[0]
        triples = [{"head": head, "relation": relation}, {"head": head, "relation": relation, "tail": tail}]
        return {
            "complete": [{"triples": [triple]} for triple in triples],
            "similar": [{"ids": [head]}],
            "embed": [{"ids": [head]}],
            "predict": [{"ids": [head]}],
        }

    def predict(self, request: messages.Predict) -> messages.Predictions:
        """Each entity's likeliest triple as a head, over all relations and tails."""
        self.check_one_of(request)
        if request.ids is None:
            raise Refused("a knowledge graph predicts by `ids`. To score a triple, use /v1/complete.")
        finder, relations = Finder(request), np.arange(len(self._relations.rows))
        ids, heads = finder.known(self._entities, request.ids)
        check_work(len(ids), len(relations) * self._entities.rows.size)
        rows: list[dict[str, Any]] = []
        if ids:
            keys = query_keys(heads[:, None], relations, False, len(self._entities.rows)).ravel()
            with self._turn:
                best = search.best_entities(self._embeddings, keys, 1)
            chosen = best.scores.reshape(len(ids), -1).argmax(1)
            places = np.arange(len(ids)) * len(relations) + chosen
            tails, scores = self._entities.ids(best.numbers[places, 0]), best.scores[places, 0].tolist()
            for row in zip(ids, tails, scores, self._relations.ids(chosen), strict=True):
                rows.append(dict(zip(("id", "prediction", "score", "relation"), row, strict=True)))
        return messages.Predictions(self.version, rows, finder.unknown)

    def complete(self, request: messages.Complete) -> messages.Completions:
        self.check_one_of(request)
        self.check_k(request.k, len(request.triples))
        finder = Finder(request)
        queries = self._numbers(request.triples, finder)
        kept = np.flatnonzero((queries != _UNKNOWN).all(1))
        queries, asked = queries[kept], [request.triples[at] for at in kept]
        results = [messages.Completion(one.head, one.relation, one.tail, None, []) for one in asked]
        wants_relation, wants_entity = queries[:, 1] == _ASKED, (queries[:, ::2] == _ASKED).any(1)
        if wants_relation.any() and (request.candidate_type is not None or (wants_entity.any() and request.candidates)):
            raise Refused("the candidates are entities, and a triple asks for its relation. Ask for it apart.")
        exact = True
        with self._turn:
            if len(rows := np.flatnonzero(wants_entity)):
                best, exact = self._best_entities(queries[rows], request, finder)
                for at, found in zip(rows, matches(self._entities, best), strict=True):
                    results[at].matches = found
            if len(rows := np.flatnonzero(wants_relation)):
                best = self._best_relations(queries[rows], request, finder)
                for at, found in zip(rows, matches(self._relations, best), strict=True):
                    results[at].matches = found
            if len(rows := np.flatnonzero(~(wants_entity | wants_relation))):
                scores = search.triple_scores(self._embeddings, Triples(*queries[rows].T))
                for at, score in zip(rows, scores.tolist(), strict=True):
                    results[at].score = score
        return messages.Completions(self.version, exact, results, finder.unknown)

    def _numbers(self, triples: list[messages.Triple], finder: Finder) -> Array:
        queries = np.full((len(triples), 3), _ASKED)
        for at, triple in enumerate(triples):
            if [getattr(triple, part) for part in _PARTS].count(None) > 1:
                raise Refused(f"triples[{at}] lacks more than one part. Give two of head, relation and tail, or all.")
        for column, (part, catalogue) in enumerate(
            zip(_PARTS, (self._entities, self._relations, self._entities), strict=True)
        ):
            given = [at for at, triple in enumerate(triples) if getattr(triple, part) is not None]
            queries[given, column] = finder.numbers(catalogue, [getattr(triples[at], part) for at in given])
        return queries

    def _best_entities(self, queries: Array, request: messages.Complete, finder: Finder) -> tuple[TopK, bool]:
        count, given = len(self._entities.rows), queries[:, ::2].max(1)
        keys = query_keys(given, queries[:, 1], queries[:, 0] == _ASKED, count)
        known = (
            known_answers(keys, self._touching(given), count)
            if request.exclude_known
            else CandidateLists.empty(len(keys))
        )
        among = finder.among(self._entities, request.candidates)
        if request.candidate_type is not None:
            typed = self._of_type(request.candidate_type)
            among = typed if among is None else np.intersect1d(among, typed)

        def exactly(rows: slice, some: Array | None) -> TopK:
            return search.best_entities(self._embeddings, keys[rows], request.k, known[rows], some)

        return self.best(self._space, lambda: self._vectors(keys), known.sizes, exactly, among, request)

    def _best_relations(self, queries: Array, request: messages.Complete, finder: Finder) -> TopK:
        among = finder.among(self._relations, request.candidates)
        among = np.arange(len(self._relations.rows)) if among is None else among
        if not len(among):
            return TopK.empty(len(queries))
        check_work(len(queries), 64 * len(among) * self._relations.width)  # Each pair gathers its own rows.
        known = self._touching(queries[:, 0]) if request.exclude_known else []
        return search.best_relations(self._embeddings, queries[:, 0], queries[:, 2], request.k, known, among)

    def _of_type(self, name: Id) -> Array:
        if self._names is None or self._names.entity_types is None:
            raise Refused("the entities have no types. List the `candidates` instead.")
        types = self._names.types.text.to_pylist()
        if str(name) not in types:
            raise Refused(f"no entity has the type {str(name)[:80]!r}. {suggest(str(name)[:80], types)}")
        return np.flatnonzero(self._names.entity_types == types.index(str(name)))

    def _vectors(self, keys: Array) -> Array:
        different, places = np.unique(keys, return_inverse=True)
        vectors = np.empty((len(different), self._entities.width), np.float32)
        for span, build in self._embeddings.blocks(different):
            asked = build(Scratch())
            assert isinstance(asked, QueryVectors)
            vectors[span] = asked.vectors
        return vectors[places]

    def _sample_vectors(self) -> Array:
        counts = len(self._entities.rows), len(self._relations.rows), 2
        given, relations, asks_head = (sample_rows(count, stream) for stream, count in enumerate(counts))
        return self._vectors(query_keys(given, relations, asks_head, counts[0]))


def of_run(run: Path, store: Path | None, score: str | None, setup: Setup) -> TripleService:
    answerer = open_run(run, store, score)
    names, embeddings, building = answerer.names, answerer.embeddings, threading.Lock()

    @cache
    def by_end() -> list[tuple[Triples, Array, Array]]:
        """Only `exclude_known` needs the store, so it is opened at the first such request."""
        splits, count = answerer.graph.known(), len(names.entities)
        return [(split, *by_target(ends, count)) for split in splits for ends in (split.heads, split.tails)]

    def touching(entities: Array) -> list[Triples]:
        try:
            with building:
                indexes = by_end()
        except InputError:
            raise Refused(
                "`exclude_known` needs the run's store, which is gone. Start the server with --store."
            ) from None
        return [
            split[np.concatenate([order[offsets[one] : offsets[one + 1]] for one in np.unique(entities)])]
            for split, offsets, order in indexes
        ]

    def catalogue(vocabulary: Vocabulary, rows: Array) -> StoredTable:
        ids = np.arange(vocabulary.names) if isinstance(vocabulary.names, int) else vocabulary.names
        return StoredTable(IdIndex(ids, vocabulary.what), rows)

    catalogues = catalogue(names.entities, embeddings.entities.rows), catalogue(names.relations, answerer.relation_rows)
    weights = {name: table.rows for name, table in embeddings.tables.items()} | embeddings.model.parameters()
    return TripleService(run_version(weights), embeddings, catalogues, touching, names, setup)


def of_stream(model: PublishedModel, history: SegmentReader, setup: Setup) -> TripleService | None:
    if not all(name in model.tables and len(model.rows(name)) for name in (ENTITIES, RELATIONS)):
        return None
    entities, relations = PublishedTable("entity", model, ENTITIES), PublishedTable("relation", model, RELATIONS)

    def touching(numbers: Array) -> list[Triples]:
        ids, found = strings(model.ids(ENTITIES)[numbers]), []
        for records in (segment.records for segment in history.segments):
            nodes, first = records.find(ids, hash_ids(ids)), records.edge_times.searchsorted(history.since)
            rows = first + np.flatnonzero(
                np.isin(records.sources[first:], nodes) | np.isin(records.targets[first:], nodes)
            )
            heads, tails = (
                entities.find(records.ids.take(ends[rows]).to_pylist()) for ends in (records.sources, records.targets)
            )
            codes = relations.find(records.relation_names.take(records.relations[rows]).to_pylist())
            found.append(Triples(heads, codes, tails)[np.flatnonzero((heads >= 0) & (codes >= 0) & (tails >= 0))])
        return found

    return TripleService(model.version, published_embeddings(model), (entities, relations), touching, None, setup)


def published_embeddings(model: PublishedModel) -> Embeddings:
    """Laid out as a run's, with the relations in the order of their first table."""
    settings = make_settings(model.notes[SETTINGS])
    score, names = built_in(settings), model.ids(RELATIONS)
    weights = {ENTITIES: model.rows(ENTITIES)}
    for name, width in score.widths().items():
        if name != ENTITIES:
            sides = [model.lookup(table, names) for table in table_names(score, name)]
            weights[name] = np.stack(sides, 1).reshape(-1, width)
    return Embeddings.of(score, weights)

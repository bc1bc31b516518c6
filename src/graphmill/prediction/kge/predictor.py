"""The predictor of triples, for a run and for a stream's published version.

Queries are [count, 3] numbers of head, relation and tail, with `BLANK` where the answer goes.
"""

from __future__ import annotations

import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping
from contextlib import nullcontext
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from graphmill.kernels.cpu.jit import Array
from graphmill.models.kge import search
from graphmill.models.kge.embeddings import Embeddings
from graphmill.models.kge.scores.base import ENTITIES, RELATIONS
from graphmill.models.kge.scores.registry import CustomScore, build_model, built_in
from graphmill.prediction.base import Predictor, run_version
from graphmill.prediction.id_tables import IdTable, PublishedTable, StoredTable
from graphmill.prediction.kge.known_triples import KnownTriples, SegmentTriples, StoreTriples
from graphmill.ranking.decoder import slabs
from graphmill.ranking.known import known_answers
from graphmill.ranking.lists import CandidateLists
from graphmill.ranking.neighbors import most_similar
from graphmill.ranking.top_k import TopK
from graphmill.runtime.embedding import EmbeddingTable
from graphmill.runtime.modes import NARROW
from graphmill.runtime.ranks import Ranks
from graphmill.runtime.run_folder import NAMES, RunFolder
from graphmill.settings.kge import make_settings
from graphmill.sources.ids import IdIndex
from graphmill.sources.segment_reader import SegmentReader
from graphmill.sources.triples import KnowledgeGraph, Triples, open_graph, query_keys
from graphmill.sources.vocabularies import Vocabularies, Vocabulary
from graphmill.store.records import as_text, strings
from graphmill.stream.executors.learner import SETTINGS
from graphmill.stream.executors.working_set import table_names
from graphmill.stream.subscriber import PublishedModel
from graphmill.support.errors import InputError
from graphmill.training.kge.run_files import embeddings_of, fitting_weights, read_record, stored_graph
from graphmill.training.kge.trained_triples import read_inherited

PARTS = ("head", "relation", "tail")
BLANK = -1
MAX_ANSWERS = 50_000_000  # queries times k, in one table


class TripleNames(ABC):
    """What any predictor of triples knows by name."""

    types = Vocabulary("type", 0)
    entity_types: Array | None = None

    @property
    @abstractmethod
    def names(self) -> Vocabularies: ...

    @property
    def part_names(self) -> tuple[Vocabulary, Vocabulary, Vocabulary]:
        return self.names.entities, self.names.relations, self.names.entities

    def of_types(self, types: list[Any]) -> Array:
        """The entities that have one of them."""
        if self.entity_types is None:
            raise InputError("the entities have no types. Import the triples with --types, or list the candidates.")
        return np.flatnonzero(np.isin(self.entity_types, self.types.numbers(types)))

    def among(self, names: Vocabulary, listed: Array | None, types: list[Any] | None) -> Array | None:
        """The numbers, ascending, that are listed and of one of the types. None for no limit."""
        among = None if listed is None else np.unique(listed)
        if types is not None:
            if names.what == "relation":
                raise InputError("relations have no types. Leave the type out, or list the candidates.")
            among = self.of_types(types) if among is None else np.intersect1d(among, self.of_types(types))
        if among is not None and not len(among):
            raise InputError("no candidate is left. List some, of the type that is asked for.")
        return among


class TriplePredictor(TripleNames, Predictor):
    """Ids are found in two ways, each set up on first use: `names` scans them, which suits a command that asks once,
    and `tables` hashes them."""

    def __init__(self, embeddings: Embeddings, known: KnownTriples) -> None:
        self.decoder, self.known = embeddings, known
        self.before_refit: Callable[[], TriplePredictor] | None = None  # A refit has learned the held-out triples.
        self._turn = nullcontext() if embeddings.threaded else threading.Lock()  # A user's module has state.

    @staticmethod
    def of_run(path: Path, store: Path | None = None, score: CustomScore = None) -> TriplePredictor:
        """Of a search, its best embeddings."""
        folder = RunFolder(path)
        predictor = _OfRun(latest := embeddings_of(folder, refit=True), store, score, folder)
        if (tested := embeddings_of(folder)) != latest:
            predictor.before_refit = lambda: _OfRun(tested, store, score, folder)
        return predictor

    @staticmethod
    def of_version(model: PublishedModel, segments: SegmentReader) -> TriplePredictor | None:
        """None until it has learned a triple."""
        has_rows = all(name in model.tables and len(model.rows(name)) for name in (ENTITIES, RELATIONS))
        return _OfVersion(model, segments) if has_rows else None

    @property
    def summary(self) -> str:
        return f"{self.decoder.model.settings.model} embeddings of a knowledge graph"

    @property
    def relation_rows(self) -> Array:
        return self.decoder.tables[RELATIONS].rows[:: 2 if self.decoder.model.settings.reciprocal else 1]

    def predictions(self, ids: Iterable[object]) -> pa.Table:
        """Each entity's likeliest triple as a head, over all relations and tails. The tail is the `prediction`."""
        entities, relations = self.table("entity"), self.table("relation")
        heads, count = entities.numbers(ids), len(relations.rows)
        chosen, best = np.empty(len(heads), np.int64), TopK.empty(len(heads), 1)
        for slab in slabs(len(heads), count):
            keys = query_keys(heads[slab, None], np.arange(count), False, len(entities.rows)).ravel()
            with self._turn:
                found = search.best_entities(self.decoder, keys, 1)
            chosen[slab] = found.scores.reshape(-1, count).argmax(1)
            found = found[np.arange(0, len(keys), count) + chosen[slab]]
            best.numbers[slab], best.scores[slab] = found.numbers, found.scores
        tails = {"prediction": entities.ids(best.numbers[:, 0]), "score": best.scores[:, 0]}
        return pa.table({"id": entities.ids(heads), **tails, "relation": relations.ids(chosen)})

    def scores(self, triples: Array) -> Array:
        with self._turn:
            return search.triple_scores(self.decoder, Triples(*triples.T))

    def known_answers(self, queries: Array, indexed: bool = False) -> CandidateLists:
        """Of queries for entities."""
        triples = self.known.touching(queries[:, ::2].max(1), indexed)
        return known_answers(self.keys(queries), triples, self.decoder.entities.count)

    def best_entities(self, queries: Array, k: int, exclude: CandidateLists | None, among: Array | None) -> TopK:
        with self._turn:
            return search.best_entities(self.decoder, self.keys(queries), k, exclude, among)

    def best_relations(self, queries: Array, k: int, exclude: list[Triples], among: Array | None) -> TopK:
        among = np.arange(len(self.relation_rows)) if among is None else among
        with self._turn:
            return search.best_relations(self.decoder, queries[:, 0], queries[:, 2], k, exclude, among)

    def keys(self, queries: Array) -> Array:
        return query_keys(queries[:, ::2].max(1), queries[:, 1], queries[:, 0] == BLANK, self.decoder.entities.count)

    def complete(self, queries: Array, k: int, exclude_known: bool, among: Array | None, first: int = 0) -> pa.Table:
        """Rows of query, rank, head, relation, tail and score. The queries are numbered from `first`."""
        most = max(len(self.names.entities), len(self.names.relations)) if among is None else len(among)
        k = checked_k(k, most, len(queries))
        best = TopK.empty(len(queries), k)

        def keep(rows: Array, found: TopK) -> None:
            columns = slice(found.numbers.shape[1])
            best.numbers[rows, columns], best.scores[rows, columns] = found.numbers, found.scores

        if len(rows := np.flatnonzero(queries[:, 1] != BLANK)):
            exclude = self.known_answers(queries[rows]) if exclude_known else None
            keep(rows, self.best_entities(queries[rows], k, exclude, among))
        if len(rows := np.flatnonzero(queries[:, 1] == BLANK)):
            known = self.known.touching(queries[rows, 0], False) if exclude_known else []
            keep(rows, self.best_relations(queries[rows], k, known, among))

        query, place = (best.numbers >= 0).nonzero()
        triples = np.where(queries[query] == BLANK, best.numbers[query, place, None], queries[query])
        named = {
            part: names.take(column) for part, names, column in zip(PARTS, self.part_names, triples.T, strict=True)
        }
        return pa.table({"query": first + query, "rank": place + 1, **named, "score": best.scores[query, place]})

    def similar(
        self, names: Vocabulary, rows: Array, k: int, similarity: str, among: Array | None, first: int = 0
    ) -> pa.Table:
        """Rows of query, rank, id, similar and score."""
        table = EmbeddingTable(self.relation_rows) if names is self.names.relations else self.decoder.entities
        k = checked_k(k, len(names) if among is None else len(among), len(rows))
        best = most_similar(table, rows, k, similarity, among)
        query, place = (best.numbers >= 0).nonzero()
        named = {"id": names.take(rows[query]), "similar": names.take(best.numbers[query, place])}
        return pa.table({"query": first + query, "rank": place + 1, **named, "score": best.scores[query, place]})


class _OfRun(TriplePredictor):
    def __init__(self, folder: RunFolder, store: Path | None, score: CustomScore, outer: RunFolder) -> None:
        """`outer` says where the store is: the run itself, or the search that it belongs to."""
        record = read_record(folder)
        function = build_model(make_settings(record.settings), score, record.model)
        function.narrow = record.precision == NARROW
        self._names = names = Vocabularies.read(folder.path / NAMES)
        self.types, self.entity_types = names.types, names.entity_types
        self._weights = fitting_weights(folder, function, len(names.entities), len(names.relations))

        def graph() -> KnowledgeGraph:
            opened = open_graph(stored_graph(outer, outer.read_record(), store), Ranks())
            opened.inherited = read_inherited(folder)
            return opened

        super().__init__(Embeddings.of(function, self._weights), StoreTriples(graph))

    @property
    def names(self) -> Vocabularies:
        return self._names

    @cached_property
    def version(self) -> str:
        return run_version(self._weights)

    @cached_property
    def tables(self) -> Mapping[str, IdTable]:
        parts = (self.names.entities, self.decoder.entities.rows), (self.names.relations, self.relation_rows)
        return {names.what: StoredTable(IdIndex(names.ids, names.what), rows) for names, rows in parts}


class _OfVersion(TriplePredictor):
    def __init__(self, published: PublishedModel, segments: SegmentReader) -> None:
        """The tables are laid out as a run's, with the relations in the order of their first table."""
        function, relations = built_in(make_settings(published.notes[SETTINGS])), published.ids(RELATIONS)
        weights = {ENTITIES: published.rows(ENTITIES)}
        for name, width in function.widths().items():
            if name != ENTITIES:
                sides = [published.lookup(table, relations) for table in table_names(function, name)]
                weights[name] = np.stack(sides, 1).reshape(-1, width)
        self._published, self._version = published, published.version
        self._tables = PublishedTable("entity", published, ENTITIES), PublishedTable("relation", published, RELATIONS)
        super().__init__(Embeddings.of(function, weights), SegmentTriples(segments, *self._tables))

    @cached_property
    def names(self) -> Vocabularies:
        entities, relations = (as_text(strings(self._published.ids(name))) for name in (ENTITIES, RELATIONS))
        return Vocabularies(Vocabulary("entity", entities), Vocabulary("relation", relations))

    @property
    def version(self) -> int:
        return self._version

    @property
    def tables(self) -> Mapping[str, IdTable]:
        return {table.name: table for table in self._tables}


def checked_k(k: int, candidates: int, queries: int) -> int:
    if not isinstance(k, int | np.integer) or k < 1:
        raise InputError(f"the {k!r} best cannot be found. Give a whole number of at least 1.")
    if not queries:
        raise InputError("there is no query. Give at least one name.")
    if queries * min(k, candidates) > MAX_ANSWERS:
        raise InputError(
            f"{queries:,} queries with {k:,} answers each exceed the limit of {MAX_ANSWERS:,}. Ask for fewer."
        )
    return int(min(k, candidates))

"""From queries by number to tables of answers by name."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from graphmill.kernels.cpu.jit import Array
from graphmill.models.kge import search
from graphmill.models.kge.embeddings import Embeddings
from graphmill.models.kge.scores.base import RELATIONS
from graphmill.ranking.known import known_answers
from graphmill.ranking.neighbors import most_similar
from graphmill.ranking.top_k import TopK
from graphmill.runtime.embedding import EmbeddingTable
from graphmill.sources.triples import KnowledgeGraph, query_keys
from graphmill.sources.vocabularies import Vocabularies, Vocabulary
from graphmill.support.errors import InputError

if TYPE_CHECKING:
    import pyarrow as pa

PARTS = ("head", "relation", "tail")
ASKED = -1  # stands in a query where the answer goes
MAX_ANSWERS = 50_000_000  # queries times k, in one table


@dataclass(frozen=True, eq=False)
class Answerer:
    embeddings: Embeddings
    names: Vocabularies
    open_graph: Callable[[], KnowledgeGraph]

    @cached_property
    def graph(self) -> KnowledgeGraph:
        return self.open_graph()

    @property
    def part_names(self) -> tuple[Vocabulary, Vocabulary, Vocabulary]:
        return self.names.entities, self.names.relations, self.names.entities

    @property
    def relation_rows(self) -> Array:
        return self.embeddings.tables[RELATIONS].rows[:: 2 if self.embeddings.model.settings.reciprocal else 1]

    def among(self, names: Vocabulary, listed: Array | None, types: list[Any] | None) -> Array | None:
        """The numbers, ascending, that are listed and of one of the types. None for no limit."""
        among = None if listed is None else np.unique(listed)
        if types is not None:
            if names is self.names.relations:
                raise InputError("relations have no types. Leave the type out, or list the candidates.")
            if self.names.entity_types is None:
                raise InputError("the entities have no types. Import the triples with --types, or list the candidates.")
            typed = np.flatnonzero(np.isin(self.names.entity_types, self.names.types.numbers(types)))
            among = typed if among is None else np.intersect1d(among, typed)
        if among is not None and not len(among):
            raise InputError("no candidate is left. List some, of the type that is asked for.")
        return among

    def complete(self, queries: Array, k: int, exclude_known: bool, among: Array | None, first: int = 0) -> pa.Table:
        """`queries` is [count, 3], with one `ASKED` in each row. They are numbered from `first`."""
        import pyarrow as pa

        asked, entities = queries.argmin(1), len(self.names.entities)
        most = max(entities, len(self.names.relations)) if among is None else len(among)
        k, known = _checked(k, most, len(queries)), self.graph.known() if exclude_known else []
        numbers, scores = np.full((len(queries), k), -1), np.zeros((len(queries), k), np.float32)

        def keep(rows: Array, best: TopK) -> None:
            numbers[rows, : best.numbers.shape[1]], scores[rows, : best.numbers.shape[1]] = best.numbers, best.scores

        if len(rows := np.flatnonzero(asked != 1)):
            keys = query_keys(queries[rows, 2 - asked[rows]], queries[rows, 1], asked[rows] == 0, entities)
            struck = known_answers(keys, known, entities) if known else None
            keep(rows, search.best_entities(self.embeddings, keys, k, struck, among))
        if len(rows := np.flatnonzero(asked == 1)):
            relations = np.arange(len(self.names.relations)) if among is None else among
            keep(rows, search.best_relations(self.embeddings, queries[rows, 0], queries[rows, 2], k, known, relations))

        query, place = (numbers >= 0).nonzero()
        triples = np.where(queries[query] == ASKED, numbers[query, place, None], queries[query])
        named = {
            part: names.take(triples[:, at])
            for at, (part, names) in enumerate(zip(PARTS, self.part_names, strict=True))
        }
        return pa.table({"query": first + query, "rank": place + 1, **named, "score": scores[query, place]})

    def similar(
        self, names: Vocabulary, rows: Array, k: int, similarity: str, among: Array | None, first: int = 0
    ) -> pa.Table:
        import pyarrow as pa

        table = EmbeddingTable(self.relation_rows) if names is self.names.relations else self.embeddings.entities
        k = _checked(k, len(names) if among is None else len(among), len(rows))
        best = most_similar(table, rows, k, similarity, among)
        query, place = (best.numbers >= 0).nonzero()
        named = {"id": names.take(rows[query]), "similar": names.take(best.numbers[query, place])}
        return pa.table({"query": first + query, "rank": place + 1, **named, "score": best.scores[query, place]})


def _checked(k: int, candidates: int, queries: int) -> int:
    if not isinstance(k, int | np.integer) or k < 1:
        raise InputError(f"the {k!r} best cannot be found. Give a whole number of at least 1.")
    if not queries:
        raise InputError("there is no query. Give at least one name.")
    if queries * min(k, candidates) > MAX_ANSWERS:
        raise InputError(
            f"{queries:,} queries with {k:,} answers each exceed the limit of {MAX_ANSWERS:,}. Ask for fewer."
        )
    return int(min(k, candidates))

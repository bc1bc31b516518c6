"""What every service shares: finding ids, embeddings, and nearest neighbours."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, get_args

import msgspec
import numpy as np
import pyarrow as pa

from graphmill.kernels.cpu.jit import Array
from graphmill.prediction.base import Predictor
from graphmill.prediction.id_tables import IdTable
from graphmill.prediction.names import DisplayNames
from graphmill.ranking.lists import CandidateLists
from graphmill.ranking.neighbors import nearest
from graphmill.ranking.top_k import TopK
from graphmill.runtime.embedding import EmbeddingTable
from graphmill.serve import limits, messages
from graphmill.serve.index import Indexes, SearchSpace, best_of_each
from graphmill.serve.limits import (
    MAX_ANSWERS,
    MAX_FLOATS,
    MAX_LISTED,
    MAX_PRODUCTS,
    Limits,
    Refused,
    UnknownIds,
    check_at_most,
)
from graphmill.serve.messages import Id
from graphmill.sources.ids import find_trimmed
from graphmill.sources.spelling import Spellings
from graphmill.support.errors import InputError, suggest

_QUICK_IDS = 32
_SAMPLE = 256  # queries on which an index is tuned and measured


@dataclass(frozen=True)
class ServiceContext:
    """What outlasts a version."""

    limits: Limits
    indexes: Indexes
    names: Path | None = None  # a table of display names
    encoding: str | None = None  # its


class IdResolver:
    """Turns one request's ids into row numbers, and keeps those that it passed over."""

    def __init__(self, request: messages.Request) -> None:
        self._skips, self._unknown = request.skip_unknown, dict[Id, None]()

    @property
    def unknown(self) -> list[Id]:
        return list(self._unknown)

    def numbers(self, id_table: IdTable, ids: Sequence[Id]) -> Array:
        """With `skip_unknown`, -1 for those."""
        found = find_trimmed(id_table.find, [*map(str, ids)])
        if len(found) and found.min() < 0:
            unknown = dict.fromkeys(ids[at] for at in np.flatnonzero(found < 0).tolist())
            if not self._skips:
                raise UnknownIds(id_table.name, list(unknown), id_table.example)
            self._unknown |= unknown
        return found

    def known(self, id_table: IdTable, ids: list[Id]) -> tuple[list[Id], Array]:
        found = self.numbers(id_table, ids)
        if not self._unknown:
            return ids, found
        return [ids[at] for at in np.flatnonzero(found >= 0)], found[found >= 0]

    def links(self, request: messages.Explain, sources: IdTable, targets: IdTable) -> list[tuple[Id, int, int | None]]:
        """Each source's id and number, and the number of its target if the request names one."""
        if request.edges is None:
            ids, numbers = self.known(sources, request.ids or [])
            return [(one, number, None) for one, number in zip(ids, numbers.tolist(), strict=True)]
        ids = [pair.source for pair in request.edges]
        ends = self.numbers(sources, ids), self.numbers(targets, [pair.target for pair in request.edges])
        return [link for link in zip(ids, *(end.tolist() for end in ends), strict=True) if min(link[1:]) >= 0]

    def pairs(self, pairs: list[messages.Pair], sources: IdTable, targets: IdTable) -> tuple[list[int], Array, Array]:
        """The positions of those whose ends are known, and the ends' numbers."""
        first = self.numbers(sources, [pair.source for pair in pairs])
        second = self.numbers(targets, [pair.target for pair in pairs])
        kept = np.flatnonzero((first >= 0) & (second >= 0))
        return kept.tolist(), first[kept], second[kept]

    def among(self, id_table: IdTable, candidates: list[Id] | None) -> Array | None:
        if candidates is None:
            return None
        check_at_most(len(candidates), MAX_LISTED, "candidates")
        return np.unique(self.known(id_table, candidates)[1])


@dataclass(frozen=True)
class QueryNodes:
    """Whom a request is about."""

    ids: list[Id]
    embeddings: Array
    numbers: Array | None = None  # None for new nodes
    logits: Array | None = None  # of new nodes
    neighbors: dict[str, tuple[Array, Array]] | None = None  # of new nodes, by type: (whose, which)


class Service:
    """Nothing that it reads changes while it is served, so any number of threads may ask at once."""

    edge_types: Sequence[str] = ()
    cold_routes: Sequence[str] = ()  # not warmed up
    takes_times = takes_graphs = False  # in a request
    names: DisplayNames | None = None

    def __init__(self, predictor: Predictor, context: ServiceContext) -> None:
        self.version, self.summary, self.id_tables = predictor.version, predictor.summary, predictor.tables
        self.limits, self.indexes = context.limits, context.indexes
        self._spellings: dict[str, Spellings] = {}

    def examples(self) -> dict[str, list[dict[str, Any]]]:
        """Requests for each route that this model answers. Between them they reach all of its kernels."""
        return {route: [{"ids": [self.id_table(None).example]}] for route in ("embed", "similar")}

    def form(self, route: str) -> messages.Form:
        """A subclass adds the fields that its own requests have."""
        embeds = route in ("embed", "similar")
        options: dict[str, list[Id]] = {"k": []} if route not in ("predict", "embed") else {}
        options |= {"at": []} if self.takes_times and not embeds else {}
        options |= {"similarity": [*get_args(messages.Similarity)]} if route == "similar" else {}
        if route in ("similar", "links", "complete"):
            options |= {"candidates": []} | ({"exact": []} if self.indexes.facts() else {})
        types = [*self.id_tables] if embeds else [self.id_table(None).name]
        return messages.Form({"ids": types}, options | {"skip_unknown": []})

    def known_ids(self) -> dict[str, Callable[[], pa.Array]]:
        """By type: all the ids that any route takes."""
        return {name: table.everyone for name, table in self.id_tables.items()}

    def spellings(self, type: str) -> Spellings:
        if type not in self._spellings:  # Threads that race make the same.
            if type not in (known := self.known_ids()):
                raise Refused(f"the model has no type {type[:80]!r}. {suggest(type[:80], known)}")
            ids = known[type]()
            self._spellings[type] = Spellings(ids, self.names.of(ids, type) if self.names else None)
        return self._spellings[type]

    def suggest(self, request: messages.Suggest) -> messages.Suggestions:
        self.check_k(request.k, 1)
        found = self.spellings(request.type or self.id_table(None).name).completing(request.text, request.k)
        return messages.Suggestions(self.version, [messages.Suggestion(*one) for one in found])

    def is_quick(self, request: messages.Request) -> bool:
        """Whether it is a small lookup, which takes less than handing it to a thread would."""
        if not isinstance(request, messages.Predict | messages.Embed) or request.ids is None:
            return False
        return len(request.ids) <= _QUICK_IDS and self._is_lookup(request)

    def predict(self, request: messages.Predict) -> messages.Predictions:
        raise self._lacks("predict")

    def links(self, request: messages.Links) -> messages.Rankings:
        raise self._lacks("links")

    def complete(self, request: messages.Complete) -> messages.Completions:
        raise self._lacks("complete")

    def explain(self, request: messages.Explain) -> messages.Explanations:
        raise self._lacks("explain")

    def embed(self, request: messages.Embed) -> messages.Embeddings:
        resolver = IdResolver(request)
        query_nodes = self.query_nodes(request, self.id_table(request.type), resolver)
        rows = [*map(messages.Embedding, query_nodes.ids, query_nodes.embeddings.tolist())]
        return messages.Embeddings(self.version, rows, resolver.unknown)

    def similar(self, request: messages.Similar) -> messages.Rankings:
        resolver, id_table = IdResolver(request), self.id_table(request.type)
        query_nodes, among = self.query_nodes(request, id_table, resolver), resolver.among(id_table, request.candidates)
        numbers = query_nodes.numbers
        itself = CandidateLists.empty(len(query_nodes.ids)) if numbers is None else CandidateLists.one_each(numbers)

        def queries() -> Array:
            return id_table.rows[sample_rows(len(id_table.rows))]

        space = SearchSpace(f"{request.similarity} of {id_table.name}", request.similarity, id_table, queries)
        best, exact = self.search(space, query_nodes.embeddings, itself, among, request)
        return self.rankings(query_nodes, id_table, best, exact, resolver)

    def id_table(self, name: str | None) -> IdTable:
        if name is None:
            return next(iter(self.id_tables.values()))
        if name not in self.id_tables:
            raise Refused(f"the model has no type {name[:80]!r}. {suggest(name[:80], self.id_tables)}")
        return self.id_tables[name]

    def check_one_of(self, request: messages.Request) -> None:
        """Exactly one list of queries is given, and it is within the limit."""
        names = [name for name in ("ids", "nodes", "edges", "triples", "graphs") if name in request.__struct_fields__]
        given = [name for name in names if getattr(request, name) is not None]
        if len(given) != 1:
            has = " and ".join(given) or "no query"
            raise Refused(f"the request has {has}. Give one of {', '.join(names)}, as /v1/model shows.")
        if given == ["graphs"] and not self.takes_graphs:
            raise Refused("graphs: this model does not predict for whole graphs. Give `ids`.")
        check_at_most(len(getattr(request, given[0])), self.limits.max_batch, given[0])
        if getattr(request, "at", None) is not None and not self.takes_times:
            raise Refused("at: this model answers for one time, which a run's server takes as --as-of. Leave it out.")

    def check_explain(self, request: messages.Explain, *takes: str) -> None:
        """`takes` are the lists of queries that this model explains."""
        self.check_one_of(request)
        if all(getattr(request, name) is None for name in takes):
            raise Refused(f"this model explains its answers for `{'` or `'.join(takes)}`. Give those.")
        count = len(request.ids or request.edges or request.triples or ())
        check_at_most(count, limits.MAX_EXPLAINED, "things to explain")
        self.check_k(request.k, count)

    def query_nodes(self, request: messages.AboutNodes, id_table: IdTable, resolver: IdResolver) -> QueryNodes:
        self.check_one_of(request)
        check_at_most(len(request.ids or request.nodes or ()) * id_table.width, MAX_FLOATS, "numbers of embeddings")
        if request.ids is None:
            return self.new_nodes(request.nodes or [], id_table, resolver)
        ids, numbers = resolver.known(id_table, request.ids)
        return QueryNodes(ids, np.asarray(id_table.rows[numbers]), numbers)

    def new_nodes(self, nodes: list[messages.NewNode], id_table: IdTable, resolver: IdResolver) -> QueryNodes:
        raise Refused("this model knows only its graph's ids, and cannot answer for new nodes. Give `ids`.")

    def search(
        self,
        space: SearchSpace,
        vectors: Array,
        exclude: CandidateLists,
        among: Array | None,
        request: messages.Similar | messages.Links,
    ) -> tuple[TopK, bool]:
        """The best rows for each vector, and whether they are exact."""
        if among is None:
            _fill(space.id_table)
        table = EmbeddingTable(space.id_table.rows)

        def exactly(rows: slice, some: Array | None) -> TopK:
            return nearest(table, vectors[rows], request.k, space.similarity, exclude[rows], some)

        return self.best(space, lambda: vectors, exclude.sizes, exactly, among, request)

    def best(
        self,
        space: SearchSpace,
        vectors: Callable[[], Array],
        spare: Array,
        exactly: Callable[[slice, Array | None], TopK],
        among: Array | None,
        request: messages.Similar | messages.Links | messages.Complete,
    ) -> tuple[TopK, bool]:
        """`exactly(queries, among)` is the exact search. An index only narrows its candidates, of which each query
        may strike out `spare`."""
        queries, (rows, width) = len(spare), space.id_table.rows.shape
        self.check_k(request.k, queries)
        rows = rows if among is None else len(among)
        if not (queries and rows):
            return TopK.empty(queries), True
        index = (
            None
            if request.exact or among is not None or not space.id_table.drifts_slowly
            else self.indexes.get(space, self.version)
        )
        if index is None:
            check_work(queries, rows * width)
            return exactly(slice(None), among), True
        check_work(queries, int(index.scanned_share * rows * width))
        return best_of_each(index.shortlists(vectors(), request.k, spare, space.id_table), exactly, request.k), False

    def check_k(self, k: int, queries: int) -> None:
        if k > self.limits.max_k:
            raise Refused(f"k is over the limit of {self.limits.max_k:,}. Ask for fewer.")
        check_at_most(queries * k, MAX_ANSWERS, "matches in all")

    def rankings(
        self, query_nodes: QueryNodes, id_table: IdTable, best: TopK, exact: bool, resolver: IdResolver
    ) -> messages.Rankings:
        results = [*map(messages.Ranking, query_nodes.ids, matches(id_table, best))]
        return messages.Rankings(self.version, exact, results, resolver.unknown)

    def describe(self, name: str) -> messages.Description:
        types = [messages.TypeFacts(one.name, one.count, one.width) for one in self.id_tables.values()]
        most = {name: getattr(self.limits, name) for name in ("max_body", "max_batch", "max_k")}
        examples = self.examples()
        forms = {route: self.form(route) for route in examples}
        facts = types, list(self.edge_types), examples, self.indexes.facts(), most, forms
        return messages.Description(self.version, name, self.summary, *facts)

    def warm_up(self) -> None:
        """Compile the kernels now, or the first requests would wait for that. Searches get one candidate."""
        for route, requests in self.examples().items():
            for example in () if route in self.cold_routes else requests:
                request = msgspec.convert(example, getattr(messages, route.capitalize()))
                if route in ("links", "similar", "complete"):
                    request.k, request.candidates = 1, self._a_candidate(request)
                getattr(self, route)(request)

    def _a_candidate(self, request: messages.Request) -> list[Id]:
        return [self.id_table(None).example]

    def _is_lookup(self, request: messages.Predict | messages.Embed) -> bool:
        return isinstance(request, messages.Embed)

    def _lacks(self, route: str) -> Refused:
        routes = ", ".join(f"/v1/{name}" for name in self.examples())
        return Refused(f"this model ({self.summary}) does not answer /v1/{route}. It answers {routes}.")


@contextmanager
def as_refusal() -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise Refused(str(error)) from None


def _fill(table: IdTable) -> None:
    with as_refusal():
        unfinished = table.fill(limits.FILL_SECONDS)
    if unfinished:
        done = "{:,} of this version's {:,} nodes are computed so far".format(*unfinished)
        raise Refused(f"{done}. Ask again to go on, or list `candidates`.", 503)


def matches(id_table: IdTable, best: TopK) -> list[list[messages.Match]]:
    found = best.numbers >= 0
    flat = [*map(messages.Match, id_table.ids(best.numbers[found]), best.scores[found].tolist())]
    stops = np.cumsum(found.sum(1)).tolist()
    return [flat[start:stop] for start, stop in zip([0, *stops], stops, strict=False)]


def check_work(queries: int, products_each: int) -> None:
    if queries > (most := max(1, MAX_PRODUCTS // max(1, products_each))):
        raise Refused(f"a search of this size takes {most:,} queries at a time, not {queries:,}. Ask for fewer.")


def sample_rows(count: int, stream: int = 0) -> Array:
    return np.random.default_rng(stream).integers(count, size=_SAMPLE)

"""What every service shares: finding ids, embeddings, and nearest neighbours."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import msgspec
import numpy as np

from graphmill.ingest.encoding import Encoding
from graphmill.kernels.cpu.jit import Array
from graphmill.prediction.id_tables import IdTable
from graphmill.ranking.lists import CandidateLists
from graphmill.ranking.neighbors import nearest
from graphmill.ranking.top_k import TopK
from graphmill.runtime.embedding import EmbeddingTable
from graphmill.serve import limits, messages
from graphmill.serve.index import Indexes, Space, best_of_each
from graphmill.serve.limits import MAX_ANSWERS, MAX_FLOATS, MAX_LISTED, MAX_PRODUCTS, Limits, Refused, check_at_most
from graphmill.serve.messages import Id
from graphmill.support.errors import suggest

_QUICK_IDS = 32
_SAMPLE = 256  # queries on which an index is tuned and measured


@dataclass(frozen=True)
class Setup:
    """What outlasts a version."""

    limits: Limits
    indexes: Indexes
    encoding: Encoding | None = None  # of a stream's features, once a table has settled it


class Finder:
    """Turns one request's ids into row numbers, and keeps those that it passed over."""

    def __init__(self, request: messages.Request) -> None:
        self._skips, self._unknown = request.skip_unknown, dict[Id, None]()

    @property
    def unknown(self) -> list[Id]:
        return list(self._unknown)

    def numbers(self, catalogue: IdTable, ids: Sequence[Id]) -> Array:
        """With `skip_unknown`, -1 for those."""
        found = catalogue.find([*map(str, ids)])
        if len(found) and found.min() < 0:
            unknown = dict.fromkeys(ids[at] for at in np.flatnonzero(found < 0).tolist())
            if not self._skips:
                first, more = str(next(iter(unknown)))[:80], f", nor {len(unknown) - 1:,} more" * (len(unknown) > 1)
                remedy = f'Write ids as they were imported, such as {catalogue.example!r}, or add "skip_unknown": true.'
                raise Refused(f"no {catalogue.name} has the id {first!r}{more}. {remedy}", 404, list(unknown))
            self._unknown |= unknown
        return found

    def known(self, catalogue: IdTable, ids: list[Id]) -> tuple[list[Id], Array]:
        found = self.numbers(catalogue, ids)
        if not self._unknown:
            return ids, found
        return [ids[at] for at in np.flatnonzero(found >= 0)], found[found >= 0]

    def among(self, catalogue: IdTable, candidates: list[Id] | None) -> Array | None:
        if candidates is None:
            return None
        check_at_most(len(candidates), MAX_LISTED, "candidates")
        return np.unique(self.known(catalogue, candidates)[1])


@dataclass(frozen=True)
class Subjects:
    """Whom a request is about."""

    ids: list[Id]
    embeddings: Array
    numbers: Array | None = None  # None for new nodes
    logits: Array | None = None  # of new nodes
    neighbors: dict[str, tuple[Array, Array]] | None = None  # of new nodes, by type: (whose, which)


class Service(ABC):
    """Nothing that it reads changes while it is served, so any number of threads may ask at once."""

    edge_types: Sequence[str] = ()
    cold_routes: Sequence[str] = ()  # not warmed up

    def __init__(self, version: int | str, summary: str, catalogues: Sequence[IdTable], setup: Setup) -> None:
        self.version, self.summary, self.limits, self.indexes = version, summary, setup.limits, setup.indexes
        self.catalogues = {catalogue.name: catalogue for catalogue in catalogues}

    @abstractmethod
    def examples(self) -> dict[str, list[dict[str, Any]]]:
        """Requests for each route that this model answers. Between them they reach all of its kernels."""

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

    def embed(self, request: messages.Embed) -> messages.Embeddings:
        finder = Finder(request)
        subjects = self.subjects(request, self.catalogue(request.type), finder)
        rows = [*map(messages.Embedding, subjects.ids, subjects.embeddings.tolist())]
        return messages.Embeddings(self.version, rows, finder.unknown)

    def similar(self, request: messages.Similar) -> messages.Rankings:
        finder, catalogue = Finder(request), self.catalogue(request.type)
        subjects, among = self.subjects(request, catalogue, finder), finder.among(catalogue, request.candidates)
        numbers = subjects.numbers
        itself = CandidateLists.empty(len(subjects.ids)) if numbers is None else CandidateLists.one_each(numbers)

        def queries() -> Array:
            return catalogue.rows[sample_rows(len(catalogue.rows))]

        space = Space(f"{request.similarity} of {catalogue.name}", request.similarity, catalogue, queries)
        best, exact = self.search(space, subjects.embeddings, itself, among, request)
        return self.rankings(subjects, catalogue, best, exact, finder)

    def catalogue(self, name: str | None) -> IdTable:
        if name is None:
            return next(iter(self.catalogues.values()))
        if name not in self.catalogues:
            raise Refused(f"the model has no type {name[:80]!r}. {suggest(name[:80], self.catalogues)}")
        return self.catalogues[name]

    def check_one_of(self, request: messages.Request) -> None:
        """Exactly one list of queries is given, and it is within the limit."""
        names = [name for name in ("ids", "nodes", "edges", "triples") if name in request.__struct_fields__]
        given = [name for name in names if getattr(request, name) is not None]
        if len(given) != 1:
            has = " and ".join(given) or "no query"
            raise Refused(f"the request has {has}. Give one of {', '.join(names)}, as /v1/model shows.")
        check_at_most(len(getattr(request, given[0])), self.limits.max_batch, given[0])

    def subjects(self, request: messages.AboutNodes, catalogue: IdTable, finder: Finder) -> Subjects:
        self.check_one_of(request)
        check_at_most(len(request.ids or request.nodes or ()) * catalogue.width, MAX_FLOATS, "numbers of embeddings")
        if request.ids is None:
            return self.new_nodes(request.nodes or [], catalogue, finder)
        ids, numbers = finder.known(catalogue, request.ids)
        return Subjects(ids, np.asarray(catalogue.rows[numbers]), numbers)

    def new_nodes(self, nodes: list[messages.NewNode], catalogue: IdTable, finder: Finder) -> Subjects:
        raise Refused("this model has no stack of graph layers, so it knows only its graph's ids. Give `ids`.")

    def search(
        self,
        space: Space,
        vectors: Array,
        exclude: CandidateLists,
        among: Array | None,
        request: messages.Similar | messages.Links,
    ) -> tuple[TopK, bool]:
        """The best rows for each vector, and whether they are exact."""
        if among is None and (unfinished := space.catalogue.fill(limits.FILL_SECONDS)):
            done = "{:,} of this version's {:,} nodes are computed so far".format(*unfinished)
            raise Refused(f"{done}. Ask again to go on, or list `candidates`.", 503)
        table = EmbeddingTable(space.catalogue.rows)

        def exactly(rows: slice, some: Array | None) -> TopK:
            return nearest(table, vectors[rows], request.k, space.similarity, exclude[rows], some)

        return self.best(space, lambda: vectors, exclude.sizes, exactly, among, request)

    def best(
        self,
        space: Space,
        vectors: Callable[[], Array],
        spare: Array,
        exactly: Callable[[slice, Array | None], TopK],
        among: Array | None,
        request: messages.Similar | messages.Links | messages.Complete,
    ) -> tuple[TopK, bool]:
        """`exactly(queries, among)` is the exact search. An index only narrows its candidates, of which each query
        may strike out `spare`."""
        queries, (rows, width) = len(spare), space.catalogue.rows.shape
        self.check_k(request.k, queries)
        rows = rows if among is None else len(among)
        if not (queries and rows):
            return TopK.empty(queries), True
        index = (
            None
            if request.exact or among is not None or not space.catalogue.drifts_slowly
            else self.indexes.get(space, self.version)
        )
        if index is None:
            check_work(queries, rows * width)
            return exactly(slice(None), among), True
        check_work(queries, int(index.scanned_share * rows * width))
        return best_of_each(index.shortlists(vectors(), request.k, spare, space.catalogue), exactly, request.k), False

    def check_k(self, k: int, queries: int) -> None:
        if k > self.limits.max_k:
            raise Refused(f"k is over the limit of {self.limits.max_k:,}. Ask for fewer.")
        check_at_most(queries * k, MAX_ANSWERS, "matches in all")

    def rankings(
        self, subjects: Subjects, catalogue: IdTable, best: TopK, exact: bool, finder: Finder
    ) -> messages.Rankings:
        results = [*map(messages.Ranking, subjects.ids, matches(catalogue, best))]
        return messages.Rankings(self.version, exact, results, finder.unknown)

    def describe(self, name: str) -> messages.Description:
        types = [messages.TypeFacts(one.name, one.count, one.width) for one in self.catalogues.values()]
        most = {name: getattr(self.limits, name) for name in ("max_body", "max_batch", "max_k")}
        facts = types, list(self.edge_types), self.examples(), self.indexes.facts(), most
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
        return [self.catalogue(None).example]

    def _is_lookup(self, request: messages.Predict | messages.Embed) -> bool:
        return isinstance(request, messages.Embed)

    def _lacks(self, route: str) -> Refused:
        routes = ", ".join(f"/v1/{name}" for name in self.examples())
        return Refused(f"this model ({self.summary}) does not answer /v1/{route}. It answers {routes}.")


def matches(catalogue: IdTable, best: TopK) -> list[list[messages.Match]]:
    found = best.numbers >= 0
    flat = [*map(messages.Match, catalogue.ids(best.numbers[found]), best.scores[found].tolist())]
    stops = np.cumsum(found.sum(1)).tolist()
    return [flat[start:stop] for start, stop in zip([0, *stops], stops, strict=False)]


def check_work(queries: int, products_each: int) -> None:
    if queries > (most := max(1, MAX_PRODUCTS // max(1, products_each))):
        raise Refused(f"a search of this size takes {most:,} queries at a time, not {queries:,}. Ask for fewer.")


def sample_rows(count: int, stream: int = 0) -> Array:
    return np.random.default_rng(stream).integers(count, size=_SAMPLE)

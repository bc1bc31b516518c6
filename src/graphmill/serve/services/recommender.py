"""The requests to a run of `graphmill train --task link`."""

from __future__ import annotations

import threading
from functools import lru_cache
from typing import Any

import numpy as np

from graphmill.kernels.cpu.jit import Array
from graphmill.prediction.links.conditions import matching
from graphmill.prediction.links.explanation import explain_one
from graphmill.prediction.links.predictor import Choice, LinkPredictor
from graphmill.retrieval.signals import NewLinks
from graphmill.serve import messages
from graphmill.serve.limits import MAX_LISTED, Refused, check_at_most
from graphmill.serve.messages import Id
from graphmill.serve.services.base import IdResolver, Service, ServiceContext, as_refusal, check_work
from graphmill.sources.ids import find_trimmed
from graphmill.support.progress import quietly

_SOURCE_WORK = 1 << 24  # of one list, as multiplications that take as long
_FILTERS = 16  # whose masks are kept


class RecommenderService(Service):
    cold_routes = "embed", "similar"

    def __init__(self, predictor: LinkPredictor, context: ServiceContext) -> None:
        super().__init__(predictor, context)
        predictor.read_names(context.names, context.encoding)
        self.names = predictor.names
        self._predictor, self._context, self.edge_types = predictor, context, [predictor.plan.link.name]
        self._sources, self._targets = (predictor.table(one.what) for one in (predictor.sources, predictor.targets))
        self._popular = self._targets.ids(predictor.counts.index.by_popularity[:1])[0]
        targets = predictor.columns[predictor.targets.what]
        self._matching = lru_cache(_FILTERS)(lambda conditions: matching(targets, conditions, "where"))
        self._embeddings: Service | None = None
        self._loading = threading.Lock()

    def examples(self) -> dict[str, list[dict[str, Any]]]:
        about, pair = {"ids": [self._sources.example]}, {"source": self._sources.example, "target": self._popular}
        routes: dict[str, list[dict[str, Any]]] = {
            "links": [about, {"nodes": [{"id": "new", "neighbors": [self._popular]}]}]
        }
        routes |= {"predict": [about, {"edges": [pair]}], "explain": [about, {"edges": [pair]}]}
        return routes | ({"embed": [about], "similar": [about]} if self._predictor.search.best_network else {})

    def form(self, route: str) -> messages.Form:
        form, targets = super().form(route), [self._targets.name]
        if route not in ("embed", "similar"):
            form.types |= {
                "source": [self._sources.name],
                "target": targets,
                "neighbors": targets,
                "candidates": targets,
            }
        if route == "links":
            form.options |= {"exclude_known" if self._predictor.plan.repeats else "keep_known": [], "where": []}
        return form

    def links(self, request: messages.Links) -> messages.Rankings:
        """An id that is not known is a new user, unless it is to be skipped."""
        self.check_one_of(request)
        resolver, names = IdResolver(request), self._predictor.names
        ids, sources, new_links = self._asked(request, resolver)
        self.check_k(request.k, len(ids))
        check_work(len(ids), _SOURCE_WORK)
        results = [messages.Ranking(one, []) for one in ids]
        choice = Choice(request.k, request.keep_known, request.exclude_known, self._among(request, resolver))
        if ids:
            best, reasons = self._predictor.top(sources, choice, new_links)
            found = self._targets.ids(best.columns)
            called = names.of(found, self._targets.name).to_pylist() if names else [None] * len(found)
            for at, (row, score) in enumerate(zip(best.rows().tolist(), best.values.tolist(), strict=True)):
                results[row].matches.append(messages.Match(found[at], score, called[at], reason=reasons[at]))
        new = [] if request.ids is None else [ids[at] for at in np.flatnonzero(sources < 0)]
        return messages.Rankings(self.version, True, results, resolver.unknown + new)

    def predict(self, request: messages.Predict) -> messages.Predictions:
        """Each source's best link, or the score of each pair."""
        self.check_one_of(request)
        if request.edges is None:
            found = self.links(
                messages.Links(ids=request.ids, nodes=request.nodes, k=1, skip_unknown=request.skip_unknown)
            )
            bests = ((one.id, next(iter(one.matches), None)) for one in found.results)
            rows = [
                {
                    "id": own,
                    "prediction": best and best.id,
                    "score": best and best.score,
                    "reason": best and best.reason,
                }
                for own, best in bests
            ]
            return messages.Predictions(self.version, rows, found.unknown)
        resolver, pairs = IdResolver(request), request.edges
        sources = resolver.numbers(self._sources, [pair.source for pair in pairs])
        targets = resolver.numbers(self._targets, [pair.target for pair in pairs])
        kept = np.flatnonzero((sources >= 0) & (targets >= 0))
        check_work(len(np.unique(sources[kept])), _SOURCE_WORK)
        scores = zip(kept.tolist(), self._predictor.pair_scores(sources[kept], targets[kept]).tolist(), strict=True)
        rows = [
            {"id": at, "source": pairs[at].source, "target": pairs[at].target, "prediction": score > 0, "score": score}
            for at, score in scores
        ]
        return messages.Predictions(self.version, rows, resolver.unknown)

    def explain(self, request: messages.Explain) -> messages.Explanations:
        self.check_explain(request, "ids", "edges")
        asked = (resolver := IdResolver(request)).links(request, self._sources, self._targets)
        with as_refusal():
            found = [
                explain_one(self._predictor, np.array([source]), request.k, target) | {"id": one}
                for one, source, target in asked
            ]
        return messages.Explanations(self.version, found, resolver.unknown)

    def embed(self, request: messages.Embed) -> messages.Embeddings:
        return self._best_network().embed(request)

    def similar(self, request: messages.Similar) -> messages.Rankings:
        return self._best_network().similar(request)

    def _asked(self, request: messages.Links, resolver: IdResolver) -> tuple[list[Id], Array, NewLinks | None]:
        if request.ids is not None:
            if request.skip_unknown:
                return *resolver.known(self._sources, request.ids), None
            return request.ids, find_trimmed(self._sources.find, [*map(str, request.ids)]), None
        nodes, whose, listed = request.nodes or [], list[int](), list[Id]()
        for at, node in enumerate(nodes):
            edges = [one for one in node.neighbors if isinstance(one, messages.Neighbor)]
            if node.features or node.active or any(one.edge_type not in (None, *self.edge_types) for one in edges):
                raise Refused(
                    f"nodes[{at}]: a recommender knows a new node by its links alone. Give their targets as "
                    "`neighbors`, the latest last. For its features to count, import it and serve with --store."
                )
            whose += [at] * len(node.neighbors)
            listed += [one.id if isinstance(one, messages.Neighbor) else one for one in node.neighbors]
        check_at_most(len(listed), MAX_LISTED, "neighbors")
        known = (targets := resolver.numbers(self._targets, listed)) >= 0
        ids = [at if node.id is None else node.id for at, node in enumerate(nodes)]
        return ids, np.full(len(nodes), -1), NewLinks(np.array(whose, np.int64)[known], targets[known])

    def _among(self, request: messages.Links, resolver: IdResolver) -> Array | None:
        with as_refusal():
            mask: Array | None = self._matching(tuple(request.where)) if request.where else None
        if (listed := resolver.among(self._targets, request.candidates)) is None:
            return mask
        among = np.zeros(len(self._targets.rows), bool)
        among[listed] = True if mask is None else mask[listed]
        return among

    def _best_network(self) -> Service:
        from graphmill.serve.services.networks import graph_service

        predictor = self._predictor
        if (name := predictor.search.best_network) is None:
            raise Refused(f"this model {predictor.lacks_embeddings('trees', 'sage')}")
        with self._loading, quietly():
            if self._embeddings is None:
                if predictor.folder.read_record() != predictor.record:  # No answer may mix two runs.
                    raise Refused("the run has been replaced since the server started. Start the server again.", 503)
                self._embeddings = graph_service(predictor.network_predictor(name), self._context)
                self._embeddings.version = self.version
            return self._embeddings

    def _a_candidate(self, request: messages.Request) -> list[Id]:
        return [self._popular]

    def _is_lookup(self, request: messages.Predict | messages.Embed) -> bool:
        return False

"""The requests about nodes, edges and links."""

from __future__ import annotations

import logging
from collections.abc import Callable
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa

from graphmill.kernels.cpu.jit import Array
from graphmill.prediction.gnn import explanation as of_runs
from graphmill.prediction.gnn.base import GraphPredictor
from graphmill.prediction.gnn.published import PublishedPredictor
from graphmill.prediction.gnn.run_predictor import RunPredictor
from graphmill.prediction.id_tables import IdTable, StoredTable
from graphmill.prediction.streams import explanation as of_streams
from graphmill.ranking.lists import CandidateLists
from graphmill.ranking.reranking import RETRIEVED, Reranked
from graphmill.ranking.top_k import TopK
from graphmill.serve import limits, messages
from graphmill.serve.index import SearchSpace
from graphmill.serve.limits import Refused, check_at_most
from graphmill.serve.messages import Id, NewNode
from graphmill.serve.services.base import IdResolver, QueryNodes, Service, ServiceContext, as_refusal, sample_rows
from graphmill.serve.services.new_nodes import example_features, feature_row, infer_new_nodes
from graphmill.sources.ids import IdIndex
from graphmill.store.columns import Text

_WIDEST_EXAMPLE = 256  # features; a wider vector is shown by `active`

log = logging.getLogger("graphmill")


def graph_service(predictor: GraphPredictor, context: ServiceContext) -> GraphService:
    if isinstance(predictor, RunPredictor):
        log.info(f"{predictor.folder.path}: computing the layers' outputs for {predictor.graph.num_nodes:,} nodes")
        predictor.keep_layers()
        if predictor.task != "node":
            return (EdgeService if predictor.task == "edge" else LinkService)(predictor, context)
    return NodeService(predictor, context)


def with_ids(ids: list[Id], columns: dict[str, pa.Array | Array]) -> list[dict[str, Any]]:
    lists = {"id": ids} | {name: column.tolist() for name, column in columns.items()}
    return [dict(zip(lists, row, strict=True)) for row in zip(*lists.values(), strict=True)]


class GraphService(Service):
    cold_routes = ("explain",)

    def __init__(self, predictor: GraphPredictor, context: ServiceContext) -> None:
        super().__init__(predictor, context)
        self._predictor, self.edge_types = predictor, list(predictor.edge_types)
        self._sources, self._targets = predictor.tables[predictor.node_type], predictor.tables[predictor.target_type]

    def examples(self) -> dict[str, list[dict[str, Any]]]:
        about: list[dict[str, Any]] = [{"ids": [self._sources.example]}]
        if self._predictor.inductive:
            about.append({"nodes": [self._example_node()]})
        explain = {"explain": about[:1]} if self._explained_at_once else {}
        return {"predict": about, **explain, "embed": about, "similar": about}

    def form(self, route: str) -> messages.Form:
        form = super().form(route)
        into = {name: ends[0] for name, ends in self._predictor.edge_types.items() if ends[1] == self._sources.name}
        form.types |= {"source": [self._sources.name], "target": [self._targets.name], "neighbors": [*into.values()]}
        return form

    def explain(self, request: messages.Explain) -> messages.Explanations:
        self._check_explain(request, "ids")
        resolver, table = IdResolver(request), self._explained
        ids, numbers = resolver.known(table, request.ids or [])
        found = [
            self._explain_one(own, request.k) | {"id": one} for one, own in zip(ids, table.ids(numbers), strict=True)
        ]
        return messages.Explanations(self.version, found, resolver.unknown)

    @property
    def _explained(self) -> IdTable:
        return self._sources

    @property
    def _explained_at_once(self) -> int:
        if not isinstance(self._predictor, RunPredictor):
            return limits.MAX_EXPLAINED
        return limits.MAX_EXPLAINED_EDGES // max(1, self._predictor.graph.num_edges)

    def _check_explain(self, request: messages.Explain, *takes: str) -> None:
        self.check_explain(request, *takes)
        if not self._explained_at_once:
            raise Refused(
                f"an explanation runs the network many times, and a server does that on up to "
                f"{limits.MAX_EXPLAINED_EDGES:,} edges. Use `graphmill explain --id`."
            )
        check_at_most(len(request.ids or request.edges or ()), self._explained_at_once, "explanations on this graph")

    def _explain_one(self, id: Id, top: int, linked_to: int | None = None) -> dict[str, Any]:
        if isinstance(predictor := self._predictor, PublishedPredictor):
            with predictor.nodes.lock:
                return of_streams.explain_one(predictor, id, top)
        assert isinstance(predictor, RunPredictor)
        with as_refusal():
            return of_runs.explain_one(predictor, id, top, linked_to)

    def new_nodes(self, nodes: list[NewNode], id_table: IdTable, resolver: IdResolver) -> QueryNodes:
        if not (inductive := self._predictor.inductive):
            return super().new_nodes(nodes, id_table, resolver)
        return infer_new_nodes(self._predictor, inductive, nodes, id_table.name, resolver)

    def _example_pair(self) -> dict[str, Any]:
        last = np.array([len(self._targets.rows) - 1])
        return {"source": self._sources.example, "target": self._targets.ids(last)[0]}

    def _example_node(self) -> dict[str, Any]:
        kind = self._sources.name
        width, encoding = self._predictor.node_features(kind)
        is_wide = width > _WIDEST_EXAMPLE and not (encoding and encoding.prepared)
        into = {
            name: self.id_tables[source]
            for name, (source, target) in self._predictor.edge_types.items()
            if target == kind
        }
        neighbors: list[Any] = []
        for name, one in into.items():
            more = ({"edge_type": name} if len(into) > 1 else {}) | example_features(
                *self._predictor.edge_features(name)
            )
            neighbors.append({"id": one.example, **more} if more else one.example)
        return {
            "id": "new",
            **({"active": [0, 1]} if is_wide else example_features(width, encoding)),
            "neighbors": neighbors,
        }


class NodeService(GraphService):
    def predict(self, request: messages.Predict) -> messages.Predictions:
        self.check_one_of(request)
        resolver = IdResolver(request)
        if request.ids is not None:
            ids, nodes = resolver.known(self._sources, request.ids)
            rows = [{"id": one, **row} for one, row in zip(ids, self._predictor.records(nodes), strict=True)]
        elif request.nodes is not None:
            query_nodes = self.query_nodes(request, self._sources, resolver)
            assert query_nodes.logits is not None
            rows = with_ids(query_nodes.ids, self._predictor.target.predictions(query_nodes.logits))
        else:
            raise Refused("this model predicts for nodes, not for edges. Give `ids` or `nodes`.")
        return messages.Predictions(self.version, rows, resolver.unknown)

    def _is_lookup(self, request: messages.Predict | messages.Embed) -> bool:
        return self._sources.is_computed(request.ids or [])


class EdgeService(GraphService):
    _predictor: RunPredictor

    def __init__(self, predictor: RunPredictor, context: ServiceContext) -> None:
        super().__init__(predictor, context)
        ids = predictor.edge_ids(given := predictor.examples.given)
        self._edges = _EdgeIds(ids.to_numpy() if pa.types.is_integer(ids.type) else Text.of(ids.to_pylist()), given)
        self._width, self._edge_encoding = predictor.example_features

    def examples(self) -> dict[str, list[dict[str, Any]]]:
        pair = self._example_pair() | example_features(self._width, self._edge_encoding)
        about: dict[str, Any] = {"ids": [self._edges.example]}
        own = {"predict": [about, {"edges": [pair]}], "explain": [about]}
        return {route: own.get(route, usual) for route, usual in super().examples().items()}

    def form(self, route: str) -> messages.Form:
        form = super().form(route)
        form.types |= {"ids": [self._edges.name]} if route in ("predict", "explain") else {}
        return form

    def known_ids(self) -> dict[str, Callable[[], pa.Array]]:
        return super().known_ids() | {self._edges.name: self._edges.everyone}

    @property
    def _explained(self) -> IdTable:
        return self._edges

    def predict(self, request: messages.Predict) -> messages.Predictions:
        self.check_one_of(request)
        resolver = IdResolver(request)
        if request.ids is not None:
            ids, found = resolver.known(self._edges, request.ids)
            table = self._predictor.edge_table(self._edges.edges[found]).to_pylist() if ids else []
            rows = [row | {"id": one} for one, row in zip(ids, table, strict=True)]
        elif request.edges is not None:
            kept, *ends = resolver.pairs(request.edges, self._sources, self._targets)
            features = np.zeros((len(kept), self._width), np.float32)
            for row, at in enumerate(kept):
                features[row] = feature_row(
                    request.edges[at].features, self._width, self._edge_encoding, f"edges[{at}]"
                )
            logits = self._predictor.encoder.pair_logits(
                self._sources.rows[ends[0]], self._targets.rows[ends[1]], features
            )
            if not np.isfinite(logits).all():
                raise Refused("the model's output for an edge is too large to be a number. Check its features' size.")
            rows = with_ids(list(kept), self._predictor.target.predictions(logits))
            rows = [with_ends(row, request.edges[at]) for row, at in zip(rows, kept, strict=True)]
        else:
            raise Refused("this model predicts for edges, not for nodes. Give edges' `ids`, or pairs as `edges`.")
        return messages.Predictions(self.version, rows, resolver.unknown)


class _EdgeIds(StoredTable):
    """Of edges that share an id, it stands for the first."""

    def __init__(self, ids: Any, edges: Array) -> None:
        index = IdIndex(ids, "edge")
        super().__init__(index, np.empty((len(edges), 0), np.float32))
        self.edges = edges[np.unique(index.find(index.ids), return_index=True)[1]]


class LinkService(GraphService):
    _predictor: RunPredictor

    def __init__(self, predictor: RunPredictor, context: ServiceContext) -> None:
        super().__init__(predictor, context)
        self._queries, self._bias = predictor.encoder.link_queries, np.float32(predictor.encoder.link_bias)
        sources, decoder = self._sources.rows, predictor.decoder if predictor.settings.decoder == "pair" else None
        self._reranked = decoder if isinstance(decoder, Reranked) else None
        self._space = SearchSpace(
            "links", "dot", self._targets, lambda: self._queries(sources[sample_rows(len(sources))])
        )

    def examples(self) -> dict[str, list[dict[str, Any]]]:
        usual = super().examples()
        pair: dict[str, Any] = {"edges": [self._example_pair()]}
        explain = {"explain": [*usual["explain"], pair]} if "explain" in usual else {}
        return {"links": usual["embed"]} | usual | {"predict": [pair]} | explain

    def form(self, route: str) -> messages.Form:
        form = super().form(route)
        if route == "links":
            form.types["candidates"], form.options["keep_known"] = [self._targets.name], []
        return form

    def explain(self, request: messages.Explain) -> messages.Explanations:
        self._check_explain(request, "ids", "edges")
        resolver = IdResolver(request)
        found = [
            self._explain_one(self._sources.ids(np.array([source]))[0], request.k, target) | {"id": one}
            for one, source, target in resolver.links(request, self._sources, self._targets)
        ]
        return messages.Explanations(self.version, found, resolver.unknown)

    def links(self, request: messages.Links) -> messages.Rankings:
        if request.where:
            raise Refused("where: applies to a run of `graphmill train --task link`. List `candidates` instead.")
        resolver = IdResolver(request)
        query_nodes = self.query_nodes(request, self._sources, resolver)
        if query_nodes.numbers is not None:
            exclude = self._predictor.links.left_out(query_nodes.numbers, known=not request.keep_known)
        else:
            nothing = np.empty(0, np.int64), np.empty(0, np.int64)
            linked = {} if request.keep_known else query_nodes.neighbors or {}
            exclude = CandidateLists.of(*linked.get(self._targets.name, nothing), len(query_nodes.ids))
        among = resolver.among(self._targets, request.candidates)
        self.check_k(request.k, len(query_nodes.ids))
        depth = max(request.k, min(RETRIEVED, self.limits.max_k)) if self._reranked else request.k
        queries, retrieving = self._queries(query_nodes.embeddings), msgspec.structs.replace(request, k=depth)
        best, exact = self.search(self._space, queries, exclude, among, retrieving)
        if self._reranked and query_nodes.numbers is not None:
            best = best.rescored(self._reranked, query_nodes.numbers).first(request.k)
        else:
            best = TopK(best.numbers, self._predictor.as_scores(best.scores + self._bias))
        return self.rankings(query_nodes, self._targets, best, exact, resolver)

    def predict(self, request: messages.Predict) -> messages.Predictions:
        """Each node's best new link, or the score of each pair."""
        self.check_one_of(request)
        if request.edges is None:
            asked = messages.Links(
                ids=request.ids, nodes=request.nodes, k=1, exact=True, skip_unknown=request.skip_unknown
            )
            found, rows = self.links(asked), []
            for result in found.results:
                best = next(iter(result.matches), None)
                rows.append({"id": result.id, "prediction": best and best.id, "score": best and best.score})
            return messages.Predictions(self.version, rows, found.unknown)
        resolver = IdResolver(request)
        kept, sources, targets = resolver.pairs(request.edges, self._sources, self._targets)
        if self._reranked:
            logits = self._reranked.pair_scores(sources, targets)
        else:
            queries = self._queries(self._sources.rows[sources])
            logits = np.einsum("ij,ij->i", queries, self._targets.rows[targets]) + self._bias
        rows = with_ids(list(kept), {"prediction": logits > 0, "score": self._predictor.as_scores(logits)})
        rows = [with_ends(row, request.edges[at]) for row, at in zip(rows, kept, strict=True)]
        return messages.Predictions(self.version, rows, resolver.unknown)

    def _a_candidate(self, request: messages.Request) -> list[Id]:
        return [(self._targets if isinstance(request, messages.Links) else self._sources).example]


def with_ends(row: dict[str, Any], pair: messages.Pair) -> dict[str, Any]:
    return {"id": row["id"], "source": pair.source, "target": pair.target} | row

"""The requests to a run of `graphmill train`. What it kept answers by id, and its networks answer the rest."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable
from functools import cached_property, partial
from typing import Any

import numpy as np
import pyarrow as pa

from graphmill.ingest.encoding import Encoding, store_encodings
from graphmill.kernels.cpu.jit import Array
from graphmill.prediction.auto.explanation import explain_example
from graphmill.prediction.auto.new_edges import NewEdges, new_edge_logits, takes_new_edges
from graphmill.prediction.auto.predictor import AutoPredictor
from graphmill.prediction.id_tables import IdTable, StoredTable
from graphmill.serve import limits, messages
from graphmill.serve.limits import Refused
from graphmill.serve.services.base import IdResolver, Service, ServiceContext, as_refusal
from graphmill.serve.services.networks import GraphService, graph_service, with_ends, with_ids
from graphmill.serve.services.new_nodes import example_features, feature_row
from graphmill.sources.durations import format_time, parse_time
from graphmill.sources.examples import ExampleRows, Subject
from graphmill.sources.ids import IdIndex, find_trimmed, ids_of, subject_ids
from graphmill.store import FEATURES, NodeSet
from graphmill.store.columns import names_to_arrow
from graphmill.support.errors import InputError

_FIRST_PIECE, _LARGEST_PIECE = 256, 1 << 14


class AutoService(Service):
    takes_times = True

    def __init__(self, predictor: AutoPredictor, context: ServiceContext, as_of: str | None = None) -> None:
        super().__init__(predictor, context)
        self._predictor, self._context, self._as_of, self._ids = predictor, context, as_of, predictor.table()
        predictor.examples_of(predictor.rows[:1], as_of, "--as-of")  # A time that does not suit is refused now.
        # The answers at the usual time, by the id's number. Threads that race write the same.
        self._logits = np.zeros((len(predictor.indexed), predictor.target.classes), np.float32)
        self._computed = np.zeros(len(predictor.indexed), bool)
        self._networks, self._loading = dict[str, GraphService](), threading.Lock()

    def examples(self) -> dict[str, list[dict[str, Any]]]:
        predictor, about = self._predictor, {"ids": [self._ids.example]}
        timed = [about | {"at": self._shown(predictor.end)}] if predictor.takes_times else []
        routes: dict[str, list[dict[str, Any]]] = {"predict": [about, *timed], "explain": [about]}
        routes["predict"] += [{"edges": [self._example_edge()]}] if self._takes_edges else []
        if predictor.search.best_network is None:
            return routes
        node = {"ids": subject_ids(predictor.graph, self._embedded, np.zeros(1, np.int64)).to_pylist()}
        return routes | {"embed": [node], "similar": [node]}

    def form(self, route: str) -> messages.Form:
        form, predictor = super().form(route), self._predictor
        if self._takes_edges:
            form.types |= {"source": [self._ends[0].name], "target": [self._ends[1].name]}
        if not (predictor.takes_times or (self._takes_edges and route == "predict")):
            form.options.pop("at", None)
        if route in ("embed", "similar"):
            form.types["ids"] = [*dict.fromkeys([self._embedded.name, *predictor.graph.node_sets])]
        return form

    def known_ids(self) -> dict[str, Callable[[], pa.Array]]:
        sets = self._predictor.graph.node_sets
        return {name: partial(_all_ids, nodes) for name, nodes in sets.items()} | {self._ids.name: self._ids.everyone}

    @property
    def _embedded(self) -> Subject:
        """The nodes that /v1/embed takes, unless it is told a type."""
        graph, subject = self._predictor.graph, self._predictor.subject
        return subject if subject.kind == "node" else Subject("node", graph.edge_sets[subject.name].source_type)

    def describe(self, name: str) -> messages.Description:
        described, network = super().describe(name), self._networks.get(self._predictor.search.best_network or "")
        types = [*described.types, *(network.describe(name).types if network else ())]
        described.types = [*{one.name: one for one in types}.values()]
        return described

    def warm_up(self) -> None:
        """It computes answers ahead for a few seconds, in growing pieces. Embeddings wait for their first request."""
        first = np.zeros(1, np.int64)
        for _ in range(2):  # From its second question on, a network without times keeps every answer.
            self._predictor.model.logits(self._examples(first, None))
        if not self._predictor.kept_networks:  # With one, an explanation takes dozens of inferences.
            self.explain(messages.Explain(ids=[self._ids.example]))
        start, size, deadline = 0, _FIRST_PIECE, time.monotonic() + limits.AHEAD_SECONDS
        while start < len(self._computed) and time.monotonic() < deadline:
            self._usual_logits(np.arange(start, min(start + size, len(self._computed))))
            start, size = start + size, min(2 * size, _LARGEST_PIECE)

    def predict(self, request: messages.Predict) -> messages.Predictions:
        self.check_one_of(request)
        if request.ids is None:
            return self._predict_new(request)
        resolver = IdResolver(request)
        ids, numbers = resolver.known(self._ids, request.ids)
        examples = self._examples(numbers, request.at)
        logits = self._usual_logits(numbers) if request.at is None else self._predictor.model.logits(examples)
        rows = self._predictor.table_of(examples, logits=logits).drop_columns("id").to_pylist()
        is_dated = ids and examples.times is not None and (request.at, self._as_of) != (None, None)
        when = {"time": self._shown(np.asarray(examples.times)[0])} if is_dated else {}
        rows = [{"id": one, **when, **row} for one, row in zip(ids, rows, strict=True)]
        return messages.Predictions(self.version, rows, resolver.unknown)

    def explain(self, request: messages.Explain) -> messages.Explanations:
        self.check_explain(request, "ids")
        if self._predictor.kept_networks:
            self._check_unchanged()
        resolver = IdResolver(request)
        ids, numbers = resolver.known(self._ids, request.ids or [])
        examples = self._examples(numbers, request.at)
        found = [
            explain_example(self._predictor, examples.take(slice(at, at + 1)), request.k) for at in range(len(ids))
        ]
        rows = [row | {"id": one} for one, row in zip(ids, found, strict=True)]
        return messages.Explanations(self.version, rows, resolver.unknown)

    def embed(self, request: messages.Embed) -> messages.Embeddings:
        return self._best_network().embed(request)

    def similar(self, request: messages.Similar) -> messages.Rankings:
        return self._best_network().similar(request)

    def _examples(self, numbers: Array, at: object) -> ExampleRows:
        try:
            return self._predictor.examples_of(
                self._predictor.indexed[numbers], self._as_of if at is None else at, "at"
            )
        except InputError as error:
            raise Refused(str(error)) from None

    def _usual_logits(self, numbers: Array) -> Array:
        if len(new := np.unique(numbers[~self._computed[numbers]])):
            self._logits[new] = self._predictor.model.logits(self._examples(new, None))
            self._computed[new] = True
        return np.asarray(self._logits[numbers])

    def _shown(self, time: float) -> str | float:
        return (
            format_time(time, True) if self._predictor.question.dated else int(time) if time % 1 == 0 else float(time)
        )

    def _predict_new(self, request: messages.Predict) -> messages.Predictions:
        """Each prediction names its model, which is one network unless the kept one can take such rows."""
        search, of_edges = self._predictor.search, self._predictor.subject.kind == "edge"
        if (request.edges is not None) != of_edges:
            what = "edges, not for nodes" if of_edges else "nodes, not for edges"
            raise Refused(f"this model predicts for {what}. Give `ids`.")
        if request.edges is not None and self._takes_edges:
            return self._predict_edges(request, request.edges)
        able = search.networks(self._predictor.record.results, plain=not of_edges)
        if not able or request.at is not None:
            raise Refused(
                "this model answers only for the rows of its store. Import the new ones, serve that store with "
                "--store, and give their `ids`."
            )
        answer = self._network(able[0]).predict(request)
        answer.predictions = [row | {"model": able[0]} for row in answer.predictions]
        return answer

    @cached_property
    def _takes_edges(self) -> bool:
        return takes_new_edges(self._predictor.model)

    @cached_property
    def _ends(self) -> list[IdTable]:
        graph = self._predictor.graph
        edges = graph.edge_sets[self._predictor.subject.name]
        indexes = (IdIndex(ids_of(graph.node_sets[kind]), kind) for kind in (edges.source_type, edges.target_type))
        return [StoredTable(index, np.empty((len(index.ids), 0), np.float32)) for index in indexes]

    def _example_edge(self) -> dict[str, Any]:
        graph, name = self._predictor.model.tables.graph, self._predictor.subject.name
        stored: Any = graph.edge_sets[name].columns.get(FEATURES)
        features = example_features(0 if stored is None else stored.shape[1], store_encodings(graph).edges.get(name))
        return {"source": self._ends[0].example, "target": self._ends[1].example} | features

    def _predict_edges(self, request: messages.Predict, pairs: list[messages.Pair]) -> messages.Predictions:
        """At `at`, or else just after all that the store has."""
        predictor, resolver = self._predictor, IdResolver(request)
        kept, sources, targets = resolver.pairs(pairs, *self._ends)
        if not kept:
            return messages.Predictions(self.version, [], resolver.unknown)

        def encoded(width: int, encoding: Encoding | None) -> Array:
            return np.stack([feature_row(pairs[at].features, width, encoding, f"edges[{at}]") for at in kept])

        if predictor.kept_networks:
            self._check_unchanged()
        with as_refusal():
            time = (
                predictor.just_after if request.at is None else parse_time(request.at, "at", predictor.question.dated)
            )
            edges = NewEdges(sources, targets, np.full(len(kept), time), [pairs[at].features for at in kept], encoded)
            logits = new_edge_logits(predictor.model, edges)
        if not np.isfinite(logits).all():
            raise Refused("the model's output for an edge is too large to be a number. Check its features' size.")
        rows, model = with_ids(list(kept), predictor.target.predictions(logits)), predictor.record.results["model"]
        rows = [with_ends(row, pairs[at]) | {"model": model} for row, at in zip(rows, kept, strict=True)]
        return messages.Predictions(self.version, rows, resolver.unknown)

    def _best_network(self) -> GraphService:
        if (name := self._predictor.search.best_network) is None:
            raise Refused(f"this model {self._predictor.lacks_embeddings('trees', 'sage')}")
        return self._network(name)

    def _network(self, name: str) -> GraphService:
        with self._loading:
            if name not in self._networks:
                self._check_unchanged()
                service = graph_service(self._predictor.network_predictor(name), self._context)
                service.version, self._networks[name] = self.version, service
            return self._networks[name]

    def _check_unchanged(self) -> None:
        """Before more of the run's files are read, since no answer may mix two runs."""
        if self._predictor.folder.read_record() != self._predictor.record:
            raise Refused("the run has been replaced since the server started. Start the server again.", 503)

    def _is_lookup(self, request: messages.Predict | messages.Embed) -> bool:
        if isinstance(request, messages.Embed):
            return self._predictor.search.best_network in self._networks
        numbers = find_trimmed(self._ids.find, [*map(str, request.ids or ())])
        return request.at is None and request.edges is None and bool(self._computed[numbers[numbers >= 0]].all())


def _all_ids(nodes: NodeSet) -> pa.Array:
    return names_to_arrow(ids_of(nodes))

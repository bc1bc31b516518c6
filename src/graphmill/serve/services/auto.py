"""The requests to a run of `graphmill train`. What it kept answers by id, and its networks answer the rest."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa

from graphmill.kernels.cpu.jit import Array
from graphmill.prediction.auto.explanation import explain_example
from graphmill.prediction.auto.predictor import AutoPredictor
from graphmill.serve import limits, messages
from graphmill.serve.limits import Refused
from graphmill.serve.services.base import IdResolver, Service, ServiceContext
from graphmill.serve.services.networks import GraphService, graph_service
from graphmill.sources.durations import format_time
from graphmill.sources.examples import ExampleRows, Subject
from graphmill.sources.ids import find_trimmed, ids_of, subject_ids
from graphmill.store import NodeSet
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
        if predictor.search.best_network is None:
            return routes
        node = {"ids": subject_ids(predictor.graph, self._embedded, np.zeros(1, np.int64)).to_pylist()}
        return routes | {"embed": [node], "similar": [node]}

    def form(self, route: str) -> messages.Form:
        form, predictor = super().form(route), self._predictor
        if not predictor.takes_times:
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
        """Graph features are those of a store's rows, so one network answers, and each prediction names it."""
        search, of_edges = self._predictor.search, self._predictor.subject.kind == "edge"
        if (request.edges is not None) != of_edges:
            what = "edges, not for nodes" if of_edges else "nodes, not for edges"
            raise Refused(f"this model predicts for {what}. Give `ids`.")
        able = search.networks(self._predictor.record.results, plain=not of_edges)
        if not able or request.at is not None:
            raise Refused(
                "this model answers only for the rows of its store. Import the new ones, serve that store with "
                "--store, and give their `ids`."
            )
        answer = self._network(able[0]).predict(request)
        answer.predictions = [row | {"model": able[0]} for row in answer.predictions]
        return answer

    def _best_network(self) -> GraphService:
        if (name := self._predictor.search.best_network) is None:
            raise Refused("this run has tried no network, and so has no embeddings. Train one with --model trees sage.")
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
        return request.at is None and bool(self._computed[numbers[numbers >= 0]].all())


def _all_ids(nodes: NodeSet) -> pa.Array:
    return names_to_arrow(ids_of(nodes))

"""The requests to a run on whole graphs: by a graph's id, or with the nodes and edges of a new one."""

from __future__ import annotations

from typing import Any

import numpy as np
import pyarrow as pa

from graphmill.kernels.cpu.jit import Array
from graphmill.models.graphs.data import GraphData
from graphmill.models.graphs.structure import cycle_work
from graphmill.prediction.graphs.explanation import explain_one
from graphmill.prediction.graphs.predictor import GraphsPredictor
from graphmill.serve import messages
from graphmill.serve.limits import MAX_FLOATS, MAX_LISTED, Refused, check_at_most
from graphmill.serve.services.base import IdResolver, Service, ServiceContext
from graphmill.serve.services.new_nodes import example_features, feature_row
from graphmill.training.graphs.model import KINDS

_MAX_CYCLE_WORK = 1 << 30  # some seconds


class WholeGraphService(Service):
    takes_graphs = True

    def __init__(self, predictor: GraphsPredictor, context: ServiceContext) -> None:
        super().__init__(predictor, context)
        encodings, self._predictor = predictor.encodings.nodes | predictor.encodings.edges, predictor
        self._features = [
            (width, encodings.get(kind)) for kind, width in zip(KINDS, predictor.model.inputs.widths, strict=True)
        ]
        # By the graph's number. Threads that race write the same.
        self._logits = np.zeros((predictor.count, predictor.target.classes), np.float32)
        self._computed = np.zeros(predictor.count, bool)

    def examples(self) -> dict[str, list[dict[str, Any]]]:
        about, (node, edge, graph) = (
            {"ids": [self.id_table(None).example]},
            (example_features(*one) for one in self._features),
        )
        new = {
            "nodes": [node] * 3,
            "edges": [{"source": at, "target": (at + 1) % 3, **edge} for at in range(3)],
            **graph,
        }
        routes: dict[str, list[dict[str, Any]]] = {"predict": [about, {"graphs": [new]}], "explain": [about]}
        return routes | (super().examples() if self._predictor.search.best_network else {})

    def predict(self, request: messages.Predict) -> messages.Predictions:
        self.check_one_of(request)
        resolver = IdResolver(request)
        if request.graphs is not None:
            ids = [at if one.id is None else one.id for at, one in enumerate(request.graphs)]
            logits = self._predictor.model.logits(self._read(request.graphs))
            if not np.isfinite(logits).all():
                raise Refused("the model's output for a new graph is not a number. Check its features' size.")
        elif request.ids is not None:
            ids, numbers = resolver.known(self.id_table(None), request.ids)
            if len(new := np.unique(numbers[~self._computed[numbers]])):
                self._logits[new] = self._predictor.logits(new)
                self._computed[new] = True
            logits = self._logits[numbers]
        else:
            raise Refused("this model predicts for whole graphs. Give their `ids`, or new `graphs`.")
        rows = pa.table(self._predictor.target.predictions(logits)).to_pylist()
        return messages.Predictions(
            self.version, [{"id": one, **row} for one, row in zip(ids, rows, strict=True)], resolver.unknown
        )

    def explain(self, request: messages.Explain) -> messages.Explanations:
        self.check_explain(request, "ids")
        resolver, rows = IdResolver(request), []
        for one, number in zip(*resolver.known(self.id_table(None), request.ids or []), strict=True):
            found = explain_one(self._predictor, int(number), request.k)
            rows.append({key: value for key, value in found.items() if key not in ("run", "model")} | {"id": one})
        return messages.Explanations(self.version, rows, resolver.unknown)

    def embed(self, request: messages.Embed) -> messages.Embeddings:
        if not self._predictor.search.best_network:
            raise self._lacks("embed")
        return super().embed(request)

    def similar(self, request: messages.Similar) -> messages.Rankings:
        if not self._predictor.search.best_network:
            raise self._lacks("similar")
        return super().similar(request)

    def _is_lookup(self, request: messages.Predict | messages.Embed) -> bool:
        numbers = self.id_table(None).find([*map(str, request.ids or ())])
        return isinstance(request, messages.Embed) or bool(self._computed[numbers[numbers >= 0]].all())

    def _read(self, graphs: list[messages.NewGraph]) -> GraphData:
        sizes, counts = (np.array([len(getattr(one, part)) for one in graphs], np.int64) for part in ("nodes", "edges"))
        check_at_most(int(sizes.sum() + counts.sum()), MAX_LISTED, "nodes and edges")
        check_at_most(
            int(sizes.sum() + counts.sum()) * max(width for width, _ in self._features), MAX_FLOATS, "features"
        )
        if self._predictor.model.inputs.cycles and cycle_work(sizes, counts).sum() > _MAX_CYCLE_WORK:
            raise Refused("the graphs are too large to take at once. Send fewer in a request.")
        ends: list[tuple[int, int]] = []
        rows: tuple[list[Array], ...] = [], [], []
        for at, graph in enumerate(graphs):
            first, where = len(rows[0]), f"graphs[{at}]"
            numbers = {str(place if one.id is None else one.id): place for place, one in enumerate(graph.nodes)}
            if not graph.nodes or len(numbers) < len(graph.nodes):
                raise Refused(
                    f"{where}: has {'two nodes with one id' if numbers else 'no nodes'}. List each of its nodes once."
                )
            rows[0].extend(
                feature_row(one.features, *self._features[0], f"{where}.nodes[{n}]")
                for n, one in enumerate(graph.nodes)
            )
            for place, given in enumerate(graph.edges):
                edge = given if isinstance(given, messages.Pair) else messages.Pair(*given)
                if stray := [end for end in map(str, (edge.source, edge.target)) if end not in numbers]:
                    raise Refused(
                        f"{where}.edges[{place}]: {stray[0][:80]!r} is none of its nodes. "
                        "Give a node's id, or if it has none its position from 0."
                    )
                ends.append((first + numbers[str(edge.source)], first + numbers[str(edge.target)]))
                rows[1].append(feature_row(edge.features, *self._features[1], f"{where}.edges[{place}]"))
            rows[2].append(feature_row(graph.features, *self._features[2], where))
        features = (
            np.array(own, np.float32).reshape(len(own), width)
            for own, (width, _) in zip(rows, self._features, strict=True)
        )
        return GraphData.from_pairs(sizes, *np.array(ends, np.int64).reshape(-1, 2).T, *features)

"""A run of `gnn train`, of any task."""

from __future__ import annotations

import logging
from functools import cached_property
from operator import itemgetter
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from graphmill.ingest.edges import EDGE_ID, ROW
from graphmill.ingest.encoding import Encoding, Encodings
from graphmill.kernels.cpu.jit import Array
from graphmill.layers.scaling import Scaler
from graphmill.models.gnn.edge_pooling import encoding_of_edges, pool
from graphmill.models.gnn.network import Network
from graphmill.prediction.base import run_version
from graphmill.prediction.id_tables import IdTable, StoredTable
from graphmill.ranking.lists import CandidateLists
from graphmill.ranking.top_k import TopK
from graphmill.sampling.checks import end_types
from graphmill.sampling.edge_columns import weighted_degrees
from graphmill.sampling.rows import dense_rows
from graphmill.serve import messages
from graphmill.serve.index import Space
from graphmill.serve.limits import Refused
from graphmill.serve.messages import Id, NewNode
from graphmill.serve.services.base import Finder, Service, Setup, Subjects, sample_rows
from graphmill.serve.services.layers import CachingPredictor
from graphmill.serve.services.newcomers import Newcomers, NewEdges, example_features, feature_row, node_features
from graphmill.sources.ids import IdIndex
from graphmill.store import WEIGHT
from graphmill.store.columns import Text, names_to_arrow
from graphmill.tasks.links import link_bias

_PIECE_ROWS = 1 << 16
_WIDEST_EXAMPLE = 256  # features; a wider vector is shown by `active`

log = logging.getLogger("graphmill")


def of_run(run: Path, store: Path | None, setup: Setup, as_of: str | None = None) -> NetworkService:
    predictor = CachingPredictor(run, store, as_of=as_of)
    log.info(f"{run}: computing the layers' outputs for {predictor.graph.num_nodes:,} nodes")
    predictor.compute()
    return {"node": NodeService, "edge": EdgeService}.get(predictor.task, LinkService)(predictor, setup)


def with_ids(ids: list[Id], columns: dict[str, pa.Array | Array]) -> list[dict[str, Any]]:
    lists = {"id": ids} | {name: column.tolist() for name, column in columns.items()}
    return [dict(zip(lists, row, strict=True)) for row in zip(*lists.values(), strict=True)]


class NetworkService(Service):
    does = ""  # for the summary

    def __init__(self, predictor: CachingPredictor, setup: Setup) -> None:
        self._predictor, self._model, graph = predictor, predictor.model, predictor.messages
        kinds = dict.fromkeys([predictor.node_type, *graph.node_sets])
        catalogues = [StoredTable(predictor.index(kind), predictor.outputs()[0][kind]) for kind in kinds]
        weights = {name: tensor.numpy() for name, tensor in self._model.state_dict().items()}
        summary = f"{predictor.settings.model}, {self.does.format(**predictor.record.model)}"
        super().__init__(run_version(weights, predictor.graph.digest or ""), summary, catalogues, setup)
        self._sources, self._targets = self.catalogues[predictor.node_type], self.catalogues[predictor.target_type]
        self._encodings = Encodings.of(predictor.record.model)
        self._ends = {name: end_types(graph, edges) for name, edges in graph.edge_sets.items()}
        self.edge_types = list(self._ends)
        tables = [table for inputs in predictor.inputs for table in inputs.values()]
        self._newcomers = Newcomers(
            predictor.layers,
            self._ends,
            self.catalogues,
            self._first_rows,
            self._kept_rows,
            self._degrees,
            self._head,
            max(*(table.shape[1] for table in tables), *map(self._feature_count, kinds)),
            predictor.settings.weighted,
        )

    def examples(self) -> dict[str, list[dict[str, Any]]]:
        about: list[dict[str, Any]] = [{"ids": [self._sources.example]}]
        if self._predictor.layers:
            about.append({"nodes": [self._example_node()]})
        return {"predict": about, "embed": about, "similar": about}

    def new_nodes(self, nodes: list[NewNode], catalogue: IdTable, finder: Finder) -> Subjects:
        if not self._predictor.layers:
            return super().new_nodes(nodes, catalogue, finder)
        return self._newcomers.infer(nodes, catalogue.name, finder)

    def _pairs(self, pairs: list[messages.Pair], finder: Finder) -> tuple[list[int], Array, Array]:
        """The positions of those whose ends are known, and the ends' embeddings."""
        sources = finder.numbers(self._sources, [pair.source for pair in pairs])
        targets = finder.numbers(self._targets, [pair.target for pair in pairs])
        kept = np.flatnonzero((sources >= 0) & (targets >= 0))
        return kept.tolist(), self._sources.rows[sources[kept]], self._targets.rows[targets[kept]]

    def _example_pair(self) -> dict[str, Any]:
        last = np.array([len(self._targets.rows) - 1])
        return {"source": self._sources.example, "target": self._targets.ids(last)[0]}

    def _example_node(self) -> dict[str, Any]:
        kind = self._sources.name
        width, encoding = self._feature_count(kind), self._encoding(kind)
        is_wide = width > _WIDEST_EXAMPLE and not (encoding and encoding.prepared)
        into = {name: self.catalogues[source] for name, (source, target) in self._ends.items() if target == kind}
        neighbors: list[Any] = []
        for name, one in into.items():
            more = ({"edge_type": name} if len(into) > 1 else {}) | example_features(*self._edge_features(name))
            neighbors.append({"id": one.example, **more} if more else one.example)
        return {
            "id": "new",
            **({"active": [0, 1]} if is_wide else example_features(width, encoding)),
            "neighbors": neighbors,
        }

    def _feature_count(self, kind: str) -> int:
        model = self._model
        return (
            model.spec.nodes[kind].features if isinstance(model, Network) else self._predictor.record.model["features"]
        )

    def _encoding(self, kind: str) -> Encoding | None:
        encodings = self._encodings.nodes
        return next(iter(encodings.values()), None) if len(self.catalogues) == 1 else encodings.get(kind)

    def _pooled_as(self, edge_type: str) -> str:
        """rgcn makes a type of each relation of a store's only one, whose features are pooled together."""
        stored = self._predictor.graph.edge_sets
        return next(iter(stored)) if self._predictor.task == "node" and len(stored) == 1 else edge_type

    def _edge_features(self, edge_type: str) -> tuple[int, Encoding | None]:
        """The width and the encoding of those that the model reads."""
        pooled = self._model.spec.pooled if isinstance(self._model, Network) else {}
        if (name := edge_type if edge_type in pooled else self._pooled_as(edge_type)) not in pooled:
            return 0, None
        return pooled[name].features, encoding_of_edges(self._encodings, name)

    def _first_rows(self, kind: str, nodes: list[NewNode], edges: dict[str, NewEdges]) -> Tensor:
        features = node_features(nodes, self._feature_count(kind), self._encoding(kind))
        if not isinstance(self._model, Network):
            return torch.from_numpy(self._model.scaler.scale(features))
        one = dict(self._model.named_inputs())[kind]
        rows = self._mean_rows[kind].expand(len(nodes), -1) if one.learns else None
        pooled = [self._pooled(*named, edges, len(nodes)) for named in self._model.pooling.into(kind)]
        scaled, numbers = one.scaler.scale(features) if one.features else None, np.arange(len(nodes), dtype=np.int32)
        return one.join(rows, self._predictor.graph, scaled, numbers, np.hstack(pooled) if pooled else None)

    def _pooled(self, name: str, scaler: Scaler, edges: dict[str, NewEdges], count: int) -> Array:
        """The features of new nodes' edges of one type. They have none of a direction that carries no messages."""
        lists = [one for edge_type, one in edges.items() if self._pooled_as(edge_type) == name]
        given = sorted(
            (pair for one in lists for pair in zip(one.owners, one.features, strict=True)), key=itemgetter(0)
        )
        width, encoding = self._edge_features(name)
        table = np.empty((len(given), width), np.float32)
        for row, (at, features) in enumerate(given):
            table[row] = feature_row(features, width, encoding, f"nodes[{at}], the edge from a neighbour")
        degrees = np.bincount(np.array([at for at, _ in given], np.int64), minlength=count)
        return pool(np.append(0, np.cumsum(degrees)), np.arange(len(table)), scaler.scale(table))

    @cached_property
    def _mean_rows(self) -> dict[str, Tensor]:
        """What `gnn predict --store` gives a node that has no learned row."""
        assert isinstance(self._model, Network)
        learned = {kind: one.rows.numpy() for kind, one in self._model.named_inputs() if one.learns}
        return {kind: torch.from_numpy(rows.mean(0, dtype=np.float64)).float() for kind, rows in learned.items()}

    def _kept_rows(self, layer: int, kind: str, nodes: Array) -> Tensor:
        rows = dense_rows(self._predictor.graph, self._predictor.inputs[layer][kind], nodes.astype(np.int32))
        if layer or isinstance(self._model, Network):
            return rows
        return torch.from_numpy(self._model.scaler.scale(rows.numpy()))

    def _degrees(self, nodes: Array) -> Array:
        if self._predictor.settings.edge_weights:
            return self._weight_sums[nodes]
        offsets = self._predictor.messages.edges.offsets
        return np.asarray(offsets[nodes + 1] - offsets[nodes])

    @cached_property
    def _weight_sums(self) -> Array:
        graph = self._predictor.messages
        return weighted_degrees(graph, self.edge_types[0], WEIGHT)

    def _head(self, outputs: list[Tensor]) -> tuple[Tensor, Tensor | None]:
        if not isinstance(self._model, Network):
            return outputs[-2:][0], outputs[-1]
        is_labelled = self._predictor.task == "node"
        return outputs[-1], self._model.head(outputs[-1], np.empty(0, np.int32)) if is_labelled else None


class NodeService(NetworkService):
    does = "{kind} predictions for nodes"

    def __init__(self, predictor: CachingPredictor, setup: Setup) -> None:
        super().__init__(predictor, setup)
        logits = predictor.outputs()[1]
        assert logits is not None
        pieces = (logits[start : start + _PIECE_ROWS] for start in range(0, len(logits), _PIECE_ROWS))
        table = pa.concat_tables(pa.table(predictor.target.predictions(piece)) for piece in pieces)
        self._columns = {name: table[name].combine_chunks() for name in table.column_names}

    def predict(self, request: messages.Predict) -> messages.Predictions:
        self.check_one_of(request)
        finder = Finder(request)
        if request.ids is not None:
            ids, nodes = finder.known(self._sources, request.ids)
            rows = [
                {"id": one, **{name: column[node].as_py() for name, column in self._columns.items()}}
                for one, node in zip(ids, nodes.tolist(), strict=True)
            ]
        elif request.nodes is not None:
            subjects = self.subjects(request, self._sources, finder)
            assert subjects.logits is not None
            rows = with_ids(subjects.ids, self._predictor.target.predictions(subjects.logits))
        else:
            raise Refused("this model predicts for nodes, not for edges. Give `ids` or `nodes`.")
        return messages.Predictions(self.version, rows, finder.unknown)

    def _is_lookup(self, request: messages.Predict | messages.Embed) -> bool:
        return True


class EdgeService(NetworkService):
    does = "{kind} predictions for edges"

    def __init__(self, predictor: CachingPredictor, setup: Setup) -> None:
        super().__init__(predictor, setup)
        assert isinstance(self._model, Network)
        examples, self._width = predictor.examples, self._model.spec.edge_features
        columns: Any = predictor.graph.edge_sets[examples.name].columns
        own, given = columns.get(EDGE_ID, columns.get(ROW)), examples.given
        ids = (
            Text.of(names_to_arrow(own).take(given).to_pylist())
            if isinstance(own, Text)
            else given
            if own is None
            else own[given]
        )
        self._edges, self._edge_encoding = _EdgeIds(ids, given), self._encodings.edges.get(examples.name)

    def examples(self) -> dict[str, list[dict[str, Any]]]:
        pair = self._example_pair() | example_features(self._width, self._edge_encoding)
        return super().examples() | {"predict": [{"ids": [self._edges.example]}, {"edges": [pair]}]}

    @torch.no_grad()
    def predict(self, request: messages.Predict) -> messages.Predictions:
        self.check_one_of(request)
        finder = Finder(request)
        if request.ids is not None:
            ids, found = finder.known(self._edges, request.ids)
            table = self._predictor.edge_table(self._edges.edges[found]).to_pylist() if ids else []
            rows = [row | {"id": one} for one, row in zip(ids, table, strict=True)]
        elif request.edges is not None:
            kept, *ends = self._pairs(request.edges, finder)
            features = np.zeros((len(kept), self._width), np.float32)
            for row, at in enumerate(kept):
                features[row] = feature_row(
                    request.edges[at].features, self._width, self._edge_encoding, f"edges[{at}]"
                )
            logits = self._model.head(*map(torch.from_numpy, (*ends, features)), np.zeros(len(kept), np.int32)).numpy()  # type: ignore[operator]
            if not np.isfinite(logits).all():
                raise Refused("the model's output for an edge is too large to be a number. Check its features' size.")
            rows = with_ids(list(kept), self._predictor.target.predictions(logits))
            rows = [_with_ends(row, request.edges[at]) for row, at in zip(rows, kept, strict=True)]
        else:
            raise Refused("this model predicts for edges, not for nodes. Give edges' `ids`, or pairs as `edges`.")
        return messages.Predictions(self.version, rows, finder.unknown)


class _EdgeIds(StoredTable):
    """Of edges that share an id, it stands for the first."""

    def __init__(self, ids: Any, edges: Array) -> None:
        index = IdIndex(ids, "edge")
        super().__init__(index, np.empty((len(edges), 0), np.float32))
        self.edges = edges[np.unique(index.find(index.ids), return_index=True)[1]]


class LinkService(NetworkService):
    does = "links"

    def __init__(self, predictor: CachingPredictor, setup: Setup) -> None:
        super().__init__(predictor, setup)
        assert isinstance(self._model, Network)
        self._bias = np.float32(link_bias(self._model).item())
        sources = self._sources.rows
        self._space = Space("links", "dot", self._targets, lambda: self._queries(sources[sample_rows(len(sources))]))

    def examples(self) -> dict[str, list[dict[str, Any]]]:
        usual = super().examples()
        return {"links": usual["embed"]} | usual | {"predict": [{"edges": [self._example_pair()]}]}

    def links(self, request: messages.Links) -> messages.Rankings:
        finder = Finder(request)
        subjects = self.subjects(request, self._sources, finder)
        if subjects.numbers is not None:
            exclude = self._predictor.links.left_out(subjects.numbers, known=not request.keep_known)
        else:
            nothing = np.empty(0, np.int64), np.empty(0, np.int64)
            linked = {} if request.keep_known else subjects.neighbors or {}
            exclude = CandidateLists.of(*linked.get(self._targets.name, nothing), len(subjects.ids))
        among = finder.among(self._targets, request.candidates)
        best, exact = self.search(self._space, self._queries(subjects.embeddings), exclude, among, request)
        return self.rankings(
            subjects,
            self._targets,
            TopK(best.numbers, self._predictor.as_scores(best.scores + self._bias)),
            exact,
            finder,
        )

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
        finder = Finder(request)
        kept, sources, targets = self._pairs(request.edges, finder)
        logits = np.einsum("ij,ij->i", self._queries(sources), targets) + self._bias
        rows = with_ids(list(kept), {"prediction": logits > 0, "score": self._predictor.as_scores(logits)})
        rows = [_with_ends(row, request.edges[at]) for row, at in zip(rows, kept, strict=True)]
        return messages.Predictions(self.version, rows, finder.unknown)

    @torch.no_grad()
    def _queries(self, embeddings: Array) -> Array:
        return np.array(self._model.head(torch.from_numpy(embeddings)).numpy())  # type: ignore[operator]

    def _a_candidate(self, request: messages.Request) -> list[Id]:
        return [(self._targets if isinstance(request, messages.Links) else self._sources).example]


def _with_ends(row: dict[str, Any], pair: messages.Pair) -> dict[str, Any]:
    return {"id": row["id"], "source": pair.source, "target": pair.target} | row

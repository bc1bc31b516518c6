"""A version of a stream's model of nodes.

Inference over the whole graph would hold up every version. So a node is computed when it is first asked for, from the
samples that the stream's own evaluation uses, and kept until the next version.
"""

from __future__ import annotations

import threading
import time
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from graphmill.kernels.cpu.jit import Array
from graphmill.models.gnn.streaming import NODES, NodeModel
from graphmill.prediction.id_tables import IdTable
from graphmill.serve import limits, messages
from graphmill.serve.limits import Refused
from graphmill.serve.messages import Id, NewNode
from graphmill.serve.services.base import Finder, Service, Setup, Subjects
from graphmill.serve.services.networks import with_ids
from graphmill.serve.services.newcomers import Newcomers, example_features, node_features
from graphmill.sources.segment_reader import SegmentReader
from graphmill.store import EDGE, NODE
from graphmill.store.records import distinct, hash_ids, strings
from graphmill.stream.subscriber import PublishedModel
from graphmill.support.memory import format_size, machine_memory

_BATCH = 1024


def of_stream(model: PublishedModel, history: SegmentReader, setup: Setup) -> StreamNodeService | None:
    is_trained = (model.notes.get("classes") or "target" in model.notes) and model.weights
    if not (is_trained and any(len(part.records.ids) for part in history.segments)):
        return None
    return StreamNodeService(model, history, setup)


class OnDemand(IdTable):
    """Nodes are numbered as they are asked for. `tables[l]` is what layer l reads of each, and the last the logits."""

    name, drifts_slowly = NODE, False

    def __init__(self, model: PublishedModel, history: SegmentReader) -> None:
        self._embed, self._segments = partial(model.lookup, NODES), history.segments
        self.model = NodeModel(model.notes, model.weights, history, self._embed)
        self.layers, self._has_rows = list(self.model.stack.eval().graph_layers()), bool(model.notes["dim"])
        widths = [self.layers[0].in_features, *(layer.out_features for layer in self.layers)]
        self.tables = [np.empty((0, width), np.float32) for width in widths]
        self.degrees, self.known, self._ids = np.empty(0, np.int64), dict[str, int](), list[str]()
        self._lock, self._filled = threading.Lock(), 0
        self._everyone: pa.Array | None = None

    @property
    def rows(self) -> Array:  # type: ignore[override]
        count = len(self._ids)  # First, since the tables may grow meanwhile.
        return self.tables[max(1, len(self.layers) - 1)][:count]

    @property
    def count(self) -> None:
        return None

    @property
    def example(self) -> Id:
        return next(str(part.records.ids[0]) for part in reversed(self._segments) if len(part.records.ids))

    def ids(self, numbers: Array) -> list[Id]:
        return [self._ids[number] for number in numbers.tolist()]

    def find(self, ids: list[str]) -> Array:
        if not all(one in self.known for one in ids):
            with self._lock:
                new = [one for one in dict.fromkeys(ids) if one not in self.known]
                for start in range(0, len(new), _BATCH):
                    self._compute(new[start : start + _BATCH])
        return np.array([self.known.get(one, -1) for one in ids], np.int64)

    def fill(self) -> None:
        """A batch at a time, so that lookups get their turn. A request that runs out of time leaves its work."""
        deadline = time.monotonic() + limits.FILL_SECONDS
        with self._lock:
            if self._everyone is None:
                parts = [segment.records for segment in self._segments]
                self._everyone = distinct([part.ids for part in parts], [part.keys for part in parts])[0]
        count = len(self._everyone)
        if (size := 4 * count * sum(table.shape[1] for table in self.tables)) > machine_memory() // 4:
            raise Refused(f"the layers of all {count:,} nodes would take {format_size(size)}. List `candidates`.")
        while (start := self._filled) < count:
            self.find(self._everyone[start : start + _BATCH].to_pylist())
            self._filled = max(self._filled, start + _BATCH)
            if self._filled < count and time.monotonic() > deadline:
                done = f"{self._filled:,} of this version's {count:,} nodes are computed so far"
                raise Refused(f"{done}. Ask again to go on, or list `candidates`.", 503)

    @torch.no_grad()
    def _compute(self, names: list[str]) -> None:
        ids = strings(names)
        keys, known = hash_ids(ids), np.zeros(len(names), bool)
        for segment in self._segments:
            known |= segment.records.find(ids, keys) >= 0
        if not (count := int(known.sum())):
            return
        around, ids = self.model.around, ids.filter(pa.array(known))
        blocks = around.blocks(ids, keys[known], self.model.settings.fanout, 0, 0)
        sources = blocks[0].host.sources
        x = np.hstack([around.features[sources], *([self._embed(around.ids[sources])] if self._has_rows else [])])
        outputs = [torch.from_numpy(x)]
        for layer, block in zip(self.layers, blocks, strict=True):
            outputs.append(layer(block, outputs[-1]))
        first, added = len(self._ids), ids.to_pylist()
        self.tables = [
            _put(table, first, rows[:count].numpy()) for table, rows in zip(self.tables, outputs, strict=True)
        ]
        self.degrees = _put(self.degrees, first, blocks[-1].host.available)
        self._ids += added
        self.known.update(zip(added, range(first, first + count), strict=True))  # Last: readers take no lock.


def _put(table: Array, first: int, rows: Array) -> Array:
    if first + len(rows) > len(table):
        table, old = np.empty((2 * (first + len(rows)), *table.shape[1:]), table.dtype), table
        table[:first] = old[:first]
    table[first : first + len(rows)] = rows
    return table


class StreamNodeService(Service):
    edge_types = (EDGE,)

    def __init__(self, model: PublishedModel, history: SegmentReader, setup: Setup) -> None:
        self._nodes = nodes = OnDemand(model, history)
        self._features, self._dim = model.notes["features"], model.notes["dim"]
        self._encoding = setup.encoding if self._features else None
        self._target, places = nodes.model.target()
        self._outputs = np.argsort(places)
        summary = f"{nodes.model.settings.model}, {self._target.kind} predictions for nodes"
        super().__init__(model.version, summary, [nodes], setup)
        self._newcomers = Newcomers(
            nodes.layers,
            {EDGE: (NODE, NODE)},
            self.catalogues,
            self._first_rows,
            lambda layer, _, rows: torch.from_numpy(nodes.tables[layer][rows]),
            lambda rows: nodes.degrees[rows],
            lambda outputs: (outputs[-2:][0], outputs[-1]),
            max(table.shape[1] for table in nodes.tables),
        )

    def examples(self) -> dict[str, list[dict[str, Any]]]:
        one = self._nodes.example
        about: list[dict[str, Any]] = [
            {"ids": [one]},
            {"nodes": [{"id": "new", **example_features(self._features, self._encoding), "neighbors": [one]}]},
        ]
        return dict.fromkeys(("predict", "embed", "similar"), about)

    def predict(self, request: messages.Predict) -> messages.Predictions:
        self.check_one_of(request)
        if request.edges is not None:
            raise Refused("this model predicts for nodes, not for edges. Give `ids` or `nodes`.")
        finder = Finder(request)
        subjects = self.subjects(request, self._nodes, finder)
        logits = self._nodes.tables[-1][subjects.numbers] if subjects.logits is None else subjects.logits
        rows = with_ids(subjects.ids, self._target.predictions(logits[:, self._outputs]))
        return messages.Predictions(self.version, rows, finder.unknown)

    def new_nodes(self, nodes: list[NewNode], catalogue: IdTable, finder: Finder) -> Subjects:
        return self._newcomers.infer(nodes, NODE, finder)

    def _first_rows(self, _: str, nodes: list[NewNode], __: object) -> Tensor:
        """An id without a learned row reads zeros, as in the stream."""
        features = node_features(nodes, self._features, self._encoding)
        if self._features:
            self._nodes.model.scale(features)
        return torch.from_numpy(np.pad(features, ((0, 0), (0, self._dim))))

    def _is_lookup(self, request: messages.Predict | messages.Embed) -> bool:
        return all(str(one) in self._nodes.known for one in request.ids or ())

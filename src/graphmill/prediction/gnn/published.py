"""A published version of a stream's model of nodes.

Inference over the whole graph would hold up every version. So a node is computed when it is first asked for, from the
samples that the stream's own evaluation uses, and kept until the next version.
"""

from __future__ import annotations

import threading
import time
from functools import partial

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from graphmill.ingest.encoding import Encoding
from graphmill.kernels.cpu.jit import Array
from graphmill.models.gnn.stream_model import NODES, StreamModel
from graphmill.prediction.gnn.base import FeatureSpec, GraphPredictor
from graphmill.prediction.gnn.inductive import LayerwiseInference, NewEdges
from graphmill.prediction.id_tables import Id, IdTable
from graphmill.sampling import Block
from graphmill.sources.segment_reader import SegmentReader
from graphmill.store import EDGE, NODE
from graphmill.store.records import distinct, hash_ids, strings
from graphmill.stream.subscriber import PublishedModel
from graphmill.support.errors import InputError
from graphmill.support.memory import format_size, machine_memory
from graphmill.tasks.targets import Target

_BATCH = 1024
_EDGE_TYPES = {EDGE: (NODE, NODE)}


class PublishedPredictor(GraphPredictor):
    task, node_type, target_type = "node", NODE, NODE

    def __init__(self, published: PublishedModel, segments: SegmentReader, encoding: Encoding | None) -> None:
        self._version, self.nodes, width = published.version, OnDemand(published, segments), published.notes["features"]
        self._features = FeatureSpec(width, encoding if width else None)
        self._target, places = self.nodes.model.target()
        self._inductive = _Inductive(self.nodes, published.notes["dim"], np.argsort(places))

    @classmethod
    def of_version(
        cls, published: PublishedModel, segments: SegmentReader, encoding: Encoding | None
    ) -> PublishedPredictor | None:
        """None before it has learned anything."""
        is_trained = (published.notes.get("classes") or "target" in published.notes) and published.weights
        return (
            cls(published, segments, encoding)
            if is_trained and any(len(part.records.ids) for part in segments.segments)
            else None
        )

    @property
    def version(self) -> int:
        return self._version

    @property
    def summary(self) -> str:
        return f"{self.nodes.model.settings.model}, {self._target.kind} predictions for nodes"

    @property
    def tables(self) -> dict[str, OnDemand]:
        return {NODE: self.nodes}

    @property
    def target(self) -> Target:
        return self._target

    @property
    def edge_types(self) -> dict[str, tuple[str, str]]:
        return _EDGE_TYPES

    @property
    def inductive(self) -> LayerwiseInference:
        return self._inductive

    def node_features(self, node_type: str) -> FeatureSpec:
        return self._features

    def logits(self, nodes: Array) -> Array:
        return self.in_class_order(self.nodes.tables[-1][nodes])

    def in_class_order(self, outputs: Array) -> Array:
        return np.asarray(outputs[:, self._inductive.class_order])


class _Inductive(LayerwiseInference):
    node_types, edge_types = (NODE,), _EDGE_TYPES

    def __init__(self, nodes: OnDemand, dim: int, class_order: Array) -> None:
        self._nodes, self._dim, self.class_order = nodes, dim, class_order
        self.fanout = {EDGE: nodes.model.settings.fanout}
        self.layers, self.width = nodes.layers, max(table.shape[1] for table in nodes.tables)

    def _first_rows(self, kind: str, features: Array, edges: dict[str, NewEdges]) -> Tensor:
        """An id without a learned row reads zeros, as in the stream."""
        if features.shape[1]:
            self._nodes.model.scale(features)
        return torch.from_numpy(np.pad(features, ((0, 0), (0, self._dim))))

    def _layer_input(self, layer: int, kind: str, nodes: Array) -> Tensor:
        return torch.from_numpy(self._nodes.tables[layer][nodes])

    def _degrees(self, nodes: Array) -> Array:
        return np.asarray(self._nodes.degrees[nodes])

    def _head(self, outputs: list[Tensor]) -> tuple[Array, Array | None]:
        return super()._head(outputs)[0], outputs[-1].numpy()[:, self.class_order]


class OnDemand(IdTable):
    """Nodes are numbered as they are asked for. `tables[l]` is what layer l reads of each, and the last the logits."""

    name, drifts_slowly = NODE, False

    def __init__(self, model: PublishedModel, segments: SegmentReader) -> None:
        self._embed, self._segments = partial(model.lookup, NODES), segments.segments
        self.model = StreamModel(model.notes, model.weights, segments, self._embed)
        self.layers, self._has_rows = list(self.model.module.eval().graph_layers()), bool(model.notes["dim"])
        widths = [self.layers[0].in_features, *(layer.out_features for layer in self.layers)]
        self.tables = [np.empty((0, width), np.float32) for width in widths]
        self.degrees, self.known, self._ids = np.empty(0, np.int64), dict[str, int](), list[str]()
        self.lock, self._filled = threading.RLock(), 0  # The sampler is for one thread at a time.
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
            with self.lock:
                new = [one for one in dict.fromkeys(ids) if one not in self.known]
                for start in range(0, len(new), _BATCH):
                    self._compute(new[start : start + _BATCH])
        return np.array([self.known.get(one, -1) for one in ids], np.int64)

    def is_computed(self, ids: list[Id]) -> bool:
        return all(str(one) in self.known for one in ids)

    def everyone(self) -> pa.Array:
        """The ids of all the store's nodes."""
        with self.lock:
            if self._everyone is None:
                parts = [segment.records for segment in self._segments]
                self._everyone = distinct([part.ids for part in parts], [part.keys for part in parts])[0]
            return self._everyone

    def fill(self, seconds: float) -> tuple[int, int] | None:
        """A batch at a time, so that lookups get their turn. A call that runs out of time leaves its work."""
        deadline, count = time.monotonic() + seconds, len(everyone := self.everyone())
        if (size := 4 * count * sum(table.shape[1] for table in self.tables)) > machine_memory() // 4:
            raise InputError(f"the layers of all {count:,} nodes would take {format_size(size)}. List `candidates`.")
        while (start := self._filled) < count:
            self.find(everyone[start : start + _BATCH].to_pylist())
            self._filled = max(self._filled, start + _BATCH)
            if self._filled < count and time.monotonic() > deadline:
                return self._filled, count
        return None

    def inputs(self, ids: pa.Array) -> tuple[list[Block], Array]:
        """The sample of some different ids, and the first layer's rows. For one thread at a time."""
        sampler = self.model.sampler
        blocks = sampler.blocks(ids, hash_ids(ids), self.model.settings.fanout, 0, 0)
        sources = blocks[0].host.sources
        rows = [self._embed(sampler.ids[sources])] if self._has_rows else []
        return blocks, np.hstack([sampler.features[sources], *rows])

    @torch.no_grad()
    def outputs(self, blocks: list[Block], x: Array) -> list[Tensor]:
        """What each layer reads, and the logits."""
        outputs = [torch.from_numpy(x)]
        for layer, block in zip(self.layers, blocks, strict=True):
            outputs.append(layer(block, outputs[-1]))
        return outputs

    def _compute(self, names: list[str]) -> None:
        ids = strings(names)
        keys, known = hash_ids(ids), np.zeros(len(names), bool)
        for segment in self._segments:
            known |= segment.records.find(ids, keys) >= 0
        if not (count := int(known.sum())):
            return
        blocks, x = self.inputs(ids := ids.filter(pa.array(known)))
        outputs = self.outputs(blocks, x)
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

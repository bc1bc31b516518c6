"""A stream's model of nodes, put together from its notes and weights. The trainer and its subscribers both use it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from graphmill.inference.base import Engine, InferenceOptions
from graphmill.inference.batches import BatchEngine
from graphmill.ingest.label_rules import NUMBER
from graphmill.kernels.cpu.jit import Array
from graphmill.layers.scaling import magnitudes
from graphmill.models.gnn.stack_model import StackModel, only_features
from graphmill.models.spec import ModelSpec, NodeInputSpec
from graphmill.runtime.embedding import sum_by_id
from graphmill.runtime.keyed import KeyedTable
from graphmill.runtime.modes import FULL
from graphmill.runtime.ranks import Ranks
from graphmill.sampling import Batch
from graphmill.settings.gnn import OWN_TIME, make_settings
from graphmill.sources.base import GraphSource, Sampling
from graphmill.sources.segment_reader import SegmentReader
from graphmill.sources.segment_sampler import SegmentSampler
from graphmill.sources.segments import SAMPLE, SegmentSource
from graphmill.store import NODE, Categories, Text
from graphmill.store.tensors import Arrays
from graphmill.tasks.targets import Binary, Regression, Target

NODES = "nodes"  # The table of learned inputs.


class StreamModel(StackModel):
    """A stack on [features | learned row], whose last layer widens for each new class.

    The notes have `settings`, the widths `features` and `dim`, `as_of`, and either `classes` in the order of the
    outputs, with a `positive` one of two, or the `centre` and `spread` of numbers as `target`.
    """

    def __init__(
        self, notes: dict[str, Any], weights: Arrays, segments: SegmentReader, rows: Callable[[Array], Array]
    ) -> None:
        """`rows` gives the learned rows of ids."""
        self.classes, self.rows, self._notes, self._weights = notes["classes"], rows, notes, weights
        self.sees_past, self.logit_count = notes.get("as_of") == OWN_TIME, 1 if "target" in notes else len(self.classes)
        inputs = NodeInputSpec(notes["features"] + notes["dim"], "none", 0)
        spec = ModelSpec.headless(inputs, 1 if "target" in notes else max(2, self.logit_count))
        super().__init__(spec, make_settings(notes["settings"]))
        self.use_precision(FULL)  # A stream records none, and its published versions have to stay what they were.
        for name, array in self.weights().items():
            if name in weights:
                copy_overlap(weights[name], array)
        self.sampler = SegmentSampler(segments, notes["features"], self.scale)
        self._learns: tuple[KeyedTable, float] | None = None
        self._read: tuple[Array, Tensor] | None = None  # the ids and the rows that await their gradients

    def source(self, ids: pa.Array, keys: Array, times: Array | None, ranks: Ranks, seed: int) -> SegmentSource:
        sampling = Sampling(self.settings.fanout, seed=seed)
        return SegmentSource.of(self.sampler, ids, keys, times if self.sees_past else None, ranks, sampling)

    def scale(self, rows: Array, filled: Array | None = None) -> None:
        """In place. `filled` marks the nodes that have features."""
        notes, weights = self._notes, self._weights
        if notes["scaling"] == "rows":
            rows /= magnitudes(rows)
        elif "centre" in weights:
            if "low" in weights:
                np.clip(rows, weights["low"], weights["high"], out=rows)
            rows -= weights["centre"]
            rows /= weights["spread"]
            if "low" in weights and filled is not None:  # A node without features is an average one.
                rows[~filled] = 0
        if notes.get("left_out"):
            rows[:, notes["left_out"]] = 0

    def learn_rows(self, table: KeyedTable, lr: float) -> None:
        self._learns = table, lr

    def outputs(self, batch: Batch) -> Tensor:
        x = only_features(batch)
        if self._notes["dim"]:
            ids = self.sampler.input_ids(batch[SAMPLE])
            self._read = ids, torch.from_numpy(self.rows(ids)).requires_grad_()
            x = torch.cat([torch.from_numpy(x.table[x.neighborhoods.sources]), self._read[1]], 1)
        return self.module.through_layers(batch.blocks, x)

    def after_step(self, ranks: Ranks) -> None:
        if self._learns:
            (table, lr), own = self._learns, (np.empty(0, np.int64), np.empty((0, self._notes["dim"]), np.float32))
            if self._read and self._read[1].grad is not None:
                slots = table.find(self._read[0])
                own = slots[slots >= 0].astype(np.int64), self._read[1].grad.numpy()[slots >= 0]
            table.update(*sum_by_id(*map(ranks.all_gather, own)), lr)
        self._read = None

    def engine(self, source: GraphSource, options: InferenceOptions) -> Engine:
        """Inference over all neighbours would cost what the whole store does, so it samples as training does."""
        return BatchEngine(source, options, self.module, lambda batch: {NODE: self.outputs(batch)}, self.spec.outputs)

    def logits(self, source: GraphSource) -> Array:
        """[examples, classes]"""
        return self.engine(source, InferenceOptions()).tables()[NODE][:, : self.logit_count]

    def target(self, labels: Sequence[str] = ()) -> tuple[Target, list[int]]:
        """Of those labels, with the model's classes and any others; and each output's place among its classes."""
        if "target" in self._notes:
            return Regression(np.array(labels, np.float64), *self._notes["target"]), [0]
        place = {name: at for at, name in enumerate(in_order(list({*self.classes, *labels})))}
        target = Target.of(Categories(np.array([place[name] for name in labels], np.int32), Text.of(place)))
        if len(place) == len(self.classes) == 2:
            target.name_positive(self._notes.get("positive"))
        elif isinstance(target, Binary):
            target.name_positive(target.usual_positive(np.arange(len(labels))))
        return target, [place[name] for name in self.classes]


def in_order(classes: Sequence[str]) -> list[str]:
    """As an import sorts them."""
    if all(map(NUMBER.fullmatch, classes)):
        return sorted(classes, key=lambda name: (float(name), len(name), name))
    return sorted(classes, key=lambda name: (name.casefold(), name))


def copy_overlap(old: Array, new: Array) -> None:
    """A new class widens the last layer, and the old outputs keep their place."""
    corner = tuple(slice(size) for size in old.shape)
    new[corner] = old

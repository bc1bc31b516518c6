"""A stream's model of nodes, put together from its notes and weights. The trainer and its subscribers both use it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import torch

from graphmill.ingest.label_rules import NUMBER
from graphmill.kernels.cpu.jit import Array
from graphmill.layers.scaling import magnitudes
from graphmill.layers.stack import evaluating
from graphmill.models.gnn.building import build_model
from graphmill.sampling import Rows
from graphmill.settings.gnn import OWN_TIME, make_settings
from graphmill.sources.segment_reader import SegmentReader
from graphmill.sources.segment_sampler import Sample, SegmentSampler
from graphmill.store import Categories, Text
from graphmill.store.tensors import Arrays
from graphmill.tasks.targets import Binary, Regression, Target

NODES = "nodes"  # The table of learned inputs.
_BATCH = 1024


class NodeModel:
    """The notes have `settings`, the widths `features` and `dim`, `as_of`, and either `classes` in the order of the
    outputs, with a `positive` one of two, or the `centre` and `spread` of numbers as `target`."""

    def __init__(
        self, notes: dict[str, Any], weights: Arrays, history: SegmentReader, embed: Callable[[Array], Array]
    ) -> None:
        """`embed` gives the table's rows for ids."""
        self.settings, self.classes, self._embed = make_settings(notes["settings"]), notes["classes"], embed
        self._dim, self._notes, self.sees_past = notes["dim"], notes, notes.get("as_of") == OWN_TIME
        self._outputs = 1 if "target" in notes else len(self.classes)
        width = 1 if "target" in notes else max(2, self._outputs)
        self.stack = build_model(self.settings, notes["features"] + self._dim, width)
        for name, tensor in self.stack.state_dict().items():
            if name in weights:
                copy_overlap(weights[name], tensor.numpy())

        def scale(rows: Array, filled: Array | None = None) -> None:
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

        self.scale, self.around = scale, SegmentSampler(history, notes["features"], scale)

    def sample(self, ids: pa.Array, keys: Array, times: Array | None, seed: int, step: int) -> Sample:
        return self.around.sample(ids, keys, times if self.sees_past else None, self.settings.fanout, seed, step)

    def input_ids(self, sample: Sample) -> Array:
        sources = sample.blocks[0].host.sources
        return np.asarray(self.around.ids[sources if sample.numbers is None else sample.numbers[sources]])

    def forward(self, sample: Sample) -> tuple[torch.Tensor, torch.Tensor | None]:
        """The outputs, and the rows of the table that went in, whose gradient a trainer wants."""
        hoods, rows = sample.blocks[0].host, None
        inputs: torch.Tensor | Rows = Rows(sample.features, hoods)
        if self._dim:
            rows = torch.from_numpy(self._embed(self.input_ids(sample))).requires_grad_()
            inputs = torch.cat([torch.from_numpy(sample.features[hoods.sources]), rows], 1)
        return self.stack.through_layers(sample.blocks, inputs), rows

    def logits(self, ids: pa.Array, keys: Array, seed: int = 0, times: Array | None = None) -> Array:
        """[ids, outputs]. Neighbours are sampled by each node's id, so its answer does not depend on the others."""
        parts = [np.empty((0, self._outputs), np.float32)]
        with evaluating(self.stack):
            for start in range(0, len(keys), _BATCH):
                rows = slice(start, start + _BATCH)
                sample = self.sample(ids[rows], keys[rows], None if times is None else times[rows], seed, 0)
                parts.append(self.forward(sample)[0].numpy()[:, : self._outputs].copy())
        return np.concatenate(parts)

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

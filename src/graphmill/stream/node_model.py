"""A stream's node classifier, put together from its notes and weights. The trainer and its subscribers both use it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import torch

from graphmill.gnn.models import evaluating
from graphmill.gnn.models.building import build_model
from graphmill.gnn.models.scaling import magnitudes
from graphmill.gnn.settings import make_settings
from graphmill.ingest.labels import NUMBER
from graphmill.kernels.cpu.jit import Array
from graphmill.sampling import Block, Rows
from graphmill.store.tensors import Arrays
from graphmill.stream.history import History
from graphmill.stream.surroundings import Surroundings

NODES = "nodes"  # The table of learned inputs.
_BATCH = 1024


class NodeModel:
    """The notes have `settings`, `classes` in the order of the outputs, and the widths `features` and `dim`."""

    def __init__(
        self, notes: dict[str, Any], weights: Arrays, history: History, embed: Callable[[Array], Array]
    ) -> None:
        """`embed` gives the table's rows for ids."""
        self.settings, self.classes, self._embed = make_settings(notes["settings"]), notes["classes"], embed
        self._dim = notes["dim"]
        self.stack = build_model(self.settings, notes["features"] + self._dim, max(2, len(self.classes)))
        for name, tensor in self.stack.state_dict().items():
            if name in weights:
                copy_overlap(weights[name], tensor.numpy())

        def scale(rows: Array) -> None:
            if notes["scaling"] == "rows":
                rows /= magnitudes(rows)
            elif "centre" in weights:
                rows -= weights["centre"]
                rows /= weights["spread"]

        self.around = Surroundings(history, notes["features"], scale)

    def forward(self, blocks: Sequence[Block]) -> tuple[torch.Tensor, torch.Tensor | None]:
        """The logits, and the rows of the table that went in, whose gradient a trainer wants."""
        hoods, rows = blocks[0].host, None
        inputs: torch.Tensor | Rows = Rows(self.around.features, hoods)
        if self._dim:
            rows = torch.from_numpy(self._embed(self.around.ids[hoods.sources])).requires_grad_()
            inputs = torch.cat([torch.from_numpy(self.around.features[hoods.sources]), rows], 1)
        return self.stack.through_layers(blocks, inputs), rows

    def logits(self, ids: pa.Array, keys: Array, seed: int = 0) -> Array:
        """[ids, classes]. Neighbours are sampled by each node's id, so its answer does not depend on the others."""
        parts = [np.empty((0, len(self.classes)), np.float32)]
        with evaluating(self.stack):
            for start in range(0, len(keys), _BATCH):
                rows = slice(start, start + _BATCH)
                blocks = self.around.blocks(ids[rows], keys[rows], self.settings.fanout, seed, 0)
                parts.append(self.forward(blocks)[0].numpy()[:, : len(self.classes)].copy())
        return np.concatenate(parts)


def in_order(classes: Sequence[str]) -> list[str]:
    """As an import sorts them. Of two, the second is the positive one."""
    if all(map(NUMBER.fullmatch, classes)):
        return sorted(classes, key=lambda name: (float(name), len(name), name))
    return sorted(classes, key=lambda name: (name.casefold(), name))


def copy_overlap(old: Array, new: Array) -> None:
    """A new class widens the last layer, and the old outputs keep their place."""
    corner = tuple(slice(size) for size in old.shape)
    new[corner] = old

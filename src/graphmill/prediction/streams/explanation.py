"""What a stream's model of nodes rests on: how its answers change when a column, or a neighbour, is an average one."""

from typing import Any

import numpy as np

from graphmill.features.planning import sample_of
from graphmill.kernels.cpu.jit import Array
from graphmill.prediction.ablation import feature_blocks
from graphmill.prediction.effects import EXAMPLES, largest, mean_effects, output_weights, own_effects, unit_of
from graphmill.prediction.gnn.published import PublishedPredictor
from graphmill.store import NODE
from graphmill.store.records import strings

_LEARNED = "learned row"


class _Ablated:
    def __init__(self, predictor: PublishedPredictor, ids: list[str]) -> None:
        self._predictor, self._usual = predictor, predictor.nodes.inputs(strings(_some(predictor)))[1].mean(0)
        self.blocks, self._x = predictor.nodes.inputs(strings(ids))
        self._logits = self._answers(self._x)
        self._weights = output_weights(predictor.target, self._logits)

    def effects(self, rows: int | slice, columns: slice) -> Array:
        x = self._x.copy()
        x[rows, columns] = self._usual[columns]
        return np.asarray(((self._logits - self._answers(x)) * self._weights).sum(1))

    def of_columns(self) -> dict[str, Array]:
        """Each of a node and of all its neighbours."""
        width, encoding = self._predictor.node_features(NODE)
        blocks = {
            name: slice(*block.indices(width))
            for name, block in feature_blocks(self._x[:, :width] if width else None, encoding)
        }
        blocks |= {_LEARNED: slice(width, None)} if self._x.shape[1] > width else {}
        return {name: self.effects(slice(None), block) for name, block in blocks.items()}

    def _answers(self, x: Array) -> Array:
        return self._predictor.in_class_order(self._predictor.nodes.outputs(self.blocks, x)[-1].numpy())


def _some(predictor: PublishedPredictor) -> list[str]:
    everyone = predictor.nodes.everyone()
    return list(everyone.take(sample_of(len(everyone), EXAMPLES)).to_pylist())


def explain_overall(predictor: PublishedPredictor, top: int) -> dict[str, Any]:
    columns = mean_effects(_Ablated(predictor, ids := _some(predictor)).of_columns(), top)
    return {
        "effect_on": unit_of(predictor.target),
        "examples": len(ids),
        "columns": columns,
        "features": [],
        "left_out": {},
    }


def explain_one(predictor: PublishedPredictor, id: object, top: int) -> dict[str, Any]:
    (answer,) = predictor.predictions([id]).to_pylist()
    ablated = _Ablated(predictor, [answer["id"]])
    near = predictor.nodes.model.sampler.ids[ablated.blocks[-1].host.sources]  # Its own row is the first.
    rows = [
        {"table": NODE, "id": near[row], "effect": float(ablated.effects(row, slice(None))[0]), "cells": {}}
        for row in range(1, len(near))
    ]
    found = {"columns": own_effects(ablated.of_columns(), top), "features": [], "rows": largest(rows, top)}
    return {**answer, "time": None, "effect_on": unit_of(predictor.target), **found}

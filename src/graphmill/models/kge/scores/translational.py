"""Score functions by distance: TransE, RotatE and TransR."""

from __future__ import annotations

import numpy as np

from graphmill.kernels.cpu.embedding import triple
from graphmill.kernels.cpu.embedding.products import product
from graphmill.kernels.cpu.embedding.turns import turn_backward
from graphmill.kernels.cpu.jit import Array
from graphmill.models.kge.losses import Loss
from graphmill.models.kge.scores.base import (
    ENTITIES,
    NO_FLOATS,
    PROJECTIONS,
    RELATIONS,
    EncodedQueries,
    QueryRows,
    ScoreFunction,
)
from graphmill.ranking.measures import EUCLIDEAN, MANHATTAN, MODULI
from graphmill.ranking.scratch import Scratch
from graphmill.ranking.vectors import QueryVectors, project


class TransEL1(ScoreFunction):
    """gamma - ‖h + r - t‖₁"""

    measure = MANHATTAN
    composition = triple.ADD


class TransEL2(TransEL1):
    """gamma - ‖h + r - t‖₂"""

    measure = EUCLIDEAN


class RotatE(ScoreFunction):
    """gamma - Σ |h exp(iθ) - t|. A relation's row is its angles θ, in radians."""

    measure = MODULI
    angles = True
    composition = triple.COMPLEX
    complex_tables = (ENTITIES,)
    unpenalized = (RELATIONS,)

    def widths(self) -> dict[str, int]:
        return {ENTITIES: self.dim, RELATIONS: self.dim // 2}

    def initial_scale(self, table: str) -> float:
        return np.pi if table == RELATIONS else self.settings.init_scale

    def encode(self, inputs: QueryRows, scratch: Scratch) -> EncodedQueries:
        return super().encode(self._turned(inputs, scratch), scratch)

    def gradients(self, inputs: QueryRows, loss: Loss, d: dict[str, Array], scratch: Scratch) -> float:
        turned = self._turned(inputs, scratch)
        turns, d_turns = turned.rows[RELATIONS], scratch.array("d turns", len(d[RELATIONS]), self.dim)
        total = super().gradients(turned, loss, d | {RELATIONS: d_turns}, scratch)
        turn_backward(turns, d_turns, d[RELATIONS])
        return total

    def _turned(self, inputs: QueryRows, scratch: Scratch) -> QueryRows:
        angles = inputs.rows[RELATIONS]
        turns = scratch.array("turns", len(angles), self.dim)
        with np.errstate(invalid="ignore"):
            np.cos(angles, out=turns[:, : self.dim // 2])
            np.sin(angles, out=turns[:, self.dim // 2 :])
        return inputs._replace(rows=inputs.rows | {RELATIONS: turns})


class TransR(TransEL1):
    """gamma - ‖h P + r - t P‖₁. A projection's row is P, of [dim, relation_dim], row by row."""

    one_relation, fused = True, False
    unpenalized = (PROJECTIONS,)

    def widths(self) -> dict[str, int]:
        width = self.settings.relation_dim or self.dim
        return {ENTITIES: self.dim, RELATIONS: width, PROJECTIONS: self.dim * width}

    def initial_scale(self, table: str) -> float:
        return float(np.sqrt(3 / self.dim)) if table == PROJECTIONS else self.settings.init_scale  # It keeps lengths.

    def encode(self, inputs: QueryRows, scratch: Scratch) -> EncodedQueries:
        projection, projected = self._project(inputs, scratch)
        return QueryVectors(self._queries(projected, NO_FLOATS, scratch), self.measure, projection, self.narrow)

    def gradients(self, inputs: QueryRows, loss: Loss, d: dict[str, Array], scratch: Scratch) -> float:
        projection, projected = self._project(inputs, scratch)
        d_projected = scratch.array("d projected", *projected.rows[ENTITIES].shape)
        total = super().gradients(projected, loss, d | {ENTITIES: d_projected}, scratch)
        product(d_projected, False, projection, True, d[ENTITIES])
        product(inputs.rows[ENTITIES], True, d_projected, False, d[PROJECTIONS].reshape(projection.shape))
        return total

    def _project(self, inputs: QueryRows, scratch: Scratch) -> tuple[Array, QueryRows]:
        projection = inputs.rows[PROJECTIONS].reshape(self.dim, -1)
        rows = project(inputs.rows[ENTITIES], projection, scratch)
        return projection, inputs._replace(rows=inputs.rows | {ENTITIES: rows})

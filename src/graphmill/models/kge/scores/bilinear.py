"""Bilinear score functions: DistMult, ComplEx, SimplE and RESCAL."""

from __future__ import annotations

import numpy as np

from graphmill.kernels.cpu.embedding import examples, triple
from graphmill.kernels.cpu.embedding.products import product
from graphmill.kernels.cpu.embedding.rows import add_rows
from graphmill.kernels.cpu.jit import Array, frozen
from graphmill.models.kge.losses import Loss
from graphmill.models.kge.scores.base import (
    ENTITIES,
    NO_FLOATS,
    RELATIONS,
    QueryRows,
    ScoreFunction,
    gather_entities,
)
from graphmill.ranking.scratch import Scratch


class DistMult(ScoreFunction):
    """Σ h r t"""


class ComplEx(ScoreFunction):
    """Re Σ h r conj(t)"""

    composition = triple.COMPLEX
    complex_tables = (ENTITIES, RELATIONS)


class SimplE(ScoreFunction):
    """½ Σ (h₁ r₁ t₂ + t₁ r₂ h₂), of the halves of each row"""

    composition = triple.CROSS


class Rescal(ScoreFunction):
    """hᵀ M t. A relation's row is M, row by row."""

    one_relation, fused = True, False

    def widths(self) -> dict[str, int]:
        return {ENTITIES: self.dim, RELATIONS: self.dim**2}

    def gradients(self, inputs: QueryRows, loss: Loss, d: dict[str, Array], scratch: Scratch) -> float:
        count, asks_head = len(inputs.slots), bool(inputs.asks_head[0])
        queries, answers = (
            self._queries(inputs, NO_FLOATS, scratch),
            gather_entities(inputs, slice(count, 2 * count), scratch, "answers"),
        )
        positives, slopes = scratch.array("positives", count), scratch.array("d positives", count)[:, None]
        examples.pair_scores(self.measure.code, queries, frozen(answers), positives)
        total, d_queries, d_candidates = self._against_candidates(inputs, queries, positives, loss, scratch)
        with np.errstate(all="ignore"):
            d_queries += slopes * answers
            d_answers = slopes * queries
        ends, d_ends = scratch.array("ends", count, self.dim), scratch.array("d ends", count, self.dim)
        product(d_queries, False, inputs.rows[RELATIONS].reshape(self.dim, -1), not asks_head, d_ends)
        left, right = (d_queries, ends) if asks_head else (ends, d_queries)
        product(left, True, right, False, d[RELATIONS].reshape(self.dim, -1))
        d[ENTITIES].fill(0)
        for first, gradients in (0, d_ends), (count, d_answers), (2 * count, d_candidates):
            add_rows(gradients, inputs.ends[first : first + len(gradients)], d[ENTITIES])
        return total

    def _queries(self, inputs: QueryRows, positives: Array, scratch: Scratch) -> Array:
        ends, matrix = gather_entities(inputs, slice(len(inputs.slots)), scratch, "ends"), inputs.rows[RELATIONS]
        out = scratch.array("queries", *ends.shape)
        product(ends, False, matrix.reshape(self.dim, -1), bool(inputs.asks_head[0]), out)
        return out

"""The score functions. Each turns the given end of a triple and its relation into one query vector, which a measure
then compares with candidates for the other end. A complex row is [real parts | imaginary parts].
"""

from __future__ import annotations

import math
from typing import Any, NamedTuple, Protocol

import numpy as np

from graphmill.kernels.cpu.embedding import examples, triple
from graphmill.kernels.cpu.embedding.products import product
from graphmill.kernels.cpu.embedding.rows import add_rows, gather_rows
from graphmill.kernels.cpu.jit import Array
from graphmill.models.kge.losses import Loss
from graphmill.ranking.decoder import QueryBlock
from graphmill.ranking.measures import Dot, Euclidean, Manhattan, Measure, Moduli, Operands
from graphmill.ranking.scratch import Scratch
from graphmill.ranking.vectors import QueryVectors, project
from graphmill.settings.kge import Settings

ENTITIES, RELATIONS, PROJECTIONS = "entities", "relations", "projections"


_NONE = np.empty(0, np.float32)


class Given(NamedTuple):
    """What Q queries are made from. Query i has row ends[i] of the entities, and row slots[i] of each other table."""

    rows: dict[str, Array]  # by table
    ends: Array  # [Q]. In training it goes on with the rows of the Q answers, and then of the candidates.
    slots: Array  # [Q]
    asks_head: Array  # [Q]


class Update(NamedTuple):
    """How entities' rows are penalised and changed in place, where they are the table's own."""

    accumulators: Array = _NONE
    lr: float = 0.0
    uses: Array = _NONE
    weight: float = 0.0
    power: int = 2
    complex_: bool = False


class Asked(QueryBlock, Protocol):
    """Queries that are ready to be compared. Scores lack the model's `gamma`."""

    def pair_scores(self, rows: Array, scratch: Scratch) -> Array:
        """Of query i against row i."""


class Model:
    measure: Measure = Dot()
    composition = triple.MULTIPLY
    one_relation = False  # Queries must come in groups of one relation and side, which share a matrix.
    complex_tables: tuple[str, ...] = ()
    unpenalized: tuple[str, ...] = ()
    threaded = True
    fused = True  # `gradients` takes an `Update`.

    def __init__(self, settings: Settings) -> None:
        self.settings, self.dim = settings, settings.dim
        self.gamma = 0.0 if type(self.measure) is Dot else settings.gamma

    def widths(self) -> dict[str, int]:
        return {ENTITIES: self.dim, RELATIONS: self.dim}

    def initial_scale(self, table: str) -> float:
        return self.settings.init_scale

    def parameters(self) -> dict[str, Array]:
        """Weights that belong to no entity or relation, as matrices."""
        return {}

    def probe(self) -> list[float]:
        """The scores of some fixed rows, which tell a user's function from another. Empty where they cannot."""
        return []

    def ask(self, given: Given, scratch: Scratch) -> Asked:
        return QueryVectors(self._queries(given, _NONE, scratch), self.measure)

    def gradients(
        self, given: Given, loss: Loss, d: dict[str, Array], scratch: Scratch, update: Update | None = None
    ) -> float:
        """The loss of a chunk, and in `d` its gradient for each table's rows, unless `update` has applied it."""
        count, entities = len(given.slots), given.rows[ENTITIES]
        positives, d_positives = scratch.array("positives", count), scratch.array("d positives", count)
        total, d_x = self._against_candidates(given, self._queries(given, positives, scratch), positives, loss, scratch)
        operands: tuple[Any, ...] = (
            *(self.composition, self.measure.code, entities, given.ends, loss.chunk.places),
            *(given.rows[RELATIONS], given.slots, given.asks_head, positives, d_positives, d_x.queries, d_x.candidates),
            *(d[ENTITIES], d[RELATIONS], scratch.array("spare", 3, entities.shape[1])),
            *(update if update and math.isfinite(total) else Update()),
        )
        return total + examples.backward_and_update(*operands)

    def _queries(self, given: Given, positives: Array, scratch: Scratch) -> Array:
        entities, relations = given.rows[ENTITIES], given.rows[RELATIONS]
        out = scratch.array("queries", len(given.slots), entities.shape[1])
        operands = entities, given.ends, relations, given.slots, given.asks_head
        examples.compose_queries(self.composition, self.measure.code, *operands, out, positives)
        return out

    def _against_candidates(
        self, given: Given, queries: Array, positives: Array, loss: Loss, scratch: Scratch
    ) -> tuple[float, Operands]:
        """The loss, and its gradients as far as the queries and the candidates. The answers' are in "d positives"."""
        candidates = _gathered(given, slice(2 * len(queries), None), scratch, "candidates")
        shape = len(queries), len(candidates)
        x = Operands(queries, candidates, scratch.scores("scores", *shape))
        d_sides = scratch.array("d queries", *queries.shape), scratch.array("d candidates", *candidates.shape)
        d_x = Operands(*d_sides, scratch.scores("d scores", *shape))
        self.measure.forward(x, scratch, exact=False)
        total = loss(positives, x.scores, scratch.array("d positives", len(queries)), d_x.scores)
        self.measure.backward(x, d_x, scratch)
        return total, d_x


class DistMult(Model):
    """Σ h r t"""


class ComplEx(Model):
    """Re Σ h r conj(t)"""

    composition = triple.COMPLEX
    complex_tables = (ENTITIES, RELATIONS)


class SimplE(Model):
    """½ Σ (h₁ r₁ t₂ + t₁ r₂ h₂), of the halves of each row"""

    composition = triple.CROSS


class TransEL1(Model):
    """gamma - ‖h + r - t‖₁"""

    measure: Measure = Manhattan()
    composition = triple.ADD


class TransEL2(TransEL1):
    """gamma - ‖h + r - t‖₂"""

    measure = Euclidean()


class RotatE(Model):
    """gamma - Σ |h exp(iθ) - t|. A relation's row is its angles θ, in radians."""

    measure = Moduli()
    composition = triple.COMPLEX
    complex_tables = (ENTITIES,)
    unpenalized = (RELATIONS,)

    def widths(self) -> dict[str, int]:
        return {ENTITIES: self.dim, RELATIONS: self.dim // 2}

    def initial_scale(self, table: str) -> float:
        return np.pi if table == RELATIONS else self.settings.init_scale

    def ask(self, given: Given, scratch: Scratch) -> Asked:
        return super().ask(self._turned(given, scratch), scratch)

    def gradients(
        self, given: Given, loss: Loss, d: dict[str, Array], scratch: Scratch, update: Update | None = None
    ) -> float:
        turned = self._turned(given, scratch)
        turns, d_turns = turned.rows[RELATIONS], scratch.array("d turns", len(d[RELATIONS]), self.dim)
        total = super().gradients(turned, loss, d | {RELATIONS: d_turns}, scratch, update)
        cos, sin = slice(self.dim // 2), slice(self.dim // 2, None)
        with np.errstate(all="ignore"):
            np.subtract(d_turns[:, sin] * turns[:, cos], d_turns[:, cos] * turns[:, sin], out=d[RELATIONS])
        return total

    def _turned(self, given: Given, scratch: Scratch) -> Given:
        angles = given.rows[RELATIONS]
        turns = scratch.array("turns", len(angles), self.dim)
        with np.errstate(invalid="ignore"):
            np.cos(angles, out=turns[:, : self.dim // 2])
            np.sin(angles, out=turns[:, self.dim // 2 :])
        return given._replace(rows=given.rows | {RELATIONS: turns})


class Rescal(Model):
    """hᵀ M t. A relation's row is M, row by row."""

    one_relation, fused = True, False

    def widths(self) -> dict[str, int]:
        return {ENTITIES: self.dim, RELATIONS: self.dim**2}

    def gradients(
        self, given: Given, loss: Loss, d: dict[str, Array], scratch: Scratch, update: Update | None = None
    ) -> float:
        count, asks_head = len(given.slots), bool(given.asks_head[0])
        queries, answers = (
            self._queries(given, _NONE, scratch),
            _gathered(given, slice(count, 2 * count), scratch, "answers"),
        )
        positives, slopes = scratch.array("positives", count), scratch.array("d positives", count)[:, None]
        examples.pair_scores(triple.DOT, queries, answers, positives)
        total, (d_queries, d_candidates, _) = self._against_candidates(given, queries, positives, loss, scratch)
        with np.errstate(all="ignore"):
            d_queries += slopes * answers
            d_answers = slopes * queries
        ends, d_ends = scratch.array("ends", count, self.dim), scratch.array("d ends", count, self.dim)
        product(d_queries, False, given.rows[RELATIONS].reshape(self.dim, -1), not asks_head, d_ends)
        left, right = (d_queries, ends) if asks_head else (ends, d_queries)
        product(left, True, right, False, d[RELATIONS].reshape(self.dim, -1))
        d[ENTITIES].fill(0)
        for first, gradients in (0, d_ends), (count, d_answers), (2 * count, d_candidates):
            add_rows(gradients, given.ends[first : first + len(gradients)], d[ENTITIES])
        return total

    def _queries(self, given: Given, positives: Array, scratch: Scratch) -> Array:
        ends, matrix = _gathered(given, slice(len(given.slots)), scratch, "ends"), given.rows[RELATIONS]
        out = scratch.array("queries", *ends.shape)
        product(ends, False, matrix.reshape(self.dim, -1), bool(given.asks_head[0]), out)
        return out


class TransR(TransEL1):
    """gamma - ‖h P + r - t P‖₁. A projection's row is P, of [dim, relation_dim], row by row."""

    one_relation, fused = True, False
    unpenalized = (PROJECTIONS,)

    def widths(self) -> dict[str, int]:
        width = self.settings.relation_dim or self.dim
        return {ENTITIES: self.dim, RELATIONS: width, PROJECTIONS: self.dim * width}

    def initial_scale(self, table: str) -> float:
        return float(np.sqrt(3 / self.dim)) if table == PROJECTIONS else self.settings.init_scale  # It keeps lengths.

    def ask(self, given: Given, scratch: Scratch) -> Asked:
        projection, projected = self._project(given, scratch)
        return QueryVectors(self._queries(projected, _NONE, scratch), self.measure, projection)

    def gradients(
        self, given: Given, loss: Loss, d: dict[str, Array], scratch: Scratch, update: Update | None = None
    ) -> float:
        projection, projected = self._project(given, scratch)
        d_projected = scratch.array("d projected", *projected.rows[ENTITIES].shape)
        total = super().gradients(projected, loss, d | {ENTITIES: d_projected}, scratch)
        product(d_projected, False, projection, True, d[ENTITIES])
        product(given.rows[ENTITIES], True, d_projected, False, d[PROJECTIONS].reshape(projection.shape))
        return total

    def _project(self, given: Given, scratch: Scratch) -> tuple[Array, Given]:
        projection = given.rows[PROJECTIONS].reshape(self.dim, -1)
        rows = project(given.rows[ENTITIES], projection, scratch)
        return projection, given._replace(rows=given.rows | {ENTITIES: rows})


def _gathered(given: Given, which: slice, scratch: Scratch, name: str) -> Array:
    entities, rows = given.rows[ENTITIES], given.ends[which]
    out = scratch.array(name, len(rows), entities.shape[1])
    gather_rows(entities, rows, out)
    return out


BUILT_IN: dict[str, type[Model]] = {
    "transe_l1": TransEL1,
    "transe_l2": TransEL2,
    "transr": TransR,
    "rescal": Rescal,
    "distmult": DistMult,
    "complex": ComplEx,
    "rotate": RotatE,
    "simple": SimplE,
}

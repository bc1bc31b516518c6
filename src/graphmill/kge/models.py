"""The score functions. Each turns the given end of a triple and its relation into one query vector, which a measure
then compares with candidates for the other end. A complex row is [real parts | imaginary parts].
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np

from graphmill.kernels.cpu.embedding import queries as kernels
from graphmill.kernels.cpu.embedding.pairs import pair_backward, pair_scores
from graphmill.kernels.cpu.embedding.products import product
from graphmill.kernels.cpu.jit import Array
from graphmill.kge.losses import Loss
from graphmill.kge.measures import Dot, Euclidean, Manhattan, Measure, Moduli, Operands
from graphmill.kge.scratch import Scratch
from graphmill.kge.settings import Settings

ENTITIES, RELATIONS, PROJECTIONS = "entities", "relations", "projections"


class Given(NamedTuple):
    """What queries are made from, or the gradients of that."""

    rows: dict[str, Array]  # by table. Query i has row i of the entities, and row slots[i] of each of the others.
    slots: Array  # [Q]
    asks_head: Array  # [Q]


class Asked(Protocol):
    """Queries that are ready to be compared. Scores lack the model's `gamma`."""

    def scores(self, candidates: Array, out: Array, scratch: Scratch) -> None:
        """Of every query against every candidate's row."""

    def pair_scores(self, rows: Array, scratch: Scratch) -> Array:
        """Of query i against row i."""


@dataclass(frozen=True)
class QueryVectors:
    vectors: Array
    measure: Measure
    projection: Array | None = None  # which candidates go through first

    def scores(self, candidates: Array, out: Array, scratch: Scratch) -> None:
        self.measure.forward(Operands(self.vectors, self._project(candidates, scratch), out), scratch)

    def pair_scores(self, rows: Array, scratch: Scratch) -> Array:
        out = np.empty(len(rows), np.float32)
        pair_scores(self.measure.code, self.vectors, self._project(rows, scratch), out)
        return out

    def _project(self, rows: Array, scratch: Scratch) -> Array:
        return rows if self.projection is None else _times(rows, self.projection, scratch, "projected")


class Model:
    measure: Measure = Dot()
    composition = kernels.MULTIPLY
    one_relation = False  # Queries must come in groups of one relation and side, which share a matrix.
    complex_tables: tuple[str, ...] = ()
    unpenalized: tuple[str, ...] = ()
    threaded = True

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

    def ask(self, given: Given, scratch: Scratch) -> Asked:
        return QueryVectors(self._queries(given, scratch), self.measure)

    def gradients(self, given: Given, loss: Loss, d: dict[str, Array], scratch: Scratch) -> float:
        """The loss of a chunk, and in `d` its gradient for each table's rows.

        The entities' rows are [given ends | answers | negatives], and the candidates are the last of them.
        """
        rows, d_rows, count = given.rows[ENTITIES], d[ENTITIES], len(given.slots)
        answers, first = slice(count, 2 * count), len(rows) - len(loss.candidates)
        queries, code = self._queries(given, scratch), self.measure.code
        shape = count, len(loss.candidates)
        x = Operands(queries, rows[first:], scratch.scores("scores", *shape))
        d_x = Operands(scratch.array("d queries", *queries.shape), d_rows[first:], scratch.scores("d scores", *shape))
        positives, d_positives = scratch.array("positives", count), scratch.array("d positives", count)

        pair_scores(code, queries, rows[answers], positives)
        self.measure.forward(x, scratch, exact=False)
        total = loss(positives, x.scores, d_positives, d_x.scores)
        self.measure.backward(x, d_x, scratch)
        pair_backward(
            code, queries, rows[answers], positives, d_positives, d_x.queries, d_rows[answers], first == count
        )
        self._queries_backward(given, d_x.queries, d, scratch)
        return total

    def _queries(self, given: Given, scratch: Scratch) -> Array:
        (rows, slots, asks_head), entities = given, given.rows[ENTITIES]
        out = scratch.array("queries", len(slots), entities.shape[1])
        kernels.compose(self.composition, entities, rows[RELATIONS], slots, asks_head, out)
        return out

    def _queries_backward(self, given: Given, d_queries: Array, d: dict[str, Array], scratch: Scratch) -> None:
        (rows, slots, asks_head), count = given, len(given.slots)
        d[RELATIONS].fill(0)
        operands = rows[ENTITIES][:count], rows[RELATIONS], slots, asks_head
        kernels.compose_backward(self.composition, *operands, d_queries, d[ENTITIES], d[RELATIONS])


class DistMult(Model):
    """Σ h r t"""


class ComplEx(Model):
    """Re Σ h r conj(t)"""

    composition = kernels.COMPLEX
    complex_tables = (ENTITIES, RELATIONS)


class SimplE(Model):
    """½ Σ (h₁ r₁ t₂ + t₁ r₂ h₂), of the halves of each row"""

    composition = kernels.CROSS


class TransEL1(Model):
    """gamma - ‖h + r - t‖₁"""

    measure: Measure = Manhattan()
    composition = kernels.ADD


class TransEL2(TransEL1):
    """gamma - ‖h + r - t‖₂"""

    measure = Euclidean()


class RotatE(Model):
    """gamma - Σ |h exp(iθ) - t|. A relation's row is its angles θ, in radians."""

    measure = Moduli()
    composition = kernels.COMPLEX
    complex_tables = (ENTITIES,)
    unpenalized = (RELATIONS,)

    def widths(self) -> dict[str, int]:
        return {ENTITIES: self.dim, RELATIONS: self.dim // 2}

    def initial_scale(self, table: str) -> float:
        return np.pi if table == RELATIONS else self.settings.init_scale

    def _queries(self, given: Given, scratch: Scratch) -> Array:
        angles = given.rows[RELATIONS]
        turns = scratch.array("turns", len(angles), self.dim)
        with np.errstate(invalid="ignore"):
            np.cos(angles, out=turns[:, : self.dim // 2])
            np.sin(angles, out=turns[:, self.dim // 2 :])
        return super()._queries(given._replace(rows=given.rows | {RELATIONS: turns}), scratch)

    def _queries_backward(self, given: Given, d_queries: Array, d: dict[str, Array], scratch: Scratch) -> None:
        turns, d_turns = (scratch.array(name, len(d[RELATIONS]), self.dim) for name in ("turns", "d turns"))
        turned = given._replace(rows=given.rows | {RELATIONS: turns})
        super()._queries_backward(turned, d_queries, d | {RELATIONS: d_turns}, scratch)
        cos, sin = slice(self.dim // 2), slice(self.dim // 2, None)
        with np.errstate(all="ignore"):
            np.subtract(d_turns[:, sin] * turns[:, cos], d_turns[:, cos] * turns[:, sin], out=d[RELATIONS])


class Rescal(Model):
    """hᵀ M t. A relation's row is M, row by row."""

    one_relation = True

    def widths(self) -> dict[str, int]:
        return {ENTITIES: self.dim, RELATIONS: self.dim**2}

    def _queries(self, given: Given, scratch: Scratch) -> Array:
        out, matrix = scratch.array("queries", len(given.slots), self.dim), given.rows[RELATIONS].reshape(self.dim, -1)
        product(given.rows[ENTITIES], False, matrix, bool(given.asks_head[0]), out)
        return out

    def _queries_backward(self, given: Given, d_queries: Array, d: dict[str, Array], scratch: Scratch) -> None:
        count, asks_head = len(given.slots), bool(given.asks_head[0])
        ends, matrix = given.rows[ENTITIES][:count], given.rows[RELATIONS].reshape(self.dim, -1)
        product(d_queries, False, matrix, not asks_head, d[ENTITIES][:count])
        left, right = (d_queries, ends) if asks_head else (ends, d_queries)
        product(left, True, right, False, d[RELATIONS].reshape(self.dim, -1))


class TransR(TransEL1):
    """gamma - ‖h P + r - t P‖₁. A projection's row is P, of [dim, relation_dim], row by row."""

    one_relation = True
    unpenalized = (PROJECTIONS,)

    def widths(self) -> dict[str, int]:
        width = self.settings.relation_dim or self.dim
        return {ENTITIES: self.dim, RELATIONS: width, PROJECTIONS: self.dim * width}

    def initial_scale(self, table: str) -> float:
        return float(np.sqrt(3 / self.dim)) if table == PROJECTIONS else self.settings.init_scale  # It keeps lengths.

    def ask(self, given: Given, scratch: Scratch) -> Asked:
        projection, projected = self._project(given, scratch)
        return QueryVectors(self._queries(projected, scratch), self.measure, projection)

    def gradients(self, given: Given, loss: Loss, d: dict[str, Array], scratch: Scratch) -> float:
        projection, projected = self._project(given, scratch)
        d_projected = scratch.array("d projected", *projected.rows[ENTITIES].shape)
        total = super().gradients(projected, loss, d | {ENTITIES: d_projected}, scratch)
        product(d_projected, False, projection, True, d[ENTITIES])
        product(given.rows[ENTITIES], True, d_projected, False, d[PROJECTIONS].reshape(projection.shape))
        return total

    def _project(self, given: Given, scratch: Scratch) -> tuple[Array, Given]:
        projection = given.rows[PROJECTIONS].reshape(self.dim, -1)
        rows = _times(given.rows[ENTITIES], projection, scratch, "projected")
        return projection, given._replace(rows=given.rows | {ENTITIES: rows})


def _times(rows: Array, matrix: Array, scratch: Scratch, name: str) -> Array:
    out = scratch.array(name, len(rows), matrix.shape[1])
    product(rows, False, matrix, False, out)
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

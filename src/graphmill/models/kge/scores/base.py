"""The base of score functions. Each turns a triple's anchor, its known end, and its relation into one query vector,
which a measure then compares with candidates for the other end.

A complex row is [real parts | imaginary parts].
"""

from __future__ import annotations

import math
from typing import Any, NamedTuple, Protocol

import numpy as np

from graphmill.kernels.cpu.embedding import examples, triple
from graphmill.kernels.cpu.embedding.rows import gather_rows
from graphmill.kernels.cpu.jit import Array
from graphmill.models.kge.losses import Loss
from graphmill.ranking.decoder import QueryBlock
from graphmill.ranking.measures import Dot, Measure, Operands
from graphmill.ranking.scratch import Scratch
from graphmill.ranking.vectors import QueryVectors
from graphmill.settings.kge import KgeSettings

ENTITIES, RELATIONS, PROJECTIONS = "entities", "relations", "projections"


NO_FLOATS = np.empty(0, np.float32)


class QueryRows(NamedTuple):
    """What Q queries are made from. Query i has row ends[i] of the entities, and row slots[i] of each other table."""

    rows: dict[str, Array]  # by table
    ends: Array  # [Q]. In training it goes on with the rows of the Q answers, and then of the candidates.
    slots: Array  # [Q]
    asks_head: Array  # [Q]


class InPlaceUpdate(NamedTuple):
    """How entities' rows are penalised and changed in place, where they are the table's own."""

    accumulators: Array = NO_FLOATS
    lr: float = 0.0
    uses: Array = NO_FLOATS
    weight: float = 0.0
    power: int = 2
    complex_: bool = False


class EncodedQueries(QueryBlock, Protocol):
    """Queries that are ready to be compared. Scores lack the model's `gamma`."""

    def pair_scores(self, rows: Array, scratch: Scratch) -> Array:
        """Of query i against row i."""


class ScoreFunction:
    measure: Measure = Dot()
    composition = triple.MULTIPLY
    one_relation = False  # Queries must come in groups of one relation and side, which share a matrix.
    complex_tables: tuple[str, ...] = ()
    unpenalized: tuple[str, ...] = ()
    threaded = True
    fused = True  # `gradients` takes an `InPlaceUpdate`.

    def __init__(self, settings: KgeSettings) -> None:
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

    def encode(self, inputs: QueryRows, scratch: Scratch) -> EncodedQueries:
        return QueryVectors(self._queries(inputs, NO_FLOATS, scratch), self.measure)

    def gradients(
        self, inputs: QueryRows, loss: Loss, d: dict[str, Array], scratch: Scratch, update: InPlaceUpdate | None = None
    ) -> float:
        """The loss of a chunk, and in `d` its gradient for each table's rows, unless `update` has applied it."""
        count, entities = len(inputs.slots), inputs.rows[ENTITIES]
        positives, d_positives = scratch.array("positives", count), scratch.array("d positives", count)
        total, d_x = self._against_candidates(
            inputs, self._queries(inputs, positives, scratch), positives, loss, scratch
        )
        operands: tuple[Any, ...] = (
            *(self.composition, self.measure.code, entities, inputs.ends, loss.chunk.places),
            *(
                inputs.rows[RELATIONS],
                inputs.slots,
                inputs.asks_head,
                positives,
                d_positives,
                d_x.queries,
                d_x.candidates,
            ),
            *(d[ENTITIES], d[RELATIONS], scratch.array("spare", 3, entities.shape[1])),
            *(update if update and math.isfinite(total) else InPlaceUpdate()),
        )
        return total + examples.backward_and_update(*operands)

    def _queries(self, inputs: QueryRows, positives: Array, scratch: Scratch) -> Array:
        entities, relations = inputs.rows[ENTITIES], inputs.rows[RELATIONS]
        out = scratch.array("queries", len(inputs.slots), entities.shape[1])
        operands = entities, inputs.ends, relations, inputs.slots, inputs.asks_head
        examples.compose_queries(self.composition, self.measure.code, *operands, out, positives)
        return out

    def _against_candidates(
        self, inputs: QueryRows, queries: Array, positives: Array, loss: Loss, scratch: Scratch
    ) -> tuple[float, Operands]:
        """The loss, and its gradients as far as the queries and the candidates. The answers' are in "d positives"."""
        candidates = gather_entities(inputs, slice(2 * len(queries), None), scratch, "candidates")
        shape = len(queries), len(candidates)
        x = Operands(queries, candidates, scratch.scores("scores", *shape))
        d_sides = scratch.array("d queries", *queries.shape), scratch.array("d candidates", *candidates.shape)
        d_x = Operands(*d_sides, scratch.scores("d scores", *shape))
        self.measure.forward(x, scratch, exact=False)
        total = loss(positives, x.scores, scratch.array("d positives", len(queries)), d_x.scores)
        self.measure.backward(x, d_x, scratch)
        return total, d_x


def gather_entities(inputs: QueryRows, which: slice, scratch: Scratch, name: str) -> Array:
    entities, rows = inputs.rows[ENTITIES], inputs.ends[which]
    out = scratch.array(name, len(rows), entities.shape[1])
    gather_rows(entities, rows, out)
    return out

"""The base of score functions. Each turns a triple's anchor, its known end, and its relation into one query vector,
which a measure then compares with candidates for the other end.

A complex row is [real parts | imaginary parts].
"""

from __future__ import annotations

from typing import Any, NamedTuple, Protocol

import numpy as np

from graphmill.kernels.cpu.embedding import examples, triple
from graphmill.kernels.cpu.embedding.products import NO_ADDRESSES
from graphmill.kernels.cpu.embedding.rows import Update, gather_rows
from graphmill.kernels.cpu.jit import Array, frozen
from graphmill.models.kge.losses import Loss
from graphmill.ranking.decoder import QueryBlock
from graphmill.ranking.measures import DOT, Passes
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


class EncodedQueries(QueryBlock, Protocol):
    """Queries that are ready to be compared. Scores lack the model's `gamma`."""

    def pair_scores(self, rows: Array, scratch: Scratch) -> Array:
        """Of query i against row i."""


class ScoreFunction:
    measure = DOT
    composition = triple.MULTIPLY
    one_relation = False  # Queries must come in groups of one relation and side, which share a matrix.
    complex_tables: tuple[str, ...] = ()
    unpenalized: tuple[str, ...] = ()
    threaded = True
    fused = True  # A query is no more than its `composition`, so `FusedSteps` can train the model.
    angles = False  # A relation's row is the angles of complex numbers.
    narrow = False  # Training scores its candidates in 16-bit integers, and ranking screens them so.

    def __init__(self, settings: KgeSettings) -> None:
        self.settings, self.dim = settings, settings.dim
        self.gamma = 0.0 if self.measure is DOT else settings.gamma

    @property
    def passes(self) -> Passes:
        return self.measure.narrow if self.narrow else self.measure.full

    def update_of(self, table: str, lr: float = 0.0) -> Update:
        name, weight = self.settings.regularizer, 0.0 if table in self.unpenalized else self.settings.regularization
        return Update(lr, float(weight), int(name[1]), name == "n3" and table in self.complex_tables)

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
        return QueryVectors(self._queries(inputs, NO_FLOATS, scratch), self.measure, None, self.narrow)

    def gradients(self, inputs: QueryRows, loss: Loss, d: dict[str, Array], scratch: Scratch) -> float:
        """The loss of a chunk, and in `d` its gradient for each table's rows."""
        count, entities = len(inputs.slots), inputs.rows[ENTITIES]
        positives, d_positives = scratch.array("positives", count), scratch.array("d positives", count)
        queries = self._queries(inputs, positives, scratch)
        total, d_queries, d_candidates = self._against_candidates(inputs, queries, positives, loss, scratch)
        rows = entities, inputs.ends, inputs.rows[RELATIONS], inputs.slots, inputs.asks_head, loss.chunk.places
        gradients = d_positives, d_queries, d_candidates, d[ENTITIES], d[RELATIONS]
        room = scratch.array("spare", 2, entities.shape[1]), np.empty(len(inputs.ends), np.int64)
        operands: tuple[Any, ...] = *rows, positives, *gradients, *room, NO_FLOATS, NO_FLOATS, Update(), 0.0
        examples.backward_and_update(self.composition, self.measure.code, *operands)
        return total

    def _queries(self, inputs: QueryRows, positives: Array, scratch: Scratch) -> Array:
        entities, relations = inputs.rows[ENTITIES], inputs.rows[RELATIONS]
        out = scratch.array("queries", len(inputs.slots), entities.shape[1])
        operands = entities, inputs.ends, relations, inputs.slots, inputs.asks_head
        examples.compose_queries(self.composition, self.measure.code, *operands, out, positives)
        return out

    def _against_candidates(
        self, inputs: QueryRows, queries: Array, positives: Array, loss: Loss, scratch: Scratch
    ) -> tuple[float, Array, Array]:
        """The loss, and its gradients as far as the queries and the candidates. The answers' are in "d positives"."""
        candidates = frozen(gather_entities(inputs, slice(2 * len(queries), None), scratch, "candidates"))
        shape, work = (len(queries), len(candidates)), scratch.work(queries, len(candidates))
        scores, d_scores = scratch.scores("scores", *shape), scratch.scores("d scores", *shape)
        d_sides = scratch.array("d queries", *queries.shape), scratch.array("d candidates", *candidates.shape)
        self.passes.forward(self.measure.code, queries, candidates, scores, work, False)
        total = loss(positives, scores, scratch.array("d positives", len(queries)), d_scores)
        self.passes.backward(self.measure.code, queries, candidates, scores, d_scores, *d_sides, work, NO_ADDRESSES)
        return total, *d_sides


def gather_entities(inputs: QueryRows, which: slice, scratch: Scratch, name: str) -> Array:
    entities, rows = inputs.rows[ENTITIES], inputs.ends[which]
    out = scratch.array(name, len(rows), entities.shape[1])
    gather_rows(entities, rows, out)
    return out

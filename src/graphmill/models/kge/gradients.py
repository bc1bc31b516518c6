"""From a chunk's rows to their gradients: dropout, the model's loss, and the regulariser."""

import math
from typing import NamedTuple

import numpy as np

from graphmill.kernels.cpu.activation import NO_BIAS, Activation, activate_rows
from graphmill.kernels.cpu.embedding.rows import penalize_rows
from graphmill.kernels.cpu.jit import Array
from graphmill.models.kge.chunks import Chunk
from graphmill.models.kge.losses import Loss
from graphmill.models.kge.scores.base import ENTITIES, RELATIONS, InPlaceUpdate, QueryRows, ScoreFunction
from graphmill.ranking.scratch import Scratch
from graphmill.runtime.embedding import EmbeddingTable


class Gradients(NamedTuple):
    """One for each different row: apart, those of a popular entity would each take a full step, and overshoot.

    They are of the sum over the examples, not the mean, since Adagrad's steps do not depend on a common factor.
    They live in the scratch, until its next chunk.
    """

    loss: float  # the penalty included
    examples: int
    ids: dict[str, Array]  # by table
    rows: dict[str, Array]


def row_ids(model: ScoreFunction, chunk: Chunk) -> dict[str, Array]:
    return {name: chunk.entities if name == ENTITIES else chunk.relations for name in model.widths()}


def chunk_gradients(model: ScoreFunction, chunk: Chunk, rows: dict[str, Array], scratch: Scratch) -> Gradients:
    """`rows` are those of `row_ids`."""
    settings, count = model.settings, len(chunk.entities)
    d = {name: scratch.array(f"d {name}", *array.shape) for name, array in (rows | model.parameters()).items()}
    seen = rows
    if settings.dropout:
        dropout = Activation.with_dropout(False, settings.dropout, int(chunk.key), chunk.entities)
        seen = rows | {ENTITIES: scratch.array("dropped", *rows[ENTITIES].shape)}
        seen[ENTITIES][...] = rows[ENTITIES]
        activate_rows(seen[ENTITIES], NO_BIAS, dropout, 0, count)
    total = model.gradients(
        QueryRows(seen, chunk.places, chunk.slots, chunk.asks_head),
        Loss(model.settings, model.gamma, chunk),
        d,
        scratch,
    )
    if settings.dropout:
        activate_rows(d[ENTITIES], NO_BIAS, dropout, 0, count)
    ids = row_ids(model, chunk) | {name: np.arange(len(array)) for name, array in model.parameters().items()}
    return Gradients(total + _penalty(model, chunk, rows, d), len(chunk.slots), ids, d)


def fused_step(
    model: ScoreFunction, chunk: Chunk, tables: dict[str, EmbeddingTable], lr_scale: float, scratch: Scratch
) -> float:
    """The same and its update, for a model that is `fused`: entities' rows are read and changed in their table."""
    entities, relations = tables[ENTITIES], tables[RELATIONS]
    shape = len(chunk.relations), relations.width
    rows = {RELATIONS: relations.gather(chunk.relations, scratch.array(RELATIONS, *shape))}
    d = {RELATIONS: scratch.array("d relations", *shape)}
    d[ENTITIES] = scratch.array("d entities", len(chunk.entities), entities.width)
    inputs = QueryRows(rows | {ENTITIES: entities.rows}, chunk.drawn, chunk.slots, chunk.asks_head)
    update = InPlaceUpdate(
        entities.accumulators, entities.lr * lr_scale, chunk.entity_weights, *penalty_terms(model, ENTITIES)
    )
    total = model.gradients(inputs, Loss(model.settings, model.gamma, chunk), d, scratch, update) + _penalty(
        model, chunk, rows, d
    )
    if math.isfinite(total):
        relations.update(chunk.relations, d[RELATIONS], lr_scale)
    return total


def _penalty(model: ScoreFunction, chunk: Chunk, rows: dict[str, Array], d: dict[str, Array]) -> float:
    """Each example pays for its own rows, so a row is penalised as often as it is used."""
    total = 0.0
    for name, array in rows.items():
        if model.settings.regularization and name not in model.unpenalized:
            uses = chunk.entity_weights if name == ENTITIES else chunk.relation_weights
            total += penalize_rows(array, uses, *penalty_terms(model, name), d[name])
    return total


def penalty_terms(model: ScoreFunction, table: str) -> tuple[float, int, bool]:
    name = model.settings.regularizer
    return model.settings.regularization, int(name[1]), name == "n3" and table in model.complex_tables

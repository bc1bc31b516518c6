"""From a chunk's rows to their gradients: dropout, the model's loss, and the regulariser."""

from typing import NamedTuple

import numpy as np

from graphmill.kernels.cpu.activation import NO_BIAS, Activation, activate_rows
from graphmill.kernels.cpu.embedding.rows import penalize
from graphmill.kernels.cpu.jit import Array
from graphmill.kge.chunks import Chunk
from graphmill.kge.losses import Loss
from graphmill.kge.models import ENTITIES, Given, Model
from graphmill.kge.scratch import Scratch


class Gradients(NamedTuple):
    """They live in the scratch, until its next chunk."""

    loss: float  # summed over the examples, the penalty included
    examples: int
    ids: dict[str, Array]  # by table
    rows: dict[str, Array]


def row_ids(model: Model, chunk: Chunk) -> dict[str, Array]:
    return {name: chunk.entities if name == ENTITIES else chunk.relations for name in model.widths()}


def chunk_gradients(model: Model, chunk: Chunk, rows: dict[str, Array], scratch: Scratch) -> Gradients:
    """Of the sum over the examples, not the mean: Adagrad's steps do not depend on a common factor."""
    settings, count, entities = model.settings, len(chunk.slots), chunk.entities
    d = {name: scratch.array(f"d {name}", *array.shape) for name, array in (rows | model.parameters()).items()}
    candidates = entities[count if settings.in_batch else 2 * count :]
    loss = Loss(settings, model.gamma, entities[count : 2 * count], candidates, chunk.bonuses, chunk.weights, chunk.key)

    seen = rows
    if settings.dropout:
        dropout = Activation.with_dropout(False, settings.dropout, int(chunk.key), np.arange(len(entities)))
        seen = rows | {ENTITIES: scratch.array("dropped", *rows[ENTITIES].shape)}
        seen[ENTITIES][...] = rows[ENTITIES]
        activate_rows(seen[ENTITIES], NO_BIAS, dropout, 0, len(entities))
    total = model.gradients(Given(seen, chunk.slots, chunk.asks_head), loss, d, scratch)
    if settings.dropout:
        activate_rows(d[ENTITIES], NO_BIAS, dropout, 0, len(entities))
    if settings.regularization:
        total += _penalty(model, chunk, rows, d, scratch)
    ids = row_ids(model, chunk) | {name: np.arange(len(array)) for name, array in model.parameters().items()}
    return Gradients(total, count, ids, d)


def _penalty(model: Model, chunk: Chunk, rows: dict[str, Array], d: dict[str, Array], scratch: Scratch) -> float:
    """Each example pays for its own rows, so a row is penalised as often as it is used."""
    settings, count, total = model.settings, len(chunk.slots), 0.0
    for name, array in rows.items():
        if name in model.unpenalized:
            continue
        if name == ENTITIES:
            uses = scratch.array("uses", len(array) if settings.regularize_negatives else 2 * count)
            uses[:count], uses[count : 2 * count], uses[2 * count :] = chunk.weights, chunk.weights, 1
        else:
            uses = chunk.uses
        moduli = settings.regularizer == "n3" and name in model.complex_tables
        power = int(settings.regularizer[1])
        total += penalize(array[: len(uses)], uses, settings.regularization, power, moduli, d[name])
    return total

"""From a chunk's rows to their gradients: dropout, the model's loss, and the regulariser."""

from functools import partial
from typing import NamedTuple

import numpy as np

from graphmill.kernels.cpu.activation import NO_BIAS, Activation, activate_rows
from graphmill.kernels.cpu.embedding.draws import distinct
from graphmill.kernels.cpu.embedding.rows import adagrad_sums, penalize_rows
from graphmill.kernels.cpu.jit import Array
from graphmill.models.kge.chunks import Chunk
from graphmill.models.kge.losses import Loss
from graphmill.models.kge.scores.base import ENTITIES, QueryRows, ScoreFunction
from graphmill.ranking.scratch import Scratch
from graphmill.runtime.embedding import EmbeddingTable
from graphmill.support.threads import parallel_ranges, thread_count

_LEAST_FLOATS = 1 << 17  # of the rows that one thread updates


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


def update_by_sums(
    table: EmbeddingTable, ids: list[Array], gradients: list[Array], lr_scale: float, scratch: Scratch
) -> None:
    """Each row takes one step for the sum of the chunks' gradients, which is added in their order on any thread."""
    every, row = np.concatenate(ids), 4 * table.width
    starts = [rows.ctypes.data for rows in gradients]
    addresses = np.concatenate([np.arange(at, at + row * len(some), row) for at, some in zip(starts, ids, strict=True)])
    slots, unused = np.empty_like(every), np.zeros(len(every), np.float32)
    count = distinct(every, unused, np.empty(4 * len(every) + 4, np.int32), slots, every, unused)
    sums = scratch.array("sums", count, table.width)
    update = partial(adagrad_sums, table.rows, table.accumulators, every, slots, addresses, sums, table.lr * lr_scale)
    if not count:
        update(0, 0)  # It compiles.
    parallel_ranges(update, count, max(_LEAST_FLOATS // table.width + 1, -(-count // thread_count())))


def _penalty(model: ScoreFunction, chunk: Chunk, rows: dict[str, Array], d: dict[str, Array]) -> float:
    """Each example pays for its own rows, so a row is penalised as often as it is used."""
    total = 0.0
    for name, array in rows.items():
        if model.settings.regularization and name not in model.unpenalized:
            uses = chunk.entity_weights if name == ENTITIES else chunk.relation_weights
            total += penalize_rows(array, uses, model.update_of(name), d[name])
    return total

"""The lock-free step of many chunks in a row, for which a thread needs the GIL only once."""

import math
from typing import Any, NamedTuple

from graphmill.kernels.cpu.embedding.draws import Chunks
from graphmill.kernels.cpu.embedding.linking import call
from graphmill.kernels.cpu.embedding.losses import LossForm
from graphmill.kernels.cpu.embedding.rows import Update
from graphmill.kernels.cpu.jit import Array, kernel


class Stages(NamedTuple):
    """The kernels of a model, in the order of their first use."""

    gather: Any
    compose: Any
    forward: Any
    loss: Any
    backward: Any
    finish: Any
    penalize: Any
    update: Any


class Turning(NamedTuple):
    """Those of relations that are angles."""

    forward: Any
    backward: Any


class Table(NamedTuple):
    rows: Array
    accumulators: Array
    update: Update


class Space(NamedTuple):
    """A thread's arrays, with room for the largest chunk. Each pair is the values and their gradients."""

    relations: tuple[Array, Array]
    turns: tuple[Array, Array]  # The relations as they are composed, which are the same arrays unless those are angles.
    queries: tuple[Array, Array]
    candidates: tuple[Array, Array, Array]  # and the values again, read-only
    positives: tuple[Array, Array]
    scores: tuple[Array, Array]
    d_entities: Array
    spare: Array
    tally: Array
    work: Array


@kernel
def take_chunks(
    stages: Stages,
    turning: Turning | None,
    how: int,
    measure: int,
    form: LossForm,
    entities: Table,
    relations: Table,
    space: Space,
    chunks: Chunks,
    addresses: Array,
    lr_scales: Array,
    learns: bool,
) -> float:
    """The sum of the losses. A chunk whose loss is not finite changes nothing. `addresses` are of `chunks.entities`."""
    total, starts = 0.0, chunks.starts
    for at in range(len(lr_scales)):
        first, ends, offered = starts[at, 0], starts[at, 1], starts[at, 2]
        count, many, kinds = starts[at + 1, 0] - first, starts[at + 1, 2] - offered, chunks.sizes[at, 1]
        own, all_ends, kept = slice(first, first + count), slice(ends, starts[at + 1, 1]), slice(first, first + kinds)
        drawn, places, ids = chunks.drawn[all_ends], chunks.places[all_ends], chunks.relations[kept]
        rows, d_rows, turns = space.relations[0][:kinds], space.relations[1][:kinds], space.turns[0][:kinds]
        queries, candidates = space.queries[0][:count], space.candidates[2][:many]
        positives, scores = space.positives[0][:count], space.scores[0][:count]
        d_positives, d_scores = space.positives[1], space.scores[1]
        d_queries, d_candidates = space.queries[1][:count], space.candidates[1][:many]

        call(stages.gather, (relations.rows, ids, rows))
        if turning is not None:
            call(turning.forward, (rows, turns))
        examples = how, measure, entities.rows, drawn, turns, chunks.slots[own], chunks.asks_head[own]
        call(stages.compose, (*examples, queries, positives))
        call(stages.gather, (entities.rows, drawn[2 * count :], space.candidates[0]))
        call(stages.forward, (measure, queries, candidates, scores, space.work, False))
        rivals = places[count : 2 * count], places[2 * count :], chunks.bonuses[offered:], chunks.weights[own]
        loss = call(stages.loss, (form, positives, scores, *rivals, d_positives, d_scores))

        upcoming = addresses[starts[at + 1, 1] : starts[at + 1, 1] + chunks.sizes[at + 1, 0]]
        call(
            stages.backward,
            (measure, queries, candidates, scores, d_scores, d_queries, d_candidates, space.work, upcoming),
        )
        d_turns, accumulators = space.turns[1][:kinds], entities.accumulators
        gradients = d_positives, d_queries, d_candidates, space.d_entities, d_turns, space.spare, space.tally
        in_place = accumulators[: len(accumulators) if learns and math.isfinite(loss) else 0]
        updating = in_place, chunks.entity_weights[all_ends], entities.update, lr_scales[at]
        loss += call(stages.finish, (*examples, places, positives, *gradients, *updating))
        if turning is not None:
            call(turning.backward, (turns, d_turns, d_rows))
        loss += call(stages.penalize, (rows, chunks.relation_weights[kept], relations.update, d_rows))
        changed, lr = ids[: kinds if learns and math.isfinite(loss) else 0], relations.update.lr * lr_scales[at]
        call(stages.update, (relations.rows, relations.accumulators, changed, d_rows, lr))
        total += loss
    return total

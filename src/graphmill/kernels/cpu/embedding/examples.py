"""The work on a chunk's examples before and after its matrix of scores, fused so that each row is touched once.

These passes are bound by memory. So rows are read where they lie, `entities[rows[i]]`, and can be updated there too.
`rows` and `places` run over [given ends C | answers C | candidates K].
"""

import numpy as np

from graphmill.kernels.cpu.arithmetic import row_at
from graphmill.kernels.cpu.embedding.rows import ROWS_AHEAD, adagrad_row, copy_row, penalize_row, prefetch_row
from graphmill.kernels.cpu.embedding.triple import compare, compare_backward, compose, compose_backward
from graphmill.kernels.cpu.jit import Array, kernel
from graphmill.kernels.cpu.simd import prefetch


@kernel
def compose_queries(
    how: int,
    measure: int,
    entities: Array,
    rows: Array,
    relations: Array,
    slots: Array,
    asks_head: Array,
    queries: Array,
    positives: Array,
) -> None:
    """Write the queries, and unless `positives` is empty, the answers' scores."""
    count, floats = queries.shape
    for at in range(count):
        later = min(at + ROWS_AHEAD, count - 1)
        prefetch_row(row_at(entities, rows[later]), floats)
        query = row_at(queries, at)
        compose(how, row_at(entities, rows[at]), row_at(relations, slots[at]), asks_head[at], floats, query)
        if len(positives):
            prefetch_row(row_at(entities, rows[count + later]), floats)
            positives[at] = compare(measure, query, row_at(entities, rows[count + at]), floats)


@kernel
def pair_scores(measure: int, queries: Array, rows: Array, out: Array) -> None:
    for at in range(len(queries)):
        out[at] = compare(measure, row_at(queries, at), row_at(rows, at), queries.shape[1])


@kernel
def backward_and_update(
    how: int,
    measure: int,
    entities: Array,
    rows: Array,
    places: Array,
    relations: Array,
    slots: Array,
    asks_head: Array,
    positives: Array,
    d_positives: Array,
    d_queries: Array,
    d_candidates: Array,
    d_entities: Array,
    d_relations: Array,
    spare: Array,
    accumulators: Array,
    lr: float,
    uses: Array,
    weight: float,
    power: int,
    complex_: bool,
) -> float:
    """Finish the backward pass. Each entity's gradients are summed in `d_entities[places[i]]`; `spare` is three rows.

    With `accumulators`, an entity is instead penalised and updated as soon as its last gradient is in, and the sum of
    the penalties is returned. Nothing reads its row after that, so the result is that of updating at the end.
    """
    count, floats, updates, penalty = len(slots), entities.shape[1], len(accumulators) > 0, 0.0
    due, seen = np.zeros(len(d_entities), np.int64), np.zeros(len(d_entities), np.int64)
    for row in range(len(d_relations)):
        for column in range(d_relations.shape[1]):
            d_relations[row, column] = 0
    for place in places:
        due[place] += 1
    query, d_ends = row_at(spare, 0), (row_at(spare, 1), row_at(spare, 2))
    for turn in range(len(places)):
        # An example's two ends come one after the other.
        at, later = turn, min(turn + 2 * ROWS_AHEAD, len(places) - 1)
        later = later // 2 + later % 2 * count if later < 2 * count else later
        prefetch_row(row_at(entities, rows[later]), floats if updates or later < 2 * count else 0)
        prefetch(row_at(accumulators, rows[later]))
        if turn < 2 * count:
            i, at, gradient = turn // 2, turn // 2 + turn % 2 * count, d_ends[turn % 2]
            if at == i:
                given, answer, d_query = (
                    row_at(entities, rows[i]),
                    row_at(entities, rows[count + i]),
                    row_at(d_queries, i),
                )
                relation, d_relation = row_at(relations, slots[i]), row_at(d_relations, slots[i])
                prefetch_row(row_at(d_queries, i + ROWS_AHEAD), floats)
                compose(how, given, relation, asks_head[i], floats, query)  # Cheaper than fetching it again.
                compare_backward(measure, query, answer, floats, positives[i], d_positives[i], d_query, d_ends[1])
                compose_backward(how, given, relation, asks_head[i], floats, d_query, d_ends[0], d_relation)
        else:
            gradient = row_at(d_candidates, turn - 2 * count)
        place, row = places[at], rows[at]
        seen[place] += 1
        if due[place] > 1 or not updates:
            copy_row(gradient, row_at(d_entities, place), floats, seen[place] > 1)
            gradient = row_at(d_entities, place)
        if updates and seen[place] == due[place]:
            penalty += penalize_row(row_at(entities, row), gradient, floats, weight * uses[place], power, complex_)
            accumulators[row] = adagrad_row(row_at(entities, row), gradient, floats, accumulators[row], lr)
    return penalty

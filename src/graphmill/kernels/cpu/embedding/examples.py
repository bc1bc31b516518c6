"""The work on a chunk's examples before and after its matrix of scores, fused so that each row is touched once.

These passes are bound by memory. So rows are read where they lie, `entities[rows[i]]`, and can be updated there too.
`rows` and `places` run over [given ends C | answers C | candidates K].
"""

from graphmill.kernels.cpu.arithmetic import row_at
from graphmill.kernels.cpu.embedding.rows import ROWS_AHEAD, Update, adagrad_row, copy_row, penalize_row, prefetch_row
from graphmill.kernels.cpu.embedding.triple import compare, compose, example_backward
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
    relations: Array,
    slots: Array,
    asks_head: Array,
    places: Array,
    positives: Array,
    d_positives: Array,
    d_queries: Array,
    d_candidates: Array,
    d_entities: Array,
    d_relations: Array,
    spare: Array,
    tally: Array,
    accumulators: Array,
    uses: Array,
    update: Update,
    lr_scale: float,
) -> float:
    """Finish the backward pass. Each entity's gradients are summed in `d_entities[places[i]]`.

    With `accumulators`, an entity is instead penalised and updated as soon as its last gradient is in, and the sum of
    the penalties is returned. Nothing reads its row after that, so the result is that of updating at the end.
    `spare` is two rows, and `tally` has an integer for each of `places`.
    """
    count, floats, updates, penalty = len(slots), entities.shape[1], len(accumulators) > 0, 0.0
    for row in range(len(d_relations)):
        for column in range(d_relations.shape[1]):
            d_relations[row, column] = 0
    for at in range(len(places)):
        tally[at] = 0
    for at in range(len(places)):
        tally[places[at]] -= 1  # The gradients that are due, which count as negative until the first is in.
    d_ends = row_at(spare, 0), row_at(spare, 1)
    for turn in range(len(places)):
        # An example's two ends come one after the other.
        at, later = turn, min(turn + 2 * ROWS_AHEAD, len(places) - 1)
        later = later // 2 + later % 2 * count if later < 2 * count else later
        prefetch_row(row_at(entities, rows[later]), floats if updates or later < 2 * count else 0)
        prefetch(row_at(accumulators, rows[later]))
        if turn < 2 * count:
            i, at, gradient = turn // 2, turn // 2 + turn % 2 * count, d_ends[turn % 2]
            if at == i:
                prefetch_row(row_at(d_queries, i + ROWS_AHEAD), floats)
                own = row_at(entities, rows[i]), row_at(relations, slots[i]), row_at(entities, rows[count + i])
                d_own, d_query = (d_ends[0], row_at(d_relations, slots[i]), d_ends[1]), row_at(d_queries, i)
                example_backward(how, measure, own, asks_head[i], floats, positives[i], d_positives[i], d_query, d_own)
        else:
            gradient = row_at(d_candidates, turn - 2 * count)
        place, row = places[at], rows[at]
        due = tally[place]
        tally[place] = abs(due) - 1
        if due != -1 or not updates:
            copy_row(gradient, row_at(d_entities, place), floats, due > 0)
            gradient = row_at(d_entities, place)
        if updates and abs(due) == 1:
            address = row_at(entities, row)
            penalty += penalize_row(address, gradient, floats, uses[place], update)
            accumulators[row] = adagrad_row(address, gradient, floats, accumulators[row], update.lr * lr_scale)
    return penalty

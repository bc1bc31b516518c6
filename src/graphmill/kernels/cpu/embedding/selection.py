"""What ranking and prediction keep of a tile of scores: counts, or the best few. Nothing is sorted.

`ids` are the tile's candidates in ascending order. A query's own lists, also ascending, are ranges of a flat array.
"""

import numpy as np

from graphmill.kernels.cpu.arithmetic import if_equal, if_less, row_at, total
from graphmill.kernels.cpu.jit import Array, kernel
from graphmill.kernels.cpu.simd import LANES, fma, load, load_first, splat


@kernel
def _first_at_least(values: Array, start: int, stop: int, value: int) -> int:
    while start < stop:
        middle = (start + stop) // 2
        if values[middle] < value:
            start = middle + 1
        else:
            stop = middle
    return start


@kernel
def mask_known(scores: Array, ids: Array, known_starts: Array, known_stops: Array, known: Array, checks: bool) -> bool:
    """Set the padding and each query's known candidates to -inf. False, if it `checks` and a score was not finite."""
    count, zeros = len(ids), splat(0)
    for query in range(len(scores)):
        for column in range(0, count if checks else 0, LANES):
            zeros = fma(load_first(row_at(scores, query) + 4 * column, count - column), splat(0), zeros)
        for column in range(count, -(-count // LANES) * LANES):
            scores[query, column] = -np.inf
        column = 0
        for at in range(_first_at_least(known, known_starts[query], known_stops[query], ids[0]), known_stops[query]):
            column = _first_at_least(ids, column, count, known[at])
            if column == count:
                break
            if ids[column] == known[at]:
                scores[query, column] = -np.inf
    return bool(total(zeros) == 0)


@kernel
def count_ahead(
    scores: Array, ids: Array, queries: Array, answers: Array, answer_scores: Array, twice_ahead: Array
) -> None:
    """For each answer, add 2 for a candidate that scores higher and 1 for one that ties. It is not its own rival."""
    count = len(ids)
    for at in range(len(answers)):
        row, own, sums = row_at(scores, queries[at]), splat(answer_scores[at]), splat(0)
        for column in range(0, count, LANES):
            score = load(row + 4 * column)
            sums += if_less(own, score, splat(2), if_equal(own, score, splat(1), splat(0)))
        twice_ahead[at] += np.int64(total(sums))
        if ids[0] <= answers[at] <= ids[count - 1]:
            column = _first_at_least(ids, 0, count, answers[at])
            if ids[column] == answers[at]:
                itself = scores[queries[at], column]
                twice_ahead[at] -= 2 * (itself > answer_scores[at]) + (itself == answer_scores[at])


@kernel
def update_top_k(scores: Array, ids: Array, best_scores: Array, best_ids: Array) -> None:
    """Each row of the best is a heap with its worst first. Of equal scores, the lower id is the better."""
    size = best_scores.shape[1]
    for query in range(len(scores)):
        row, heap, heap_ids = scores[query], best_scores[query], best_ids[query]
        for column in range(len(ids)):
            score = row[column]
            if score > heap[0]:
                at = 0
                while 2 * at + 1 < size:
                    child = 2 * at + 1
                    if child + 1 < size and (heap[child + 1], -heap_ids[child + 1]) < (heap[child], -heap_ids[child]):
                        child += 1
                    if score <= heap[child]:
                        break
                    heap[at], heap_ids[at], at = heap[child], heap_ids[child], child
                heap[at], heap_ids[at] = score, ids[column]

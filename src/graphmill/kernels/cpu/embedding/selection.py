"""What ranking and prediction keep of a tile of scores: counts, or the best few. Nothing is sorted.

`ids` are the tile's candidates in ascending order. A query's own lists, also ascending, are ranges of a flat array.
"""

from typing import NamedTuple

import numpy as np

from graphmill.kernels.cpu.arithmetic import if_equal, if_less, largest, load_part, row_at, total
from graphmill.kernels.cpu.jit import Array, inline, kernel
from graphmill.kernels.cpu.simd import LANES, load, splat

Lists = tuple[Array, Array, Array]  # starts, stops, ids


class Selection(NamedTuple):
    """What a block of Q queries with A answers looks for, and what it has found."""

    excluded: Lists
    not_competing: Lists  # They may be among the best, and count against no answer.
    best_scores: Array  # [Q, k], where k may be 0
    best_ids: Array
    starts: Array  # [Q + 1] of each query's answers
    answers: Array  # [A]
    answer_scores: Array  # [A]
    twice_ahead: Array  # [A]


@kernel
def select(scores: Array, ids: Array, checks: bool, selection: Selection) -> bool:
    """Take in a tile, whose scores it spoils. False, if it `checks` and one of them is not finite."""
    count, zeros = len(ids), splat(0)
    for query in range(len(scores)):
        for column in range(0, count if checks else 0, LANES):
            zeros += load_part(row_at(scores, query) + 4 * column, count - column) * splat(0)
        for column in range(count, -(-count // LANES) * LANES):
            scores[query, column] = -np.inf
        _mask(scores, query, ids, selection.excluded)
        if selection.best_scores.shape[1]:
            _update_top_k(scores[query], ids, selection.best_scores[query], selection.best_ids[query])
        _mask(scores, query, ids, selection.not_competing)
        for at in range(selection.starts[query], selection.starts[query + 1]):
            answer, score = selection.answers[at], selection.answer_scores[at]
            selection.twice_ahead[at] += _twice_ahead(scores[query], ids, answer, score)
    return bool(total(zeros) == 0)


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
def _mask(scores: Array, query: int, ids: Array, lists: Lists) -> None:
    (starts, stops, known), column = lists, 0
    for at in range(_first_at_least(known, starts[query], stops[query], ids[0]), stops[query]):
        if known[at] > ids[len(ids) - 1]:
            break
        column = _first_at_least(ids, column, len(ids), known[at])
        if ids[column] == known[at]:
            scores[query, column] = -np.inf


@inline
def _twice_ahead(scores: Array, ids: Array, answer: int, own: float) -> int:
    """2 for each candidate that scores higher, and 1 for each that ties. An answer is not its own rival."""
    count, sums, level = len(ids), splat(0), splat(own)
    for column in range(0, count, LANES):
        score = load(row_at(scores, column))
        sums += if_less(level, score, splat(2), if_equal(level, score, splat(1), splat(0)))
    twice = np.int64(total(sums))
    if ids[0] <= answer <= ids[count - 1]:
        column = _first_at_least(ids, 0, count, answer)
        if ids[column] == answer:
            twice -= 2 * (scores[column] > own) + (scores[column] == own)
    return twice  # type: ignore[return-value]


@inline
def _update_top_k(scores: Array, ids: Array, heap: Array, heap_ids: Array) -> None:
    """The heap has its worst first. Of equal scores, the lower id is the better."""
    for first in range(0, len(ids), LANES):
        if largest(load(row_at(scores, first))) <= heap[0]:
            continue
        for column in range(first, min(first + LANES, len(ids))):
            score = scores[column]
            if score > heap[0]:
                at = 0
                while 2 * at + 1 < len(heap):
                    child, other = 2 * at + 1, min(2 * at + 2, len(heap) - 1)
                    if heap[other] < heap[child] or (heap[other] == heap[child] and heap_ids[other] > heap_ids[child]):
                        child = other
                    if score <= heap[child]:
                        break
                    heap[at], heap_ids[at], at = heap[child], heap_ids[child], child
                heap[at], heap_ids[at] = score, ids[column]

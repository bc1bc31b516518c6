"""Random walks, with node2vec's bias by rejection, and uniform draws of nodes."""

import numpy as np

from graphmill.kernels.cpu.jit import Array, frozen, inline, kernel
from graphmill.kernels.cpu.neighbors.indexes import AliasTables, alias_keeps, alias_slot, first_at_least
from graphmill.kernels.cpu.random import below, mix, unit
from graphmill.kernels.cpu.simd import prefetch
from graphmill.support.threads import parallel_ranges

_ABREAST = 256  # Walks that take each step together, so that their waits for memory overlap.
_ATTEMPTS = 32  # After so many rejections, a step reads all of its node's edges instead.


def walk(
    offsets: Array, ends: Array, tables: AliasTables, starts: Array, length: int, p: float, q: float, key: np.uint64
) -> Array:
    """int64 [starts, length + 1]. Node v leads to `ends[offsets[v]:offsets[v + 1]]`, which ascend and were checked."""
    walks = np.empty((len(starts), length + 1), np.int64)
    walks[:, 0] = starts
    given = frozen(offsets), frozen(ends), tables, _chances(p, q), key, walks
    parallel_ranges(lambda start, stop: _walk(*given, start, stop), len(starts), _ABREAST)
    return walks


def take_step(
    edges: tuple[Array, Array],
    tables: AliasTables,
    bias: tuple[float, float],
    key: np.uint64,
    walks: Array,
    step: int,
    own: tuple[Array, Array],
    before: tuple[Array, Array],
) -> Array:
    """One step of `walk`, where `edges` are only some nodes'.

    `own` is some of the walks, and the rows of the nodes that those stand on. `before` has for every walk the edges of
    its previous node.
    """
    out = np.empty(len(own[0]), np.int64)
    edges, own, before = ((frozen(first), frozen(second)) for first, second in (edges, own, before))
    _take_step(edges, tables, _chances(*bias), key, walks, step, own, before, out)
    return out


def draw_negatives(key: np.uint64, size: int, avoided: Array, count: int) -> Array:
    """int64 [avoided, count], uniform in `range(size)` but for the row's avoided number. -1 avoids none."""
    out = np.empty((len(avoided), count), np.int64)
    _draw_negatives(key, size, frozen(np.ascontiguousarray(avoided, np.int64)), out)
    return out


def _chances(p: float, q: float) -> tuple[float, float, float]:
    top = max(1 / p, 1, 1 / q)
    return 1 / p / top, 1 / top, 1 / q / top


@inline
def _chance(before: tuple[Array, int, int], chances: tuple[float, float, float], previous: int, node: int) -> float:
    """`before` is the ends of the previous node's edges, as a range of an array."""
    if node == previous:
        return chances[0]
    if chances[1] == chances[2]:
        return chances[1]
    ends, first, stop = before
    at = first_at_least(ends, first, stop, node)
    return chances[1] if at < stop and ends[at] == node else chances[2]


@inline
def _next(
    edges: tuple[Array, Array],
    tables: AliasTables,
    chances: tuple[float, float, float],
    key: np.uint64,
    walks: Array,
    at: int,
    step: int,
    row: int,
    before: tuple[Array, int, int],
) -> int:
    """Where the walk `at` goes from the node whose edges are that `row`."""
    (offsets, ends), (weights, slots, positive) = edges, tables
    biased, step_key = min(chances[0], chances[1], chances[2]) < 1, mix(mix(key, at), step)
    first, degree, previous = offsets[row], offsets[row + 1] - offsets[row], walks[at, max(0, step - 2)]
    chosen = -1 if (positive[row] if len(weights) else degree) else walks[at, step - 1]
    for attempt in range(_ATTEMPTS if chosen < 0 else 0):
        bits = mix(step_key, 2 * attempt)
        edge = first + alias_slot(bits, degree)
        if len(weights) and not alias_keeps(bits, slots[edge, 0]):
            edge = first + slots[edge, 1]
        luck = unit(mix(step_key, 2 * attempt + 1))
        if step == 1 or not biased or luck < _chance(before, chances, previous, ends[edge]):
            chosen = ends[edge]
            break
    if chosen < 0:  # Each edge replaces the choice so far with its share of the weights so far.
        total = 0.0
        for edge in range(first, first + degree):
            share = (weights[edge] if len(weights) else 1.0) * _chance(before, chances, previous, ends[edge])
            total += share
            if share > 0 and unit(mix(step_key, 2 * _ATTEMPTS + edge - first)) * total <= share:
                chosen = ends[edge]
    return chosen


@kernel
def _walk(
    offsets: Array,
    ends: Array,
    tables: AliasTables,
    chances: tuple[float, float, float],
    key: np.uint64,
    walks: Array,
    start: int,
    stop: int,
) -> None:
    offsets_at, ends_at = np.int64(offsets.ctypes.data), np.int64(ends.ctypes.data)
    for step in range(1, walks.shape[1]):
        for at in range(start, stop):
            ahead = min(at + 8, stop - 1)
            first, last = offsets[walks[ahead, step - 1]], offsets[walks[ahead, step - 1] + 1]
            prefetch(ends_at + ends.itemsize * (first + alias_slot(mix(mix(mix(key, ahead), step), 0), last - first)))
            previous = walks[at, max(0, step - 2)]
            before = ends, offsets[previous], offsets[previous + 1]
            chosen = _next((offsets, ends), tables, chances, key, walks, at, step, walks[at, step - 1], before)
            walks[at, step] = chosen
            prefetch(offsets_at + 8 * chosen)


@kernel
def _take_step(
    edges: tuple[Array, Array],
    tables: AliasTables,
    chances: tuple[float, float, float],
    key: np.uint64,
    walks: Array,
    step: int,
    own: tuple[Array, Array],
    before: tuple[Array, Array],
    out: Array,
) -> None:
    (places, rows), (offsets, ends) = own, before
    for one in range(len(places)):
        at = places[one]
        out[one] = _next(edges, tables, chances, key, walks, at, step, rows[one], (ends, offsets[at], offsets[at + 1]))


@kernel
def _draw_negatives(key: np.uint64, size: int, avoided: Array, out: Array) -> None:
    for row in range(len(out)):
        row_key, avoids = mix(key, row), avoided[row] >= 0
        for column in range(out.shape[1]):
            drawn = below(mix(row_key, column), size - avoids)
            out[row, column] = drawn + (avoids and drawn >= avoided[row])

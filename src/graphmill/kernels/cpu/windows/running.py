"""Window aggregates over lists that grow, at a cost that does not follow their length.

The lists lie anywhere in one pool, each in order of time. After every `BLOCK` places of a list stands a *checkpoint*:
the prefix sums as `aggregates` keeps them, and a node of a Fenwick tree of extremes. That of the block which ends at
place p is number p // BLOCK, which no other whole block can have.
"""

from typing import Any

import numpy as np

from graphmill.kernels.cpu.jit import Array, frozen, inline, kernel
from graphmill.kernels.cpu.windows.aggregates import MAX, MIN, SUM, TREND

BLOCK = 8
TOTAL, ERROR, COUNT, LEAST, LEAST_NEGATED = range(FIELDS := 5)  # of a checkpoint


def search(times: Array, firsts: Array, stops: Array, limits: Array) -> Array:
    """For each range of places, the one after the last whose time is at most its limit. Any numbers will do."""
    places = np.empty(len(firsts), np.int64)
    _search(frozen(times), frozen(firsts), frozen(stops), frozen(limits), places)
    return places


@kernel
def _search(times: Array, firsts: Array, stops: Array, limits: Array, places: Array) -> None:
    for at in range(len(firsts)):
        first, last = firsts[at], stops[at]
        if first < last and times[last - 1] <= limits[at]:
            first = last
        while first < last:
            middle = (first + last) >> 1
            if times[middle] <= limits[at]:
                first = middle + 1
            else:
                last = middle
        places[at] = first


def summarise(values: Array, firsts: Array, changed: Array, stops: Array, checkpoints: Array) -> None:
    """Write `checkpoints` [blocks, FIELDS, columns] of the lists whose `values` [places, columns] are new from
    `changed` on."""
    _summarise(frozen(values), frozen(firsts), frozen(changed), frozen(stops), checkpoints)


@kernel
def _summarise(values: Array, firsts: Array, changed: Array, stops: Array, checkpoints: Array) -> None:
    for at in range(len(firsts)):
        first = firsts[at]
        for blocks in range((changed[at] - first) // BLOCK + 1, (stops[at] - first) // BLOCK + 1):
            own, start = _checkpoint(first, blocks), first + (blocks - 1) * BLOCK
            for column in range(values.shape[1]):
                total, error, count = _prefix(values, checkpoints, column, first, blocks - 1, start + BLOCK)
                checkpoints[own, TOTAL, column], checkpoints[own, ERROR, column] = total, error
                checkpoints[own, COUNT, column] = count
                for field in range(LEAST, FIELDS):
                    least, back = _least_between(values, column, field, start, start + BLOCK), 1
                    while back < blocks & -blocks:
                        least = min(least, checkpoints[_checkpoint(first, blocks - back), field, column])
                        back *= 2
                    checkpoints[own, field, column] = least


def aggregate(values: Array, checkpoints: Array, lows: Array, highs: Array, program: Array, out: Array) -> None:
    """As `aggregates.aggregate`, and with its results. `lows[0]` are where the lists begin, and a row of `program`
    ends with its column."""
    given: list[Any] = [*map(frozen, (values, checkpoints, lows, highs, program)), np.empty((len(lows), 4)), out]
    _aggregate(*given)


@kernel
def _aggregate(
    values: Array, checkpoints: Array, lows: Array, highs: Array, program: Array, within: Array, out: Array
) -> None:
    """`within` keeps each window's sum and count, and the example and the column that they are of."""
    within[:, 2] = -1
    for example in range(len(highs)):
        first, high, column = lows[0, example], highs[example], -1
        total = error = count = 0.0
        for feature in range(len(program)):
            statistic, window, other = program[feature, 0], program[feature, 1], program[feature, 2]
            if program[feature, 3] != column:
                column = program[feature, 3]
                total, error, count = _prefix(values, checkpoints, column, first, (high - first) // BLOCK, high)
            for side in range(1 + (statistic == TREND)):
                own = other if side else window
                if within[own, 2] != example or within[own, 3] != column:
                    low = lows[own, example]
                    less, its_error, fewer = _prefix(values, checkpoints, column, first, (low - first) // BLOCK, low)
                    within[own, 0], within[own, 1] = (total - less) + (error - its_error), count - fewer
                    within[own, 2], within[own, 3] = example, column
            result = within[window, 0]
            if statistic != SUM and not within[window, 1]:
                result = np.nan
            elif statistic == MIN:
                result = _least(values, checkpoints, column, LEAST, first, lows[window, example], high)
            elif statistic == MAX:
                result = -_least(values, checkpoints, column, LEAST_NEGATED, first, lows[window, example], high)
            elif statistic != SUM:
                result /= within[window, 1]
                if statistic == TREND:
                    result -= within[other, 0] / within[other, 1]
            out[feature, example] = result


@inline
def _checkpoint(first: int, blocks: int) -> int:
    return (first + blocks * BLOCK - 1) // BLOCK


@inline
def _prefix(
    values: Array, checkpoints: Array, column: int, first: int, blocks: int, stop: int
) -> tuple[float, float, float]:
    """The sum up to `stop`, its rounding error and the count, from the checkpoint after that many blocks."""
    total = error = count = 0.0
    if blocks:
        own = _checkpoint(first, blocks)
        total, error = checkpoints[own, TOTAL, column], checkpoints[own, ERROR, column]
        count = checkpoints[own, COUNT, column]
    for place in range(first + blocks * BLOCK, stop):
        value = values[place, column]
        if value == value:
            added = total + value
            part = added - total
            error += (total - (added - part)) + (value - part)
            total, count = added, count + 1
    return total, error, count


@inline
def _least_between(values: Array, column: int, field: int, start: int, stop: int) -> float:
    least, sign = np.inf, 1.0 if field == LEAST else -1.0
    for place in range(start, stop):
        if sign * values[place, column] < least:
            least = sign * values[place, column]
    return least


@inline
def _least(values: Array, checkpoints: Array, column: int, field: int, first: int, low: int, high: int) -> float:
    least = np.inf
    while high > low:
        blocks = (high - first) // BLOCK
        start = high - (blocks & -blocks) * BLOCK
        if (high - first) % BLOCK == 0 and start >= low:
            least = min(least, checkpoints[_checkpoint(first, blocks), field, column])
        else:
            start = max(low, first + (high - first - 1) // BLOCK * BLOCK)
            least = min(least, _least_between(values, column, field, start, high))
        high = start
    return least


def first_linked(
    links: Array,
    linked_at: Array,
    link_starts: Array,
    firsts: Array,
    ends: Array,
    starts: Array,
) -> Array:
    """For each of `ends`, when it was first linked to its list's node, or infinity.

    List i has the places `starts[i]` to `starts[i + 1]`. The lists `firsts[k]` to `firsts[k + 1]` are of the node that
    was linked to `links[link_starts[k]:link_starts[k + 1]]`, at `linked_at`.
    """
    nodes, out = int(max(links.max(initial=0), ends.max(initial=0))) + 1, np.empty(len(ends))
    marks, since = np.zeros(nodes, np.int32), np.empty(nodes)  # Only the pages that are touched cost anything.
    given: list[Any] = [*map(frozen, (links, linked_at, link_starts, firsts, ends, starts)), marks, since, out]
    _first_linked(*given)
    return out


@kernel
def _first_linked(
    links: Array,
    linked_at: Array,
    link_starts: Array,
    firsts: Array,
    ends: Array,
    starts: Array,
    marks: Array,
    since: Array,
    out: Array,
) -> None:
    for key in range(len(firsts) - 1):
        for place in range(link_starts[key], link_starts[key + 1]):
            node = links[place]
            if node >= 0 and (marks[node] != key + 1 or linked_at[place] < since[node]):
                marks[node], since[node] = key + 1, linked_at[place]
        for place in range(starts[firsts[key]], starts[firsts[key + 1]]):
            node = ends[place]
            out[place] = since[node] if node >= 0 and marks[node] == key + 1 else np.inf

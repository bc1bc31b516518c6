"""What is computed once for an edge set, so that a draw need not read all of a node's edges.

The caller has checked that the offsets ascend and stay within the edges.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from graphmill.kernels.cpu.jit import Array, frozen, inline, kernel
from graphmill.support.threads import parallel_ranges

_GRAIN_EDGES = 1 << 19


class TimeOrder(NamedTuple):
    """Each node's edges from the earliest on. A *place* counts edges in this order."""

    times: Array  # int64 [edges], by place
    order: Array  # uint32 [edges]: which of its node's edges stands at each place. Empty if they are stored so.


class AliasTables(NamedTuple):
    """Walker's method for each node: a slot is drawn uniformly, and then gives its own edge or its alias."""

    weights: Array  # float32 [edges]
    slots: Array  # uint32 [edges, 2]: the chance of the own edge, out of 2**32; and the alias among the node's edges
    positive: Array  # int64 [nodes]: edges whose weight is above zero


NO_TIMES = TimeOrder(frozen(np.empty(0, np.int64)), frozen(np.empty(0, np.uint32)))
NO_TABLES = AliasTables(frozen(np.empty(0, np.float32)), frozen(np.empty((0, 2), np.uint32)), NO_TIMES.times)


def ascends_in_rows(offsets: Array, values: Array) -> bool:
    results: list[bool] = []
    _over_nodes(offsets, lambda start, stop: results.append(_ascends(frozen(offsets), frozen(values), start, stop)))
    return all(results)


def order_by_time(offsets: Array, times: Array) -> TimeOrder:
    """Edges of equal time keep their order."""
    if ascends_in_rows(offsets, times):
        return TimeOrder(frozen(times), NO_TIMES.order)
    by_place, order = np.empty(len(times), np.int64), np.empty(len(times), np.uint32)
    _over_nodes(offsets, lambda start, stop: _sort_rows(frozen(offsets), frozen(times), by_place, order, start, stop))
    return TimeOrder(frozen(by_place), frozen(order))


def alias_tables(offsets: Array, weights: Array) -> AliasTables:
    """For finite weights of at least zero."""
    slots, positive = np.empty((len(weights), 2), np.uint32), np.empty(len(offsets) - 1, np.int64)
    _over_nodes(offsets, lambda start, stop: _alias(frozen(offsets), frozen(weights), slots, positive, start, stop))
    return AliasTables(frozen(weights), frozen(slots), frozen(positive))


@inline
def alias_slot(bits: np.uint64, degree: int) -> np.int64:
    """The high half of `bits` chooses the slot, and `alias_keeps` reads the low half."""
    return np.int64((bits >> np.uint64(32)) * np.uint64(degree) >> np.uint64(32))


@inline
def alias_keeps(bits: np.uint64, chance: np.uint32) -> bool:
    return bits & np.uint64(0xFFFFFFFF) < np.uint64(chance)  # type: ignore[return-value]


@inline
def first_at_least(values: Array, start: int, stop: int, wanted: int) -> int:
    """`searchsorted` within `start:stop`, without a branch that depends on the values."""
    size = stop - start
    while size > 1:
        half = size >> 1
        start += half if values[np.uint64(start + half - 1)] < wanted else 0
        size -= half
    return start + (1 if size == 1 and values[np.uint64(start)] < wanted else 0)


def _over_nodes(offsets: Array, work: Callable[[int, int], object]) -> None:
    nodes = len(offsets) - 1
    parallel_ranges(work, nodes, max(1, _GRAIN_EDGES * nodes // max(1, int(offsets[-1]))))


@kernel
def _ascends(offsets: Array, values: Array, start: int, stop: int) -> bool:
    falls = False
    for node in range(start, stop):
        for edge in range(np.uint64(offsets[node] + 1), np.uint64(offsets[node + 1])):
            falls |= values[edge] < values[np.uint64(edge) - np.uint64(1)]
    return not falls


@kernel
def _sort_rows(offsets: Array, times: Array, by_place: Array, order: Array, start: int, stop: int) -> None:
    most = 0
    for node in range(start, stop):
        most = max(most, offsets[node + 1] - offsets[node])
    runs = np.empty((2, most), np.uint32)
    for node in range(start, stop):
        first, degree = offsets[node], offsets[node + 1] - offsets[node]
        for edge in range(degree):
            runs[0, edge] = edge
        side, width = 0, 1
        while width < degree:  # A merge sort from the bottom up.
            for low in range(0, degree, 2 * width):
                middle, high = min(low + width, degree), min(low + 2 * width, degree)
                left, right = low, middle
                for out in range(low, high):
                    a, b = runs[side, min(left, middle - 1)], runs[side, min(right, high - 1)]
                    from_left = (left < middle) & ((right == high) | (times[first + a] <= times[first + b]))
                    runs[1 - side, out] = a if from_left else b
                    left, right = left + from_left, right + 1 - from_left
            side, width = 1 - side, 2 * width
        for place in range(degree):
            order[first + place], by_place[first + place] = runs[side, place], times[first + runs[side, place]]


@kernel
def _alias(offsets: Array, weights: Array, slots: Array, positive: Array, start: int, stop: int) -> None:
    most = 0
    for node in range(start, stop):
        most = max(most, offsets[node + 1] - offsets[node])
    shares, stacks = np.empty(most, np.float64), np.empty(most, np.int64)
    for node in range(start, stop):
        first, degree = offsets[node], offsets[node + 1] - offsets[node]
        total, count, heaviest = 0.0, 0, 0
        for edge in range(degree):
            total, count = total + weights[first + edge], count + (weights[first + edge] > 0)
            heaviest = edge if weights[first + edge] > weights[first + heaviest] else heaviest
        positive[node] = count
        light, heavy = 0, degree  # Edges below the mean weight stack up from the front, and the others from the back.
        for edge in range(degree):
            shares[edge] = weights[first + edge] / total * degree if count else 0.0
            # This stands wherever rounding leaves a slot unpaired, and even then never gives a weight of zero.
            slots[first + edge, 0], slots[first + edge, 1] = 0, edge if weights[first + edge] > 0 else heaviest
            if shares[edge] < 1:
                stacks[light], light = edge, light + 1
            else:
                stacks[heavy - 1], heavy = edge, heavy - 1
        while light > 0 and heavy < degree:
            edge, donor = stacks[light - 1], stacks[heavy]
            slots[first + edge, 0], slots[first + edge, 1] = np.uint32(shares[edge] * 2.0**32), donor
            shares[donor] -= 1 - shares[edge]
            if shares[donor] < 1:
                shares[donor], stacks[light - 1], heavy = max(0.0, shares[donor]), donor, heavy + 1
            else:
                light -= 1

"""Aggregates of each entity's rows, exact for any time and without a join.

The rows of a *list* lie together in order of time, as `starts` says, and the examples that ask about it likewise, as
`firsts` says. One pass over a list keeps prefix sums and a monotonic stack for each extreme, from which every window of
every example is read. A result depends on no row after its example's time, and on no other example.
"""

from typing import Any

import numpy as np

from graphmill.kernels.cpu.jit import Array, frozen, inline, kernel
from graphmill.kernels.cpu.neighbors.indexes import order_by_time
from graphmill.support.errors import InputError

MEAN, SUM, MIN, MAX, TREND = range(5)  # A trend is the mean of one window less that of another.


def expand(offsets: Array, parents: Array) -> tuple[Array, Array]:
    """The places `offsets[p]` to `offsets[p + 1]` of each parent in turn, and where each parent's begin among them."""
    firsts, stops = offsets[parents], offsets[parents + 1]
    if (stops < firsts).any():
        raise InputError("the store is damaged: its offsets do not ascend. Import it again.")
    return between(firsts, stops)


def between(firsts: Array, stops: Array) -> tuple[Array, Array]:
    """The places of each range in turn, and where each range's begin among them."""
    starts = np.zeros(len(firsts) + 1, np.int64)
    np.cumsum(stops - firsts, out=starts[1:])
    return ranges(np.ascontiguousarray(firsts), starts), starts


def ranges(first: Array, starts: Array) -> Array:
    """Range i counts from `first[i]`, and fills the places `starts[i]` to `starts[i + 1]`."""
    places = np.empty(starts[-1], np.int64)
    _fill_ranges(frozen(first), frozen(starts), places)
    return places


@kernel
def _fill_ranges(first: Array, starts: Array, places: Array) -> None:
    for at in range(len(first)):
        shift = first[at] - starts[at]
        for place in range(starts[at], starts[at + 1]):
            places[place] = place + shift


def time_order(starts: Array, times: Array) -> Array | None:
    """The stable order that sorts each list by time. None if they are sorted."""
    if _is_sorted(frozen(starts), frozen(times)):
        return None
    bits = (times + 0.0).view(np.int64)  # Adding 0 makes -0.0 equal to it.
    order = order_by_time(starts, bits ^ (bits >> 63 & np.int64(2**63 - 1))).order  # These sort as the floats do.
    return np.asarray(np.repeat(starts[:-1], np.diff(starts)) + order)


@kernel
def _is_sorted(starts: Array, times: Array) -> bool:
    for at in range(len(starts) - 1):
        descents = 0
        for place in range(starts[at] + 1, starts[at + 1]):
            descents += times[place] < times[place - 1]
        if descents:
            return False
    return True


def locate(starts: Array, times: Array, firsts: Array, limits: Array) -> Array:
    """For `limits` [kinds, examples], each ascending within a list: the place after the last row at or before it."""
    bounds = np.empty(limits.shape, np.int64)
    for row, out in zip(limits, bounds, strict=True):
        _locate(frozen(starts), frozen(times), frozen(firsts), frozen(row), out)
    return bounds


@kernel
def _locate(starts: Array, times: Array, firsts: Array, limits: Array, bounds: Array) -> None:
    for at in range(len(starts) - 1):
        place, end = starts[at], starts[at + 1]
        for example in range(firsts[at], firsts[at + 1]):
            while place < end and times[place] <= limits[example]:
                place += 1
            bounds[example] = place


def latest(times: Array, firsts: Array, highs: Array, count: int) -> Array:
    """Where the last `count` rows before `highs` begin. Rows of one time stay together, in whatever order."""
    lows = np.empty(len(highs), np.int64)
    _latest(frozen(times), frozen(firsts), frozen(highs), count, lows)
    return lows


@kernel
def _latest(times: Array, firsts: Array, highs: Array, count: int, lows: Array) -> None:
    for example in range(len(highs)):
        first, last = firsts[example], max(highs[example] - count, firsts[example])
        if last > first and times[last - 1] == times[last]:
            time = times[last]
            while first < last:
                middle = (first + last) >> 1
                if times[middle] < time:
                    first = middle + 1
                else:
                    last = middle
        lows[example] = last


def aggregate(
    values: Array, starts: Array, firsts: Array, lows: Array, highs: Array, program: Array, out: Array
) -> None:
    """Into `out` [features, examples], from float64 `values` with NaN for a gap.

    Window w of example e is the places `lows[w, e]` to `highs[e]`. A row of `program` is a statistic, its window, and
    for a trend the other window. The sum of no values is 0, and all else is NaN then.
    """
    longest = int(np.diff(starts).max(initial=0)) + 1
    sums, places = np.empty((longest, 2)), np.empty((3, longest), np.int64)
    extremes = bool(((program[:, 0] == MIN) | (program[:, 0] == MAX)).any())
    given: list[Any] = [*map(frozen, (values, starts, firsts, lows, highs, program)), extremes, sums, *places, out]
    _aggregate(*given)


@kernel
def _aggregate(
    values: Array,
    starts: Array,
    firsts: Array,
    lows: Array,
    highs: Array,
    program: Array,
    extremes: bool,
    sums: Array,
    counts: Array,
    minima: Array,
    maxima: Array,
    out: Array,
) -> None:
    sums[0, 0], sums[0, 1], counts[0] = 0.0, 0.0, 0
    for at in range(len(starts) - 1):
        start = place = starts[at]
        total, error, count, low_top, high_top = 0.0, 0.0, 0, 0, 0
        for example in range(firsts[at], firsts[at + 1]):
            while place < highs[example]:
                value = values[place]
                if value == value:
                    # The rounding error is kept, so that one huge value does not spoil the windows after it.
                    added = total + value
                    part = added - total
                    error += (total - (added - part)) + (value - part)
                    total, count = added, count + 1
                    if extremes:
                        while low_top and values[minima[low_top - 1]] >= value:
                            low_top -= 1
                        while high_top and values[maxima[high_top - 1]] <= value:
                            high_top -= 1
                        minima[low_top], maxima[high_top] = place, place
                        low_top, high_top = low_top + 1, high_top + 1
                place += 1
                sums[place - start, 0], sums[place - start, 1], counts[place - start] = total, error, count
            for feature in range(len(program)):
                statistic, low = program[feature, 0], lows[program[feature, 1], example]
                within = count - counts[low - start]
                result = (total - sums[low - start, 0]) + (error - sums[low - start, 1])
                if statistic == MIN:
                    result = _extreme(values, minima, low_top, low)
                elif statistic == MAX:
                    result = _extreme(values, maxima, high_top, low)
                elif statistic != SUM:
                    result = result / within if within else np.nan
                    if statistic == TREND:
                        other = lows[program[feature, 2], example] - start
                        result -= ((total - sums[other, 0]) + (error - sums[other, 1])) / (count - counts[other])
                out[feature, example] = result


@inline
def _extreme(values: Array, stack: Array, size: int, low: int) -> float:
    """The stack holds the extreme of every suffix, so the window's is its first place at or after `low`."""
    first, last = 0, size
    while first < last:
        middle = (first + last) >> 1
        if stack[middle] < low:
            first = middle + 1
        else:
            last = middle
    return values[stack[first]] if first < size else np.nan

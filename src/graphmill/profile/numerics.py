"""Array arithmetic that readers, recipes and the diagnosis share: unions of intervals, and grouped statistics."""

from typing import Any

import numpy as np
from msgspec import Struct

from graphmill.profile.tables import Floats, Ints, Timings, floats


def disjoint(start: Ints, end: Ints) -> tuple[Ints, Ints, Ints]:
    """Trim intervals so that none overlaps an earlier one. Returns their order, and their new starts and lengths."""
    order = np.argsort(start, kind="stable")
    start, end = start[order], end[order]
    start[1:] = np.maximum(start[1:], np.maximum.accumulate(end)[:-1])
    return order, start, np.maximum(end - start, 0)


def covered_until(start: Ints, end: Ints, times: Ints) -> Ints:
    """The length of the intervals' union that lies before each of `times`."""
    if not len(start):
        return np.zeros_like(times)
    _, start, length = disjoint(start, end)
    last = np.maximum(np.searchsorted(start, times, "right") - 1, 0)
    covered: Ints = (np.cumsum(length) - length)[last] + np.clip(times - start[last], 0, length[last])
    return covered


def median(values: Floats) -> Floats:
    """The median of each row of [row, column], less its NaNs. NaN for a row without numbers."""
    ordered, count = np.sort(values), np.sum(~np.isnan(values), axis=1, keepdims=True)
    middle = np.maximum(np.hstack([count - 1, count]) // 2, 0)
    return floats(np.take_along_axis(ordered, middle, 1).mean(axis=1))


def median_of_others(values: Floats) -> Floats:
    """For each cell of [row, column], the median of the rest of its row, less NaNs. NaN if there is no rest."""
    order = np.argsort(values)
    ordered, place = np.take_along_axis(values, order, 1), np.argsort(order)
    others = np.sum(~np.isnan(values), axis=1, keepdims=True) - 1
    low, high = (
        np.take_along_axis(ordered, np.clip(middle + (middle >= place), 0, values.shape[1] - 1), 1)
        for middle in ((others - 1) // 2, others // 2)
    )
    return np.where((others > 0) & ~np.isnan(values), (low + high) / 2, np.nan)


def ratio(part: float, whole: float) -> float:
    return part / whole if whole else 0.0


def narrowed(keys: Ints) -> Any:
    """Keys in the same order, in 16 bits if they fit: NumPy's stable sort of those is a radix sort."""
    return (keys - keys.min()).astype(np.uint16) if len(keys) and np.ptp(keys) < 1 << 16 else keys


class Stats(Struct):
    """One entry a label, in ns."""

    labels: list[tuple[str, ...]]
    count: Ints
    total: Floats
    mean: Floats
    squares: Floats  # the sum of squared distances from the mean
    quartiles: Floats  # [5, label]: least, Q1, median, Q3, greatest


def describe(timings: Timings) -> Stats:
    """Statistics of every label's events at once. Each label must have an event."""
    code, size = timings.code, len(timings.labels)
    order = np.argsort(timings.ns)
    order = order[np.argsort(narrowed(code)[order], kind="stable")]
    ordered, count = floats(timings.ns[order]), np.bincount(code, minlength=size)
    total = floats(np.bincount(code, timings.ns, size))
    mean = total / count
    squares = floats(np.bincount(code, (timings.ns - mean[code]) ** 2, size))
    first, place = np.cumsum(count) - count, np.arange(5)[:, None] / 4 * (count - 1)
    low, high = ordered[first + np.floor(place).astype(int)], ordered[first + np.ceil(place).astype(int)]
    return Stats(timings.labels, count, total, mean, squares, low + (high - low) * (place % 1))

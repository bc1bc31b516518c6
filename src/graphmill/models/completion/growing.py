"""Lists in one pool, to any of which items are appended at a cost that follows the items."""

from __future__ import annotations

import numpy as np

from graphmill.kernels.cpu.jit import Array


class GrowingLists:
    """List i is `starts[i]:stops[i]` of each column. The first items are packed. A list that is full moves to the
    pool's end, with room for a power of two."""

    def __init__(self, *dtypes: type) -> None:
        self.starts, self.stops = np.zeros(0, np.int64), np.zeros(0, np.int64)
        self.columns: list[Array] = [np.zeros(0, dtype) for dtype in dtypes]
        self._used = self._packed = 0

    def reserve(self, lists: int) -> None:
        self.starts, self.stops = grown(self.starts, lists), grown(self.stops, lists)

    def append(self, lists: Array, sizes: Array, *items: Array) -> None:
        """So many items to each of those lists, which are different."""
        if not self._used:
            self.stops[lists] = stops = np.cumsum(sizes)
            self.starts[lists], self.columns = stops - sizes, list(items)
            self._used = self._packed = len(items[0])
            return
        known = self.stops[lists] - self.starts[lists]
        is_full = known + sizes > np.where(self.starts[lists] < self._packed, known, _room(known))
        moved, rooms = lists[is_full], _room((known + sizes)[is_full])
        starts, self._used = self._used + np.cumsum(rooms) - rooms, self._used + int(rooms.sum())
        old, new = self.places(moved), _ranges(starts, known[is_full])
        self.starts[moved], self.stops[moved] = starts, starts + known[is_full]
        added = _ranges(self.stops[lists], sizes)
        self.stops[lists] += sizes
        self.columns = [grown(column, self._used) for column in self.columns]
        for column, own in zip(self.columns, items, strict=True):
            column[new], column[added] = column[old], own

    def places(self, lists: Array) -> Array:
        return _ranges(self.starts[lists], self.stops[lists] - self.starts[lists])


def grown(array: Array, size: int, fill: float = 0) -> Array:
    """With room for `size` at least. It doubles, so copying costs each item a constant."""
    if size <= len(array):
        return array
    larger = (
        np.full(max(size, 2 * len(array)), fill, array.dtype)
        if fill
        else np.zeros(max(size, 2 * len(array)), array.dtype)
    )
    larger[: len(array)] = array
    return larger


def _room(sizes: Array) -> Array:
    return np.asarray(np.int64(1) << np.frexp(np.maximum(sizes - 1, 0))[1])


def _ranges(starts: Array, sizes: Array) -> Array:
    return np.asarray(np.arange(sizes.sum()) + (starts + sizes - np.cumsum(sizes)).repeat(sizes))

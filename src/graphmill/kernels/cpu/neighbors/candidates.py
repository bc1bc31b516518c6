"""Which edges a row may draw from: those before its time, less the places that are excluded."""

from typing import NamedTuple

import numpy as np

from graphmill.kernels import buffers
from graphmill.kernels.cpu.jit import Array, frozen, inline, kernel
from graphmill.kernels.cpu.neighbors.indexes import NO_TIMES, AliasTables, TimeOrder, first_at_least
from graphmill.kernels.cpu.simd import CACHE_LINE, prefetch
from graphmill.support.threads import parallel_ranges

_FILTER = 1 << 16
_GRAIN_ROWS = 1 << 13
_LOOK_AHEAD, _SEARCHES_AHEAD = 8, 3


class Exclusions(NamedTuple):
    places: Array  # int64, ascending and distinct
    suspects: Array  # bool [_FILTER]: by the low bits of a node, whether it may have an exclusion. Most have none.


NO_EXCLUSIONS = Exclusions(frozen(np.empty(0, np.int64)), frozen(np.zeros(_FILTER, np.bool_)))

# The columns of `spans`: a row may draw from the places FIRST:STOP, less the exclusions SKIP:SKIP_STOP.
FIRST, STOP, SKIP, SKIP_STOP = range(4)


def find_exclusions(
    offsets: Array,
    sources: Array,
    by_time: TimeOrder,
    ascending: bool,
    pairs: tuple[Array, Array],
    windows: tuple[Array, Array] | None,
) -> Exclusions:
    """Every edge from `pairs[0][i]` to `pairs[1][i]`; with `windows`, whose time is in `windows[0][i]:windows[1][i]`.

    `ascending` says that each node's sources ascend by place. The offsets and the pairs have been checked.
    """
    arrays = (frozen(np.ascontiguousarray(part, np.int64)) for part in (*pairs, *(windows or [NO_TIMES.times] * 2)))
    given = frozen(offsets), frozen(sources), by_time, ascending, *arrays
    places = np.empty(2 * len(pairs[0]), np.int64)
    while (found := _find(*given, places)) > len(places):  # type: ignore[call-arg, arg-type]
        places = np.empty(found, np.int64)
    suspects = np.zeros(_FILTER, np.bool_)
    suspects[pairs[1] % _FILTER] = True
    (places := places[:found]).sort()
    return Exclusions(frozen(places[np.diff(places, prepend=-1) > 0]), frozen(suspects))


def find_spans(
    offsets: Array,
    edges: int,
    by_time: TimeOrder,
    tables: AliasTables,
    exclusions: Exclusions,
    rows: Array,
    limits: Array,
    fanout: int,
    replace: bool,
) -> tuple[Array, Array]:
    """Each row's candidates, int64 [rows, 4], and where its sample starts, int64 [rows + 1].

    A row sees the edges whose time is below its limit. IndexError if a row or its offsets are out of range.
    """
    spans, counts = buffers.empty((len(rows), 4), np.int64), buffers.empty((len(rows) + 1,), np.int64)

    out = spans, counts

    def piece(start: int, stop: int) -> None:
        if not _spans(offsets, edges, (by_time, tables, exclusions), rows, limits, fanout, replace, out, start, stop):
            raise IndexError("a row, or its offsets, are out of range")

    parallel_ranges(piece, len(rows), _GRAIN_ROWS)
    counts[0] = 0
    return spans, np.cumsum(counts, out=counts)


@inline
def edge_at(order: Array, first: int, place: int) -> int:
    """The edge that stands at a place of the node whose edges start at `first`."""
    return first + np.int64(order[np.uint64(place)]) if len(order) else place  # type: ignore[return-value]


@inline
def _prefetch_list(values_at: np.int64, itemsize: int, start: int, stop: int) -> None:
    """For a binary search: a short list whole, and of a long one what the first four steps read."""
    size = itemsize * (stop - start)
    for byte in range(0, size + 1, max(CACHE_LINE, size >> 4)):
        prefetch(values_at + itemsize * start + byte)


@kernel
def _find(
    offsets: Array,
    sources: Array,
    by_time: TimeOrder,
    ascending: bool,
    origins: Array,
    targets: Array,
    earliest: Array,
    limits: Array,
    places: Array,
) -> int:
    (times, order), found = by_time, 0
    offsets_at, sources_at, last = np.int64(offsets.ctypes.data), np.int64(sources.ctypes.data), len(origins) - 1
    for pair in range(len(origins)):
        prefetch(offsets_at + 8 * targets[min(pair + 2 * _SEARCHES_AHEAD, last)])
        ahead = targets[min(pair + _SEARCHES_AHEAD, last)]
        _prefetch_list(sources_at, sources.itemsize, offsets[ahead], offsets[ahead + 1])
        first = start = offsets[targets[pair]]
        stop = offsets[targets[pair] + 1]
        if len(limits):
            start = first_at_least(times, start, stop, earliest[pair])
            stop = first_at_least(times, start, stop, limits[pair])
        if ascending:
            start = first_at_least(sources, start, stop, origins[pair])
        for place in range(start, stop):
            if sources[edge_at(order, first, place)] == origins[pair]:
                if found < len(places):
                    places[found] = place
                found += 1
            elif ascending:
                break
    return found


@kernel
def _spans(
    offsets: Array,
    edges: int,
    indexes: tuple[TimeOrder, AliasTables, Exclusions],
    rows: Array,
    limits: Array,
    fanout: int,
    replace: bool,
    out: tuple[Array, Array],
    start: int,
    stop: int,
) -> bool:
    (times, order), (weights, _, positive), (places, suspects) = indexes
    spans, counts = out
    offsets_at, times_at = np.int64(offsets.ctypes.data), np.int64(times.ctypes.data)
    positive_at = np.int64(positive.ctypes.data)
    for at in range(start, stop):
        prefetch(offsets_at + 8 * rows[min(at + 3 * _LOOK_AHEAD, stop - 1)])
        row = rows[at]
        if not (0 <= row < len(offsets) - 1 and 0 <= offsets[row] <= offsets[row + 1] <= edges):
            return False
        spans[at, FIRST], spans[at, STOP] = offsets[row], offsets[row + 1]
    for at in range(start, stop):
        first, end, ahead = spans[at, FIRST], spans[at, STOP], min(at + _LOOK_AHEAD, stop - 1)
        if len(times):
            _prefetch_list(times_at, 8, spans[ahead, FIRST], spans[ahead, STOP])
            spans[at, STOP] = first_at_least(times, first, end, limits[at])
        skip = skip_stop = 0
        if suspects[rows[at] % _FILTER]:
            skip = first_at_least(places, 0, len(places), first)
            skip_stop = first_at_least(places, skip, len(places), spans[at, STOP])
        spans[at, SKIP], spans[at, SKIP_STOP] = skip, skip_stop
        count = spans[at, STOP] - first - (skip_stop - skip)
        if len(weights):
            prefetch(positive_at + 8 * rows[ahead])
            if count == end - first:
                count = positive[rows[at]]
            elif positive[rows[at]] < end - first:
                count = 0
                for place in range(first, spans[at, STOP]):
                    if skip < skip_stop and places[skip] == place:
                        skip += 1
                    else:
                        count += weights[edge_at(order, first, place)] > 0
        counts[at + 1] = count if fanout < 0 else fanout if replace and count else min(count, fanout)
    return True

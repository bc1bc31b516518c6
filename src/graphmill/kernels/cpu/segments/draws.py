"""A node's edges lie in several segments. Taken one after another, they are in the order of their arrival."""

import numpy as np

from graphmill.kernels.cpu.jit import Array, kernel
from graphmill.kernels.cpu.random import below, mix
from graphmill.kernels.cpu.simd import prefetch

_LOOK_AHEAD = 8


@kernel
def live_ranges(offsets: Array, order: Array, nodes: Array, expired: int, firsts: Array, degrees: Array) -> None:
    """Each node's range of `order`, less the edges whose row is below `expired`. The node -1 has none."""
    for at in range(len(nodes)):
        low, stop = (offsets[nodes[at]], offsets[nodes[at] + 1]) if nodes[at] >= 0 else (0, 0)
        high = stop if expired else low
        while low < high:
            middle = (low + high) // 2
            low, high = (middle + 1, high) if order[middle] < expired else (low, middle)
        firsts[at], degrees[at] = low, stop - low


@kernel
def degrees_before(order: Array, firsts: Array, degrees: Array, stops: Array) -> None:
    """Cuts each range of `order` down to the edges whose row is below its stop."""
    for at in range(len(firsts)):
        low, high = firsts[at], firsts[at] + degrees[at]
        if high > low and order[high - 1] >= stops[at]:
            while low < high:
                middle = (low + high) // 2
                low, high = (middle + 1, high) if order[middle] < stops[at] else (low, middle)
            degrees[at] = low - firsts[at]


@kernel
def copy_features(table: Array, rows: Array, nodes: Array, out: Array, filled: Array) -> None:
    """`out[i] = table[rows[nodes[i]]]` where neither is -1, which `filled` notes."""
    start, row_bytes = np.int64(table.ctypes.data), 4 * table.shape[1]
    for at in range(len(nodes)):
        ahead = nodes[min(at + _LOOK_AHEAD, len(nodes) - 1)]
        for offset in range(0, min(row_bytes, 512) if ahead >= 0 else 0, 64):
            prefetch(start + rows[ahead] * row_bytes + offset)
        row = rows[nodes[at]] if nodes[at] >= 0 else -1
        if row >= 0:
            filled[at] = True
            for column in range(table.shape[1]):
                out[at, column] = table[row, column]


@kernel
def draw_edges(
    firsts: Array, degrees: Array, names: Array, offsets: Array, key: np.uint64, segments: Array, places: Array
) -> None:
    """For each target, as many edges as `offsets` has room for, uniformly and without replacement: their segment, and
    their place in its `order`. `firsts` and `degrees` are [targets, segments]."""
    for at in range(len(names)):
        start, count, degree = offsets[at], offsets[at + 1] - offsets[at], 0
        for segment in range(degrees.shape[1]):
            degree += degrees[at, segment]
        node_key = mix(key, names[at])
        for draw in range(count):  # Floyd's method
            top = degree - count + draw
            drawn, repeats = below(mix(node_key, draw), top + 1), count == degree
            for earlier in range(start, start if repeats else start + draw):
                repeats |= places[earlier] == drawn
            places[start + draw] = top if repeats else drawn
        for edge in range(start, start + count):
            place, segment = places[edge], 0
            while place >= degrees[at, segment]:
                place, segment = place - degrees[at, segment], segment + 1
            segments[edge], places[edge] = segment, firsts[at, segment] + place

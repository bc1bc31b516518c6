"""The edges of a generated graph.

Nodes own arcs of a ring, as long as their degrees. Each node links forward, to the owners of points at random
distances: mostly near, sometimes anywhere in the half ahead. Its partners are drawn in ascending order and never pass
that half, so no pair comes up twice and the number of edges is exact.
"""

import numpy as np

from graphmill.kernels.cpu.jit import Array, frozen, kernel
from graphmill.kernels.cpu.random import mix, unit
from graphmill.support.threads import parallel_ranges


class Ring:
    def __init__(self, links: Array, names: Array, near_share: float, reach: float, key: np.uint64) -> None:
        """Position p makes `links[p]` edges, fewer than half the positions, and is the node `names[p]`.

        `near_share` of them end within `reach`, a fraction of the ring.
        """
        self.arcs = np.concatenate([[0], np.cumsum(links, dtype=np.int64)])
        points = np.arange(len(links) + 1) * (self.arcs[-1] / len(links))
        guide = np.searchsorted(self.arcs, points, "right") - 1  # where the search for a point's owner starts
        self._arguments = frozen(self.arcs), frozen(guide), frozen(names), near_share, reach, key

    def edges(self, first: int, last: int) -> tuple[Array, Array]:
        """The edges that the positions in `range(first, last)` make, each in one direction."""
        base = self.arcs[first]
        src, dst = np.empty((2, self.arcs[last] - base), np.int32)
        parallel_ranges(lambda a, b: _link(*self._arguments, first + a, first + b, base, src, dst), last - first, 4096)
        return src, dst


@kernel
def _link(
    arcs: Array,
    guide: Array,
    names: Array,
    near_share: float,
    reach: float,
    key: np.uint64,
    start: int,
    stop: int,
    base: int,
    src: Array,
    dst: Array,
) -> None:
    size, length = len(names), arcs[-1]
    for position in range(start, stop):
        links, step = arcs[position + 1] - arcs[position], 0
        for link in range(links):
            edge = arcs[position] + link
            share = (link + unit(mix(key, edge))) / links
            if share < near_share:
                distance = reach * (share / near_share) * (share / near_share)
            else:
                distance = reach + (0.5 - reach) * (share - near_share) / (1 - near_share)
            point = arcs[position + 1] + distance * length
            point -= length * (point >= length)
            owner = min(guide[np.int64(point * size / length)], size - 1)
            while arcs[owner + 1] <= point:
                owner += 1
            ahead = owner - position + size * (owner <= position)
            step = min(max(ahead, step + 1), (size - 1) // 2 - (links - 1 - link))
            src[edge - base] = names[position]
            dst[edge - base] = names[position + step - size * (position + step >= size)]

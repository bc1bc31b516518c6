"""What joins the two ends of a pair: links of their own, common neighbours, and paths of three links."""

import numpy as np

from graphmill.kernels.cpu.jit import Array, frozen, kernel
from graphmill.kernels.cpu.sparse import Csr
from graphmill.support.threads import parallel_ranges

REACH = 128  # A path leaves a node by one of so many latest links, which bounds the work at hubs.
PATH_SIGNALS = 8
_GRAIN_PAIRS = 1 << 15


def path_signals(
    forward: Csr,
    backward: Csr,
    one_type: bool,
    sources: Array,
    targets: Array,
    degrees: tuple[Array, Array] | None = None,
) -> Array:
    """float32 [pairs, 8]. Pairs of one source should stand together. A node's links are listed with the latest last.

    A link of the source counts 1 or, by recency, 1 / its place from the end. The signals are the pair's own links
    in both ways. Then for paths of two links and of three: their number, that with each divided by the degrees on
    the way (the roots of both, if there are two), and that by recency too.

    With the `degrees` of both sides, `forward` need list only the sources' links, and `backward` the latest `REACH` of
    the targets and of the sources' latest `REACH` neighbours.
    """
    out = np.zeros((len(sources), PATH_SIGNALS), np.float32)
    lists = frozen(forward.offsets), frozen(forward.indices), frozen(backward.offsets), frozen(backward.indices)
    degrees = degrees or (np.diff(forward.offsets), np.diff(backward.offsets))
    sizes = frozen(degrees[0]), frozen(degrees[1])
    pairs = frozen(sources.astype(np.int64)), frozen(targets.astype(np.int64))

    def some(start: int, stop: int) -> None:
        own, second = np.zeros((backward.rows, 2), np.float32), np.zeros((forward.rows, 4), np.float32)
        _signals(*lists, *sizes, one_type, *pairs, own, second, out, start, stop)

    parallel_ranges(some, len(sources), _GRAIN_PAIRS)
    return out


@kernel
def _signals(
    offsets: Array,
    links: Array,
    back_offsets: Array,
    back_links: Array,
    degrees: Array,
    back_degrees: Array,
    one_type: bool,
    sources: Array,
    targets: Array,
    own: Array,
    second: Array,
    out: Array,
    start: int,
    stop: int,
) -> None:
    """`own` and `second` hold what one link and two lead to from the source at hand, and are left as zeros."""
    at = start
    while at < stop:
        source = sources[at]
        last = offsets[source + 1]
        for link in range(offsets[source], last):
            own[links[link], 0] += 1
            own[links[link], 1] += 1 / (last - link)
        for link in range(max(offsets[source], last - REACH), last):
            begin, end = back_offsets[links[link]], back_offsets[links[link] + 1]
            share, root = 1 / back_degrees[links[link]], back_degrees[links[link]] ** -0.5
            for onward in range(max(begin, end - REACH), end):
                node = back_links[onward]
                if node != source:
                    second[node, 0] += 1
                    second[node, 1] += share
                    second[node, 2] += root
                    second[node, 3] += root / (last - link)
        while at < stop and sources[at] == source:
            target = targets[at]
            out[at, 0], out[at, 1] = own[target, 0], own[target, 1]
            if one_type:
                out[at, 2], out[at, 3], out[at, 4] = second[target, 0], second[target, 1], second[target, 3]
            end = back_offsets[target + 1]
            for onward in range(max(back_offsets[target], end - REACH), end):
                node = back_links[onward]
                if second[node, 0] > 0:
                    root = degrees[node] ** -0.5
                    out[at, 5] += second[node, 0]
                    out[at, 6] += second[node, 2] * root
                    out[at, 7] += second[node, 3] * root
            at += 1
        for link in range(offsets[source], last):
            for column in range(2):
                own[links[link], column] = 0
        for link in range(max(offsets[source], last - REACH), last):
            end = back_offsets[links[link] + 1]
            for onward in range(max(back_offsets[links[link]], end - REACH), end):
                for column in range(4):
                    second[back_links[onward], column] = 0

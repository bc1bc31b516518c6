"""Reading a store from front to back in pieces, none of which stays resident."""

from collections.abc import Iterator

import numpy as np

from graphmill.kernels.cpu.jit import Array
from graphmill.store import EdgeSet, Graph
from graphmill.store.arrays import release_pages
from graphmill.support.errors import InputError


def ranges(offsets: Array, most: int) -> Iterator[tuple[int, int]]:
    """(start, stop) over the rows of `offsets`: at most `most` rows and entries at a time, or else one row."""
    start = 0
    while start < len(offsets) - 1:
        window = offsets[start : start + most + 1]
        stop = start + max(1, int(np.searchsorted(window, window[0] + most, "right")) - 1)
        yield start, stop
        release_pages(window[: stop - start])
        start = stop


def sweep(edges: EdgeSet, piece: int) -> Iterator[tuple[int, int, slice]]:
    """(first node, last node + 1, the edges into them)"""
    for start, stop in ranges(edges.offsets, piece):
        span = slice(int(edges.offsets[start]), int(edges.offsets[stop]))
        yield start, stop, span
        release_pages(edges.sources[span])


def check_numbers(graph: Graph, numbers: Array, count: int, piece: int, what: str) -> None:
    """The kernels read memory at these numbers unchecked."""
    for start in range(0, len(numbers), piece):
        some = numbers[start : start + piece]
        if some.min() < 0 or some.max() >= count:
            raise InputError(f"{graph.name}: is corrupt: {what} does not exist. Import it again.")
        release_pages(some)


def check_edges(graph: Graph, edges: EdgeSet, piece: int) -> None:
    offsets, sources, nodes = edges.offsets, edges.sources, graph.node_sets
    sound = len(offsets) == nodes[edges.target_type].count + 1 and offsets[0] == 0 and offsets[-1] == len(sources)
    for start in range(0, len(offsets), piece):
        window = offsets[start : start + piece + 1]
        sound = sound and (np.diff(window) >= 0).all()
        release_pages(window)
    if not sound:
        raise InputError(f"{graph.name}: is corrupt: a node's edges lie outside the edge list. Import it again.")
    check_numbers(graph, sources, nodes[edges.source_type].count, piece, "the source of an edge")

"""Reading a store from front to back in pieces, none of which stays resident."""

from collections.abc import Iterator

import numpy as np

from graphmill.kernels.cpu.jit import Array
from graphmill.store import Graph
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


def sweep(graph: Graph, piece: int) -> Iterator[tuple[int, int, slice]]:
    """(first node, last node + 1, the edges into them)"""
    edges = graph.edges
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


def check_edges(graph: Graph, piece: int) -> None:
    offsets, sources = graph.edges.offsets, graph.edges.sources
    sound = len(offsets) == graph.nodes.count + 1 and offsets[0] == 0 and offsets[-1] == len(sources)
    for start in range(0, len(offsets), piece):
        sound = sound and (np.diff(offsets[start : start + piece + 1]) >= 0).all()
    if not sound:
        raise InputError(f"{graph.name}: is corrupt: a node's edges lie outside the edge list. Import it again.")
    check_numbers(graph, sources, graph.nodes.count, piece, "the source of an edge")

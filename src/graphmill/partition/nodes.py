"""Giving each node of a graph a part, so that the parts have equal nodes and equal edges, and few edges cross.

The nodes are numbered on from one type to the next. Each type is balanced by itself, since their rows differ in width.
"""

from collections.abc import Iterator

import numpy as np

from graphmill.kernels.cpu.adjacency import LOOP, REPEAT, build_adjacency, mark_edges
from graphmill.kernels.cpu.jit import Array, frozen
from graphmill.kernels.cpu.partition.assignment import refine_nodes, stream_nodes
from graphmill.partition.sweeps import ranges
from graphmill.store import Graph, id_dtype
from graphmill.store.arrays import release_pages
from graphmill.support.errors import InputError
from graphmill.support.progress import progress

IMBALANCE = 0.03  # A part may have this much more than an even share.
METIS_BYTES_AN_EDGE = 100  # Its coarsened graphs, and the 64-bit copy that it is given.

_STREAMS, _MAX_REFINEMENTS = 6, 24
_SETTLED = 1e-3  # Once fewer than this share of the nodes move, another sweep is not worth its time.


class _Incoming:
    """The edges of all types into the nodes of one type."""

    def __init__(self, graph: Graph, kind: str, parts: int, piece: int) -> None:
        self._firsts, self._dtype, self._piece = _firsts(graph), id_dtype(graph.num_nodes), piece
        self._sets = [edges for edges in graph.edge_sets.values() if edges.target_type == kind]
        self._first, self._count = self._firsts[kind], graph.node_sets[kind].count
        self.units = parts / max(1, self._count), parts / max(1, sum(len(edges.sources) for edges in self._sets))

    def pieces(self) -> Iterator[tuple[Array, Array, int]]:
        """The offsets and the sources of some nodes' edges, and the first of those nodes."""
        for first in range(0, self._count, self._piece):
            windows = [edges.offsets[first : first + self._piece + 1] for edges in self._sets]
            offsets = sum(windows, np.zeros(min(self._piece, self._count - first) + 1, np.int64))
            for start, stop in ranges(offsets, self._piece):
                own = offsets[start : stop + 1] - offsets[start]
                sources = self._merged(own, [window[start : stop + 1] for window in windows])
                yield frozen(own), frozen(sources), self._first + first + start
            for window in windows:
                release_pages(window)

    def _merged(self, offsets: Array, windows: list[Array]) -> Array:
        out, free = np.empty(offsets[-1], self._dtype), offsets[:-1].copy()
        for edges, window in zip(self._sets, windows, strict=True):
            sources, degrees = edges.sources[window[0] : window[-1]], np.diff(window)
            places: slice | Array = slice(None)
            if len(windows) > 1:
                places = np.repeat(free - window[:-1], degrees) + np.arange(window[0], window[-1])
            out[places] = np.add(sources, self._firsts[edges.source_type], dtype=self._dtype)
            free += degrees
            release_pages(sources)
        return out


def assign_by_streaming(graph: Graph, parts: int, piece: int) -> dict[str, Array]:
    """By type, uint16 [nodes]. That is all it holds: the edges are read in order, a few times over."""
    owner = np.full(graph.num_nodes, parts, np.uint16)
    types = [_Incoming(graph, kind, parts, piece) for kind in graph.node_sets]
    with progress("assigning", _STREAMS * len(owner)) as advance:
        for incoming in types * _STREAMS:
            loads = np.zeros((2, parts))
            for offsets, sources, first in incoming.pieces():
                stream_nodes(offsets, sources, first, owner, loads, incoming.units, 1 + IMBALANCE / 2)
                advance(len(offsets) - 1)
    return _refined(graph, owner, parts, piece)


def assign_by_metis(graph: Graph, parts: int, piece: int, seed: int) -> dict[str, Array]:
    try:
        import pymetis
    except ImportError:
        raise InputError(
            "--method metis needs pymetis. Install graphmill with its extra: pip install 'graphmill[metis]'."
        ) from None
    owner = np.zeros(graph.num_nodes, np.uint16)
    if parts > 1:
        offsets, sources, degrees = _simple_and_symmetric(graph)
        # pymetis takes one weight a node. This one counts nodes and edges alike, and `_refined` then evens out each.
        weights = degrees + max(1, graph.num_edges // len(degrees))
        options = pymetis.Options(seed=seed % 2**31, ufactor=int(500 * IMBALANCE))
        adjacency = pymetis.CSRAdjacency(offsets, sources.astype(np.int64))
        owner[:] = pymetis.part_graph(parts, adjacency, vweights=weights, options=options, recursive=False)[1]
    return _refined(graph, owner, parts, piece)


def _firsts(graph: Graph) -> dict[str, int]:
    counts = [nodes.count for nodes in graph.node_sets.values()]
    return dict(zip(graph.node_sets, np.cumsum([0, *counts]).tolist(), strict=False))


def _simple_and_symmetric(graph: Graph) -> tuple[Array, Array, Array]:
    """METIS takes no loop and no repeated edge, and wants each edge in both directions. Also the true in-degrees."""
    count, firsts, dtype = graph.num_nodes, _firsts(graph), id_dtype(graph.num_nodes)
    both, degrees = [(np.empty(0, dtype), np.empty(0, dtype))], np.zeros(count, np.int64)
    for edges in graph.edge_sets.values():
        own, first = np.diff(edges.offsets), firsts[edges.target_type]
        targets = np.repeat(np.arange(first, first + len(own), dtype=dtype), own)
        sources = np.add(edges.sources, firsts[edges.source_type], dtype=dtype)
        both += [(sources, targets)] if edges.undirected else [(sources, targets), (targets, sources)]
        degrees[first : first + len(own)] += own
    offsets, sources, _ = build_adjacency(both, count, count)
    kept = mark_edges(offsets, sources, 0)[0] & (LOOP | REPEAT) == 0
    return np.concatenate([[0], np.cumsum(kept)])[offsets], sources[kept], degrees


def _refined(graph: Graph, owner: Array, parts: int, piece: int) -> dict[str, Array]:
    by_type = {kind: owner[first : first + graph.node_sets[kind].count] for kind, first in _firsts(graph).items()}
    for kind, own in by_type.items():
        incoming, loads, price = _Incoming(graph, kind, parts, piece), np.zeros((2, parts)), 1.0
        for offsets, _, first in incoming.pieces():
            some = owner[first : first + len(offsets) - 1]
            loads += np.bincount(some, None, parts), np.bincount(some, np.diff(offsets), parts)
        loads *= np.array(incoming.units)[:, None]
        for _ in range(_MAX_REFINEMENTS):
            moved = sum(
                refine_nodes(offsets, sources, first, owner, loads, incoming.units, 1 + IMBALANCE / 3, price)
                for offsets, sources, first in incoming.pieces()
            )
            if loads.max() > 1 + IMBALANCE:
                price *= 3
            elif moved <= _SETTLED * len(own):
                break
    return by_type

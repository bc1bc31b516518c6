"""Giving each node of a graph a part, so that the parts have equal nodes and equal edges, and few edges cross."""

import numpy as np

from graphmill.kernels.cpu.adjacency import LOOP, REPEAT, build_adjacency, mark_edges
from graphmill.kernels.cpu.jit import Array, frozen
from graphmill.kernels.cpu.partition.assignment import refine_nodes, stream_nodes
from graphmill.partition.sweeps import sweep
from graphmill.store import Graph
from graphmill.support.errors import InputError
from graphmill.support.progress import progress

IMBALANCE = 0.03  # A part may have this much more than an even share.
METIS_BYTES_AN_EDGE = 100  # Its coarsened graphs, and the 64-bit copy that it is given.

_STREAMS, _MAX_REFINEMENTS = 6, 24
_SETTLED = 1e-3  # Once fewer than this share of the nodes move, another sweep is not worth its time.


def assign_by_streaming(graph: Graph, parts: int, piece: int) -> Array:
    """uint16 [nodes]. That is all it holds: the edges are read in order, a few times over."""
    offsets, sources = frozen(graph.edges.offsets), frozen(graph.edges.sources)
    owner = np.full(graph.nodes.count, parts, np.uint16)
    with progress("assigning", _STREAMS * len(owner)) as advance:
        for _ in range(_STREAMS):
            loads = np.zeros((2, parts))
            for start, stop, _ in sweep(graph, piece):
                stream_nodes(offsets, sources, owner, loads, 1 + IMBALANCE / 2, start, stop)
                advance(stop - start)
    _refine(graph, owner, parts, piece)
    return owner


def assign_by_metis(graph: Graph, parts: int, piece: int, seed: int) -> Array:
    try:
        import pymetis
    except ImportError:
        raise InputError(
            "--method metis needs pymetis. Install graphmill with its extra: pip install 'graphmill[metis]'."
        ) from None
    offsets, sources = _simple_and_symmetric(graph)
    owner = np.zeros(graph.nodes.count, np.uint16)
    if parts > 1:
        # pymetis takes one weight a node. This one counts nodes and edges alike, and `_refine` then evens out each.
        degrees = np.diff(graph.edges.offsets)
        weights = degrees + max(1, graph.num_edges // len(degrees))
        options = pymetis.Options(seed=seed % 2**31, ufactor=int(500 * IMBALANCE))
        adjacency = pymetis.CSRAdjacency(offsets, sources.astype(np.int64))
        owner[:] = pymetis.part_graph(parts, adjacency, vweights=weights, options=options, recursive=False)[1]
    _refine(graph, owner, parts, piece)
    return owner


def _simple_and_symmetric(graph: Graph) -> tuple[Array, Array]:
    """METIS takes no loop and no repeated edge, and wants each edge in both directions."""
    count, offsets, sources = graph.nodes.count, graph.edges.offsets, graph.edges.sources
    targets = np.repeat(np.arange(count, dtype=sources.dtype), np.diff(offsets))
    both = [(sources, targets)] if graph.edges.undirected else [(sources, targets), (targets, sources)]
    offsets, sources, _ = build_adjacency(both, count, count)
    kept = mark_edges(offsets, sources, 0)[0] & (LOOP | REPEAT) == 0
    return np.concatenate([[0], np.cumsum(kept)])[offsets], sources[kept]


def _refine(graph: Graph, owner: Array, parts: int, piece: int) -> None:
    offsets, sources = frozen(graph.edges.offsets), frozen(graph.edges.sources)
    loads = np.zeros((2, parts))
    for start, stop, _ in sweep(graph, piece):
        loads[0] += np.bincount(owner[start:stop], None, parts)
        loads[1] += np.bincount(owner[start:stop], np.diff(offsets[start : stop + 1]), parts)
    loads *= parts / np.array([[len(owner)], [max(1, len(sources))]])
    price = 1.0
    for _ in range(_MAX_REFINEMENTS):
        moved = sum(
            refine_nodes(offsets, sources, owner, loads, 1 + IMBALANCE / 3, price, start, stop)
            for start, stop, _ in sweep(graph, piece)
        )
        if loads.max() > 1 + IMBALANCE:
            price *= 3
        elif moved <= _SETTLED * len(owner):
            return

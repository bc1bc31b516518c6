"""Giving each of a store's whole graphs a part, with all its nodes, so that no edge crosses."""

import heapq

import numpy as np

from graphmill.kernels.cpu.jit import Array
from graphmill.partition.sweeps import sweep
from graphmill.store import NODE, Graph
from graphmill.store.arrays import gather_mapped
from graphmill.store.whole_graphs import EDGES, GRAPH, MEMBERS

BYTES_A_GRAPH = 24


def assign_whole_graphs(graph: Graph, parts: int, piece: int) -> dict[str, Array]:
    """The largest first, by its nodes and edges, each goes to the emptiest part."""
    members, offsets = graph.edge_sets[MEMBERS], graph.edge_sets[EDGES].offsets
    sizes = np.ones(graph.node_sets[GRAPH].count, np.int64)
    for start, stop, span in sweep(members, piece):
        nodes = members.sources[span]
        before = np.cumsum(np.append(0, 1 + gather_mapped(offsets[1:], nodes) - gather_mapped(offsets, nodes)))
        sizes[start:stop] += np.diff(before[members.offsets[start : stop + 1] - span.start])
    owners = {kind: np.zeros(nodes.count, np.uint16) for kind, nodes in graph.node_sets.items()}
    order, loads = np.argsort(sizes, kind="stable")[::-1], [(0, part) for part in range(parts)]
    for start in range(0, len(order), piece):
        some = order[start : start + piece]
        owners[GRAPH][some] = [
            heapq.heapreplace(loads, (loads[0][0] + size, loads[0][1]))[1] for size in sizes[some].tolist()
        ]
    for start, stop, span in sweep(members, piece):
        owners[NODE][members.sources[span]] = owners[GRAPH][start:stop].repeat(
            np.diff(members.offsets[start : stop + 1])
        )
    return owners

"""Random walks on a divided graph. They are the whole graph's, and each step is taken by the rank that it starts on."""

from dataclasses import replace

import numpy as np

from graphmill.kernels.cpu.jit import Array
from graphmill.kernels.cpu.neighbors.indexes import NO_TABLES, alias_tables
from graphmill.kernels.cpu.neighbors.walks import take_step
from graphmill.sampling.edge_columns import edge_weights
from graphmill.sampling.walks import walk_key
from graphmill.sources.edge_lists import EdgePairs, edge_set
from graphmill.sources.histories import offsets_of
from graphmill.sources.shard import reorder
from graphmill.sources.sharding import Listing, gathered
from graphmill.store import WEIGHT, Graph


class RemoteWalks:
    """On a graph with one type of node and one of edge. All ranks ask it alike, and each gets all the walks."""

    def __init__(self, graph: Graph, p: float, q: float, weighted: bool) -> None:
        (kind,), (name,) = graph.node_sets, graph.edge_sets
        weights = {WEIGHT: edge_weights(graph, name, WEIGHT)} if weighted else {}
        outgoing = edge_set(graph, [replace(EdgePairs.of(graph, name), columns=weights).turned()], kind, kind)
        self._listing, self._edges, self._bias = (
            Listing.of_nodes(graph, kind),
            (outgoing.offsets, outgoing.sources),
            (p, q),
        )
        self._tables = alias_tables(outgoing.offsets, np.asarray(outgoing.columns[WEIGHT])) if weighted else NO_TABLES

    def walks(self, starts: Array, length: int, seed: int, step: int) -> Array:
        """int64 [starts, length + 1]"""
        walks, key = np.zeros((len(starts), length + 1), np.int64), walk_key(seed, step)
        walks[:, 0] = starts
        for at in range(1, length + 1):
            own, rows = self._listing.find(walks[:, at - 1])
            before = self._edges_of(walks[:, at - 2] if at > 1 and self._bias[1] != 1 else walks[:0, 0], len(walks))
            chosen = take_step(self._edges, self._tables, self._bias, key, walks, at, (np.asarray(own), rows), before)
            walks[:, at] = self._listing.joined(own, chosen, len(walks))
        return walks

    def _edges_of(self, nodes: Array, count: int) -> tuple[Array, Array]:
        """Where the walks' previous nodes lead, which only a bias by `q` asks."""
        if not len(nodes):
            return np.zeros(count + 1, np.int64), self._edges[1][:0]
        ranks, (own, rows) = self._listing.ranks, self._listing.find(nodes)
        offsets, ends = reorder(*self._edges, rows.astype(np.int32))
        order = np.argsort(gathered(ranks, np.asarray(own))).astype(np.int32)
        return reorder(offsets_of(gathered(ranks, np.diff(offsets))), gathered(ranks, ends), order)

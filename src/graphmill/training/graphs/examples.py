"""The graphs that a search learns from, encoded once and held in memory by the ranks that read them."""

import numpy as np

from graphmill.kernels.cpu.jit import Array
from graphmill.models.graphs.encoder import Encoded
from graphmill.sources.whole_graphs import DividedGraphs, all_gather_graphs, in_order


class EncodedExamples:
    """Its methods take positions in `graphs`, the same on every rank. `encoded` has this rank's own of those."""

    def __init__(self, whole: DividedGraphs, graphs: Array, encoded: Encoded) -> None:
        self.ranks, self.sizes, self.readers = whole.ranks, whole.sizes[graphs], whole.readers(graphs)
        self._places = np.cumsum(self.readers == self.ranks.rank) - 1
        self._table, self._encoded = encoded.table, encoded._replace(table=encoded.table[:, :0])
        self.features = self._table.shape[1]

    def own(self, rows: Array) -> Encoded:
        return self._encoded.take(self._own_places(rows))

    def batch(self, rows: Array) -> Encoded:
        """All of them, on every rank."""
        return all_gather_graphs(self.ranks, self.own(rows), self.readers[rows])

    def table(self, rows: Array) -> Array:
        """What trees read, on rank 0. The others get no row."""
        own = self._table[self._own_places(rows)]
        if self.ranks.size == 1:
            return np.asarray(own)
        pieces = self.ranks.gather(own)
        return pieces[0] if self.ranks.rank else in_order(self.readers[rows], pieces)

    def _own_places(self, rows: Array) -> Array:
        return np.asarray(self._places[rows[self.readers[rows] == self.ranks.rank]])

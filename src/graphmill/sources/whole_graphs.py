"""Whole graphs among ranks. Each has a rank that reads it: on parts the one that holds it."""

from typing import Any, TypeVar

import numpy as np

from graphmill.kernels.cpu.jit import Array
from graphmill.runtime.ranks import Ranks
from graphmill.runtime.ranks.coalescing import all_to_all_counted
from graphmill.sampling.shards import shard_of
from graphmill.sampling.whole_graphs import GraphUnion, WholeGraphs
from graphmill.sources.histories import offsets_of
from graphmill.sources.sharding import ALONE, by_node
from graphmill.store import Graph
from graphmill.store.whole_graphs import GRAPH

_Graphs = TypeVar("_Graphs", bound=tuple[Any, ...])  # a `GraphUnion` and arrays, with a method `take`


class DividedGraphs(WholeGraphs):
    """Every rank has one, and calls it alike. One process is the simplest case."""

    def __init__(self, graph: Graph, ranks: Ranks = ALONE) -> None:
        super().__init__(graph)
        self.ranks, self.sizes = ranks, by_node(graph, GRAPH, self.sizes)[:]

    def readers(self, graphs: Array) -> Array:
        """Each one's rank."""
        shard = shard_of(self.graph, GRAPH)
        return shard.holder(graphs) if shard else (graphs % self.ranks.size).astype(np.uint16)

    def own(self, graphs: Array) -> Array:
        return np.asarray(graphs[self.readers(graphs) == self.ranks.rank])

    def rows_of_all(self, graphs: Array, rows: Array) -> Array:
        """A row for each of `graphs`, from those of each rank's `own`."""
        return in_order(self.readers(graphs), self.ranks.all_gather(rows)) if self.ranks.size > 1 else rows


def in_order(senders: Array, pieces: list[Array]) -> Array:
    """Row i is the next of `pieces[senders[i]]`."""
    return np.asarray(np.concatenate(pieces)[_places(senders)])


def all_gather_graphs(ranks: Ranks, own: _Graphs, senders: Array) -> _Graphs:
    """On every rank, the graphs of all. Graph i is the next of the rank `senders[i]`."""
    if ranks.size == 1:
        return own
    union, *columns = own
    arrays = union.sizes, np.diff(union.offsets), union.sources, *columns
    copies, sent = [np.concatenate([one] * ranks.size) for one in arrays], np.tile([*map(len, arrays)], (ranks.size, 1))
    (sizes, degrees, sources, *columns), counts = all_to_all_counted(ranks, copies, sent)
    sources += offsets_of(counts[:, 1])[:-1].repeat(counts[:, 2]).astype(np.int32)  # each rank's first node
    every: Any = type(own)(GraphUnion(offsets_of(sizes), offsets_of(degrees), sources), *columns)
    return every.take(_places(senders))  # type: ignore[no-any-return]


def _places(senders: Array) -> Array:
    places = np.empty(len(senders), np.int64)
    places[np.argsort(senders, kind="stable")] = np.arange(len(senders))
    return places

"""Batches of whole graphs. A batch is one graph made of them all, in which each keeps its nodes together."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import ArrayLike

from graphmill.kernels.cpu.jit import Array
from graphmill.kernels.cpu.windows.aggregates import expand
from graphmill.sampling.batch import Batch
from graphmill.sampling.block import Block
from graphmill.sampling.checks import check_nodes, damaged, in_range, node_numbers
from graphmill.sampling.neighborhoods import Neighborhoods
from graphmill.sampling.pipeline import Batches, batches
from graphmill.sampling.rows import dense_rows
from graphmill.sampling.shards import held_count, held_rows
from graphmill.sampling.stages import column_values
from graphmill.store import EDGE, FEATURES, LABEL, NODE, EdgeSet, Graph, NodeSet
from graphmill.store.whole_graphs import EDGES, GRAPH, MEMBERS, are_whole_graphs
from graphmill.support.errors import InputError


class GraphUnion(NamedTuple):
    """Graph g has the nodes `starts[g]:starts[g + 1]`, and node v hears `sources[offsets[v]:offsets[v + 1]]`."""

    starts: Array  # int64 [graphs + 1]
    offsets: Array  # int64 [nodes + 1]
    sources: Array  # int32 [edges]

    @property
    def graphs(self) -> int:
        return len(self.starts) - 1

    @property
    def nodes(self) -> int:
        return len(self.offsets) - 1

    @property
    def sizes(self) -> Array:
        return np.diff(self.starts)

    @property
    def owners(self) -> Array:
        """Each node's graph."""
        return np.repeat(np.arange(self.graphs), self.sizes)

    @property
    def targets(self) -> Array:
        return np.repeat(np.arange(self.nodes, dtype=np.int32), np.diff(self.offsets))

    def take(self, graphs: Array) -> Selection:
        nodes, starts = expand(self.starts, graphs)
        edges, offsets = expand(self.offsets, nodes)
        shifts = np.repeat((starts[:-1] - self.starts[graphs]).astype(np.int32), np.diff(offsets[starts]))
        return Selection(GraphUnion(starts, offsets, self.sources[edges] + shifts), nodes, edges)

    def block(self, edge_columns: dict[str, Any] | None = None, nodes: tuple[int, int] | None = None) -> Block:
        """Every layer takes this one. `nodes` is the range of some graphs', if not of all."""
        graph = Graph({NODE: NodeSet(self.nodes)}, {EDGE: EdgeSet(self.offsets, self.sources, edge_columns or {})})
        return Block(Neighborhoods.of_range(graph, *nodes or (0, self.nodes)))

    @classmethod
    def joined(cls, unions: Sequence[GraphUnion]) -> GraphUnion:
        firsts = np.cumsum([0, *(union.nodes for union in unions)], dtype=np.int32)
        starts = np.cumsum(np.concatenate([[0], *(union.sizes for union in unions)]))
        offsets = np.cumsum(np.concatenate([[0], *(np.diff(union.offsets) for union in unions)]))
        sources = np.concatenate([union.sources + first for union, first in zip(unions, firsts, strict=False)])
        return cls(starts, offsets, sources)


class Selection(NamedTuple):
    """Some graphs, and where their nodes and edges stood before."""

    union: GraphUnion
    nodes: Array
    edges: Array


class WholeGraphs:
    """A store's graphs by their numbers. Of a divided one, a rank can take those that it holds."""

    def __init__(self, graph: Graph) -> None:
        if not are_whole_graphs(graph.edge_sets):
            raise InputError(f"{graph.name}: is one graph, and no set of whole graphs. Import it with --graph-id.")
        self.graph, self._members, self._edges = graph, graph.edge_sets[MEMBERS], graph.edge_sets[EDGES]
        members, count = self._members, held_count(graph, NODE)
        self.sizes = np.diff(members.offsets)
        if not (
            self.sizes.sum() == len(members.sources) == count
            and self.sizes.min(initial=0) >= 0
            and in_range(members.sources, graph.node_sets[NODE].count)
        ):
            raise damaged(graph, "a node is not in exactly one graph")
        self._places = np.zeros(count, np.int32)  # of each node among `members.sources`
        self._places[held_rows(graph, NODE, members.sources)] = np.arange(count)

    def take(self, graphs: Array) -> Selection:
        """The selection's nodes and edges are rows of the columns that this rank holds."""
        graph = self.graph
        places, starts = expand(self._members.offsets, rows := held_rows(graph, GRAPH, graphs))
        nodes = held_rows(graph, NODE, self._members.sources[places])
        edges, offsets = expand(self._edges.offsets, nodes)
        counts = np.diff(offsets[starts])
        if not (
            in_range(edges, len(self._edges.sources))
            and in_range(sources := self._edges.sources[edges], graph.node_sets[NODE].count)
        ):
            raise damaged(self.graph, "an edge comes from a node that does not exist")
        within = self._places[held_rows(graph, NODE, sources)] - np.repeat(self._members.offsets[rows], counts)
        if ((within < 0) | (within >= np.repeat(np.diff(starts), counts))).any():
            raise damaged(self.graph, "an edge joins two graphs")
        return Selection(
            GraphUnion(starts, offsets, (within + np.repeat(starts[:-1], counts)).astype(np.int32)), nodes, edges
        )

    def count_edges(self) -> Array:
        """Of each graph that this rank holds."""
        degrees = np.diff(self._edges.offsets)[held_rows(self.graph, NODE, self._members.sources)]
        return np.diff(np.append(0, np.cumsum(degrees))[self._members.offsets])

    def features(self, kind: str, rows: Array) -> Array:
        """float32 [rows, width] of a type of node or edge. Without features the width is 0."""
        table: Any = (self.graph.node_sets | self.graph.edge_sets)[kind].columns.get(FEATURES)
        if table is None:
            return np.zeros((len(rows), 0), np.float32)
        found = dense_rows(self.graph, table, rows if kind == EDGES else rows.astype(np.int32)).numpy()
        return found.reshape(len(rows), int(np.prod(table.shape[1:]))).astype(np.float32, copy=False)


def in_pieces(graphs: Array, sizes: Array, nodes: int) -> list[Array]:
    """`graphs`, with about so many nodes at a time. `sizes` are by number. Of no graphs there is one piece."""
    return np.split(graphs, np.flatnonzero(np.diff(np.cumsum(sizes[graphs]) // nodes)) + 1)


def graph_batches(
    graph: Graph,
    graphs: ArrayLike,
    size: int,
    *,
    layers: int = 1,
    shuffle: bool = False,
    seed: int = 0,
    drop_last: bool = False,
) -> Batches:
    """Start a pipeline over whole graphs, in a store that was imported with `--graph-id`.

    A batch has the nodes of `size` graphs, one graph after another. Its `blocks` are the same block of all their edges,
    `layers` times. `batch["feat"]` has the nodes' features, or a column of ones if they have none, and
    `batch["batch"]` each node's graph within the batch, as `gm.nn.global_add_pool` and PyG take it. `batch["label"]`
    and `batch["graph_feat"]` have a row for each graph, if the store has such columns.

    Args:
        graphs: The graphs' numbers, such as `graph.node_sets["graph"].splits["train"]`.
    """
    whole, numbers = WholeGraphs(graph), check_nodes(node_numbers(graphs, "graphs"), graph, GRAPH)
    own, of_edges = graph.node_sets[GRAPH].columns, graph.edge_sets[EDGES].columns

    def gather(batch: Batch) -> None:
        union, nodes, edges = whole.take(chosen := batch.seeds.numpy())
        columns = {name: one[edges] for name, one in of_edges.items() if isinstance(one, np.ndarray)}
        batch.blocks, x = [union.block(columns)] * layers, whole.features(NODE, nodes)
        batch[FEATURES] = torch.from_numpy(x) if x.shape[1] else torch.ones(len(x), 1)
        batch["batch"] = torch.from_numpy(union.owners)
        if LABEL in own:
            batch[LABEL] = column_values(graph, own[LABEL], chosen)
        if FEATURES in own:
            batch["graph_feat"] = torch.from_numpy(whole.features(GRAPH, chosen))

    return batches(numbers, size, shuffle=shuffle, seed=seed, drop_last=drop_last, node_type=GRAPH).map(gather)

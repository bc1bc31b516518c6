"""A block's arrays, in NumPy on the host: the edges of each type, and the numbering of each type's rows."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np

from graphmill.kernels.cpu import sampling as kernels
from graphmill.kernels.cpu.jit import Array
from graphmill.kernels.cpu.neighbors import draws
from graphmill.kernels.cpu.neighbors.candidates import NO_EXCLUSIONS
from graphmill.kernels.cpu.neighbors.indexes import NO_TABLES, NO_TIMES
from graphmill.kernels.cpu.neighbors.numbering import relabel_tagged
from graphmill.sampling.checks import damaged, edge_type_of, end_types, in_range
from graphmill.sampling.edge_columns import degrees_before
from graphmill.sampling.shards import held_nodes, held_rows
from graphmill.store import Graph
from graphmill.support.errors import InputError


class Frontier(NamedTuple):
    """The rows of one node type. In temporal sampling a row is a node at a time, and its tag says which time."""

    nodes: Array
    tags: Array | None = None  # int32 [rows]: positions in `Hop.moments`


class Numbering:
    """The input rows of one node type: its targets first, then the other nodes that some target reads.

    It waits until it is asked for: the outermost hop, by far the largest, is usually aggregated straight from the
    feature table and never needs it.
    """

    def __init__(self, graph: Graph, node_type: str, targets: Frontier, *, whole: bool = False) -> None:
        self.graph, self.node_type, self.targets, self.whole = graph, node_type, targets, whole
        self._parts: list[tuple[Array, Array, Array | None]] = []
        self._done: tuple[Frontier, list[Array]] | None = None

    def add(self, offsets: Array, neighbors: Array, row_tags: Array | None) -> int:
        """One edge type's checked neighbours. Returns the number by which `positions` knows them."""
        self._parts.append((offsets, neighbors, row_tags))
        return len(self._parts) - 1

    @property
    def rows(self) -> Frontier:
        return self._number()[0]

    @property
    def sources(self) -> Array:
        return self.rows.nodes

    def positions(self, part: int) -> Array:
        return self._number()[1][part]

    def _number(self) -> tuple[Frontier, list[Array]]:
        if self._done is None:
            lists = [neighbors for _, neighbors, _ in self._parts]
            self._done = (self.targets, lists) if self.whole or not lists else self._relabel(lists)
        return self._done

    def _relabel(self, lists: list[Array]) -> tuple[Frontier, list[Array]]:
        neighbors, (targets, tags) = _joined(lists), self.targets
        bounds = np.cumsum([0, *map(len, lists)])
        if tags is None:
            count = self.graph.node_sets[self.node_type].count
            sources, positions = kernels.relabel(targets.astype(neighbors.dtype, copy=False), neighbors, count)
        else:
            starts = [offsets[:-1] + bound for (offsets, _, _), bound in zip(self._parts, bounds, strict=False)]
            row_tags = _joined([np.asarray(part[2]) for part in self._parts])
            count = 1 + int(max(tags.max(initial=0), row_tags.max(initial=0)))
            offsets = np.concatenate([*starts, bounds[-1:]])
            sources, tags, positions = relabel_tagged(targets, tags, offsets, row_tags, neighbors, count)
        return Frontier(sources, tags), [positions] if len(lists) == 1 else np.split(positions, bounds[1:-1])


class Neighborhoods:
    """The edges of one type. Target i reads the nodes `neighbors[offsets[i]:offsets[i + 1]]`."""

    def __init__(
        self,
        graph: Graph,
        targets: Array,
        offsets: Array,
        neighbors: Array,
        *,
        whole: bool = False,
        edge_type: str | None = None,
        edge_ids: Callable[[], Array] | None = None,
        available: Array | None = None,
        limits: Array | None = None,
    ) -> None:
        """In temporal sampling, each target drew from the edges before its entry of `limits`."""
        self.edge_type = edge_type_of(graph, edge_type)
        self.edges = graph.edge_sets[self.edge_type]
        self.source_type, self.target_type = end_types(graph, self.edges)
        # The kernels read memory at these numbers unchecked, so a damaged store must stop here.
        if not in_range(neighbors, graph.node_sets[self.source_type].count):
            raise damaged(graph, "an edge comes from a node that does not exist")
        self.graph, self.targets, self.offsets, self.neighbors, self.whole = graph, targets, offsets, neighbors, whole
        self._find_edge_ids, self._available, self.limits = edge_ids, available, limits
        self.number_with(Numbering(graph, self.source_type, Frontier(targets), whole=whole), None)

    @classmethod
    def sample(
        cls, graph: Graph, targets: Array, fanout: int, key: np.uint64, edge_type: str | None = None
    ) -> Neighborhoods:
        """Uniformly and without replacement."""
        edges = graph.edge_sets[edge_type_of(graph, edge_type)]
        rows = held_rows(graph, end_types(graph, edges)[1], targets)
        try:
            offsets = kernels.sample_offsets(edges.offsets, len(edges.sources), rows, fanout)
        except IndexError:
            raise damaged(graph, "a node's edges lie outside the edge list") from None

        def draw_again() -> Array:  # Few batches need their edges' ids, so the first draw does not keep them.
            plain = NO_TIMES, NO_TABLES, NO_EXCLUSIONS, draws.SamplingRule()
            return draws.draw(edges.offsets, edges.sources, *plain, rows, None, fanout, key, None, targets).edge_ids

        neighbors = kernels.sample(edges.offsets, edges.sources, rows, offsets, key, targets)
        return cls(graph, targets, offsets, neighbors, edge_type=edge_type, edge_ids=draw_again)

    @classmethod
    def of_range(cls, graph: Graph, start: int, stop: int, edge_type: str | None = None) -> Neighborhoods:
        """Every neighbour of the held nodes `start:stop`, without a copy of the edges."""
        edges = graph.edge_sets[edge_type_of(graph, edge_type)]
        offsets, kind = edges.offsets[start : stop + 1], end_types(graph, edges)[1]
        if len(offsets) != stop - start + 1 or offsets[0] < 0 or offsets[-1] > len(edges.sources):
            raise damaged(graph, "a node's edges lie outside the edge list")
        if (offsets[1:] < offsets[:-1]).any():
            raise damaged(graph, "a node's edges lie outside the edge list")
        return cls(
            graph,
            held_nodes(graph, kind, np.arange(start, stop, dtype=edges.sources.dtype)),
            offsets - offsets[0],
            edges.sources[offsets[0] : offsets[-1]],
            whole=stop - start == graph.node_sets[kind].count,
            edge_type=edge_type,
            edge_ids=lambda: np.arange(offsets[0], offsets[-1]),
        )

    @classmethod
    def of_nodes(cls, graph: Graph, targets: Array, edge_type: str | None = None) -> Neighborhoods:
        """Every neighbour of each."""
        return cls.sample(graph, targets.astype(node_dtype(graph), copy=False), kernels.ALL, np.uint64(0), edge_type)

    def number_with(self, numbering: Numbering, tags: Array | None) -> None:
        """Share the input rows of the source type with the other edge types of a hop. `tags` are the targets'."""
        self.numbering, self.tags, self._part = numbering, tags, numbering.add(self.offsets, self.neighbors, tags)

    @property
    def sources(self) -> Array:
        """The nodes whose rows the layer takes in: the source type's targets first, then the others that are read."""
        return self.numbering.sources

    @property
    def positions(self) -> Array:
        """`neighbors` as positions in `sources`."""
        return self.numbering.positions(self._part)

    @property
    def available(self) -> Array:
        """For each target, the number of edges that its sample stands for."""
        if self._available is not None:
            return self._available
        offsets, rows = self.edges.offsets, held_rows(self.graph, self.target_type, self.targets)
        return np.asarray(offsets[rows + 1] - offsets[rows])

    def degrees_before(self, weight: str | None) -> tuple[Array, Array]:
        """In temporal sampling within one type: those of the targets, and of the neighbours at their targets' times."""
        assert self.limits is not None
        degrees, theirs = partial(degrees_before, self.graph, self.edge_type), self.limits.repeat(np.diff(self.offsets))
        return degrees(self.targets, self.limits, weight), degrees(self.neighbors, theirs, weight)

    @cached_property
    def edge_ids(self) -> Array:
        """Each edge's position in its edge set."""
        if self._find_edge_ids is None:
            raise InputError(
                f"{self.graph.name}: is divided among ranks, so a block knows only its edges' weights, "
                "and those with --edge-weights. Give that, or use one process."
            )
        return self._find_edge_ids()


@dataclass(frozen=True, eq=False)
class Hop:
    """All that one layer reads: a numbering for every node type, and neighbourhoods for every edge type."""

    numberings: dict[str, Numbering]
    relations: dict[str, Neighborhoods]
    moments: Array | None = None  # the times that the rows' tags stand for

    @classmethod
    def join(
        cls,
        graph: Graph,
        targets: dict[str, Frontier],
        relations: Iterable[Neighborhoods],
        moments: Array | None = None,
        *,
        whole: bool = False,
    ) -> Hop:
        numberings = {name: Numbering(graph, name, rows, whole=whole) for name, rows in targets.items()}
        hop = cls(numberings, {hoods.edge_type: hoods for hoods in relations}, moments)
        for hoods in hop.relations.values():
            hoods.number_with(numberings[hoods.source_type], targets[hoods.target_type].tags)
        return hop

    @classmethod
    def of_whole(cls, graph: Graph) -> Hop:
        dtype = node_dtype(graph)
        targets = {name: Frontier(np.arange(nodes.count, dtype=dtype)) for name, nodes in graph.node_sets.items()}
        relations = [
            Neighborhoods.of_range(graph, 0, graph.node_sets[end_types(graph, edges)[1]].count, name)
            for name, edges in graph.edge_sets.items()
        ]
        return cls.join(graph, targets, relations, whole=True)

    @property
    def graph(self) -> Graph:
        return next(iter(self.numberings.values())).graph

    @property
    def targets(self) -> dict[str, Array]:
        return {name: numbering.targets.nodes for name, numbering in self.numberings.items()}

    def sources(self, node_type: str) -> Array:
        return self.numberings[node_type].sources


def node_dtype(graph: Graph) -> np.dtype[np.integer]:
    """The type that holds any node's number."""
    return np.result_type(np.int32, *(edges.sources.dtype for edges in graph.edge_sets.values()))


def _joined(arrays: list[Array]) -> Array:
    return arrays[0] if len(arrays) == 1 else np.concatenate(arrays)

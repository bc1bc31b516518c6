"""One hop on a divided graph. Each node's rank draws its edges, and all types travel in the same exchanges."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from graphmill.kernels.cpu.jit import Array
from graphmill.kernels.cpu.neighbors.candidates import Exclusions
from graphmill.kernels.cpu.partition.rows import interleave_lists
from graphmill.runtime.ranks import Ranks
from graphmill.runtime.ranks.coalescing import Message, all_to_all_coalesced, all_to_all_counted
from graphmill.sampling import Neighborhoods
from graphmill.sampling.edge_columns import degrees_before, edge_weights, time_column, time_limits
from graphmill.sampling.neighborhoods import Frontier
from graphmill.sampling.sampler import Method, Sampler
from graphmill.sampling.shards import NodeShard, ShardedNodeSet
from graphmill.sources.base import Sampling
from graphmill.sources.histories import offsets_of
from graphmill.sources.requests import RowRequest
from graphmill.sources.shard import outline_of
from graphmill.store import WEIGHT, Graph


class _Route(NamedTuple):
    """Of a hop's targets of one type."""

    holders: Array
    order: Array  # their positions, rank by rank


class _Fetched(Neighborhoods):
    """Layers look an edge's weight up by its id, so the sample is the edge list of its graph."""

    degrees: Array  # of the targets and then of the neighbours: [count, sum of weights]

    def degrees_before(self, weight: str | None) -> tuple[Array, Array]:
        ours, theirs = np.split(self.degrees[:, int(weight is not None)], [len(self.targets)])
        return ours, theirs


class RemoteSampler(Sampler):
    """It draws what a `Sampler` of the whole graph does. Making one and `relations` are collectives."""

    def __init__(self, graph: Graph, method: Method, *, ranks: Ranks, sampling: Sampling) -> None:
        super().__init__(graph, method)
        self._ranks, self._outline = ranks, outline_of(graph, weighted=sampling.with_weights)
        self._weighted = [
            name for name, one in graph.edge_sets.items() if sampling.with_weights and WEIGHT in one.columns
        ]
        self._with_degrees = sampling.with_degrees and len(graph.edge_sets) == 1
        reached = {edges.target_type for edges in graph.edge_sets.values()}
        self._shards: dict[str, NodeShard] = {
            kind: nodes.shard
            for kind, nodes in graph.node_sets.items()
            if kind in reached and isinstance(nodes, ShardedNodeSet)
        }

    def relations(
        self,
        targets: dict[str, Frontier],
        moments: Array | None,
        fanouts: Mapping[str, int],
        exclusions: Mapping[str, Exclusions],
        coordinates: tuple[int, int, int],
        with_ids: bool = False,
    ) -> list[Neighborhoods]:
        routes, questions = dict[str, _Route](), list[Message]()
        for kind, shard in self._shards.items():
            (nodes, tags), holders = targets[kind], shard.holder(targets[kind].nodes)
            routes[kind] = _Route(holders, order := np.argsort(holders, kind="stable"))
            questions.append(Message(nodes[order], peers := holders[order]))
            if moments is not None and tags is not None:
                questions.append(Message(moments[tags[order]], peers))
        asked = all_to_all_coalesced(self._ranks, questions)
        nodes_asked = dict(zip(routes, asked if moments is None else asked[::2], strict=True))
        own, times = _frontiers(nodes_asked, None if moments is None else asked[1::2])
        answers: list[tuple[Array, Array]] = []  # each with its number of rows for each rank
        for hoods in super().relations(own, times, fanouts, exclusions, coordinates, bool(self._weighted)):
            bounds = nodes_asked[hoods.target_type].peers.searchsorted(np.arange(self._ranks.size + 1))
            of_rows, of_edges = np.diff(bounds), np.diff(hoods.offsets[bounds])
            answers += [(np.diff(hoods.offsets), of_rows), (hoods.available, of_rows), (hoods.neighbors, of_edges)]
            if hoods.edge_type in self._weighted:
                answers.append((edge_weights(self.graph, hoods.edge_type, WEIGHT)[hoods.edge_ids], of_edges))
        arrays, counts = zip(*answers, strict=True)
        received, coming = all_to_all_counted(self._ranks, arrays, np.stack(counts, 1))
        came = zip(received, coming.T, strict=True)
        return [
            self._assembled(name, targets[edges.target_type], moments, routes[edges.target_type], came)
            for name, edges in self.graph.edge_sets.items()
        ]

    def _assembled(
        self, name: str, rows: Frontier, moments: Array | None, route: _Route, came: Iterator[tuple[Array, Array]]
    ) -> Neighborhoods:
        sizes, available = np.empty((2, len(route.order)), np.int64)
        sizes[route.order], available[route.order] = next(came)[0], next(came)[0]
        offsets = offsets_of(sizes)

        def in_order(values: Array, counts: Array) -> Array:
            return interleave_lists(offsets, values, route.holders, counts)

        neighbors = in_order(*next(came))
        columns = {WEIGHT: in_order(*next(came))} if name in self._weighted else {}
        sample = replace(self._outline.edge_sets[name], sources=neighbors, columns=dict(columns))
        graph, limits = Graph(self._outline.node_sets, {name: sample}, self.graph.path), None
        if moments is not None and (column := time_column(self.graph, name)) is not None:
            limits = time_limits(column, moments, self.method.strict)[rows.tags]
        edge_ids = partial(np.arange, len(neighbors)) if columns else None
        hoods = _Fetched(
            graph, rows.nodes, offsets, neighbors, edge_type=name, edge_ids=edge_ids, available=available, limits=limits
        )
        if limits is not None and self._with_degrees:
            request = RowRequest(self._shards[hoods.target_type], self._ranks, np.append(rows.nodes, neighbors))
            until = request.send_back(np.append(limits, limits.repeat(np.diff(offsets))))
            weights = [None, *[WEIGHT] * bool(columns)]
            found = [degrees_before(self.graph, name, request.asked_nodes, until, weight) for weight in weights]
            hoods.degrees = request.reply(np.stack(found, 1, dtype=np.float64))
        return hoods


def _frontiers(nodes: dict[str, Message], times: list[Message] | None) -> tuple[dict[str, Frontier], Array | None]:
    """Each row has a moment of its own."""
    if times is None:
        return {kind: Frontier(one.rows) for kind, one in nodes.items()}, None
    firsts = offsets_of(np.array([len(one.rows) for one in times]))
    rows = {
        kind: Frontier(one.rows, np.arange(first, first + len(one.rows), dtype=np.int32))
        for (kind, one), first in zip(nodes.items(), firsts, strict=False)
    }
    return rows, np.concatenate([one.rows for one in times])

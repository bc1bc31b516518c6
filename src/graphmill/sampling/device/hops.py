"""Padded samples of any graph, for a captured step: with types, times, and a batch's own edges left out.

The host does what has a number for each seed: it finds the distinct rows, their limits in time and the excluded edges.
The GPU draws and numbers the neighbours, and gets what `sampling.stages` would.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from graphmill.kernels.cpu.jit import Array
from graphmill.kernels.gpu.device import upload
from graphmill.kernels.gpu.numbering import number_keys
from graphmill.kernels.gpu.sampling import free_slots, relabel, sample
from graphmill.kernels.gpu.sparse import entry_weights
from graphmill.kernels.gpu.tables import Candidates, Matrix, Sample
from graphmill.sampling.batch import Batch
from graphmill.sampling.checks import end_types
from graphmill.sampling.device.block import DeviceBlock
from graphmill.sampling.device.placement import Placement, place_edges
from graphmill.sampling.device.static_inputs import StaticInputs, more_room, room_for
from graphmill.sampling.edge_columns import ID_HASHES, time_column, time_limits, time_order
from graphmill.sampling.pairs import excluded_edges
from graphmill.sampling.sampler import Fanout, Method, Sampler, fanouts_by_type
from graphmill.sampling.stages import next_targets
from graphmill.store import Graph

_ROWS, _LIMITS, _EXCLUDED = "rows", "limits", "excluded"  # With a type, they name a step's inputs.
_NO_PLACE = np.iinfo(np.int64).max


class Frontier(NamedTuple):
    """The rows of one node type."""

    nodes: Tensor  # int32, with -1 for padding
    tags: Tensor | None  # In temporal sampling, int64: which of the batch's times each row has.


class Relation(NamedTuple):
    source_type: str
    target_type: str
    fanout: int
    drawn: Sample


class PaddedSampler:
    def __init__(
        self, graph: Graph, fanout: Fanout, method: Method, exclude: bool, trials: Sequence[Batch], placement: Placement
    ) -> None:
        """`trials` are batches that the host has sampled. They decide the room."""
        self.graph, self.placement, device = graph, placement, placement.device
        self.timed, self.fanouts = trials[0].blocks[0].hop.moments is not None, fanouts_by_type(graph, fanout)
        self._sampler, self._exclude = Sampler(graph, method), exclude
        self.edges = {name: place_edges(graph, placement, name) for name in graph.edge_sets}
        self.slots = {kind: free_slots(nodes.count, device) for kind, nodes in graph.node_sets.items()}
        hashes = {kind: nodes.columns.get(ID_HASHES) for kind, nodes in graph.node_sets.items()}
        names = {kind: upload(np.asarray(column), device) for kind, column in hashes.items() if column is not None}
        self.among = {
            name: Candidates(names=names.get(end_types(graph, one)[1])) for name, one in graph.edge_sets.items()
        }
        columns = {name: time_column(graph, name) for name in graph.edge_sets if self.timed}
        self._times = {name: column for name, column in columns.items() if column is not None}
        for name, column in self._times.items():
            times, order = time_order(graph, name, column)
            self.among[name] = self.among[name]._replace(
                times=upload(times, device),
                order=upload(order.view(np.int32), device) if len(order) else None,
                recent=method.temporal == "recent",
            )
        self.rooms: dict[Hashable, int] = {}  # of the rows that a hop adds to a type, and of excluded edges
        for batch in trials:
            for hop, block in enumerate(reversed(batch.blocks)):
                for kind, rows in block.hop.numberings.items():
                    self._need((hop, kind), len(rows.sources) - len(rows.targets.nodes))
            for name, places in self._excluded(batch):
                self._need((_EXCLUDED, name), len(places))

    def grow(self) -> None:
        self.rooms = {key: more_room(room) for key, room in self.rooms.items()}

    def inputs(self, batch: Batch) -> dict[Hashable, Array]:
        """What a step is sent. It sets the pairs' rows. Only the number of excluded edges can outgrow its shape."""
        graph, pairs, size = self.graph, batch.pairs, len(batch.seeds)
        frontiers, moments = next_targets(replace(batch), graph, np.dtype(np.int64))
        most = {kind: len(rows.nodes) for kind, rows in frontiers.items()}
        if pairs:
            most = dict.fromkeys(frontiers, 0) | {pairs.source_type: size}
            most[pairs.target_type] += size + (0 if pairs.negatives is None else pairs.negatives.numel())
        inputs: dict[Hashable, Array] = {}
        for kind, (nodes, tags) in frontiers.items():
            if most[kind]:
                keys = nodes if tags is None else nodes + graph.node_sets[kind].count * tags.astype(np.int64)
                inputs[_ROWS, kind] = _padded(keys, most[kind], -1)
        for name, column in self._times.items():
            inputs[_LIMITS, name] = _padded(
                time_limits(column, np.asarray(moments), self._sampler.method.strict), size, 0
            )
        for name, places in self._excluded(batch):
            self.rooms[_EXCLUDED, name] = max(self.rooms[_EXCLUDED, name], len(places))
            inputs[_EXCLUDED, name] = _padded(places, self.rooms[_EXCLUDED, name], _NO_PLACE)
        return inputs

    def hops(self, feed: StaticInputs) -> list[PaddedHop]:
        """The input layer's first."""
        kinds = [kind for kind in self.graph.node_sets if (_ROWS, kind) in feed.extras]
        hops = [PaddedHop(self, feed, {kind: self.frontier(kind, feed.extras[_ROWS, kind]) for kind in kinds}, 0)]
        for number in range(1, len(next(iter(self.fanouts.values())))):
            hops.append(PaddedHop(self, feed, {kind: hops[-1].inputs(kind) for kind in hops[-1].input_types}, number))
        return hops[::-1]

    def frontier(self, kind: str, keys: Tensor) -> Frontier:
        if not self.timed:
            return Frontier(keys.int(), None)
        count = self.graph.node_sets[kind].count
        return Frontier(torch.where(keys >= 0, keys % count, -1).int(), keys.clamp(min=0) // count)

    def keys(self, kind: str, nodes: Tensor, rows: Frontier) -> Tensor:
        """Of `nodes`, as many for each of the `rows`, at that row's time."""
        assert rows.tags is not None
        nodes, tags = nodes.view(len(rows.tags), -1), rows.tags
        return torch.where(nodes >= 0, nodes + self.graph.node_sets[kind].count * tags[:, None], -1).view(-1)

    def _excluded(self, batch: Batch) -> Iterable[tuple[str, Array]]:
        found = excluded_edges(batch.pairs, self._sampler, None, True) if batch.pairs and self._exclude else {}
        return [(name, exclusions.places) for name, exclusions in found.items()]

    def _need(self, key: Hashable, count: int) -> None:
        self.rooms[key] = max(self.rooms.get(key, 1), room_for(count))


class PaddedHop:
    """All that one layer reads. The types that no batch could reach are absent."""

    def __init__(self, sampler: PaddedSampler, feed: StaticInputs, targets: dict[str, Frontier], number: int) -> None:
        self.sampler, self.targets, self._feed, self._number = sampler, targets, feed, number
        self.relations: dict[str, Relation] = {}
        self._inputs: dict[str, Frontier] = {}
        self._positions: dict[str, Tensor] = {}
        for at, (name, edges) in enumerate(sampler.graph.edge_sets.items()):
            (source_type, target_type), fanout = end_types(sampler.graph, edges), sampler.fanouts[name][-1 - number]
            if target_type in targets and fanout and len(edges.sources):
                (nodes, tags), limits = targets[target_type], feed.extras.get((_LIMITS, name))
                among = sampler.among[name]._replace(
                    limits=None if limits is None or tags is None else limits.index_select(0, tags),
                    excluded=feed.extras.get((_EXCLUDED, name)),
                )
                arrays = sampler.edges[name].offsets, sampler.edges[name].sources
                drawn = sample(*arrays, nodes, fanout, feed.key, number, at, among)
                self.relations[name] = Relation(source_type, target_type, fanout, drawn)
        read = {*targets, *(relation.source_type for relation in self.relations.values())}
        self.input_types = [kind for kind in sampler.graph.node_sets if kind in read]

    def inputs(self, kind: str) -> Frontier:
        """A type's targets, then the other rows that are read. It waits until it is asked for, as on the host."""
        if kind not in self._inputs:
            self._inputs[kind] = self._numbered(kind)
        return self._inputs[kind]

    def matrix(self, edge_type: str, by_node: bool, sums: bool = False) -> Matrix:
        """Of means, or of sums that are scaled up to all candidates. Over the graph's nodes, or the input rows."""
        source_type, target_type, fanout, drawn = self.relations[edge_type]
        if not by_node:
            self.inputs(source_type)
        arrays = self.targets[target_type].nodes, self.sampler.edges[edge_type].offsets
        weights = entry_weights(drawn, *arrays, fanout, False)[0] if sums else None
        return Matrix(drawn.starts, drawn.stops, drawn.neighbors if by_node else self._positions[edge_type], weights)

    def _numbered(self, kind: str) -> Frontier:
        sampler, read = self.sampler, {name: one for name, one in self.relations.items() if one.source_type == kind}
        if not read:
            return self.targets[kind]
        own, parts = self.targets.get(kind), [one.drawn.neighbors for one in read.values()]
        room, overflowed = min(sampler.rooms[self._number, kind], sum(map(len, parts))), self._feed.overflowed
        if sampler.timed:
            rows = [*([own] if own else []), *(self.targets[one.target_type] for one in read.values())]
            parts = [*([own.nodes] if own else []), *parts]
            parts = [sampler.keys(kind, part, some) for part, some in zip(parts, rows, strict=True)]
            keys, positions, _ = number_keys(parts.pop(0) if own else parts[0][:0], torch.cat(parts), room, overflowed)
        else:
            room, first = min(room, sampler.graph.node_sets[kind].count), own.nodes if own else parts[0][:0]
            keys, positions, _ = relabel(first, torch.cat(parts), sampler.slots[kind], room, overflowed)
        self._positions |= zip(read, positions.split([*map(len, parts)]), strict=True)
        return sampler.frontier(kind, keys)


class OneTypeBlock(DeviceBlock):
    """A hop with one type of node and edge, as the layers of one type take it."""

    padded = True

    def __init__(self, hop: PaddedHop) -> None:
        super().__init__(hop.sampler.graph, hop.sampler.placement)
        ((self._edge_type, (self._kind, _, self.fanout, self.drawn)),), self._hop = hop.relations.items(), hop
        self.targets = hop.targets[self._kind].nodes

    def numbered(self) -> tuple[Tensor, Tensor]:
        return self._hop.inputs(self._kind).nodes, self._hop.matrix(self._edge_type, False).indices


def _padded(values: Array, size: int, filler: int) -> Array:
    out = np.full(size, filler, np.int64)
    out[: len(values)] = values
    return out

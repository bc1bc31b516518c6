"""The engine for a `Stack`. Of several ranks, each computes and keeps every layer's rows for its own nodes alone.

Aggregation treats columns apart. So for a slab of columns at a time, a rank fetches the rows of its *halo*, which is
every node that one of its own reads. Each such row crosses the network once a layer, however many edges read it.
Attention reads whole rows, so for it the halo is fetched whole, into a mapped file if memory is short.
"""

from __future__ import annotations

import tempfile
from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import pairwise
from pathlib import Path
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor

from graphmill.inference.base import Engine, OutputChunk, Reduce
from graphmill.inference.layerwise import (
    NARROWEST_SLAB,
    LayerByLayer,
    LayerInput,
    infer_in_chunks,
    infer_whole,
    plan_slabs,
    stored_widths,
)
from graphmill.inference.scratch import ScratchArray, collect, place_results
from graphmill.kernels import buffers
from graphmill.kernels.cpu.bfloat16 import widened
from graphmill.kernels.cpu.jit import Array
from graphmill.kernels.cpu.partition.rows import NodeIndex
from graphmill.layers.graph_layer import GraphLayer
from graphmill.layers.stack import Stack
from graphmill.runtime.embedding import allocate_rows
from graphmill.sampling import Neighborhoods
from graphmill.sampling.checks import damaged
from graphmill.sources.base import SnapshotSource
from graphmill.sources.requests import RowRequest
from graphmill.sources.sharding import by_node
from graphmill.store import Graph
from graphmill.support.errors import InputError
from graphmill.support.memory import format_size, machine_memory

_SMALL_SLAB_BYTES = 64 << 20  # A slab of the halo may take as much as one of the rank's own tables, or this.
_GATHERED_FLOATS = 1 << 22

_Rows = TypeVar("_Rows")


@dataclass(eq=False)
class StackEngine(Engine):
    source: SnapshotSource
    model: Stack

    def __post_init__(self) -> None:
        self.shard, self.ranks = self.source.shard, self.source.shard.ranks
        self._last = list(self.model.graph_layers())[-1]

    def check_memory(self) -> None:
        if (memory := self.options.memory) and self.ranks.size == 1:
            plan_slabs(self.model, self.shard.own, memory, False)
        elif memory:
            self._plan(memory, False)

    def tables(self) -> dict[str, Array]:
        count, width, scratch = self.source.graph.num_nodes, self._last.out_features, self.options.scratch
        if self.shard.is_partition:
            own = np.empty((len(self.shard.nodes), width), np.float32)
            for chunk in self.own_chunks(self.options.memory):
                own[chunk.start : chunk.stop] = chunk.logits
            return self._by_type(by_node(self.source.graph, self.source.graph.node_type(None), own))
        on_disk, memory = place_results(self.options.memory, 4 * width * count * self.ranks.local_size)
        if on_disk and self.ranks.size == 1:
            return self._by_type(collect((one.logits for one in self.own_chunks(memory)), count, width, True, scratch))
        return self._by_type(self._whole(memory))

    def tensors(self) -> dict[str, Tensor]:
        return self._by_type(torch.from_numpy(self._whole(self.options.memory)))

    def at(self, node_type: str, nodes: Mapping[str, Array], reduce: Reduce) -> dict[str, Array]:
        """One rank computes each row."""
        shard, mine, rows = self.shard, dict[str, Array](), dict[str, Array]()
        width = reduce(np.zeros((0, self._last.out_features), np.float32), np.zeros(0, np.int64)).shape[1]
        out = {name: np.zeros((len(some), width), np.float32) for name, some in nodes.items()}
        for name, some in nodes.items():
            held = np.flatnonzero(shard.holder(some) == self.ranks.rank)
            mine[name] = held[np.argsort(some[held], kind="stable")]
            rows[name] = shard.rows_of(some[mine[name]])
        for chunk in self.own_chunks(self.options.memory):
            for name, own in rows.items():
                inside = slice(*np.searchsorted(own, np.array([chunk.start, chunk.stop], own.dtype)))
                outputs, positions = chunk.logits[own[inside] - chunk.start], mine[name][inside]
                out[name][positions] = reduce(outputs, nodes[name][positions])
        for table in out.values():
            self.ranks.all_reduce(table)
        return out

    def chunks(self, node_type: str, embeddings: bool = False) -> Iterator[OutputChunk]:
        if self.ranks.size == 1:
            yield from self.own_chunks(self.options.memory, embeddings)
            return
        shard, count, last = self.shard, self.shard.graph.nodes.count, self._last
        size = max(1, _GATHERED_FLOATS // (last.out_features + embeddings * last.in_features))
        bounds = [*range(0, count, size), count]
        own_bounds = np.searchsorted(shard.nodes, np.array(bounds, shard.nodes.dtype)).tolist()
        chunks = self._run(self.options.memory, embeddings, list(pairwise(own_bounds)))
        for chunk, (start, stop) in zip(chunks, pairwise(bounds), strict=True):
            logits = shard.gather_range(chunk.logits, start, stop)
            hidden = None if chunk.embeddings is None else shard.gather_range(chunk.embeddings, start, stop)
            if self.ranks.rank == 0:
                yield OutputChunk(start, stop, logits, hidden)

    def own_chunks(self, memory: int | None, embeddings: bool = False) -> Iterator[OutputChunk]:
        """The results for this rank's nodes. A chunk's `start` and `stop` count among those."""
        if self.ranks.size > 1:
            return self._run(memory, embeddings, None)
        scratch = self.options.scratch
        return infer_in_chunks(self.model, self.shard.own, memory=memory, scratch=scratch, embeddings=embeddings)

    def _by_type(self, rows: _Rows) -> dict[str, _Rows]:
        return {self.source.graph.node_type(None): rows}

    def _whole(self, memory: int | None) -> Array:
        if self.ranks.size == 1 and not self.shard.is_partition:
            return infer_whole(self.model, self.shard.own, memory=memory, scratch=self.options.scratch)
        out, nodes = np.zeros((self.source.graph.num_nodes, self._last.out_features), np.float32), self.shard.nodes
        for chunk in self.own_chunks(memory):
            out[nodes[chunk.start : chunk.stop]] = chunk.logits
        if self.shard.is_partition:
            self.ranks.all_reduce(out)
        else:  # A rank's nodes are a range.
            self.ranks.all_gather_slices(out, slice(int(nodes[0]), int(nodes[-1]) + 1) if len(nodes) else slice(0, 0))
        return out

    @cached_property
    def halo(self) -> tuple[NodeIndex, RowRequest]:
        shard, edges = self.shard, self.shard.own.edges
        offsets, graph = edges.offsets, shard.graph
        if offsets[0] < 0 or offsets[-1] > len(edges.sources) or (offsets[1:] < offsets[:-1]).any():
            raise damaged(graph, "a node's edges lie outside the edge list")
        try:
            index = NodeIndex(graph.nodes.count, shard.nodes, edges.sources[offsets[0] : offsets[-1]])
        except IndexError:
            raise damaged(graph, "an edge comes from a node that does not exist") from None
        return index, RowRequest(shard, self.ranks, index.members(edges.sources.dtype))

    def _run(self, memory: int | None, embeddings: bool, waves: list[tuple[int, int]] | None) -> Iterator[OutputChunk]:
        memory, scratch = memory or machine_memory() // 2, self.options.scratch
        width, on_disk = self._plan(memory, embeddings)
        with ExitStack() as files:
            engine = _OwnRows(self.model, self.shard.own, width if on_disk else None, scratch, embeddings, files)
            engine.inference, engine.exchange_width = self, width
            engine.spare_bytes = self._room(memory, embeddings)[1]
            yield from engine.run(waves)

    def _room(self, memory: int, embeddings: bool) -> tuple[int, int]:
        """The bytes of the widest table of own rows, and what is left beside a layer's input, aggregate and output."""
        table = 4 * self.shard.own.nodes.count * max(stored_widths(self.model, self.shard.own, embeddings))
        return table, memory // self.ranks.local_size - 3 * table

    def _plan(self, memory: int, embeddings: bool) -> tuple[int, bool]:
        """How many columns all ranks exchange at a time, and whether they keep their own rows on disk."""
        own, halo, share = self.shard.own.nodes.count, max(1, self.halo[0].size), memory // self.ranks.local_size
        table, spare = self._room(memory, embeddings)
        in_memory = min(spare // (4 * halo), max(16, max(table, _SMALL_SLAB_BYTES) // (4 * halo)))
        most = np.array([in_memory, share // (4 * (halo + own))])
        in_memory, on_disk = self.ranks.all_gather_equal(most).min(0).tolist()
        width = in_memory if in_memory >= 16 else on_disk
        if width < NARROWEST_SLAB:
            least = self.ranks.all_gather_equal(np.array([4 * (halo + own) * self.ranks.local_size])).max()
            raise InputError(
                f"{self.shard.graph.name}: inference by these ranks needs at least "
                f"{format_size(least * NARROWEST_SLAB)}. Give a larger --memory."
            )
        return width - width % 16 if width > 16 else width, in_memory < 16


class _OwnRows(LayerByLayer):
    inference: StackEngine
    exchange_width: int
    spare_bytes: int
    widens_slabs = False  # Its slabs are those that the ranks exchange, as float32.

    def aggregate_apart(self, layer: GraphLayer, incoming: LayerInput) -> None:
        shard, (index, request) = self.inference.shard, self.inference.halo
        width = incoming.messages.width
        if not layer.pools_by_column:
            folder = None if 4 * index.size * width <= self.spare_bytes else self.scratch or Path(tempfile.gettempdir())
            incoming.pooled = ScratchArray(allocate_rows(index.size, width, folder))  # `_convolve` does the pooling.
            request.fill(incoming.messages.read(0, self.count), incoming.pooled.array)
            return
        graph = shard.with_weights if layer.edge_weight else shard.graph
        pooled = incoming.pooled = self.new_table(width)
        halo = buffers.fresh((index.size, min(width, self.exchange_width)))

        def aggregate(slab: slice, start: int, stop: int) -> None:
            matrix = layer.adjacency(self._neighborhoods(graph, start, stop), True)
            matrix = matrix._replace(indices=index.find(matrix.indices))
            pooled.write_slab(slab, start, layer.pool(matrix, halo[:, : slab.stop - slab.start]))

        for first in range(0, width, self.exchange_width):
            slab = slice(first, min(first + self.exchange_width, width))
            request.fill(widened(incoming.messages.read_slab(slab, 0, self.count, buffers.fresh)), halo)
            for start, stop in self.waves():
                self.in_pieces(partial(aggregate, slab), start, stop)

    def _convolve(self, layer: GraphLayer, incoming: LayerInput, start: int, stop: int) -> Tensor:
        if layer.pools_by_column:
            return super()._convolve(layer, incoming, start, stop)
        assert incoming.pooled
        index, hoods = self.inference.halo[0], self._neighborhoods(self.inference.shard.graph, start, stop)
        in_halo = Neighborhoods(hoods.graph, index.find(hoods.targets), hoods.offsets, index.find(hoods.neighbors))
        own = torch.from_numpy(incoming.own.read(start, stop)) if incoming.own else None
        return layer.pool_projected(in_halo, True, own, incoming.pooled.read(0, index.size))

    def _neighborhoods(self, graph: Graph, start: int, stop: int) -> Neighborhoods:
        """Of the own rows `start:stop`, by the whole graph's numbers."""
        edges, nodes = self.graph.edges, self.inference.shard.nodes[start:stop]
        offsets = edges.offsets[start : stop + 1]
        neighbors, edge_ids = edges.sources[offsets[0] : offsets[-1]], partial(np.arange, offsets[0], offsets[-1])
        return Neighborhoods(graph, nodes, offsets - offsets[0], neighbors, edge_ids=edge_ids)

    def node_id(self, row: int) -> object:
        shard = self.inference.shard
        return shard.graph.ids[int(shard.nodes[row])]

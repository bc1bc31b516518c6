"""Exact inference by several ranks, each of which computes and keeps every layer's rows for its own nodes alone.

Aggregation treats columns apart. So for a slab of columns at a time, a rank fetches the rows of its *halo*, which is
every node that one of its own reads. Each such row crosses the network once a layer, however many edges read it.
Attention reads whole rows, so for it the halo is fetched whole, into a mapped file if memory is short.
"""

from __future__ import annotations

import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import cached_property, partial
from itertools import pairwise
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from graphmill.inference.layerwise import (
    NARROWEST_SLAB,
    Chunk,
    LayerByLayer,
    LayerInput,
    infer_in_chunks,
    plan_slabs,
    stored_widths,
)
from graphmill.inference.scratch import MemoryTable
from graphmill.kernels import buffers
from graphmill.kernels.cpu.jit import Array
from graphmill.kernels.cpu.partition.rows import NodeIndex
from graphmill.layers import GraphLayer
from graphmill.layers.stack import Stack
from graphmill.runtime.embedding import allocate_rows
from graphmill.sampling import Neighborhoods
from graphmill.sampling.checks import damaged
from graphmill.sources.requests import RowRequest
from graphmill.sources.shard import LocalShard
from graphmill.store import Graph
from graphmill.support.errors import InputError
from graphmill.support.memory import format_size, machine_memory

_SMALL_SLAB_BYTES = 64 << 20  # A slab of the halo may take as much as one of the rank's own tables, or this.
_GATHERED_FLOATS = 1 << 22


class Inference:
    """Each method is a collective. `memory` is for all the ranks of a machine together."""

    def __init__(self, shard: LocalShard, model: Stack) -> None:
        self.shard, self.model, self.ranks = shard, model, shard.ranks

    def check_memory(self, memory: int) -> None:
        if self.ranks.size == 1:
            plan_slabs(self.model, self.shard.own, memory, False)
        else:
            self._plan(memory, False)

    def own_chunks(self, memory: int | None, scratch: Path | None, embeddings: bool = False) -> Iterator[Chunk]:
        """The results for this rank's nodes. A chunk's `start` and `stop` count among those."""
        if self.ranks.size == 1:
            return infer_in_chunks(self.model, self.shard.own, memory=memory, scratch=scratch, embeddings=embeddings)
        return self._run(memory, scratch, embeddings, None)

    def condensed(
        self,
        nodes: dict[str, Array],
        condense: Callable[[Array, Array], Array],
        memory: int | None,
        scratch: Path | None,
    ) -> dict[str, Array]:
        """On every rank, `condense(outputs, nodes)` for each list of ascending nodes. One rank computes each row."""
        shard, last = self.shard, list(self.model.graph_layers())[-1]
        width = condense(np.zeros((0, last.out_features), np.float32), np.zeros(0, np.int64)).shape[1]
        mine = {name: np.flatnonzero(shard.holder(some) == self.ranks.rank) for name, some in nodes.items()}
        rows = {name: shard.rows_of(nodes[name][mine[name]]) for name in nodes}
        out = {name: np.zeros((len(some), width), np.float32) for name, some in nodes.items()}
        for chunk in self.own_chunks(memory, scratch):
            for name, own in rows.items():
                inside = slice(*np.searchsorted(own, np.array([chunk.start, chunk.stop], own.dtype)))
                outputs, positions = chunk.logits[own[inside] - chunk.start], mine[name][inside]
                out[name][positions] = condense(outputs, nodes[name][positions])
        for table in out.values():
            self.ranks.all_reduce(table)
        return out

    def chunks_for_rank_zero(self, memory: int | None, scratch: Path | None, embeddings: bool) -> Iterator[Chunk]:
        """On rank 0, the results for every node in order. The other ranks go through it too, and get none."""
        if self.ranks.size == 1:
            yield from self.own_chunks(memory, scratch, embeddings)
            return
        shard, count, last = self.shard, self.shard.graph.nodes.count, list(self.model.graph_layers())[-1]
        bounds = [
            *range(0, count, max(1, _GATHERED_FLOATS // (last.out_features + embeddings * last.in_features))),
            count,
        ]
        own_bounds = np.searchsorted(shard.nodes, np.array(bounds, shard.nodes.dtype)).tolist()
        chunks = self._run(memory, scratch, embeddings, list(pairwise(own_bounds)))
        for chunk, (start, stop) in zip(chunks, pairwise(bounds), strict=True):
            logits = shard.gather_range(chunk.logits, start, stop)
            hidden = None if chunk.embeddings is None else shard.gather_range(chunk.embeddings, start, stop)
            if self.ranks.rank == 0:
                yield Chunk(start, stop, logits, hidden)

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

    def _run(
        self, memory: int | None, scratch: Path | None, embeddings: bool, waves: list[tuple[int, int]] | None
    ) -> Iterator[Chunk]:
        memory = memory or machine_memory() // 2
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
    inference: Inference
    exchange_width: int
    spare_bytes: int

    def aggregate_apart(self, layer: GraphLayer, incoming: LayerInput) -> None:
        shard, (index, request) = self.inference.shard, self.inference.halo
        width = incoming.messages.width
        if not layer.pools_by_column:
            folder = None if 4 * index.size * width <= self.spare_bytes else self.scratch or Path(tempfile.gettempdir())
            incoming.pooled = MemoryTable(allocate_rows(index.size, width, folder))  # `_convolve` does the pooling.
            request.fill(incoming.messages.read(0, self.count), incoming.pooled.array)
            return
        graph = shard.with_all_nodes if layer.edge_weight else shard.graph
        pooled = incoming.pooled = self.new_table(width)
        halo = buffers.fresh((index.size, min(width, self.exchange_width)))

        def aggregate(slab: slice, start: int, stop: int) -> None:
            matrix = layer.adjacency(self._neighborhoods(graph, start, stop), True)
            matrix = matrix._replace(indices=index.find(matrix.indices))
            pooled.write_slab(slab, start, layer.pool(matrix, halo[:, : slab.stop - slab.start]))

        for first in range(0, width, self.exchange_width):
            slab = slice(first, min(first + self.exchange_width, width))
            request.fill(incoming.messages.read_slab(slab, 0, self.count, buffers.fresh), halo)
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

"""Exact inference: a layer at a time, over every neighbour of every node."""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from graphmill.gnn.layers import CHUNK_ROWS, GraphLayer
from graphmill.gnn.models import Stack
from graphmill.gnn.scratch import FileTable, MemoryTable, ScratchTable
from graphmill.kernels import buffers
from graphmill.kernels.cpu import sparse
from graphmill.kernels.cpu.jit import Array
from graphmill.sampling import Block, Neighborhoods, Rows
from graphmill.sampling.rows import Table, is_feature_table, sparse_rows
from graphmill.store import FEATURES, Graph, SparseMatrix
from graphmill.store.arrays import release_pages
from graphmill.support.errors import InputError
from graphmill.support.memory import format_size, machine_memory, parse_size
from graphmill.support.progress import progress

_CHUNK_FLOATS = 1 << 22
_NARROWEST_SLAB = 4

log = logging.getLogger("graphmill")


def infer(model: nn.Module, graph: Graph, *, layers: int | None = None, memory: int | str | None = None) -> Tensor:
    """The model's output for every node, in evaluation mode and over all neighbours: [nodes, outputs].

    Any module with `forward(blocks, x)` will do. It gets a block of the whole graph for each of its graph layers, or
    `layers` of them. `memory`, such as "2G", bounds the hidden layers of a built-in model, which then go to disk.
    """
    if isinstance(model, Stack) and type(model).forward is Stack.forward and _is_plain(model):
        budget = parse_size(memory) if isinstance(memory, str) else memory
        out = np.empty((graph.nodes.count, list(model.graph_layers())[-1].out_features), np.float32)
        for chunk in infer_in_chunks(model, graph, memory=budget):
            out[chunk.start : chunk.stop] = chunk.logits
        return torch.from_numpy(out)
    if memory is not None:
        raise InputError("memory= works with GraphSAGE and GCN, in float32 on the CPU. Leave it out for this model.")
    count = layers or sum(isinstance(module, GraphLayer) for module in model.modules())
    if not count:
        raise InputError("the model has none of graphmill's layers. Say with layers= how many blocks it takes.")
    whole = Neighborhoods.of_range(graph, 0, graph.nodes.count)
    block = Block(whole, next(model.parameters(), torch.empty(0)).device)
    x = Rows(feature_table(graph), whole)
    with evaluating(model):
        logits: Tensor = model([block] * count, x if block.device.type == "cpu" else x.to(block.device))
    return logits


def feature_table(graph: Graph) -> Table:
    table = graph.columns.get(FEATURES)
    if not is_feature_table(table) or not table.shape[1]:  # type: ignore[union-attr]
        raise InputError(f"{graph.name}: has no node features. Import it again with --features.")
    return table  # type: ignore[return-value]


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    modes = [(module, module.training) for module in model.modules()]
    try:
        with torch.no_grad():
            model.eval()
            yield
    finally:
        for module, training in modes:
            module.training = training


@dataclass(frozen=True)
class Chunk:
    """The results for the nodes `start:stop`."""

    start: int
    stop: int
    logits: Array
    embeddings: Array | None  # the last hidden layer; for a model of one layer, the logits


def infer_in_chunks(
    model: Stack, graph: Graph, *, memory: int | None = None, scratch: Path | None = None, embeddings: bool = False
) -> Iterator[Chunk]:
    """Yield every node's results in order. What is held between layers stays under `memory`, by default half of the
    machine's; past that it goes to files in `scratch`."""
    with ExitStack() as tables:
        yield from _LayerByLayer(model, graph, memory or machine_memory() // 2, scratch, embeddings, tables).run()


def _is_plain(model: Stack) -> bool:
    return all(
        isinstance(layer, GraphLayer) and layer.weight.is_cpu and layer.weight.dtype == torch.float32
        for layer in model.layers
    )


@dataclass
class _Input:
    """What a layer reads. If `projected`, `messages` and `own` have been multiplied by its weights already."""

    messages: ScratchTable
    own: ScratchTable | None
    projected: bool


class _LayerByLayer:
    """Each layer's output is made a chunk at a time, and stored at once in the form that the next layer reads.

    A layer that narrows its input multiplies before it aggregates, so the wide rows before it are never stored.
    """

    def __init__(
        self, model: Stack, graph: Graph, memory: int, scratch: Path | None, embeddings: bool, tables: ExitStack
    ) -> None:
        self.model, self.graph, self.scratch, self.tables = model, graph, scratch, tables
        self.layers, self.features, self.count = list(model.graph_layers()), feature_table(graph), graph.nodes.count
        if self.features.shape[1] != self.layers[0].in_features:
            raise InputError(
                f"{graph.name}: has {self.features.shape[1]} features, and the model takes "
                f"{self.layers[0].in_features}. Use the graph that it was trained on."
            )
        self.projected = [layer.out_features < layer.in_features for layer in self.layers]
        self.projected[0] |= isinstance(self.features, SparseMatrix)
        self.keeps_embeddings, self.wants_embeddings = embeddings and len(self.layers) > 1, embeddings
        dense_widths = [layer.out_features for layer in self.layers]
        dense_widths += [] if isinstance(self.features, SparseMatrix) else [self.features.shape[1]]
        self.chunk_rows = max(1, min(CHUNK_ROWS, _CHUNK_FLOATS // max(dense_widths)))
        self.slab_width = self._plan(memory)
        self.large = 4 * self.count * max(dense_widths) > 1 << 28

    def run(self) -> Iterator[Chunk]:
        if self.large:  # Make room: training's buffers and pages would otherwise lie under all that follows.
            buffers.release_idle()
            release_pages(self.graph.edges.sources)
        with progress("inference", self.count * len(self.layers)) as advance:
            incoming, hidden = self._first_input(), None
            for at, layer in enumerate(self.layers[:-1]):
                compute = self._prepare(layer, incoming)
                outgoing = self._new_input(at + 1)
                if self.keeps_embeddings and at == len(self.layers) - 2:
                    hidden = self._new_table(layer.out_features) if outgoing.projected else outgoing.messages
                with evaluating(self.model):
                    for start, stop in self._chunks():
                        h = compute(start, stop)
                        self._store(at + 1, outgoing, start, h)
                        if hidden and hidden is not outgoing.messages:
                            hidden.write(start, h.numpy())
                        advance(stop - start)
                self._discard(incoming)
                incoming = outgoing
            compute = self._prepare(self.layers[-1], incoming)
            for start, stop in self._chunks():
                with evaluating(self.model):  # Not around the yield, where it would govern the caller too.
                    logits = compute(start, stop).numpy()
                advance(stop - start)
                embeddings = hidden.read(start, stop) if hidden else logits if self.wants_embeddings else None
                yield Chunk(start, stop, logits, embeddings)

    def _plan(self, memory: int) -> int | None:
        """None if each pass's input and output fit in `memory`, else the most columns of a table that do."""
        widths = [
            layer.out_features * (1 + (layer.weight_self is not None)) if projected else layer.in_features
            for layer, projected in zip(self.layers, self.projected, strict=True)
        ]
        if self.keeps_embeddings and self.projected[-1]:
            widths[-1] += self.layers[-1].in_features
        needed = 4 * self.count * max(map(sum, zip(widths, [*widths[1:], 0], strict=True)))
        if needed <= memory:
            return None
        width = memory // (4 * self.count)
        if width < _NARROWEST_SLAB:
            least = format_size(4 * self.count * _NARROWEST_SLAB)
            raise InputError(f"{self.graph.name}: inference needs at least {least}. Give a larger --memory.")
        log.info(f"inference would hold {format_size(needed)}, more than {format_size(memory)}, so it works from disk")
        return width - width % 16 if width > 16 else width  # Whole cache lines, where there is room.

    def _chunks(self) -> Iterator[tuple[int, int]]:
        offsets, sources = self.graph.edges.offsets, self.graph.edges.sources
        for start in range(0, self.count, self.chunk_rows):
            stop = min(start + self.chunk_rows, self.count)
            yield start, stop
            if self.large or self.slab_width:
                release_pages(sources[offsets[start] : offsets[stop]])

    def _new_table(self, width: int) -> ScratchTable:
        if not self.slab_width:
            return MemoryTable(buffers.fresh((self.count, width)))
        return self.tables.enter_context(closing(FileTable(self.count, width, self.slab_width, self.scratch)))

    def _new_input(self, at: int) -> _Input:
        layer = self.layers[at]
        if not self.projected[at]:
            return _Input(self._new_table(layer.in_features), None, False)
        own = None if layer.weight_self is None else self._new_table(layer.out_features)
        return _Input(self._new_table(layer.out_features), own, True)

    def _store(self, at: int, into: _Input, start: int, x: Tensor | sparse.Csr) -> None:
        own = None
        if into.projected:
            own, x = self.layers[at].project(x, len(x) if isinstance(x, Tensor) else x.rows)
        assert isinstance(x, Tensor)
        into.messages.write(start, x.numpy())
        if into.own and own is not None:
            into.own.write(start, own.numpy())

    def _discard(self, used: _Input) -> None:
        for table in filter(None, [used.messages, used.own]):
            table.close()
        self._release_features(0, self.count)

    def _release_features(self, start: int, stop: int) -> None:
        if (self.large or self.slab_width) and not isinstance(self.features, SparseMatrix):
            release_pages(self.features[start:stop])

    def _first_input(self) -> _Input:
        features, scaler = self.features, self.model.scaler
        if not (self.projected[0] or self.slab_width or isinstance(features, SparseMatrix)):
            return _Input(MemoryTable(scaler.scale(features)), None, False)  # type: ignore[arg-type]
        self._release_features(0, self.count)
        first = self._new_input(0)
        with evaluating(self.model):
            for start, stop in self._chunks():
                if isinstance(features, SparseMatrix):
                    rows = sparse_rows(
                        self.graph, features, np.arange(start, stop, dtype=self.graph.edges.sources.dtype)
                    )
                    scaled = scaler.scale(SparseMatrix(*rows, features.width))  # type: ignore[arg-type]
                    self._store(0, first, start, rows._replace(weights=scaled.values))  # type: ignore[union-attr]
                else:
                    self._store(0, first, start, torch.from_numpy(np.array(scaler.scale(features[start:stop]))))
                    self._release_features(start, stop)
        return first

    def _prepare(self, layer: GraphLayer, incoming: _Input) -> Callable[[int, int], Tensor]:
        """The function that gives the layer's output for a chunk of nodes."""
        messages = incoming.messages
        if isinstance(messages, FileTable):
            pooled_table = self._aggregate_by_slabs(layer, messages)

        def compute(start: int, stop: int) -> Tensor:
            targets = np.arange(start, stop)
            if isinstance(messages, FileTable):
                pooled = pooled_table.read(start, stop)
                if not incoming.projected and layer.weight_self is not None:
                    pooled = np.hstack([messages.read(start, stop), pooled])
            else:
                hoods = Neighborhoods.of_range(self.graph, start, stop)
                if not incoming.projected:
                    return layer.from_table(hoods, messages.array)
                pooled = sparse.multiply(layer.adjacency(hoods, True), messages.array)
            if not incoming.projected:
                return layer.finish(torch.from_numpy(pooled), targets)
            own = torch.from_numpy(incoming.own.read(start, stop)) if incoming.own else None
            return layer.finish_projected(own, torch.from_numpy(pooled), targets)

        return compute

    def _aggregate_by_slabs(self, layer: GraphLayer, messages: FileTable) -> FileTable:
        pooled = self._new_table(messages.width)
        assert isinstance(pooled, FileTable)
        for slab in messages.slabs:
            columns = messages.read_slab(slab, 0, self.count, buffers.fresh)
            for start, stop in self._chunks():
                matrix = layer.adjacency(Neighborhoods.of_range(self.graph, start, stop), True)
                pooled.write_slab(slab, start, sparse.multiply(matrix, columns))
            del columns
        return pooled

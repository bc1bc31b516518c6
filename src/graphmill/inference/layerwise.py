"""Exact inference for a stack of layers, in bounded memory."""

from __future__ import annotations

import logging
import tempfile
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import torch
from numpy.typing import DTypeLike
from torch import Tensor

from graphmill.inference.base import CHUNK_NODES, OutputChunk, not_finite
from graphmill.inference.scratch import ScratchArray, ScratchFile, ScratchTable
from graphmill.kernels import buffers
from graphmill.kernels.cpu import bfloat16, sparse
from graphmill.kernels.cpu.jit import Array
from graphmill.kernels.cpu.locality import community_order
from graphmill.kernels.cpu.simd import CACHE_LINE
from graphmill.layers.base import CHUNK_ROWS
from graphmill.layers.graph_layer import GraphLayer
from graphmill.layers.stack import Stack, evaluating
from graphmill.runtime.embedding import allocate_rows
from graphmill.sampling import Neighborhoods
from graphmill.sampling.block import to_tensor
from graphmill.sampling.checks import check_offsets
from graphmill.sampling.rows import densify, feature_table, sparse_rows
from graphmill.store import Graph, SparseMatrix
from graphmill.store.arrays import release_pages
from graphmill.store.on_disk import budget_of, release_structure
from graphmill.store.packed import release_rows
from graphmill.support.errors import InputError
from graphmill.support.memory import format_size, machine_memory, resident_memory, trim_heap
from graphmill.support.progress import progress
from graphmill.support.threads import parallel_ranges, thread_count

_PIECE_FLOATS = 1 << 19
_PIECES_A_WAVE = 32  # Or two for each thread, if that is more. A wave's results are held at once.
_LARGE_TABLE_BYTES = 1 << 28
_WORKING_BYTES, _WORKING_BYTES_A_THREAD = 160 << 20, 24 << 20  # for pieces, a wave's results, and their writer
_ORDER_FROM_BYTES, _ORDER_FROM_DEGREE = 1 << 28, 12  # Below these, finding communities costs more than it saves.
NARROWEST_SLAB = 4

log = logging.getLogger("graphmill")


def infer_in_chunks(
    model: Stack, graph: Graph, *, memory: int | None = None, scratch: Path | None = None, embeddings: bool = False
) -> Iterator[OutputChunk]:
    """Yield every node's results in order. What is held between layers stays under `memory`, by default half of the
    machine's; past that it goes to files in `scratch`."""
    with _planned(model, graph, memory, scratch, embeddings) as engine:
        yield from engine.run()


def infer_whole(model: Stack, graph: Graph, *, memory: int | None = None, scratch: Path | None = None) -> Array:
    """The same outputs as one table, whose rows need not be computed in order."""
    with _planned(model, graph, memory, scratch, False) as engine:
        return engine.whole()


@contextmanager
def _planned(
    model: Stack, graph: Graph, memory: int | None, scratch: Path | None, embeddings: bool
) -> Iterator[LayerByLayer]:
    memory = memory or machine_memory() // 2
    with ExitStack() as files:
        engine = LayerByLayer(model, graph, plan_slabs(model, graph, memory, embeddings), scratch, embeddings, files)
        held, edges = _bytes_held(model, graph, embeddings), graph.edges
        # In another order than the store's, all the edges are resident.
        if (
            _ORDER_FROM_BYTES < held <= memory - edges.sources.nbytes
            and len(edges.sources) > _ORDER_FROM_DEGREE * engine.count
        ):
            check_offsets(graph, edges)
            engine.order = community_order(edges.offsets, edges.sources)
        yield engine


def room_for_layers(graph: Graph, limit: int | None, processes: int = 1, results: int = 0) -> int | None:
    """What a limit on the resident memory of `processes` like this one leaves for the rows between layers.

    `results` is the bytes that the caller will keep. What only training needs is given back first. A limit that is
    already spent still leaves enough to go on.
    """
    if not limit:
        return None
    if budget := budget_of(graph):
        budget.release()
    least = min(limit, max(_LARGE_TABLE_BYTES // 8, 4 * NARROWEST_SLAB * graph.num_nodes * processes, limit // 8))
    buffers.release_idle()
    release_structure(graph)
    trim_heap()
    beside = resident_memory().now + _WORKING_BYTES + _WORKING_BYTES_A_THREAD * thread_count() + 16 * graph.num_nodes
    return max(least, limit - processes * (beside + results))


def plan_slabs(model: Stack, graph: Graph, memory: int, embeddings: bool) -> int | None:
    """None if each pass's input and output fit in `memory`; else the most columns of one table that do."""
    if _bytes_held(model, graph, embeddings) <= memory:
        return None
    count = graph.nodes.count
    width = memory // (4 * count)
    if width < NARROWEST_SLAB:
        least = format_size(4 * count * NARROWEST_SLAB)
        raise InputError(f"{graph.name}: inference needs at least {least}. Give a larger --memory.")
    return width - width % 16 if width > 16 else width  # Whole cache lines, where there is room.


def _bytes_held(model: Stack, graph: Graph, embeddings: bool) -> int:
    widths = stored_widths(model, graph, embeddings)
    return 4 * graph.nodes.count * max(map(sum, zip(widths, [*widths[1:], 0], strict=True)))


def stored_widths(model: Stack, graph: Graph, embeddings: bool) -> list[int]:
    """For each layer, the floats' worth of bytes that is kept of every node as its input."""
    layers, projected = list(model.graph_layers()), projects_first(model, graph)
    widths = [
        layer.projected_features * (1 + (layer.weight_self is not None)) + layer.residual * layer.in_features
        if first
        else -(-layer.in_features // (1 + narrow))
        for layer, first, narrow in zip(
            layers, projected, [False, *(one.rounds_output for one in layers[:-1])], strict=True
        )
    ]
    if embeddings and projected[-1] and len(layers) > 1:
        widths[-1] += layers[-1].in_features
    return widths


def projects_first(model: Stack, graph: Graph) -> list[bool]:
    """A layer that narrows its input multiplies before it aggregates, so the wide rows are never stored."""
    layers = list(model.graph_layers())
    wanted = [layer.projected_features < layer.in_features or not layer.pools_by_column for layer in layers]
    wanted[0] |= isinstance(feature_table(graph), SparseMatrix)
    return [first and not layer.takes_largest for layer, first in zip(layers, wanted, strict=True)]


@dataclass
class LayerInput:
    """What a layer reads. If `projected`, `messages` and `own` have been multiplied by its weights already."""

    messages: ScratchTable
    own: ScratchTable | None
    projected: bool
    pooled: ScratchTable | None = None  # `messages` aggregated, where that is a pass of its own
    skipped: ScratchTable | None = None  # for a residual connection, the rows before they were multiplied

    def close(self) -> None:
        for table in filter(None, [self.messages, self.own, self.pooled, self.skipped]):
            table.close()


class LayerByLayer:
    """Each thread takes a piece of nodes through a whole layer, and stores it in the form that the next one reads.

    While one thread waits for memory in its aggregation, another is busy with its product.
    """

    order: Array | None = None  # in which the nodes are taken, if not by number. It changes no result.
    widens_slabs = True  # Twice the columns of bfloat16 fit where a slab of float32 does.

    def __init__(
        self,
        model: Stack,
        graph: Graph,
        slab_width: int | None,
        scratch: Path | None,
        embeddings: bool,
        files: ExitStack,
    ) -> None:
        self.model, self.graph, self.scratch, self.embeddings, self.files = model, graph, scratch, embeddings, files
        self.layers, self.features, self.count = list(model.graph_layers()), feature_table(graph), graph.nodes.count
        if self.features.shape[1] != self.layers[0].in_features:
            raise InputError(
                f"{graph.name}: has {self.features.shape[1]} features, and the model takes "
                f"{self.layers[0].in_features}. Use the graph that it was trained on."
            )
        self.projected, self.slab_width = projects_first(model, graph), slab_width
        widest = max(max(layer.out_features, layer.projected_features) for layer in self.layers)
        stays_sparse = isinstance(self.features, SparseMatrix) and self.projected[0]
        widest = widest if stays_sparse else max(widest, self.features.shape[1])
        self.piece_rows = max(1, min(CHUNK_ROWS, _PIECE_FLOATS // widest))
        large = 4 * self.count * widest > _LARGE_TABLE_BYTES
        self.frugal = large or bool(self.slab_width) or graph.edges.sources.nbytes > _LARGE_TABLE_BYTES // 4
        if large and self.slab_width:
            log.info("the layers' outputs do not fit in --memory, so inference keeps them on disk")

    def run(self, waves: list[tuple[int, int]] | None = None) -> Iterator[OutputChunk]:
        """A chunk for each of `waves`, if they are given."""
        with self._progress() as advance:
            incoming, hidden = self._hidden_layers(advance)
            self._take_in_order(None, incoming.messages, incoming.own, incoming.skipped, hidden)
            for start, stop in waves or self.waves():
                with evaluating(self.model):  # Not around the yield, where it would govern the caller too.
                    logits = self._last_layer(incoming, start, stop)
                advance(stop - start)
                embeddings = hidden.read(start, stop) if hidden else logits if self.embeddings else None
                yield OutputChunk(start, stop, logits, embeddings)

    def whole(self) -> Array:
        with self._progress() as advance, evaluating(self.model):
            incoming, shape = self._hidden_layers(advance)[0], (self.count, self.layers[-1].out_features)
            out = incoming.own  # Only a node itself reads its row there, and fresh pages are slow.
            if not (isinstance(out, ScratchArray) and out.array.shape == shape):
                out = ScratchArray(np.empty(shape, np.float32), self.order)
            for start, stop in self.waves():
                self.in_pieces(lambda first, last: out.write(first, self._logits(incoming, first, last)), start, stop)
                advance(stop - start)
        return self._checked(out.array, 0)

    def _progress(self) -> AbstractContextManager[Callable[[int], None]]:
        if self.frugal:  # Training's buffers and pages would otherwise lie under all that follows.
            buffers.release_idle()
            self._release_edges(0, self.count)
        return progress("inference", self.count * len(self.layers) if self.frugal else 0)

    def _take_in_order(self, order: Array | None, *tables: ScratchTable | None) -> None:
        self.order = order
        for table in tables:
            if isinstance(table, ScratchArray):
                table.order = order

    def _hidden_layers(self, advance: Callable[[int], None]) -> tuple[LayerInput, ScratchTable | None]:
        """The last layer's input, and the embeddings if they are wanted."""
        with evaluating(self.model):
            order, self.order = self.order, None  # The features are read as they lie.
            incoming, hidden = self._first_input(), None
            self._take_in_order(order, incoming.messages, incoming.own, incoming.skipped)
            for at, layer in enumerate(self.layers[:-1]):
                self.aggregate_apart(layer, incoming)
                outgoing = self._new_input(at + 1)
                if self.embeddings and at == len(self.layers) - 2:
                    hidden = self.new_table(layer.out_features) if outgoing.projected else outgoing.messages
                for start, stop in self.waves():
                    self.in_pieces(partial(self._pass_on, at, incoming, outgoing, hidden), start, stop)
                    advance(stop - start)
                incoming.close()
                self._release_features(0, self.count)
                incoming = outgoing
            self.aggregate_apart(self.layers[-1], incoming)
        return incoming, hidden

    def _pass_on(
        self, at: int, incoming: LayerInput, outgoing: LayerInput, hidden: ScratchTable | None, start: int, stop: int
    ) -> None:
        h = self._output(self.layers[at], incoming, start, stop)
        h = h if self._is_narrow(at + 1) else self.layers[at].rounded(h)  # A narrow table rounds it anyway.
        self._store(self.layers[at + 1], outgoing, start, h)
        if hidden and hidden is not outgoing.messages:
            hidden.write(start, h.numpy())

    def _last_layer(self, incoming: LayerInput, start: int, stop: int) -> Array:
        logits = buffers.empty((stop - start, self.layers[-1].out_features))

        def fill(first: int, last: int) -> None:
            logits[first - start : last - start] = self._logits(incoming, first, last)

        self.in_pieces(fill, start, stop)
        return self._checked(logits, start)

    def _logits(self, incoming: LayerInput, start: int, stop: int) -> Array:
        return self.layers[-1].rounded(self._output(self.layers[-1], incoming, start, stop)).numpy()

    def _checked(self, logits: Array, start: int) -> Array:
        """The node that is named is the first by number, whichever thread got to its own first."""
        for first in range(0, len(logits), CHUNK_NODES):
            if not (finite := np.isfinite(logits[first : first + CHUNK_NODES])).all():
                raise not_finite(self.graph, self.node_id(start + first + int(finite.all(1).argmin())))
        return logits

    def node_id(self, row: int) -> object:
        return self.graph.ids[row]

    def _first_input(self) -> LayerInput:
        features, scale = self.features, self.model.scaler.scale
        if not (self.projected[0] or self.slab_width) and isinstance(features, np.ndarray):
            return LayerInput(ScratchArray(scale(features)), None, False)
        first = self._new_input(0)

        def store(start: int, stop: int) -> None:
            if isinstance(features, SparseMatrix):
                rows = sparse_rows(self.graph, features, np.arange(start, stop, dtype=self.graph.edges.sources.dtype))
                scaled = scale(SparseMatrix(rows.offsets, rows.indices, np.asarray(rows.weights), features.width))
                self._store(self.layers[0], first, start, rows._replace(weights=scaled.values))
            else:
                self._store(self.layers[0], first, start, to_tensor(scale(features[start:stop])))

        self._release_features(0, self.count)
        for start, stop in self.waves():
            self.in_pieces(store, start, stop)
            self._release_features(start, stop)
        return first

    def _output(self, layer: GraphLayer, incoming: LayerInput, start: int, stop: int) -> Tensor:
        out = self._convolve(layer, incoming, start, stop)
        if layer.residual:
            out = layer.add_residual(out, to_tensor((incoming.skipped or incoming.messages).read(start, stop)))
        return out

    def _convolve(self, layer: GraphLayer, incoming: LayerInput, start: int, stop: int) -> Tensor:
        own = torch.from_numpy(incoming.own.read(start, stop)) if incoming.own else None
        if incoming.pooled:
            pooled = incoming.pooled.read(start, stop)
            if not incoming.projected and layer.weight_self is not None:
                pooled = np.hstack([incoming.messages.read(start, stop), pooled])
        else:
            table = incoming.messages.read_slab(slice(None), 0, self.count, buffers.fresh)
            hoods = (
                Neighborhoods.of_range(self.graph, start, stop)
                if self.order is None
                else Neighborhoods.of_nodes(self.graph, self.order[start:stop])
            )
            return (
                layer.pool_projected(hoods, True, own, table) if incoming.projected else layer.from_table(hoods, table)
            )
        if not incoming.projected:
            return layer.finish(torch.from_numpy(pooled), np.arange(start, stop))
        return layer.finish_projected(own, torch.from_numpy(pooled), np.arange(start, stop))

    def _store(self, layer: GraphLayer, into: LayerInput, start: int, x: Tensor | sparse.Csr) -> None:
        own = None
        if isinstance(x, sparse.Csr) and (into.skipped or not into.projected):
            x = densify(x, layer.in_features)
        if into.skipped and isinstance(x, Tensor):
            into.skipped.write(start, x.numpy())
        if into.projected or isinstance(x, sparse.Csr):
            own, x = layer.project(x, len(x) if isinstance(x, Tensor) else x.rows)
        into.messages.write(start, x.numpy())
        if into.own and own is not None:
            into.own.write(start, own.numpy())

    def aggregate_apart(self, layer: GraphLayer, incoming: LayerInput) -> None:
        """Rows in memory are aggregated as they are needed. Others go slab by slab, before the rest of the layer."""
        if not isinstance(incoming.messages, ScratchFile):
            return
        pooled = incoming.pooled = self._new_file(incoming.messages.width)
        pooled.slabs = incoming.messages.slabs

        def aggregate(slab: slice, columns: Array, start: int, stop: int) -> None:
            matrix = layer.adjacency(Neighborhoods.of_range(self.graph, start, stop), True)
            pooled.write_slab(slab, start, layer.pool(matrix, columns))

        for slab in incoming.messages.slabs:
            columns = incoming.messages.read_slab(slab, 0, self.count, buffers.fresh)
            for start, stop in self.waves():
                self.in_pieces(partial(aggregate, slab, columns), start, stop)
            del columns

    def waves(self) -> Iterator[tuple[int, int]]:
        rows = self.piece_rows * max(_PIECES_A_WAVE, 2 * thread_count())
        for start in range(0, self.count, rows):
            stop = min(start + rows, self.count)
            yield start, stop
            self._release_edges(start, stop)

    def in_pieces(self, work: Callable[[int, int], None], start: int, stop: int) -> None:
        @torch.no_grad()  # It is a setting of each thread.
        def piece(first: int, last: int) -> None:
            work(start + first, start + last)

        parallel_ranges(piece, stop - start, self.piece_rows)

    def _new_input(self, at: int) -> LayerInput:
        layer = self.layers[at]
        if not self.projected[at]:
            return LayerInput(self.new_table(layer.in_features, self._is_narrow(at)), None, False)
        own = None if layer.weight_self is None else self.new_table(layer.projected_features, aligned=False)
        skipped = self.new_table(layer.in_features) if layer.residual else None
        if self.slab_width and not layer.pools_by_column:  # It reads whole rows, so the system pages them.
            rows = allocate_rows(self.count, layer.projected_features, self.scratch or Path(tempfile.gettempdir()))
            return LayerInput(ScratchArray(rows), own, True, skipped=skipped)
        return LayerInput(self.new_table(layer.projected_features), own, True, skipped=skipped)

    def _is_narrow(self, at: int) -> bool:
        """Whether a layer's input is kept as bfloat16."""
        return (
            at > 0 and self.layers[at - 1].rounds_output and not (self.projected[at] or self.layers[at].takes_largest)
        )

    def new_table(self, width: int, narrow: bool = False, aligned: bool = True) -> ScratchTable:
        dtype = np.dtype(bfloat16.STORED if narrow else np.float32)
        if self.slab_width:
            return self._new_file(width, dtype)
        # Rows that start on a cache line touch one line fewer. That is worth up to an eighth more memory.
        padding = -width % (CACHE_LINE // dtype.itemsize) * aligned
        return ScratchArray(
            buffers.fresh((self.count, width + padding * (padding <= width // 8)), dtype)[:, :width], self.order
        )

    def _new_file(self, width: int, dtype: DTypeLike = np.float32) -> ScratchFile:
        slab_width = (self.slab_width or width) * (4 // np.dtype(dtype).itemsize if self.widens_slabs else 1)
        return self.files.enter_context(closing(ScratchFile(self.count, width, slab_width, self.scratch, dtype)))

    def _release_edges(self, start: int, stop: int) -> None:
        if self.frugal and self.order is None:
            edges = self.graph.edges
            release_pages(edges.sources[edges.offsets[start] : edges.offsets[stop]])

    def _release_features(self, start: int, stop: int) -> None:
        if self.frugal and not isinstance(self.features, SparseMatrix):
            release_rows(self.features, start, stop)

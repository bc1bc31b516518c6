"""Exact inference for a stack of typed layers, in bounded memory.

A layer's ordinary `forward` runs on one range of targets at a time, with all of their neighbours, so any typed layer
will do. Its output goes to a table, from which the next layer gathers the rows that each of its ranges reads. Ranks
divide the targets, and send each other their rows.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import cast

import numpy as np
import torch

from graphmill.inference.base import Engine, in_memory
from graphmill.inference.scratch import ScratchArray, ScratchFile, ScratchTable, place_results
from graphmill.inference.whole_graph import WholeGraphEngine
from graphmill.kernels import buffers
from graphmill.kernels.cpu.jit import Array
from graphmill.layers.stack import TypedStack, evaluating
from graphmill.layers.typed import TypedLayer
from graphmill.runtime.ranks import Ranks
from graphmill.sampling import Block, Neighborhoods, Rows
from graphmill.sampling.checks import check_offsets, end_types
from graphmill.sampling.neighborhoods import Frontier, Hop, node_dtype
from graphmill.sampling.rows import Table
from graphmill.sampling.shards import held_count, held_nodes
from graphmill.sources.store import features_of
from graphmill.store import Graph, PackedMatrix
from graphmill.store.arrays import gather_mapped
from graphmill.support.memory import machine_memory

_COPIES = 3  # of a piece's rows: as gathered, as multiplied, and idle in the pool of buffers
_NUMBERING_BYTES = 64  # for an edge
_LEAST_PIECE_BYTES = 1 << 20
_SENT_FLOATS = 1 << 21


@dataclass(eq=False)
class TypedEngine(Engine):
    model: TypedStack

    def tables(self) -> dict[str, Array]:
        spills, tables = self._compute()
        return tables if spills else {kind: in_memory(rows) for kind, rows in tables.items()}

    def _reader(self, node_type: str) -> Callable[[Array], Array]:
        return partial(gather_mapped, self._compute()[1][node_type])

    def _compute(self) -> tuple[bool, dict[str, Array]]:
        """Whether the outputs are too large for the memory, and those."""
        graph, ranks, layers = self.source.graph, self.source.ranks, list(typed_layers(self.model))
        size = 4 * layers[-1].out_features * graph.num_nodes * ranks.local_size
        spills, memory = place_results(self.options.memory, size)
        tables = {kind: table for kind in graph.node_sets if (table := features_of(graph, kind)) is not None}
        room = memory and memory // ranks.local_size
        on_disk = spills or bool(room and not fits_whole(self.model, graph, tables, room))
        if not on_disk and ranks.size == 1:
            return False, WholeGraphEngine(self.source, self.options, self.model, len(layers), True).tables()
        return spills, infer_in_pieces(self.model, graph, tables, room, self.options.scratch, ranks, on_disk)


def fits_whole(model: TypedStack, graph: Graph, tables: Mapping[str, Table], memory: int) -> bool:
    """Whether `WholeGraphEngine` stays within `memory`, beside its results. It widens a packed table whole."""
    widened = sum(4 * len(table) * table.shape[1] for table in tables.values() if isinstance(table, PackedMatrix))
    width = max(layer.out_features for layer in typed_layers(model))
    sources = sum(graph.node_sets[end_types(graph, edges)[0]].count for edges in graph.edge_sets.values())
    return widened + 4 * width * (graph.num_nodes + sources) <= memory


def infer_in_pieces(
    model: TypedStack,
    graph: Graph,
    tables: Mapping[str, Table],
    memory: int | None,
    scratch: Path | None,
    ranks: Ranks,
    on_disk: bool,
) -> dict[str, Array]:
    """Every node's output, by type: if `on_disk`, as read-only maps of nameless files. `memory` is a rank's."""
    memory = memory or machine_memory() // (2 * ranks.local_size)
    for edges in graph.edge_sets.values():
        check_offsets(graph, edges)
    outputs: dict[str, Array] = {}
    with evaluating(model):
        for layer in typed_layers(model):
            inputs, outputs, width = outputs or tables, {}, layer.out_features
            for kind, nodes in graph.node_sets.items():
                out = (
                    ScratchFile(nodes.count, width, width, scratch)
                    if on_disk
                    else ScratchArray(buffers.fresh((nodes.count, width)))
                )
                with closing(out):
                    _fill(out, layer, graph, inputs, kind, memory, ranks)
                    outputs[kind] = out.mapped() if isinstance(out, ScratchFile) else out.array
    buffers.release_idle()
    return outputs


def typed_layers(model: TypedStack) -> Iterator[TypedLayer]:
    return cast(Iterator[TypedLayer], iter(model.layers))


def _fill(
    out: ScratchTable,
    layer: TypedLayer,
    graph: Graph,
    tables: Mapping[str, Table],
    kind: str,
    memory: int,
    ranks: Ranks,
) -> None:
    into = [name for name, (_, target) in layer.edge_types.items() if target == kind and name in graph.edge_sets]
    spent = bytes_before(layer, graph, kind, into)
    shares = spent.searchsorted([int(spent[-1]) * rank // ranks.size for rank in range(ranks.size + 1)]).tolist()
    first, last = shares[ranks.rank : ranks.rank + 2]
    # A piece passes `memory` by one node's edges at most.
    bounds = spent.searchsorted(np.arange(spent[first], spent[last], max(memory, _LEAST_PIECE_BYTES)))
    for start, stop in pairwise(np.union1d(bounds, [last]).tolist()):
        hop = range_hop(graph, kind, into, start, stop)
        x = {name: _inputs(table, hop, name) for name, table in tables.items()}
        out.write(start, layer(Block(hop), x)[kind].numpy())
        del x  # before the next piece's are gathered
    if ranks.size > 1:
        _exchange(out, shares, ranks)


def _exchange(out: ScratchTable, shares: list[int], ranks: Ranks) -> None:
    step = max(1, _SENT_FLOATS // out.width)
    for source, (first, last) in enumerate(pairwise(shares)):
        for start in range(first, last, step):
            stop, is_own = min(start + step, last), source == ranks.rank
            rows = out.read(start, stop) if is_own else buffers.empty((stop - start, out.width))
            ranks.broadcast(rows, source)
            if not is_own:
                out.write(start, rows)


def bytes_before(layer: TypedLayer, graph: Graph, kind: str, into: list[str]) -> Array:
    """[targets + 1]: what the targets before each one take, as if each edge read a row of its own."""

    def row_bytes(node_type: str) -> int:
        return _COPIES * 4 * (layer.in_features[node_type] + layer.out_features) + _NUMBERING_BYTES

    count, by_type = held_count(graph, kind), {name: row_bytes(layer.edge_types[name][0]) for name in into}
    spent = np.arange(count + 1) * (row_bytes(kind) + sum(by_type.values()))  # A target has a sum for each type.
    for name, size in by_type.items():
        spent += size * graph.edge_sets[name].offsets
    return spent


def range_hop(graph: Graph, kind: str, into: list[str], start: int, stop: int) -> Hop:
    nodes = held_nodes(graph, kind, np.arange(start, stop, dtype=node_dtype(graph)))
    targets = {name: Frontier(nodes if name == kind else nodes[:0]) for name in graph.node_sets}
    ranges = dict.fromkeys(graph.edge_sets, (0, 0)) | dict.fromkeys(into, (start, stop))
    relations = [Neighborhoods.of_range(graph, first, last, name) for name, (first, last) in ranges.items()]
    return Hop.join(graph, targets, relations)


def _inputs(table: Table, hop: Hop, kind: str) -> torch.Tensor | Rows:
    if isinstance(table, np.ndarray) and not table.flags.writeable:  # Read in place, all of a map would be resident.
        return torch.from_numpy(gather_mapped(table, hop.sources(kind)))
    return Rows(table, hop.numberings[kind])

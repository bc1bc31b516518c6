"""Exact inference for a stack of typed layers, in bounded memory.

A layer's ordinary `forward` runs on one range of targets at a time, with all of their neighbours, so any typed layer
will do. Its output goes to a file, from which the next layer gathers the rows that each of its ranges reads.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import closing
from itertools import pairwise
from pathlib import Path
from typing import cast

import numpy as np
import torch

from graphmill.gnn.layers.typed import TypedLayer
from graphmill.gnn.models import evaluating
from graphmill.gnn.models.typed import TypedStack
from graphmill.gnn.scratch import FileTable
from graphmill.kernels import buffers
from graphmill.kernels.cpu.jit import Array
from graphmill.sampling import Block, Neighborhoods, Rows
from graphmill.sampling.checks import check_offsets, end_types
from graphmill.sampling.neighborhoods import Frontier, Hop, node_dtype
from graphmill.sampling.rows import Table
from graphmill.store import Graph, PackedMatrix
from graphmill.store.arrays import gather_mapped

_COPIES = 3  # of a piece's rows: as gathered, as multiplied, and idle in the pool of buffers
_NUMBERING_BYTES = 64  # for an edge
_LEAST_PIECE_BYTES = 1 << 20


def fits_whole(model: TypedStack, graph: Graph, tables: Mapping[str, Table], memory: int) -> bool:
    """Whether `infer_by_type` stays within `memory`, beside its results. It widens a packed table whole."""
    widened = sum(4 * len(table) * table.shape[1] for table in tables.values() if isinstance(table, PackedMatrix))
    width = max(layer.out_features for layer in _layers(model))
    sources = sum(graph.node_sets[end_types(graph, edges)[0]].count for edges in graph.edge_sets.values())
    return widened + 4 * width * (graph.num_nodes + sources) <= memory


def infer_in_pieces(
    model: TypedStack, graph: Graph, tables: Mapping[str, Table], memory: int, scratch: Path | None
) -> dict[str, Array]:
    """Every node's output, by type, as read-only maps of files that have no name."""
    for edges in graph.edge_sets.values():
        check_offsets(graph, edges)
    outputs: dict[str, Array] = {}
    with evaluating(model):
        for layer in _layers(model):
            inputs = outputs or tables
            outputs = {kind: _for_type(layer, graph, inputs, kind, memory, scratch) for kind in graph.node_sets}
    buffers.release_idle()
    return outputs


def _layers(model: TypedStack) -> Iterator[TypedLayer]:
    return cast(Iterator[TypedLayer], iter(model.layers))


def _for_type(
    layer: TypedLayer, graph: Graph, tables: Mapping[str, Table], kind: str, memory: int, scratch: Path | None
) -> Array:
    into = [name for name, (_, target) in layer.edge_types.items() if target == kind and name in graph.edge_sets]
    with closing(FileTable(graph.node_sets[kind].count, layer.out_features, layer.out_features, scratch)) as out:
        for start, stop in pairwise(_bounds(layer, graph, kind, into, memory)):
            hop = _hop(graph, kind, into, start, stop)
            x = {name: _inputs(table, hop, name) for name, table in tables.items()}
            out.write(start, layer(Block(hop), x)[kind].numpy())
            del x  # before the next piece's are gathered
        return out.mapped()


def _bounds(layer: TypedLayer, graph: Graph, kind: str, into: list[str], memory: int) -> list[int]:
    """As if each edge read a row of its own. A piece passes `memory` by one node's edges at most."""

    def row_bytes(node_type: str) -> int:
        return _COPIES * 4 * (layer.in_features[node_type] + layer.out_features) + _NUMBERING_BYTES

    count, by_type = graph.node_sets[kind].count, {name: row_bytes(layer.edge_types[name][0]) for name in into}
    spent = np.arange(count + 1) * (row_bytes(kind) + sum(by_type.values()))  # A target has a sum for each type.
    for name, size in by_type.items():
        spent += size * graph.edge_sets[name].offsets
    bounds = spent.searchsorted(np.arange(0, spent[-1], max(memory, _LEAST_PIECE_BYTES)))
    return cast(list[int], np.union1d(bounds, [count]).tolist())


def _hop(graph: Graph, kind: str, into: list[str], start: int, stop: int) -> Hop:
    nodes = np.arange(start, stop, dtype=node_dtype(graph))
    targets = {name: Frontier(nodes if name == kind else nodes[:0]) for name in graph.node_sets}
    ranges = dict.fromkeys(graph.edge_sets, (0, 0)) | dict.fromkeys(into, (start, stop))
    relations = [Neighborhoods.of_range(graph, first, last, name) for name, (first, last) in ranges.items()]
    return Hop.join(graph, targets, relations)


def _inputs(table: Table, hop: Hop, kind: str) -> torch.Tensor | Rows:
    if isinstance(table, np.ndarray) and not table.flags.writeable:  # Read in place, all of a map would be resident.
        return torch.from_numpy(gather_mapped(table, hop.sources(kind)))
    return Rows(table, hop.numberings[kind])

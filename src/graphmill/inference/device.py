"""Exact inference for a stack of layers on the GPU. The layers' outputs stay there, or in pinned host memory."""

from __future__ import annotations

import copy
from collections.abc import Iterator
from dataclasses import replace
from itertools import pairwise

import torch
from torch import Tensor

from graphmill.inference.base import OutputChunk, not_finite
from graphmill.inference.stacks import StackEngine
from graphmill.kernels.gpu.device import free_bytes, precision, upload
from graphmill.kernels.gpu.tables import PlacedTable
from graphmill.layers.graph_layer import GraphLayer
from graphmill.layers.stack import Stack, evaluating
from graphmill.runtime.hardware import Hardware
from graphmill.runtime.modes import RESIDENT
from graphmill.runtime.ranks import Ranks
from graphmill.sampling import Block
from graphmill.sampling.device.block import PIECE_NODES, RangeBlock
from graphmill.sampling.device.placement import Placement, bytes_on_device, can_place, is_on_disk, place_table
from graphmill.sampling.rows import feature_table
from graphmill.store import Graph
from graphmill.support.memory import machine_memory

_PLAIN_FLOATS = 1 << 27  # A layer in plain PyTorch has a row for each edge of a piece, a few times over.


class DeviceEngine(StackEngine):
    """Each rank does the whole of it, which takes less time than to exchange the layers."""

    def __post_init__(self) -> None:
        self.source = replace(self.source, ranks=Ranks())
        super().__post_init__()

    def tensors(self) -> dict[str, Tensor]:
        if placement := inference_placement(self.model, self.shard.own, self.options.hardware):
            return self._by_type(infer_on_device(self.model, self.shard.own, placement)[0].to(self._last.weight.device))
        return super().tensors()

    def own_chunks(self, memory: int | None, embeddings: bool = False) -> Iterator[OutputChunk]:
        graph = self.shard.own
        if placement := inference_placement(self.model, graph, self.options.hardware):
            logits, hidden = infer_on_device(self.model, graph, placement)
            return _chunks(graph, logits, hidden if embeddings else None)
        return super().own_chunks(memory, embeddings)


def inference_bytes(model: Stack, graph: Graph, pinned: bool) -> int:
    """Of the GPU's memory."""
    layers = list(model.graph_layers())
    widest = max(layer.in_features + 2 * layer.out_features for layer in layers)
    piece = 4 * max(3 * widest * min(PIECE_NODES, graph.num_nodes), 4 * min(_PLAIN_FLOATS, widest * graph.num_edges))
    return piece + bytes_on_device(graph, layers[0].in_features + widest, pinned)


def inference_placement(model: Stack, graph: Graph, hardware: Hardware) -> Placement | None:
    """None where the layers have to go through the disk, which is the CPU's work."""
    if not can_place(graph) or is_on_disk(feature_table(graph)):
        return None
    whole, room = inference_bytes(model, graph, False), free_bytes(hardware.device)
    if hardware.mode == RESIDENT and whole < room:
        return Placement(hardware.device)
    fits = whole < machine_memory() // 2 and inference_bytes(model, graph, True) < room
    return Placement(hardware.device, True, min(whole, room // 4)) if fits else None


def infer_on_device(model: Stack, graph: Graph, placement: Placement) -> tuple[Tensor, Tensor]:
    """The logits and the last hidden layer. In fp32, as the products are a small part of the time."""
    from graphmill.layers.device.convolve import has_matrix, over_whole_graph

    features = model.scaler.scaled_table(feature_table(graph))
    layers = [copy.deepcopy(layer).to(placement.device) for layer in model.graph_layers()]
    hidden = table = place_table(graph, features, placement, torch.float32)
    for layer in layers:
        hidden = table
        with evaluating(layer), precision("fp32"):
            if has_matrix(layer):
                table = PlacedTable(over_whole_graph(layer, graph, placement, hidden, placement))
            else:
                table = PlacedTable(_through_host_blocks(layer, graph, placement, hidden))
    torch.cuda.synchronize(placement.device)  # Pinned results are the host's to read from here on.
    return table.rows, (hidden if len(layers) > 1 else table).rows


def _chunks(graph: Graph, logits: Tensor, hidden: Tensor | None) -> Iterator[OutputChunk]:
    for start, stop in pairwise([*range(0, graph.num_nodes, PIECE_NODES), graph.num_nodes]):
        if not (finite := logits[start:stop].isfinite().all(1)).all():
            raise not_finite(graph, graph.ids[start + int(finite.int().argmin())])
        last = None if hidden is None else hidden[start:stop].cpu().numpy()
        yield OutputChunk(start, stop, logits[start:stop].cpu().numpy(), last)


def _through_host_blocks(layer: GraphLayer, graph: Graph, placement: Placement, table: PlacedTable) -> Tensor:
    from graphmill.kernels.gpu.sparse import gather

    out = placement.empty((graph.num_nodes, layer.out_features))
    width = max(layer.in_features * getattr(layer, "heads", 1), layer.projected_features)
    for piece in RangeBlock.pieces(graph, placement, max(1, _PLAIN_FLOATS // width)):
        hoods = piece.on_host()
        rows = gather(table, upload(hoods.sources, placement.device))
        out[piece.start : piece.stop].copy_(layer(Block(hoods, placement.device), rows))
    return out

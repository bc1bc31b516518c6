"""Exact inference for a stack of layers on the GPU.

The layers' outputs stay there, or in pinned host memory; or with `cpu-cuda` nothing is pinned, and pieces are sent.
"""

from __future__ import annotations

import copy
import logging
from collections.abc import Iterator
from dataclasses import replace
from itertools import pairwise
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from graphmill.inference.base import OutputChunk, not_finite
from graphmill.inference.stacks import StackEngine
from graphmill.kernels.gpu import is_out_of_memory
from graphmill.kernels.gpu.device import free_bytes, precision, release_memory, upload
from graphmill.kernels.gpu.tables import PlacedTable
from graphmill.layers.graph_layer import GraphLayer
from graphmill.layers.stack import Stack, evaluating
from graphmill.runtime.hardware import Hardware
from graphmill.runtime.modes import COPYING, CPU_MODE, MODES, PINNED, RESIDENT
from graphmill.runtime.ranks import Ranks
from graphmill.sampling import Block, Neighborhoods, Rows
from graphmill.sampling.device.block import PIECE_NODES, RangeBlock, node_ranges
from graphmill.sampling.device.placement import (
    Placement,
    bytes_on_device,
    can_place,
    is_on_disk,
    place_table,
    released_on_error,
)
from graphmill.sampling.device.stages import send_rows
from graphmill.sampling.rows import Table, feature_table
from graphmill.store import Graph
from graphmill.support.memory import machine_memory

_PLAIN_FLOATS = 1 << 27  # A layer in plain PyTorch has a row for each edge of a piece, a few times over.

log = logging.getLogger("graphmill")

_ran_out: WeakKeyDictionary[Stack, set[str]] = WeakKeyDictionary()  # the modes that no later epoch need try


class DeviceEngine(StackEngine):
    """Each rank does the whole of it, which takes less time than to exchange the layers. So each steps down alone."""

    def __post_init__(self) -> None:
        self._sharing, self.source = self.source.ranks.local_size, replace(self.source, ranks=Ranks())
        super().__post_init__()

    def tensors(self) -> dict[str, Tensor]:
        device, found = self._last.weight.device, self._on_device()
        return self._by_type((found[0] if found else next(iter(super().tensors().values()))).to(device))

    def own_chunks(self, memory: int | None, embeddings: bool = False) -> Iterator[OutputChunk]:
        if found := self._on_device():
            return _chunks(self.shard.own, found[0], found[1] if embeddings else None)
        return super().own_chunks(memory, embeddings)

    def _on_device(self) -> tuple[Tensor, Tensor] | None:
        """None where it is the CPU's work."""
        model, graph, hardware = self.model, self.shard.own, self.options.hardware
        failed = _ran_out.setdefault(model, set())
        modes = [mode for mode in inference_modes(model, graph, hardware, self._sharing) if mode not in failed]
        for mode, lower in pairwise([*modes, CPU_MODE]):
            try:
                with released_on_error():
                    if mode == COPYING:
                        return infer_in_pieces(model, graph, hardware.device)
                    cache = min(inference_bytes(model, graph, RESIDENT), free_bytes(hardware.device) // 4)
                    return infer_on_device(model, graph, Placement(hardware.device, mode == PINNED, cache))
            except Exception as error:
                if not is_out_of_memory(error):
                    raise
            failed.add(mode)
            log.warning(f"inference ran out of memory in {mode}, so it goes on as {lower}")
            release_memory()
        if not self._last.weight.is_cpu:
            self.model = copy.deepcopy(model).cpu()
            super().__post_init__()
        return None


def inference_bytes(model: Stack, graph: Graph, mode: str) -> int:
    """Of the GPU's memory."""
    layers = list(model.graph_layers())
    widest = max(layer.in_features + 2 * layer.out_features for layer in layers)
    piece = 4 * max(3 * widest * min(PIECE_NODES, graph.num_nodes), 4 * min(_PLAIN_FLOATS, widest * graph.num_edges))
    return piece + (0 if mode == COPYING else bytes_on_device(graph, layers[0].in_features + widest, mode == PINNED))


def fits_the_host(model: Stack, graph: Graph, mode: str, sharing: int = 1) -> bool:
    """In half of the machine's memory, among `sharing` ranks that each have a copy."""
    layers = 4 * graph.num_nodes * max(layer.in_features + layer.out_features for layer in model.graph_layers())
    size = {RESIDENT: 0, PINNED: inference_bytes(model, graph, RESIDENT), COPYING: layers}[mode]
    return size * sharing < machine_memory() // 2


def inference_modes(model: Stack, graph: Graph, hardware: Hardware, sharing: int = 1) -> list[str]:
    """Those that fit, from the run's own down. None where the layers have to go through the disk."""
    if not can_place(graph) or is_on_disk(feature_table(graph)):
        return []
    room, modes = free_bytes(hardware.device), MODES[MODES.index(hardware.mode) : -1]
    return [
        one for one in modes if inference_bytes(model, graph, one) < room and fits_the_host(model, graph, one, sharing)
    ]


def infer_in_pieces(model: Stack, graph: Graph, device: torch.device) -> tuple[Tensor, Tensor]:
    """As `infer_on_device`. The host keeps the layers, and sends the rows that each piece of the nodes reads."""
    table: Table = model.scaler.scaled_table(feature_table(graph))
    outputs: list[Tensor] = []
    for layer in (copy.deepcopy(layer).to(device) for layer in model.graph_layers()):
        outputs = [*outputs[-1:], out := torch.empty((graph.num_nodes, layer.out_features), dtype=torch.float32)]
        with evaluating(layer), precision("fp32"):
            for start, stop in node_ranges(graph, _piece_edges(layer)):
                hoods = Neighborhoods.of_range(graph, start, stop)
                out[start:stop].copy_(layer(Block(hoods, device), send_rows(Rows(table, hoods), device)))
        table = out.numpy()
    return outputs[-1], outputs[0]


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
        if not (finite := (rows := logits[start:stop].cpu()).isfinite().all(1)).all():
            raise not_finite(graph, graph.ids[start + int(finite.int().argmin())])
        last = None if hidden is None else hidden[start:stop].cpu().numpy()
        yield OutputChunk(start, stop, rows.numpy(), last)


def _through_host_blocks(layer: GraphLayer, graph: Graph, placement: Placement, table: PlacedTable) -> Tensor:
    from graphmill.kernels.gpu.sparse import gather

    out = placement.empty((graph.num_nodes, layer.out_features))
    for piece in RangeBlock.pieces(graph, placement, _piece_edges(layer)):
        hoods = piece.on_host()
        rows = gather(table, upload(hoods.sources, placement.device))
        out[piece.start : piece.stop].copy_(layer(Block(hoods, placement.device), rows))
    return out


def _piece_edges(layer: GraphLayer) -> int:
    return max(1, _PLAIN_FLOATS // max(layer.in_features * getattr(layer, "heads", 1), layer.projected_features))

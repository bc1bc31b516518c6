"""Any module, in one call on a block of the whole graph. It holds whole layers in memory, on every rank."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from graphmill.inference.base import Engine
from graphmill.kernels import gpu
from graphmill.kernels.cpu.jit import Array
from graphmill.layers.stack import evaluating
from graphmill.sampling import Block, Neighborhoods, Rows
from graphmill.sampling.device.block import DeviceRows, RangeBlock
from graphmill.sampling.device.placement import can_place
from graphmill.sampling.device.stages import choose_placement
from graphmill.sampling.neighborhoods import Hop
from graphmill.sampling.rows import feature_table
from graphmill.store import FEATURES, Graph


@dataclass(eq=False)
class WholeGraphEngine(Engine):
    module: nn.Module
    layers: int
    typed: bool  # Its input and its output are dicts by node type.

    def tables(self) -> dict[str, Array]:
        return {kind: rows.cpu().float().contiguous().numpy() for kind, rows in self.tensors().items()}

    def tensors(self) -> dict[str, Tensor]:
        graph, device = self.source.graph, device_of(self.module)
        block, x = (_typed_block if self.typed else _block)(graph, device)
        with evaluating(self.module):
            out = self.module([block] * self.layers, x)
        return dict(out) if self.typed else {graph.node_type(None): out}


def device_of(module: nn.Module) -> torch.device:
    return next(module.parameters(), torch.empty(0)).device


def _block(graph: Graph, device: torch.device) -> tuple[Block, Any]:
    if gpu.runs_on(device) and can_place(graph):
        block = RangeBlock(graph, choose_placement(graph, device, None), 0, graph.nodes.count)
        return block, DeviceRows(feature_table(graph), block)
    whole = Neighborhoods.of_range(graph, 0, graph.nodes.count)
    x = Rows(feature_table(graph), whole)
    return Block(whole, device), x if device.type == "cpu" else x.to(device)


def _typed_block(graph: Graph, device: torch.device) -> tuple[Block, Any]:
    block, x = Block(Hop.of_whole(graph), device), {}
    for kind, nodes in graph.node_sets.items():
        if (table := nodes.columns.get(FEATURES)) is not None:
            rows = Rows(table, block.hop.numberings[kind])  # type: ignore[arg-type]
            x[kind] = rows if device.type == "cpu" else rows.to(device)
    return block, x

"""The layers whose matrices the GPU builds for itself, from a block that it sampled."""

import torch
from torch import Tensor

from graphmill.kernels import gpu
from graphmill.kernels.gpu import sparse
from graphmill.kernels.gpu.device import product_type
from graphmill.kernels.gpu.tables import Matrix, PlacedTable
from graphmill.layers import ops
from graphmill.layers.base import HostLayer
from graphmill.sampling import Rows
from graphmill.sampling.device.block import PIECE_NODES, DeviceBlock, DeviceRows, RangeBlock
from graphmill.sampling.device.placement import Placement
from graphmill.store import Graph


def has_matrix(layer: HostLayer) -> bool:
    """A subclass with a formula of its own has none."""
    kind = type(layer)
    owner = next(one for one in kind.__mro__ if "adjacency" in vars(one))
    usual = "device_adjacency" in vars(owner) and kind._convolve is HostLayer._convolve
    return usual and not layer.takes_largest and layer.edge_weight is None


def takes(layer: HostLayer, x: object) -> bool:
    return has_matrix(layer) and gpu.takes(layer.weight) and isinstance(x, Tensor | Rows)


def convolve(layer: HostLayer, block: DeviceBlock, x: Tensor | Rows) -> Tensor:
    """Always the sum first: in a sample, few rows are read twice, and a product costs less than a pass over them."""
    dtype, dropout = product_type(layer.weight.dtype), layer.input_dropout if layer.training else 0
    if isinstance(x, DeviceRows) and x.block is block and x.gathered is None and not dropout:
        layer._check_shape(x.table.shape, block.graph.num_nodes)
        table = x.placed(dtype)
    else:
        x = x.tensor().to(layer.weight) if isinstance(x, Rows) else x
        layer._check_shape(x.shape, block.num_src)
        if not block.whole or layer.training or torch.is_grad_enabled():
            mask = ops.draw_activation(False, dropout, block.numbered()[0])
            pooled = ops.aggregate(_matrix(layer, block, False), ops.activate(x, None, mask), layer._has_own_weight)
            out = layer.finish(pooled, block.targets)  # type: ignore[arg-type]
            return layer.add_residual(out, x[: block.num_dst]) if layer.residual else out
        table = PlacedTable(x.contiguous())
    if block.whole and not (layer.training or torch.is_grad_enabled()):
        return over_whole_graph(layer, block.graph, block.placement, table, Placement(block.device))
    return _from_table(layer, block, table, dtype)


def over_whole_graph(
    layer: HostLayer, graph: Graph, edges: Placement, table: PlacedTable, results: Placement
) -> Tensor:
    """In pieces, without a gradient. Every row is read many times, so a layer that narrows them multiplies first."""
    dtype, count, messages = product_type(layer.weight.dtype), graph.num_nodes, None
    if layer.projected_features < layer.in_features:
        messages = results.empty((count, layer.projected_features), dtype)
        for start in range(0, count, PIECE_NODES):
            nodes = torch.arange(start, min(count, start + PIECE_NODES), dtype=torch.int32, device=edges.device)
            messages[start : start + len(nodes)].copy_(ops.linear(sparse.gather(table, nodes, dtype), [layer.weight]))
    out = results.empty((count, layer.out_features), dtype)
    for block in RangeBlock.pieces(graph, edges):
        if messages is None:
            rows = _from_table(layer, block, table, dtype)
        else:
            pooled = sparse.pool(_matrix(layer, block, True), PlacedTable(messages), block.targets, False, dtype)
            x, weight = sparse.gather(table, block.targets, dtype), layer.weight_self
            rows = layer.finish_projected(None if weight is None else ops.linear(x, [weight]), pooled, block.targets)  # type: ignore[arg-type]
            rows = layer.add_residual(rows, x) if layer.residual else rows
        out[block.start : block.stop].copy_(rows)
    return out


def _from_table(layer: HostLayer, block: DeviceBlock, table: PlacedTable, dtype: torch.dtype) -> Tensor:
    pooled = sparse.pool(_matrix(layer, block, True), table, block.targets, layer._has_own_weight, dtype)
    out = layer.finish(pooled, block.targets)  # type: ignore[arg-type]
    return layer.add_residual(out, sparse.gather(table, block.targets, dtype)) if layer.residual else out


def _matrix(layer: HostLayer, block: DeviceBlock, by_node: bool) -> Matrix:
    return layer.device_adjacency(block, block.means(by_node))

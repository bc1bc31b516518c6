"""The layers whose matrices the GPU builds for itself, from a block that it sampled."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from graphmill.kernels import gpu
from graphmill.kernels.gpu import sparse
from graphmill.kernels.gpu.device import product_type
from graphmill.kernels.gpu.tables import Matrix, PlacedTable
from graphmill.layers import GCNConv, GraphLayer, SAGEConv, ops
from graphmill.layers.gin import GINConv
from graphmill.sampling import Rows
from graphmill.sampling.device.block import PIECE_NODES, DeviceBlock, DeviceRows, RangeBlock
from graphmill.sampling.device.placement import Placement
from graphmill.store import Graph


def has_matrix(layer: GraphLayer) -> bool:
    """A subclass with a formula of its own has none."""
    kind = type(layer)
    usual = kind.adjacency in _MATRICES and kind._convolve is GraphLayer._convolve
    return usual and not layer.takes_largest and layer.edge_weight is None


def takes(layer: GraphLayer, x: object) -> bool:
    return has_matrix(layer) and gpu.takes(layer.weight) and isinstance(x, Tensor | Rows)


def convolve(layer: GraphLayer, block: DeviceBlock, x: Tensor | Rows) -> Tensor:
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
    layer: GraphLayer, graph: Graph, edges: Placement, table: PlacedTable, results: Placement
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


def _from_table(layer: GraphLayer, block: DeviceBlock, table: PlacedTable, dtype: torch.dtype) -> Tensor:
    pooled = sparse.pool(_matrix(layer, block, True), table, block.targets, layer._has_own_weight, dtype)
    out = layer.finish(pooled, block.targets)  # type: ignore[arg-type]
    return layer.add_residual(out, sparse.gather(table, block.targets, dtype)) if layer.residual else out


def _matrix(layer: GraphLayer, block: DeviceBlock, by_node: bool) -> Matrix:
    means = Matrix(block.starts, block.stops, block.neighbors if by_node else block.numbered()[1])
    return _MATRICES[type(layer).adjacency](layer, block, means)


def _scales(block: DeviceBlock) -> Tensor:
    """From each target's sample to all of its neighbours."""
    return block.degrees(block.targets) / (block.stops - block.starts).clamp(min=1)


def _sage(layer: SAGEConv, block: DeviceBlock, means: Matrix) -> Matrix:
    return means if layer.aggregation == "mean" else means._replace(weights=block.by_entry(_scales(block)))


def _gcn(_: GCNConv, block: DeviceBlock, means: Matrix) -> Matrix:
    own, theirs = ((1 + block.degrees(nodes)).rsqrt() for nodes in (block.targets, block.neighbors))
    return means._replace(weights=block.by_entry(own * _scales(block)) * theirs, own_weights=own * own)


def _gin(layer: GINConv, block: DeviceBlock, means: Matrix) -> Matrix:
    scales = _scales(block)
    return means._replace(weights=block.by_entry(scales), own_weights=torch.full_like(scales, 1 + layer.eps))


_MATRICES: dict[object, Callable[[Any, DeviceBlock, Matrix], Matrix]] = {
    SAGEConv.adjacency: _sage,
    GCNConv.adjacency: _gcn,
    GINConv.adjacency: _gin,
}

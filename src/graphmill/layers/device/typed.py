"""A typed layer on a hop that the GPU sampled."""

from collections.abc import Mapping

import torch
from torch import Tensor

from graphmill.kernels.cpu.activation import Activation
from graphmill.kernels.gpu import sparse
from graphmill.kernels.gpu.device import product_type
from graphmill.kernels.gpu.tables import PlacedTable
from graphmill.layers import ops
from graphmill.layers.typed import TypedLayer
from graphmill.sampling.device.hops import PaddedHop


def convolve_typed(layer: TypedLayer, hop: PaddedHop, x: Mapping[str, Tensor | PlacedTable]) -> dict[str, Tensor]:
    """`layer.forward` in training, for means and sums. A table has a row for each node, and a tensor one for each
    input row. The masks are drawn in the host's order."""
    dtype, inputs = product_type(torch.float32), dict(x)

    def own_rows(rows: Tensor | PlacedTable, nodes: Tensor) -> Tensor:
        return rows[: len(nodes)] if isinstance(rows, Tensor) else sparse.gather(rows, nodes, dtype)

    for kind in (kind for kind in layer.node_types if kind in x and layer.input_dropout):
        nodes = hop.inputs(kind).nodes
        mask = ops.draw_activation(False, layer.input_dropout, nodes)
        inputs[kind] = ops.activate(own_rows(x[kind], nodes), None, mask)
    out = {}
    for kind, (targets, _) in hop.targets.items():
        at = layer.node_types.index(kind)
        parts, weights = [own_rows(inputs[kind], targets)], [layer.weight_self[at]]
        for name, relation in hop.relations.items():
            if relation.target_type == kind:
                rows = inputs[relation.source_type]
                matrix = hop.matrix(name, isinstance(rows, PlacedTable), layer.aggregation == "sum")
                is_table = isinstance(rows, PlacedTable)
                parts.append(sparse.pool(matrix, rows, None, False, dtype) if is_table else ops.aggregate(matrix, rows))  # type: ignore[arg-type]
                weights.append(layer.relation_weight(name))
        activation = ops.draw_activation(layer.activation == "relu", layer.dropout, targets)
        fused, bias = Activation() if layer.normalisers else activation, layer.bias[at] if layer.bias else None
        z = ops.linear(torch.cat([part.to(dtype) for part in parts], 1), weights, bias, fused)
        z = layer.normalisers[at](z, activation) if layer.normalisers else z
        out[kind] = ops.activate(z, None, Activation(), own_rows(x[kind], targets)) if layer.residual else z
    return out

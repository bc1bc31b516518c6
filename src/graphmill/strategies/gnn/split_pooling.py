"""A layer whose input rows were computed by several ranks. The rows come, and their gradients go back, while the rank
aggregates those that it has."""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from graphmill.kernels import buffers
from graphmill.kernels.cpu import sparse
from graphmill.kernels.cpu.embedding.rows import add_rows
from graphmill.kernels.cpu.jit import Array
from graphmill.kernels.cpu.sparse import Csr
from graphmill.layers import ops
from graphmill.layers.graph_layer import GraphLayer
from graphmill.runtime.ranks import Ranks
from graphmill.sampling import Neighborhoods
from graphmill.strategies.gnn.split_routes import Route


def pool_across(ranks: Ranks, layer: GraphLayer, hoods: Neighborhoods, route: Route, h: Tensor) -> Tensor:
    """What `layer.finish` takes, from the rows `h` of `route.nodes`. A collective, and so is its backward pass."""
    matrix = layer.adjacency(hoods, False)
    matrix = matrix._replace(indices=route.places.take(matrix.indices))
    return _PoolAcross.apply(h, ranks, matrix, route, layer.weight_self is not None)  # type: ignore[no-any-return]


def through_split_layer(ranks: Ranks, layer: GraphLayer, hoods: Neighborhoods, route: Route, h: Tensor) -> Tensor:
    if layer.training and layer.input_dropout:
        h = ops.activate(h, None, ops.draw_activation(False, layer.input_dropout, route.nodes))
    return layer.finish(pool_across(ranks, layer, hoods, route, h), hoods.targets)


class _PoolAcross(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, h: Tensor, ranks: Ranks, matrix: Csr, route: Route, keep_own: bool) -> Tensor:
        ctx.plan = ranks, matrix, route, keep_own
        rows, (computed, width) = h.detach().contiguous().numpy(), h.shape
        received = buffers.empty((int(route.received_counts.sum()), width))
        wait = ranks.start_all_to_all(
            sparse.gather(rows, route.sent), route.sent_counts, route.received_counts, received
        )
        near, far, readers = _near_and_far(matrix, computed)
        pooled = ops.aggregate_table(near, rows, np.arange(matrix.rows, dtype=near.indices.dtype) if keep_own else None)
        wait()
        pooled.numpy()[readers, -width:] += sparse.multiply(far, received)
        return pooled

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        ranks, matrix, route, keep_own = ctx.plan
        incoming, computed = gradient.contiguous().numpy(), len(route.nodes)
        width = incoming.shape[1] // (1 + keep_own)
        offsets, *entries = sparse.transpose(matrix, computed + int(route.received_counts.sum()))
        theirs = sparse.multiply(Csr(offsets[computed:], *entries), incoming[:, -width:])  # type: ignore[arg-type]
        returned = buffers.empty((len(route.sent), width))
        wait = ranks.start_all_to_all(theirs, route.received_counts, route.sent_counts, returned)
        result = sparse.multiply(Csr(offsets[: computed + 1], *entries), incoming[:, -width:])  # type: ignore[arg-type]
        if keep_own:
            result[: len(incoming)] += incoming[:, :width]
        wait()
        add_rows(returned, route.sent.astype(np.int64), result)
        return torch.from_numpy(result), None, None, None, None


def _near_and_far(matrix: Csr, computed: int) -> tuple[Csr, Csr, Array]:
    """The entries in the first `computed` columns; the others, in those rows that have any; and those rows."""
    counts, is_far = np.diff(matrix.offsets), matrix.indices >= computed
    weights = (1 / counts.clip(1)).astype(np.float32).repeat(counts) if matrix.weights is None else matrix.weights
    far_offsets = np.concatenate([[0], np.cumsum(is_far)])[matrix.offsets]
    readers = np.flatnonzero(np.diff(far_offsets))
    near = Csr(matrix.offsets - far_offsets, matrix.indices[~is_far], weights[~is_far])
    far = Csr(np.append(far_offsets[readers], far_offsets[-1]), matrix.indices[is_far] - computed, weights[is_far])
    return near, far, readers

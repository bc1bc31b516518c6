"""Pooling the nodes of whole graphs, under PyG's names."""

import numpy as np
import torch
from torch import Tensor

from graphmill.kernels.cpu.jit import Array
from graphmill.kernels.cpu.sparse import Csr
from graphmill.layers import ops
from graphmill.layers.pooling import PooledColumns, side_by_side
from graphmill.support.errors import InputError


def global_add_pool(x: Tensor, batch: Tensor, size: int | None = None) -> Tensor:
    """The sum of each graph's rows, from [nodes, width] to [graphs, width].

    `batch` has each node's graph, and `size` is the number of graphs: by default the highest in `batch`, plus one.
    """
    return _pool(x, batch, size, "sum")


def global_mean_pool(x: Tensor, batch: Tensor, size: int | None = None) -> Tensor:
    """As `global_add_pool`, with the mean. That of a graph without nodes is zero."""
    return _pool(x, batch, size, "mean")


def global_max_pool(x: Tensor, batch: Tensor, size: int | None = None) -> Tensor:
    """As `global_add_pool`, with each column's largest value. That of a graph without nodes is zero."""
    return _pool(x, batch, size, "amax")


def mean_and_maximum(x: Tensor, starts: Array) -> Tensor:
    """[graphs, 2 * width], where graph g has the rows `starts[g]:starts[g + 1]`."""
    members = Csr(starts, np.arange(len(x), dtype=np.int32))
    return side_by_side([PooledColumns(x, members), PooledColumns(x, members, largest=True)])


def _pool(x: Tensor, batch: Tensor, size: int | None, reduction: str) -> Tensor:
    if x.ndim != 2 or batch.shape != x.shape[:1]:
        raise InputError(f"rows of shape {tuple(x.shape)} cannot be pooled. Give one for each node of `batch`.")
    size = (int(batch.max()) + 1 if len(batch) else 0) if size is None else size
    if torch.compiler.is_compiling() or not ops.has_kernels(x):
        empty = x.new_zeros(size, x.shape[1])
        return empty.scatter_reduce(0, batch[:, None].expand_as(x), x, reduction, include_self=False)
    owners = batch.numpy()
    if len(owners) and not 0 <= owners.min() <= owners.max() < size:
        raise InputError(
            f"`batch` names graphs from {owners.min()} to {owners.max()}. Number them from 0 to {size - 1}."
        )
    starts = np.append(0, np.cumsum(np.bincount(owners, minlength=size)))
    weights = np.ones(len(x), np.float32) if reduction == "sum" else None
    members = Csr(starts, np.argsort(owners, kind="stable").astype(np.int32), weights)
    return side_by_side([PooledColumns(x, members, largest=reduction == "amax")])

"""Differentiable pooling beyond `ops.aggregate`: several sources side by side, and the maximum.

As in `ops`, float32 on the CPU goes to the kernels, and anything else gets the same sums in plain PyTorch.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from graphmill.kernels import buffers
from graphmill.kernels.cpu import sparse
from graphmill.kernels.cpu.jit import Array
from graphmill.kernels.cpu.pooling.maximum import maximum, maximum_gradient
from graphmill.kernels.cpu.sparse import Csr
from graphmill.layers import ops
from graphmill.layers.ops import as_array, has_kernels
from graphmill.sampling.block import to_tensor


class PooledColumns(NamedTuple):
    """Some columns of a layer's pooled input."""

    source: Tensor | Array  # An array is a table that needs no gradient.
    picks: Csr | Array  # A matrix to multiply it by; or rows to copy, which of a tensor are its first ones.
    largest: bool = False  # The maximum over the matrix's entries, in place of the product.

    @property
    def rows(self) -> int:
        return self.picks.rows if isinstance(self.picks, Csr) else len(self.picks)


def side_by_side(parts: Sequence[PooledColumns]) -> Tensor:
    """Each part is written straight into its columns of the result."""
    tensors = list({id(part.source): part.source for part in parts if isinstance(part.source, Tensor)}.values())
    if all(map(has_kernels, tensors)):
        return _SideBySide.apply(parts, torch.is_grad_enabled(), *tensors)  # type: ignore[no-any-return]
    return torch.cat([_plain_part(part) for part in parts], 1)


def first_rows(x: Tensor, count: int) -> Tensor:
    """x[:count], whose gradient does not come from freshly allocated memory."""
    return x if count == len(x) else side_by_side([PooledColumns(x, np.arange(count, dtype=np.int32))])


def entry_tensors(matrix: Csr, like: Tensor) -> tuple[Tensor, Tensor]:
    rows = np.repeat(np.arange(matrix.rows), np.diff(matrix.offsets))
    return to_tensor(rows).to(like.device), to_tensor(matrix.indices).to(like.device)


def _plain_part(part: PooledColumns) -> Tensor:
    x, picks = torch.as_tensor(part.source), part.picks
    if not isinstance(picks, Csr):
        return x[: len(picks)]
    if not part.largest:
        return ops.aggregate(picks, x)
    rows, columns = entry_tensors(picks, x)
    index = rows[:, None].expand(-1, x.shape[1])
    top = x.new_full((picks.rows, x.shape[1]), -torch.inf).scatter_reduce(0, index, x[columns], "amax")
    return top.masked_fill(to_tensor(np.diff(picks.offsets) == 0).to(x.device)[:, None], 0)


class _SideBySide(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, parts: Sequence[PooledColumns], for_gradient: bool, *tensors: Tensor) -> Tensor:
        bounds = np.cumsum([0, *(part.source.shape[1] for part in parts)])
        out, places = buffers.empty((parts[0].rows, int(bounds[-1]))), [id(tensor) for tensor in tensors]
        ctx.shapes, ctx.parts = [tensor.shape for tensor in tensors], []
        for (source, picks, largest), first, last in zip(parts, bounds, bounds[1:], strict=False):
            table, columns, winners = (
                as_array(source) if isinstance(source, Tensor) else source,
                out[:, first:last],
                None,
            )
            wanted = for_gradient and isinstance(source, Tensor) and source.requires_grad
            if not isinstance(picks, Csr):
                sparse.gather(table, picks, columns) if table is source else np.copyto(columns, table[: len(picks)])
            elif not largest:
                sparse.multiply(picks, table, columns)
            else:
                winners = buffers.empty(columns.shape if wanted else (0, 0))
                maximum(picks, table, columns, winners)
            if wanted:
                ctx.parts.append((places.index(id(source)), picks, slice(first, last), winners))
        return torch.from_numpy(out)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        incoming = as_array(gradient)
        sums: dict[int, Array] = {}
        # Copied rows come last, so that they are added to a sum which a product has filled.
        for place, picks, columns, winners in sorted(ctx.parts, key=lambda part: not isinstance(part[1], Csr)):
            rows, width = ctx.shapes[place]
            if not isinstance(picks, Csr):
                term = incoming[:, columns]
                if place not in sums:
                    sums[place] = buffers.empty((rows, width))
                    sums[place].fill(0)
            elif winners is None:
                term = sparse.multiply(ops.transposed(picks, rows), incoming[:, columns])
            else:
                term = maximum_gradient(picks, winners, incoming[:, columns], rows)
            if sums.setdefault(place, term) is not term:
                ops.add_into(sums[place], term)
        return None, None, *(torch.from_numpy(sums[at]) if at in sums else None for at in range(len(ctx.shapes)))

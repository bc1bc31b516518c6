"""Differentiable pooling beyond `ops.aggregate`: several sources side by side, the maximum, and attention.

As in `ops`, float32 on the CPU goes to the kernels, and anything else gets the same sums in plain PyTorch.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable

from graphmill.kernels import buffers
from graphmill.kernels.cpu import sparse
from graphmill.kernels.cpu.activation import Activation
from graphmill.kernels.cpu.jit import Array
from graphmill.kernels.cpu.pooling import attention
from graphmill.kernels.cpu.pooling.attention import NO_QUERIES, Heads
from graphmill.kernels.cpu.pooling.attention_gradients import attention_gradients
from graphmill.kernels.cpu.pooling.heads import gradient_by_head, linear_by_head
from graphmill.kernels.cpu.pooling.maximum import maximum, maximum_gradient
from graphmill.kernels.cpu.sparse import Csr
from graphmill.layers import ops
from graphmill.layers.ops import as_array, before_activation, has_kernels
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


def attend(
    matrix: Csr, x: Tensor | Array, queries: Tensor | None, vectors: Tensor, heads: Heads, mask: Activation
) -> Tensor:
    """See `kernels.cpu.pooling.attention`."""
    if not isinstance(x, Tensor) or has_kernels(x):
        return _Attend.apply(x, queries, vectors, matrix, heads, mask)  # type: ignore[no-any-return]
    rows, columns, firsts = *_entries(matrix, x), to_tensor(matrix.offsets[:-1]).to(x.device)
    values = x[columns].unflatten(1, (-1, heads.width)).expand(-1, heads.number, -1)
    if queries is None:
        scores = F.leaky_relu((values * vectors[0] + values[firsts][rows] * vectors[1]).sum(2), heads.slope)
    else:
        scores = (F.leaky_relu(values + queries[rows].view_as(values), heads.slope) * vectors[0]).sum(2)
    scores = scores if heads.attends_own else scores.index_fill(0, firsts, -torch.inf)
    floor = scores.new_full((matrix.rows, heads.number), torch.finfo(x.dtype).min)
    powers = (scores - floor.scatter_reduce(0, rows[:, None].expand_as(scores), scores.detach(), "amax")[rows]).exp()
    shares = powers / torch.zeros_like(floor).index_add(0, rows, powers).clamp(min=1)[rows]
    messages = (values * F.dropout(shares, mask.dropout)[:, :, None]).flatten(1)
    return x.new_zeros(matrix.rows, messages.shape[1]).index_add(0, rows, messages)


def linear_by_heads(x: Tensor, weight: Tensor, bias: Tensor | None, activation: Activation) -> Tensor:
    """activation(each head's part of x @ weight[head] + bias), for a weight of [heads, inputs, outputs]."""
    if not has_kernels(x):
        z = torch.einsum("rhi,hio->rho", x.unflatten(1, (len(weight), -1)), weight)
        return ops.activate(z.flatten(1), bias, activation)
    if activation.dropout and not activation.relu:  # Only after a ReLU does the output reveal the mask.
        return ops.activate(linear_by_heads(x, weight, None, Activation()), bias, activation)
    return _LinearByHeads.apply(x, weight, bias, activation)  # type: ignore[no-any-return]


def _entries(matrix: Csr, like: Tensor) -> tuple[Tensor, Tensor]:
    rows = np.repeat(np.arange(matrix.rows), np.diff(matrix.offsets))
    return to_tensor(rows).to(like.device), to_tensor(matrix.indices).to(like.device)


def _plain_part(part: PooledColumns) -> Tensor:
    x, picks = torch.as_tensor(part.source), part.picks
    if not isinstance(picks, Csr):
        return x[: len(picks)]
    if not part.largest:
        return ops.aggregate(picks, x)
    rows, columns = _entries(picks, x)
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
                term = sparse.multiply(sparse.transpose(picks, rows), incoming[:, columns])
            else:
                term = maximum_gradient(picks, winners, incoming[:, columns], rows)
            if sums.setdefault(place, term) is not term:
                sums[place][: len(term)] += term
        return None, None, *(torch.from_numpy(sums[at]) if at in sums else None for at in range(len(ctx.shapes)))


class _Attend(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor | Array,
        queries: Tensor | None,
        vectors: Tensor,
        matrix: Csr,
        heads: Heads,
        mask: Activation,
    ) -> Tensor:
        ctx.save_for_backward(x if isinstance(x, Tensor) else None, queries, vectors)
        ctx.matrix, ctx.heads, ctx.table = matrix, heads, None if isinstance(x, Tensor) else x
        out, ctx.softmax = attention.attend(matrix, *_Attend.arrays(x, queries, vectors), heads, mask)
        return torch.from_numpy(out)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        x, queries, vectors = ctx.saved_tensors
        arrays, wanted = _Attend.arrays(ctx.table if x is None else x, queries, vectors), ctx.needs_input_grad
        results = attention_gradients(ctx.matrix, *arrays, ctx.heads, ctx.softmax, as_array(gradient), wanted[0])
        gradients = (torch.from_numpy(one) if needed else None for one, needed in zip(results, wanted, strict=False))
        return *gradients, None, None, None

    @staticmethod
    def arrays(x: Tensor | Array, queries: Tensor | None, vectors: Tensor) -> tuple[Array, Array, Array]:
        table = as_array(x) if isinstance(x, Tensor) else x
        return table, NO_QUERIES if queries is None else as_array(queries), as_array(vectors)


class _LinearByHeads(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, activation: Activation) -> Tensor:
        output = torch.from_numpy(linear_by_head(as_array(x), as_array(weight), as_array(bias), activation))
        ctx.save_for_backward(x, weight, output if activation.relu else None)
        ctx.activation = activation
        return output

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, output = ctx.saved_tensors
        gated, for_x = before_activation(gradient, output, ctx.activation), None
        if ctx.needs_input_grad[0]:
            for_x = torch.from_numpy(linear_by_head(gated, as_array(weight).transpose(0, 2, 1)))
        for_weight, for_bias = map(torch.from_numpy, gradient_by_head(as_array(x), gated, len(weight)))
        return for_x, for_weight, for_bias if ctx.needs_input_grad[2] else None, None

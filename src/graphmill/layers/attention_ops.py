"""Differentiable attention. As in `ops`, float32 on the CPU goes to the kernels, and the rest to plain PyTorch."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable

from graphmill.kernels.cpu import dense
from graphmill.kernels.cpu.activation import Activation
from graphmill.kernels.cpu.jit import Array
from graphmill.kernels.cpu.pooling import attention
from graphmill.kernels.cpu.pooling.attention import NO_QUERIES, Heads
from graphmill.kernels.cpu.pooling.attention_gradients import attention_gradients, whole_gradient
from graphmill.kernels.cpu.pooling.heads import gradient_by_head, linear_by_head
from graphmill.kernels.cpu.sparse import Csr
from graphmill.layers import ops
from graphmill.layers.ops import as_array, before_activation, has_kernels
from graphmill.layers.pooling import entry_tensors
from graphmill.sampling.block import to_tensor


def attend(
    matrix: Csr, x: Tensor | Array, queries: Tensor | None, vectors: Tensor, heads: Heads, mask: Activation
) -> Tensor:
    """See `kernels.cpu.pooling.attention`."""
    if not isinstance(x, Tensor) or has_kernels(x):
        return _Attend.apply(x, queries, vectors, matrix, heads, mask)  # type: ignore[no-any-return]
    rows, columns, firsts = *entry_tensors(matrix, x), to_tensor(matrix.offsets[:-1]).to(x.device)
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


def project_and_attend(
    matrix: Csr, x: Tensor, weight: Tensor, queries: Tensor | None, vectors: Tensor, heads: Heads, mask: Activation
) -> Tensor:
    """`attend` on `x @ weight` in narrow arithmetic, for an x that needs no gradient.

    Both passes are bound by memory. So the product is kept as bfloat16, and its gradient is never stored whole.
    """
    return _ProjectAndAttend.apply(weight, queries, vectors, x, matrix, heads, mask)  # type: ignore[no-any-return]


def linear_by_heads(x: Tensor, weight: Tensor, bias: Tensor | None, activation: Activation) -> Tensor:
    """activation(each head's part of x @ weight[head] + bias), for a weight of [heads, inputs, outputs]."""
    if not has_kernels(x):
        z = torch.einsum("rhi,hio->rho", x.unflatten(1, (len(weight), -1)), weight)
        return ops.activate(z.flatten(1), bias, activation)
    if activation.dropout and not activation.relu:  # Only after a ReLU does the output reveal the mask.
        return ops.activate(linear_by_heads(x, weight, None, Activation()), bias, activation)
    return _LinearByHeads.apply(x, weight, bias, activation)  # type: ignore[no-any-return]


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
        for_rows, *results = attention_gradients(ctx.matrix, *arrays, ctx.heads, ctx.softmax, as_array(gradient))
        results.insert(
            0, whole_gradient(for_rows(), arrays[0].shape, len(ctx.matrix.indices)) if wanted[0] else NO_QUERIES
        )
        gradients = (torch.from_numpy(one) if needed else None for one, needed in zip(results, wanted, strict=False))
        return *gradients, None, None, None

    @staticmethod
    def arrays(x: Tensor | Array, queries: Tensor | None, vectors: Tensor) -> tuple[Array, Array, Array]:
        table = as_array(x) if isinstance(x, Tensor) else x
        return table, NO_QUERIES if queries is None else as_array(queries), as_array(vectors)


class _ProjectAndAttend(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        weight: Tensor,
        queries: Tensor | None,
        vectors: Tensor,
        x: Tensor,
        matrix: Csr,
        heads: Heads,
        mask: Activation,
    ) -> Tensor:
        ctx.save_for_backward(x, queries, vectors)
        ctx.matrix, ctx.heads, ctx.table = matrix, heads, dense.linear_to_bfloat16(as_array(x), as_array(weight))
        out, ctx.softmax = attention.attend(matrix, *_Attend.arrays(ctx.table, queries, vectors), heads, mask)
        return torch.from_numpy(out)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        x, queries, vectors = ctx.saved_tensors
        arrays = _Attend.arrays(ctx.table, queries, vectors)
        for_rows, *results = attention_gradients(ctx.matrix, *arrays, ctx.heads, ctx.softmax, as_array(gradient))
        results.insert(0, dense.streamed_weight_gradient(as_array(x), for_rows(), ctx.table.shape[1]))
        gradients = (
            torch.from_numpy(one) if needed else None
            for one, needed in zip(results, ctx.needs_input_grad, strict=False)
        )
        return *gradients, None, None, None, None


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

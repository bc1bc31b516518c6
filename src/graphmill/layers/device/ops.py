"""The Triton kernels as differentiable operations, behind those of `layers.ops`."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from graphmill.kernels.cpu.activation import Activation
from graphmill.kernels.cpu.sparse import Csr
from graphmill.kernels.gpu import activation as activation_kernels
from graphmill.kernels.gpu import sparse
from graphmill.kernels.gpu.device import product_type, upload
from graphmill.kernels.gpu.tables import Matrix, PlacedTable


def aggregate(matrix: Csr | Matrix, x: Tensor, keep_own: bool) -> Tensor:
    if isinstance(matrix, Csr):
        offsets, weights = upload(matrix.offsets, x.device), matrix.weights
        entries = upload(matrix.indices, x.device), None if weights is None else upload(weights, x.device)
        matrix = Matrix(offsets[:-1], offsets[1:], *entries)
    return _Aggregate.apply(x.contiguous(), matrix, keep_own)  # type: ignore[no-any-return]


def linear(x: Tensor, weights: Sequence[Tensor], bias: Tensor | None, activation: Activation) -> Tensor:
    """The product is cuBLAS's. The result has the type of x, so layers in plain PyTorch never meet two types."""
    dtype, weight = product_type(x.dtype), weights[0] if len(weights) == 1 else torch.cat(list(weights))
    return activate(x.to(dtype) @ weight.to(dtype), bias, activation, None).to(x.dtype)


def activate(x: Tensor, bias: Tensor | None, activation: Activation, addend: Tensor | None) -> Tensor:
    if bias is None and addend is None and not (activation.relu or activation.dropout):
        return x
    key, nodes = (activation.key, activation.nodes) if activation.dropout else (None, None)
    if nodes is not None and not isinstance(nodes, Tensor):  # The block is on the host.
        key, nodes = torch.full((1,), int(activation.key), device=x.device), upload(nodes, x.device)  # type: ignore[assignment]
    extra = None if addend is None else addend.contiguous()
    return _Activate.apply(x.contiguous(), bias, extra, activation.relu, activation.dropout, key, nodes)  # type: ignore[no-any-return]


class _Aggregate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, matrix: Matrix, keep_own: bool) -> Tensor:
        ctx.matrix, ctx.keep_own, ctx.count = matrix, keep_own, len(x)
        return sparse.pool(matrix, PlacedTable(x), None, keep_own, x.dtype)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return sparse.pool_backward(ctx.matrix, gradient.contiguous(), ctx.keep_own, ctx.count), None, None


class _Activate(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        bias: Tensor | None,
        addend: Tensor | None,
        relu: bool,
        dropout: float,
        keys: Tensor | None,
        nodes: Tensor | None,
    ) -> Tensor:
        output = activation_kernels.activate(x, addend, bias, relu, dropout, keys, nodes)
        ctx.save_for_backward(output if relu else None)
        ctx.mask = dropout, keys, nodes
        return output

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (output,), dropout, gradient = ctx.saved_tensors, ctx.mask[0], gradient.contiguous()
        for_bias = None
        if output is not None:
            gradient, for_bias = activation_kernels.gate(gradient, output, 1 / (1 - dropout))
        elif dropout:
            gradient = activation_kernels.activate(gradient, None, None, False, *ctx.mask)
        _, has_bias, has_addend, *_ = ctx.needs_input_grad
        if has_bias and for_bias is None:
            for_bias = gradient.sum(0, dtype=torch.float32)
        return gradient, for_bias if has_bias else None, gradient if has_addend else None, None, None, None, None

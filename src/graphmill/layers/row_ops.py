"""Differentiable operations on rows, without edges. As in `ops`, the CPU's versions keep clear of PyTorch's threads,
whose number would also decide how a norm and its gradient round."""

from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable

from graphmill.kernels import buffers
from graphmill.kernels.cpu.activation import gate
from graphmill.kernels.cpu.jit import Array
from graphmill.layers.ops import as_array, has_kernels

_EPSILON, _MOMENTUM = 1e-5, 0.1  # as PyTorch's


def with_relu(z: Tensor) -> Tensor:
    """[z | relu(z)]"""
    return _WithRelu.apply(z) if has_kernels(z) else torch.cat([z, z.relu()], 1)


def layer_norm(x: Tensor, gain: Tensor) -> Tensor:
    """Each row with mean 0 and deviation 1, times `gain`. The bias is left to the activation that follows."""
    return _Norm.apply(x, gain, None) if has_kernels(x) else F.layer_norm(x, gain.shape, gain, eps=_EPSILON)


def batch_norm(x: Tensor, gain: Tensor, running_mean: Tensor, running_var: Tensor) -> Tensor:
    """The same for each column, as in training: the running statistics move towards the batch's."""
    if has_kernels(x):
        return _Norm.apply(x, gain, (running_mean, running_var))  # type: ignore[no-any-return]
    return F.batch_norm(x, running_mean, running_var, gain, None, True, _MOMENTUM, _EPSILON)


class _WithRelu(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, z: Tensor) -> Tensor:
        ctx.save_for_backward(z)
        rows, width = z.shape
        out = buffers.empty((rows, 2 * width))
        out[:, :width] = as_array(z)
        np.maximum(as_array(z), np.float32(0), out=out[:, width:])
        return torch.from_numpy(out)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        z, incoming = as_array(ctx.saved_tensors[0]), as_array(gradient)
        result = gate(np.ascontiguousarray(incoming[:, z.shape[1] :]), z, 1)
        result += incoming[:, : z.shape[1]]
        return torch.from_numpy(result)


class _Norm(torch.autograd.Function):
    """Within each row; or with `running` statistics, within each column."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, gain: Tensor, running: tuple[Tensor, Tensor] | None) -> Tensor:
        rows, ctx.mean = as_array(x), _column_means if running else _row_means
        centre = ctx.mean(rows)
        unit = np.subtract(rows, centre, out=buffers.empty(rows.shape))
        variance = ctx.mean(unit, unit)
        if running:
            for kept, new in zip(running, (centre, variance * len(rows) / (len(rows) - 1)), strict=True):
                kept.numpy()[:] += _MOMENTUM * (new - kept.numpy())
        ctx.inverse = 1 / np.sqrt(variance + np.float32(_EPSILON))
        unit *= ctx.inverse
        ctx.save_for_backward(torch.from_numpy(unit), gain)
        return torch.from_numpy(np.multiply(unit, as_array(gain), out=buffers.empty(rows.shape)))

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor, None]:
        unit, gain, incoming = *map(as_array, ctx.saved_tensors), as_array(gradient)
        for_x = np.multiply(incoming, gain, out=buffers.empty(unit.shape))
        mean, along = ctx.mean(for_x), ctx.mean(for_x, unit)
        for_x -= np.multiply(unit, along, out=buffers.empty(unit.shape))
        for_x -= mean
        for_x *= ctx.inverse
        return torch.from_numpy(for_x), torch.from_numpy(np.einsum("ij,ij->j", incoming, unit)), None


def _row_means(*factors: Array) -> Array:
    """Of their product: [rows, 1]."""
    sums: Array = np.einsum(",".join(["ij"] * len(factors)) + "->i", *factors)
    return sums[:, None] / np.float32(factors[0].shape[1])


def _column_means(*factors: Array) -> Array:
    """Added in float64, since a batch may have a million rows."""
    sums: Array = np.einsum(",".join(["ij"] * len(factors)) + "->j", *factors, dtype=np.float64)
    return (sums / len(factors[0])).astype(np.float32)

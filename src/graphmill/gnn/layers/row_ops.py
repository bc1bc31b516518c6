"""Differentiable operations within each row. As in `ops`, the CPU's versions keep clear of PyTorch's threads, whose
number would also decide how a layer norm's gradient rounds."""

from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable

from graphmill.gnn.layers.ops import as_array, has_kernels
from graphmill.kernels import buffers
from graphmill.kernels.cpu.activation import gate

_EPSILON = 1e-5


def with_relu(z: Tensor) -> Tensor:
    """[z | relu(z)]"""
    return _WithRelu.apply(z) if has_kernels(z) else torch.cat([z, z.relu()], 1)


def layer_norm(x: Tensor, gain: Tensor) -> Tensor:
    """Each row with mean 0 and deviation 1, times `gain`. The bias is left to the activation that follows."""
    return _LayerNorm.apply(x, gain) if has_kernels(x) else F.layer_norm(x, gain.shape, gain, eps=_EPSILON)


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


class _LayerNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, gain: Tensor) -> Tensor:
        rows, width = as_array(x), np.float32(x.shape[1])
        unit = np.subtract(rows, np.einsum("ij->i", rows)[:, None] / width, out=buffers.empty(rows.shape))
        ctx.inverse = 1 / np.sqrt(np.einsum("ij,ij->i", unit, unit)[:, None] / width + np.float32(_EPSILON))
        unit *= ctx.inverse
        ctx.save_for_backward(torch.from_numpy(unit), gain)
        return torch.from_numpy(np.multiply(unit, as_array(gain), out=buffers.empty(rows.shape)))

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor]:
        unit, gain, incoming = *map(as_array, ctx.saved_tensors), as_array(gradient)
        width = np.float32(len(gain))
        for_x = np.multiply(incoming, gain, out=buffers.empty(unit.shape))
        mean, along = np.einsum("ij->i", for_x) / width, np.einsum("ij,ij->i", for_x, unit) / width
        for_x -= np.multiply(unit, along[:, None], out=buffers.empty(unit.shape))
        for_x -= mean[:, None]
        for_x *= ctx.inverse
        return torch.from_numpy(for_x), torch.from_numpy(np.einsum("ij,ij->j", incoming, unit))

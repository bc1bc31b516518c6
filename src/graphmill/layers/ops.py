"""The kernels as differentiable operations.

Float32 tensors on the CPU go to its kernels, and floats on a GPU to Triton's. The rest get plain PyTorch's sums.
On the CPU no large PyTorch operation is used, because its threads would spin on the cores for a while afterwards.
"""

import weakref
from collections.abc import Sequence
from types import ModuleType
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable

from graphmill.kernels import buffers, gpu
from graphmill.kernels.cpu import activation as activation_kernels
from graphmill.kernels.cpu import dense, sparse
from graphmill.kernels.cpu.activation import NO_BIAS, Activation
from graphmill.kernels.cpu.gated import gated_weight_gradient
from graphmill.kernels.cpu.jit import Array
from graphmill.kernels.cpu.layer import aggregate_and_multiply
from graphmill.kernels.cpu.sparse import Csr
from graphmill.kernels.gpu.tables import Matrix
from graphmill.sampling.block import to_tensor
from graphmill.sampling.device.static_inputs import mask_key
from graphmill.support.threads import parallel_ranges

_ADDED_FLOATS = 1 << 17
_transposes: dict[int, tuple[Array, Csr]] = {}


def draw_activation(relu: bool, dropout: float, nodes: Array | Tensor) -> Activation:
    """The mask's key comes from PyTorch's generator, so `torch.manual_seed` governs it like any other dropout."""
    if not dropout:
        return Activation(relu)
    if isinstance(nodes, Tensor):  # Those of a block on the GPU, where the key is too.
        return Activation(relu, dropout, mask_key(nodes.device), nodes)  # type: ignore[arg-type]
    return Activation.with_dropout(relu, dropout, int(torch.randint(2**62, (), device="cpu")), nodes)


def aggregate(matrix: Csr | Matrix, x: Tensor, keep_own: bool = False) -> Tensor:
    """matrix @ x; with `keep_own`, [x[:rows] | matrix @ x]."""
    if gpu.takes(x) or not isinstance(matrix, Csr):
        return _on_gpu().aggregate(matrix, x, keep_own)  # type: ignore[no-any-return]
    if has_kernels(x):
        return _Aggregate.apply(x, matrix, keep_own)  # type: ignore[no-any-return]
    counts = np.diff(matrix.offsets)
    rows = np.repeat(np.arange(matrix.rows), counts)
    weights = to_tensor(1 / counts[rows] if matrix.weights is None else matrix.weights).to(x)
    messages = x[to_tensor(matrix.indices).to(x.device)] * weights[:, None]
    pooled = x.new_zeros(matrix.rows, x.shape[1]).index_add(0, to_tensor(rows).to(x.device), messages)
    return torch.cat([x[: matrix.rows], pooled], 1) if keep_own else pooled


def aggregate_table(matrix: Csr, table: Array, own_rows: Array | None) -> Tensor:
    """matrix @ table, or [table[own_rows] | matrix @ table], for a table that needs no gradient."""
    if own_rows is None:
        return torch.from_numpy(sparse.multiply(matrix, table))
    width = table.shape[1]
    out = buffers.empty((matrix.rows, 2 * width))
    sparse.gather(table, own_rows, out[:, :width])
    sparse.multiply(matrix, table, out[:, width:])
    return torch.from_numpy(out)


def layer_on_table(
    matrix: Csr,
    table: Array,
    own_rows: Array | None,
    weights: Sequence[Tensor],
    bias: Tensor | None,
    activation: Activation,
    narrow: bool,
) -> Tensor:
    """`linear(aggregate_table(...), ...)` in one pass, for weights that have kernels."""
    if not torch.is_grad_enabled():
        given = _stacked(weights), as_array(bias), activation, narrow
        return torch.from_numpy(aggregate_and_multiply(matrix, table, own_rows, *given))
    if activation.dropout and not activation.relu:
        return activate(layer_on_table(matrix, table, own_rows, weights, None, Activation(), narrow), bias, activation)
    return _LayerOnTable.apply((matrix, table, own_rows), bias, activation, narrow, *weights)  # type: ignore[no-any-return]


def linear(
    x: Tensor,
    weights: Sequence[Tensor],
    bias: Tensor | None = None,
    activation: Activation | None = None,
    narrow: bool = False,
) -> Tensor:
    """activation(x @ cat(weights) + bias). If `narrow`, the CPU multiplies 16-bit integers where that pays."""
    activation = activation or Activation()
    if gpu.takes(x):
        return _on_gpu().linear(x, weights, bias, activation)  # type: ignore[no-any-return]
    if not (has_kernels(x) and all(map(has_kernels, weights))):
        return activate(x @ torch.cat(list(weights)), bias, activation)
    if activation.dropout and not activation.relu:  # Only after a ReLU does the output reveal the mask.
        return activate(linear(x, weights, narrow=narrow), bias, activation)
    return _Linear.apply(x, bias, activation, narrow, *weights)  # type: ignore[no-any-return]


def project(x: Tensor, count: int, weight_self: Tensor, weight: Tensor, narrow: bool) -> tuple[Tensor, Tensor]:
    """(x[:count] @ weight_self, x @ weight). Apart, each would give all of x a gradient, and those would be added."""
    if not (has_kernels(x) and has_kernels(weight)):
        return linear(x[:count], [weight_self]), linear(x, [weight])
    return _Project.apply(x, weight_self, weight, count, narrow)  # type: ignore[no-any-return]


def activate(x: Tensor, bias: Tensor | None, activation: Activation, addend: Tensor | None = None) -> Tensor:
    """activation(x + addend + bias)"""
    if has_kernels(x):
        return _Activate.apply(x, bias, activation, addend)  # type: ignore[no-any-return]
    if gpu.takes(x):
        return _on_gpu().activate(x, bias, activation, addend)  # type: ignore[no-any-return]
    for term in addend, bias:
        x = x if term is None else x + term
    return F.dropout(x.relu() if activation.relu else x, activation.dropout)


def _on_gpu() -> ModuleType:
    from graphmill.layers.device import ops  # It loads Triton.

    return ops


def keep_transpose(offsets: Array, indices: Array, columns: int) -> None:
    """Of the matrix of means over these very arrays, which every step multiplies by, for as long as they live."""
    _transposes[id(offsets)] = indices, sparse.transpose(Csr(offsets, indices), columns)
    weakref.finalize(offsets, _transposes.pop, id(offsets), None)


def transposed(matrix: Csr, columns: int) -> Csr:
    kept = _transposes.get(id(matrix.offsets)) if matrix.weights is None else None
    return kept[1] if kept and kept[0] is matrix.indices else sparse.transpose(matrix, columns)


def has_kernels(x: Tensor) -> bool:
    return x.is_cpu and x.dtype == torch.float32


def add_into(sums: Array, rows: Array) -> None:
    """sums[: len(rows)] += rows"""
    parallel_ranges(
        lambda a, b: np.add(sums[a:b], rows[a:b], out=sums[a:b]), len(rows), _ADDED_FLOATS // rows.shape[1] + 1
    )


def as_array(x: Tensor | None) -> Array:
    return NO_BIAS if x is None else x.detach().contiguous().numpy()


def _stacked(weights: Sequence[Tensor]) -> Array:
    return as_array(weights[0]) if len(weights) == 1 else np.concatenate([as_array(weight) for weight in weights])


def before_activation(gradient: Tensor, output: Tensor, activation: Activation) -> Array:
    """The gradient before an activation, from the one after it."""
    if activation.relu:
        return activation_kernels.gate(as_array(gradient), as_array(output), 1 / (1 - activation.dropout))
    return (
        activation_kernels.activate(as_array(gradient), NO_BIAS, activation)
        if activation.dropout
        else as_array(gradient)
    )


class _Aggregate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, matrix: Csr, keep_own: bool) -> Tensor:
        ctx.matrix, ctx.keep_own, ctx.shape = matrix, keep_own, x.shape
        own_rows = np.arange(matrix.rows, dtype=matrix.indices.dtype) if keep_own else None
        return aggregate_table(matrix, as_array(x), own_rows)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        rows, width = ctx.shape
        incoming = as_array(gradient)
        result = sparse.multiply(transposed(ctx.matrix, rows), incoming[:, -width:])
        if ctx.keep_own:
            add_into(result, incoming[:, :width])
        return torch.from_numpy(result), None, None


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, bias: Tensor | None, activation: Activation, narrow: bool, *weights: Tensor
    ) -> Tensor:
        output = torch.from_numpy(dense.linear(as_array(x), _stacked(weights), as_array(bias), activation, narrow))
        # Without a ReLU the output is not needed again, and the caller may change it in place.
        ctx.save_for_backward(x, output if activation.relu else None, *weights)
        ctx.activation, ctx.narrow = activation, narrow
        return output

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        x, output, *weights = ctx.saved_tensors
        for_x = None
        if ctx.needs_input_grad[0]:
            for_x = torch.from_numpy(
                dense.linear(
                    before_activation(gradient, output, ctx.activation), _stacked(weights).T, narrow=ctx.narrow
                )
            )
        if output is None:
            for_weight, for_bias = dense.weight_gradient(as_array(x), as_array(gradient), ctx.narrow)
        else:
            scale = 1 / (1 - ctx.activation.dropout)
            for_weight, for_bias = gated_weight_gradient(
                as_array(x), as_array(gradient), as_array(output), scale, ctx.narrow
            )
        for_weights = torch.from_numpy(for_weight).split([len(weight) for weight in weights])
        return for_x, torch.from_numpy(for_bias) if ctx.needs_input_grad[1] else None, None, None, *for_weights


class _LayerOnTable(_Linear):
    @staticmethod
    def forward(
        ctx: Any, rows: Any, bias: Tensor | None, activation: Activation, narrow: bool, *weights: Tensor
    ) -> Tensor:
        (matrix, table, own_rows), weight = rows, _stacked(weights)
        x = buffers.empty((matrix.rows, len(weight)))
        output = torch.from_numpy(
            aggregate_and_multiply(matrix, table, own_rows, weight, as_array(bias), activation, narrow, x)
        )
        ctx.save_for_backward(torch.from_numpy(x), output if activation.relu else None, *weights)
        ctx.activation, ctx.narrow = activation, narrow
        return output


class _Project(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight_self: Tensor, weight: Tensor, count: int, narrow: bool
    ) -> tuple[Tensor, ...]:
        ctx.save_for_backward(x, weight_self, weight)
        ctx.narrow, pairs = narrow, ((x[:count], weight_self), (x, weight))
        return tuple(torch.from_numpy(dense.linear(*map(as_array, pair), narrow=narrow)) for pair in pairs)  # type: ignore[arg-type, misc]

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *incoming: Tensor) -> tuple[Tensor | None, ...]:
        (x, *weights), gradients, for_x = map(as_array, ctx.saved_tensors), list(map(as_array, incoming)), None
        if ctx.needs_input_grad[0]:
            own, for_x = (dense.linear(g, w.T, narrow=ctx.narrow) for g, w in zip(gradients, weights, strict=True))
            add_into(for_x, own)
        for_weights = (torch.from_numpy(dense.weight_gradient(x[: len(g)], g, ctx.narrow)[0]) for g in gradients)
        return None if for_x is None else torch.from_numpy(for_x), *for_weights, None, None


class _Activate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, bias: Tensor | None, activation: Activation, addend: Tensor | None) -> Tensor:
        extra = None if addend is None else as_array(addend)
        output = torch.from_numpy(activation_kernels.activate(as_array(x), as_array(bias), activation, extra))
        ctx.save_for_backward(output if activation.relu else None)
        ctx.activation = activation
        return output

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        gated = before_activation(gradient, ctx.saved_tensors[0], ctx.activation)
        for_x, for_bias = torch.from_numpy(gated), torch.from_numpy(gated.sum(0)) if ctx.needs_input_grad[1] else None
        return for_x, for_bias, None, for_x if ctx.needs_input_grad[3] else None

"""The differentiable operations of recommenders, on the CPU. As in `ops`, they keep clear of PyTorch's threads."""

from collections.abc import Callable
from functools import partial
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from graphmill.kernels import buffers
from graphmill.kernels.cpu import dense, sparse
from graphmill.kernels.cpu.jit import Array
from graphmill.kernels.cpu.pairs.scores import entry_products, exponentiate
from graphmill.kernels.cpu.sparse import Csr
from graphmill.layers.ops import add_into, as_array
from graphmill.support.threads import parallel_ranges

_SHORTEST = np.float32(1e-12)  # of a squared length. A row of zeros stays so.

Product: TypeAlias = Callable[[Array], Array]  # of a matrix with some rows, where it is not at hand as one


def with_length(x: Tensor, length: float) -> Tensor:
    """Each row, scaled to that length."""
    return _WithLength.apply(x, length)  # type: ignore[no-any-return]


def propagate(matrix: Csr | Product, transposed: Csr | Product, x: Tensor, layers: int) -> Tensor:
    """x + matrix @ x + ... + matrix^layers @ x"""
    return linear_map(
        partial(sum_of_powers, matrix, layers=layers), partial(sum_of_powers, transposed, layers=layers), x
    )


def linear_map(apply: Product, transposed: Product, x: Tensor) -> Tensor:
    """`apply(x)`, whose gradient `transposed` gives."""
    return _LinearMap.apply(x, apply, transposed)  # type: ignore[no-any-return]


def sum_of_powers(matrix: Csr | Product, x: Array, layers: int) -> Array:
    total = x
    for _ in range(layers):
        add_into(total := matrix(total) if callable(matrix) else sparse.multiply(matrix, total), x)
    return total


def causal_attention(offsets: Array, queries: Tensor, x: Tensor, by_distance: Tensor) -> Tensor:
    """Row i is the sum of softmax_j(queries[i] · x[j] + by_distance[i - j]) x[j], over its sequence up to itself.

    Sequence s has the rows `offsets[s]:offsets[s + 1]`, so nothing is padded.
    """
    return _CausalAttention.apply(queries, x, by_distance, offsets)  # type: ignore[no-any-return]


def sampled_softmax(
    queries: Tensor, positives: Tensor, negatives: Tensor, groups: Array, weights: Array
) -> tuple[Tensor, Array]:
    """The weighted cross-entropy of each query's positive among its negatives, and each softmax's log normaliser.

    `queries` and `positives` are [queries, d]. The rows `groups[g]:groups[g + 1]` share the g-th equal part of
    `negatives`. A group's scores stay in the cache, and none are kept.
    """
    normalisers = np.empty(len(weights), np.float32)
    return _SampledSoftmax.apply(queries, positives, negatives, groups, weights, normalisers), normalisers


def _row_products(a: Array, b: Array) -> Array:
    return np.asarray(np.einsum("ij,ij->i", a, b))


def _times(rows: Array, factors: Array) -> Array:
    return np.asarray(np.multiply(rows, factors[:, None], out=buffers.empty(rows.shape)))


class _WithLength(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, length: float) -> Tensor:
        rows = as_array(x)
        ctx.factors, ctx.length = length / np.sqrt(np.maximum(_row_products(rows, rows), _SHORTEST)), length
        ctx.save_for_backward(output := torch.from_numpy(_times(rows, ctx.factors)))
        return output

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        output, incoming = as_array(ctx.saved_tensors[0]), as_array(gradient)
        result = _times(output, _row_products(output, incoming) / -(ctx.length**2))
        result += incoming
        result *= ctx.factors[:, None]
        return torch.from_numpy(result), None


class _LinearMap(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, apply: Product, transposed: Product) -> Tensor:
        ctx.transposed = transposed
        return torch.from_numpy(apply(as_array(x)))

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return torch.from_numpy(ctx.transposed(as_array(gradient))), None, None


class _CausalAttention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, queries: Tensor, x: Tensor, by_distance: Tensor, offsets: Array) -> Tensor:
        rows = np.arange(len(x), dtype=np.int32)
        counts = rows - np.repeat(offsets[:-1], np.diff(offsets)) + 1
        starts = np.append(0, np.cumsum(counts))
        distances = (np.arange(starts[-1]) - np.repeat(starts[:-1], counts)).astype(np.int32)
        matrix = Csr(starts, np.repeat(rows, counts) - distances)
        logits = entry_products(matrix, as_array(queries), as_array(x)) + as_array(by_distance)[distances]
        weights = np.exp(logits - np.repeat(np.maximum.reduceat(logits, starts[:-1]), counts))
        weights /= np.repeat(np.add.reduceat(weights, starts[:-1]), counts)
        ctx.matrix, ctx.distances = matrix._replace(weights=weights), distances
        ctx.save_for_backward(queries, x, by_distance)
        return torch.from_numpy(sparse.multiply(ctx.matrix, as_array(x)))

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor, Tensor, None]:
        (queries, x, by_distance), incoming, matrix = map(as_array, ctx.saved_tensors), as_array(gradient), ctx.matrix
        for_logits = matrix.weights * entry_products(matrix, incoming, x)
        means = np.add.reduceat(for_logits, matrix.offsets[:-1])
        for_logits -= matrix.weights * np.repeat(means, np.diff(matrix.offsets))
        logits = matrix._replace(weights=for_logits)
        for_x = sparse.multiply(sparse.transpose(matrix, len(x)), incoming)
        add_into(for_x, sparse.multiply(sparse.transpose(logits, len(x)), queries))
        for_distances = np.bincount(ctx.distances, for_logits, len(by_distance)).astype(np.float32)
        return (
            torch.from_numpy(sparse.multiply(logits, x)),
            torch.from_numpy(for_x),
            torch.from_numpy(for_distances),
            None,
        )


class _SampledSoftmax(torch.autograd.Function):
    """The gradients are computed with the loss."""

    @staticmethod
    def forward(
        ctx: Any,
        queries: Tensor,
        positives: Tensor,
        negatives: Tensor,
        groups: Array,
        weights: Array,
        normalisers: Array,
    ) -> Tensor:
        asked, right = as_array(queries), as_array(positives)
        wrong = as_array(negatives).reshape(len(groups) - 1, -1, asked.shape[1])
        ctx.gradients = for_asked, for_right, for_wrong = [buffers.empty(one.shape) for one in (asked, right, wrong)]
        own = _row_products(asked, right)

        def one_group(group: int, _: int) -> None:
            if (rows := slice(groups[group], groups[group + 1])).start == rows.stop:
                for_wrong[group] = 0
                return
            terms, peaks = dense.linear(asked[rows], wrong[group].T), own[rows].copy()
            exponentiate(terms, peaks, sums := np.empty_like(peaks))
            whole = sums + np.exp(own[rows] - peaks)
            normalisers[rows] = peaks + np.log(whole)
            factors = (weights[rows] / whole)[:, None]
            for_asked[rows] = factors * (dense.linear(terms, wrong[group]) - sums[:, None] * right[rows])
            for_right[rows] = -sums[:, None] * (weighted := factors * asked[rows])
            for_wrong[group] = dense.weight_gradient(weighted, terms)[0].T

        parallel_ranges(one_group, len(wrong), 1)
        return torch.tensor(float((weights * (normalisers - own)).sum(dtype=np.float64)))

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        scaled = (np.multiply(one, np.float32(gradient.item()), out=one) for one in ctx.gradients)
        return *(torch.from_numpy(one.reshape(-1, one.shape[-1])) for one in scaled), None, None, None

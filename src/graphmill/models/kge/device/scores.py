"""The built-in score functions on the GPU, for G groups of C queries at once. Scores lack the model's `gamma`."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from graphmill.kernels.cpu.embedding import measures, triple
from graphmill.kernels.gpu import distances
from graphmill.kernels.gpu.device import product_type
from graphmill.kernels.gpu.embedding import complex_product
from graphmill.models.kge.scores.base import PROJECTIONS, RELATIONS, ScoreFunction
from graphmill.models.kge.scores.bilinear import Rescal
from graphmill.models.kge.scores.translational import RotatE

_TINY = 1e-20  # under a root, whose slope at 0 is infinite


class Queries(NamedTuple):
    vectors: Tensor  # [G, C, W]
    measure: int
    projection: Tensor | None  # [G, dim, W], which candidates go through first

    @classmethod
    def of(cls, model: ScoreFunction, ends: Tensor, rows: dict[str, Tensor], signs: Tensor) -> "Queries":
        """`ends` is [G, C, dim], and `signs` [G, C] is -1 where the head is asked for. The other tables' `rows` are
        [G, C, width], or [G, 1, width] for a model with one relation to a group."""
        relations, projection, signs = rows[RELATIONS], None, signs[:, :, None]
        if PROJECTIONS in rows:
            projection = rows[PROJECTIONS].view(len(ends), model.dim, -1)
            ends = ends @ projection
        if isinstance(model, RotatE):
            relations = torch.cat([relations.cos(), relations.sin()], 2)
        if isinstance(model, Rescal):
            matrices = relations.view(len(ends), model.dim, -1)
            vectors = ends @ torch.where(signs[:, :1] < 0, matrices.mT, matrices)
        elif model.composition == triple.COMPLEX:
            vectors = _Turn.apply(ends.flatten(0, 1), relations.flatten(0, 1), signs.reshape(-1)).view_as(ends)
        elif model.composition == triple.CROSS:
            half = model.dim // 2
            vectors = (ends * torch.where(signs < 0, relations.roll(half, 2), relations)).roll(half, 2) / 2
        else:
            vectors = ends + signs * relations if model.composition == triple.ADD else ends * relations
        return cls(vectors, model.measure.code, projection)

    def paired(self, rows: Tensor) -> Tensor:
        """[G, C], of each query against its own row."""
        if self.measure == measures.DOT:
            return (self.vectors * self._projected(rows)).sum(2)
        apart = self.vectors - self._projected(rows)
        if self.measure == measures.L1:
            return -apart.abs().sum(2)
        if self.measure == measures.EUCLIDEAN:
            return -(apart.square().sum(2) + _TINY).sqrt()
        return -(torch.unflatten(apart, 2, (2, -1)).square().sum(2) + _TINY).sqrt().sum(2)

    def against(self, candidates: Tensor) -> Tensor:
        """[G, C, K], for `candidates` of [G, K, dim]."""
        vectors, rows = self.vectors, self._projected(candidates)
        if self.measure == measures.DOT:
            dtype = product_type(torch.float32)
            return (vectors.to(dtype) @ rows.to(dtype).mT).float()
        if self.measure == measures.EUCLIDEAN:  # Never in bf16: most of the digits cancel.
            squares = vectors.square().sum(2)[:, :, None] + rows.square().sum(2)[:, None]
            return -torch.baddbmm(squares, vectors, rows.mT, alpha=-2).clamp(min=_TINY).sqrt()
        return -_Distances.apply(vectors.contiguous(), rows.contiguous(), self.measure == measures.MODULUS)  # type: ignore[no-any-return]

    def _projected(self, rows: Tensor) -> Tensor:
        return rows if self.projection is None else rows @ self.projection


class _Turn(torch.autograd.Function):
    """ends * relations in complex numbers, with the conjugate relation where the sign is -1."""

    @staticmethod
    def forward(ctx: Any, ends: Tensor, relations: Tensor, signs: Tensor) -> Tensor:
        ctx.save_for_backward(ends := ends.contiguous(), relations := relations.contiguous(), signs)
        return complex_product(ends, relations, signs, False, None)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor, None]:
        (ends, relations, signs), gradient = ctx.saved_tensors, gradient.contiguous()
        for_ends = complex_product(gradient, relations, signs, True, None)
        return for_ends, complex_product(gradient, ends, None, True, signs), None


class _Distances(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, queries: Tensor, candidates: Tensor, moduli: bool) -> Tensor:
        ctx.save_for_backward(queries, candidates)
        ctx.moduli = moduli
        return distances.distances(queries, candidates, moduli)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, slopes: Tensor) -> tuple[Tensor, Tensor, None]:
        (queries, candidates), moduli = ctx.saved_tensors, ctx.moduli
        for_queries = distances.distance_gradient(queries, candidates, slopes, moduli)
        return for_queries, distances.distance_gradient(candidates, queries, slopes.mT, moduli), None

"""Distances from every query to every candidate, and their gradients, without a [queries, candidates, width] array.

A distance is the sum of |q - c| over floats, or with `moduli` over complex numbers stored as [real | imaginary].
"""

import torch
from torch import Tensor

from graphmill.kernels.gpu.checks import checked
from graphmill.kernels.gpu.jit import inline, kernel, launch, pieces, rows_a_program, tl

_OTHERS, _COLUMNS = 16, 32


@checked()
def distances(queries: Tensor, candidates: Tensor, moduli: bool) -> Tensor:
    """[groups, Q, K], of contiguous [groups, Q, W] and [groups, K, W]."""
    (groups, count, width), others, rows = queries.shape, candidates.shape[1], rows_a_program(16)
    out, grid = queries.new_empty((groups, count, others)), (groups * pieces(count, rows) * pieces(others, _OTHERS),)
    launch(_distances, grid, out.device, queries, candidates, out, count, others, **_sizes(width, moduli, rows))
    return out


@checked("slopes")
def distance_gradient(own: Tensor, others: Tensor, slopes: Tensor, moduli: bool) -> Tensor:
    """The gradient of `own`, where `slopes` is that of `distances(own, others)`. It may be a transposed view."""
    (groups, count, width), rows = own.shape, rows_a_program(8)
    out, sizes = torch.empty_like(own), _sizes(width, moduli, rows)
    grid = groups * pieces(count, rows), pieces(sizes["PART"], _COLUMNS)
    launch(
        _distance_gradient,
        grid,
        out.device,
        own,
        others,
        slopes,
        out,
        count,
        others.shape[1],
        *slopes.stride(),
        **sizes,
    )
    return out


def _sizes(width: int, moduli: bool, rows: int) -> dict[str, int]:
    part = width // 2 if moduli else width
    return {"WIDTH": width, "PART": part, "ROWS": rows, "OTHERS": _OTHERS, "COLUMNS": _COLUMNS}


@inline
def _differences(own, own_real, others, others_real, column, PART: tl.constexpr):
    """[rows, others, columns], from pointers to the rows."""
    inside = column[None, :] < PART
    left = tl.load(own[:, None] + column[None, :], own_real[:, None] & inside, 0.0)
    right = tl.load(others[:, None] + column[None, :], others_real[:, None] & inside, 0.0)
    return left[:, None, :] - right[None, :, :]


@kernel
def _distances(
    queries,
    candidates,
    out,
    count,
    other_count,
    WIDTH: tl.constexpr,
    PART: tl.constexpr,
    ROWS: tl.constexpr,
    OTHERS: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    down, across, tile = tl.cdiv(count, ROWS), tl.cdiv(other_count, OTHERS), tl.program_id(0).to(tl.int64)
    group = tile // across // down
    row, other = tile // across % down * ROWS + tl.arange(0, ROWS), tile % across * OTHERS + tl.arange(0, OTHERS)
    left, right = queries + (group * count + row) * WIDTH, candidates + (group * other_count + other) * WIDTH
    sums = tl.zeros((ROWS, OTHERS, COLUMNS), tl.float32)
    for start in range(0, PART, COLUMNS):
        column = start + tl.arange(0, COLUMNS)
        x = _differences(left, row < count, right, other < other_count, column, PART)
        if PART < WIDTH:
            y = _differences(left + PART, row < count, right + PART, other < other_count, column, PART)
            sums += tl.sqrt(x * x + y * y)
        else:
            sums += tl.abs(x)
    place = (group * count + row)[:, None] * other_count + other[None, :]
    tl.store(out + place, tl.sum(sums, 2), (row < count)[:, None] & (other < other_count)[None, :])


@kernel
def _distance_gradient(
    own,
    others,
    slopes,
    out,
    count,
    other_count,
    group_stride,
    own_stride,
    other_stride,
    WIDTH: tl.constexpr,
    PART: tl.constexpr,
    ROWS: tl.constexpr,
    OTHERS: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    down, tile = tl.cdiv(count, ROWS), tl.program_id(0).to(tl.int64)
    group, row = tile // down, tile % down * ROWS + tl.arange(0, ROWS)
    column, first = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS), (group * count + row) * WIDTH
    real, imaginary = tl.zeros((ROWS, OTHERS, COLUMNS), tl.float32), tl.zeros((ROWS, OTHERS, COLUMNS), tl.float32)
    start = tl.full((), 0, tl.int64)
    while start < other_count:
        other = start + tl.arange(0, OTHERS)
        right, present = others + (group * other_count + other) * WIDTH, other < other_count
        place = group * group_stride + row[:, None] * own_stride + other[None, :] * other_stride
        slope = tl.load(slopes + place, (row < count)[:, None] & present[None, :], 0.0)[:, :, None]
        x = _differences(own + first, row < count, right, present, column, PART)
        if PART < WIDTH:
            y = _differences(own + first + PART, row < count, right + PART, present, column, PART)
            scale = slope / tl.sqrt(x * x + y * y + 1e-20)
            real, imaginary = real + scale * x, imaginary + scale * y
        else:
            real += tl.where(x > 0, slope, tl.where(x < 0, -slope, 0.0))
        start += OTHERS
    target, inside = out + first[:, None] + column[None, :], (row < count)[:, None] & (column < PART)[None, :]
    tl.store(target, tl.sum(real, 1), inside)
    if PART < WIDTH:
        tl.store(target + PART, tl.sum(imaginary, 1), inside)

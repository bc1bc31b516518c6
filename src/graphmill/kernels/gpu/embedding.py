"""Rows of a knowledge graph's tables: complex products, and the penalty and row-wise Adagrad in one pass."""

import torch
from torch import Tensor

from graphmill.kernels.gpu.checks import checked
from graphmill.kernels.gpu.jit import kernel, lanes, launch, pieces, rows_a_program, tl
from graphmill.kernels.gpu.sampling import FREE, claim
from graphmill.kernels.gpu.scores import LOSS_PLACES


@checked()
def complex_product(a: Tensor, b: Tensor, inner: Tensor | None, conjugate: bool, outer: Tensor | None) -> Tensor:
    """Of rows that are [real | imaginary]. `inner` is a sign for each row's imaginary part of b, which `conjugate`
    turns over, and `outer` one for the result's."""
    out, half = torch.empty_like(a), a.shape[1] // 2
    columns, rows = lanes(half, 256), rows_a_program(2)
    sizes = {"SIGN": -1.0 if conjugate else 1.0, "HALF": half, "ROWS": rows, "COLUMNS": columns}
    launch(_multiply, (pieces(len(a), rows), pieces(half, columns)), a.device, a, b, inner, outer, out, len(a), **sizes)
    return out


@checked(scratch=("gradients", "uses"), in_parts="loss")
def adagrad(
    table: Tensor,
    accumulators: Tensor,
    slots: Tensor,
    ids: Tensor,
    gradients: Tensor,
    uses: Tensor,
    lr: Tensor,
    penalty: tuple[float, int, bool],
    loss: Tensor,
) -> None:
    """One step for each different id, on the sum of its `gradients` and of its penalty's, which is added to `loss`.

    It spoils `gradients` and `uses`. `penalty` is (weight, power, complex). `table` may lie in pinned host memory.
    """
    weight, power, complex_ = penalty
    width, rows = table.shape[1], rows_a_program(1)
    part = width // 2 if complex_ else width
    grid, arguments = (pieces(len(ids), rows),), (slots, ids, gradients, uses)
    claim(ids, slots)
    launch(_sum_repeats, grid, ids.device, *arguments, len(ids), WIDTH=width, ROWS=rows, COLUMNS=lanes(width, 512))
    terms = {"WEIGHT": float(weight), "POWER": power, "COMPLEX": complex_}
    sizes = {"WIDTH": width, "PART": part, "ROWS": rows, "COLUMNS": lanes(part, 512)}
    launch(_adagrad, grid, ids.device, table, accumulators, *arguments, lr, loss, len(ids), **terms, **sizes)


@kernel
def _multiply(
    a, b, inner, outer, out, count, SIGN: tl.constexpr, HALF: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr
):
    row = (tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS))[:, None]
    column = (tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS))[None, :]
    place, inside = row * (2 * HALF) + column, (row < count) & (column < HALF)
    a1, a2 = tl.load(a + place, inside, 0.0), tl.load(a + place + HALF, inside, 0.0)
    b1, b2 = tl.load(b + place, inside, 0.0), tl.load(b + place + HALF, inside, 0.0) * SIGN
    if inner is not None:
        b2 *= tl.load(inner + row, row < count, 0.0)
    imaginary = a1 * b2 + a2 * b1
    if outer is not None:
        imaginary *= tl.load(outer + row, row < count, 0.0)
    tl.store(out + place, a1 * b1 - a2 * b2, inside)
    tl.store(out + place + HALF, imaginary, inside)


@kernel
def _sum_repeats(slots, ids, gradients, uses, count, WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    """Into the row where the id first stands. Those rows are only added to here, and the others only read."""
    at = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    own = tl.load(ids + at, at < count, -1)
    first = tl.load(slots + own, own >= 0, 0).to(tl.int64)
    repeats = (own >= 0) & (first != at)
    tl.atomic_add(uses + first, tl.load(uses + at, repeats, 0.0), repeats, sem="relaxed")
    for start in range(0, WIDTH, COLUMNS):
        column = start + tl.arange(0, COLUMNS)[None, :]
        inside = repeats[:, None] & (column < WIDTH)
        values = tl.load(gradients + at[:, None] * WIDTH + column, inside, 0.0)
        tl.atomic_add(gradients + first[:, None] * WIDTH + column, values, inside, sem="relaxed")


@kernel
def _adagrad(
    table,
    accumulators,
    slots,
    ids,
    gradients,
    uses,
    lr,
    loss,
    count,
    WEIGHT: tl.constexpr,
    POWER: tl.constexpr,
    COMPLEX: tl.constexpr,
    WIDTH: tl.constexpr,
    PART: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    at = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    own = tl.load(ids + at, at < count, -1).to(tl.int64)
    leads = tl.load(slots + own, own >= 0, -1) == at
    weight, accumulated = WEIGHT * tl.load(uses + at, leads, 0.0), tl.load(accumulators + own, leads, 0.0)
    tl.debug_barrier()  # Every warp must have read the slot and the accumulator before one of them writes.
    squares, penalties = tl.zeros((ROWS,), tl.float32), tl.zeros((ROWS,), tl.float32)
    step = tl.zeros((ROWS,), tl.float32)
    for applies in tl.static_range(2):  # The step's size needs the whole row's gradient first.
        for start in range(0, PART, COLUMNS):
            column = start + tl.arange(0, COLUMNS)[None, :]
            inside = leads[:, None] & (column < PART)
            row, gradient = table + own[:, None] * WIDTH + column, gradients + at[:, None] * WIDTH + column
            x, dx = tl.load(row, inside, 0.0), tl.load(gradient, inside, 0.0)
            y, dy = tl.zeros_like(x), tl.zeros_like(x)
            if COMPLEX:
                y, dy = tl.load(row + PART, inside, 0.0), tl.load(gradient + PART, inside, 0.0)
            if WEIGHT != 0:
                size = tl.sqrt(x * x + y * y) if COMPLEX else tl.abs(x)
                factor = 1 / tl.maximum(size, 1e-20) if POWER == 1 else tl.full(x.shape, 1.0, tl.float32)
                for _ in tl.static_range(2, POWER):  # size ** (POWER - 2)
                    factor *= size
                if not applies:
                    penalties += weight * tl.sum(factor * size * size, 1)
                dx += POWER * weight[:, None] * factor * x
                dy += POWER * weight[:, None] * factor * y
            if applies:
                tl.debug_barrier()
                tl.store(row, x - step[:, None] * dx, inside)
                if COMPLEX:
                    tl.store(row + PART, y - step[:, None] * dy, inside)
            else:
                squares += tl.sum(dx * dx + dy * dy, 1)
        if not applies:
            accumulated += squares / WIDTH
            step = tl.where(accumulated != 0, tl.load(lr) / (tl.sqrt(accumulated) + 1e-10), 0.0)
    tl.store(accumulators + own, accumulated, leads)
    tl.store(slots + own, FREE, leads)
    if WEIGHT != 0:
        tl.atomic_add(loss + at % LOSS_PLACES, penalties.to(tl.float64), leads, sem="relaxed")

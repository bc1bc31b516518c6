"""Bias, ReLU and dropout in one pass, with the mask of `kernels.cpu.activation`; and their gradient in another."""

import torch
from torch import Tensor

from graphmill.kernels.gpu.checks import checked
from graphmill.kernels.gpu.jit import kernel, lanes, launch, pieces, rows_a_program, tl
from graphmill.kernels.gpu.random import dropout_bits, load_key, mix


@checked()
def activate(
    x: Tensor,
    addend: Tensor | None,
    bias: Tensor | None,
    relu: bool,
    dropout: float,
    keys: Tensor | None,
    nodes: Tensor | None,
) -> Tensor:
    """dropout(relu(x + addend + bias)). With dropout, the rows are divided evenly among `keys`."""
    out, (grid, sizes) = torch.empty_like(x), _tiles(x, 2048)
    masks = (keys, nodes, len(x) // len(keys)) if dropout and keys is not None else (None, None, 0)
    options = {"RELU": relu, "THRESHOLD": int(dropout * 2.0**32), "SCALE": 1 / (1 - dropout)}
    launch(_activate, grid, x.device, x, addend, bias, out, len(x), *masks, **options, **sizes)
    return out


@checked()
def gate(gradient: Tensor, output: Tensor, scale: float) -> tuple[Tensor, Tensor]:
    """`gradient * scale` where `output` is positive, and its sum over the rows, which is the bias's gradient."""
    out, (grid, sizes) = torch.empty_like(gradient), _tiles(gradient, 8192)
    sums = out.new_empty((grid[0], out.shape[1]), dtype=torch.float32)
    launch(_gate, grid, out.device, gradient, output, out, sums, len(out), SCALE=scale, num_warps=8, **sizes)
    return out, sums.sum(0)


def _tiles(x: Tensor, floats: int) -> tuple[tuple[int, int], dict[str, int]]:
    columns = lanes(x.shape[1], 256)
    rows = rows_a_program(floats // columns)
    return (pieces(len(x), rows), pieces(x.shape[1], columns)), {"WIDTH": x.shape[1], "ROWS": rows, "COLUMNS": columns}


@kernel
def _activate(
    x,
    addend,
    bias,
    out,
    count,
    keys,
    nodes,
    keyed_count,
    RELU: tl.constexpr,
    THRESHOLD: tl.constexpr,
    SCALE: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    column = (tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS))[None, :]
    place, inside = row[:, None] * WIDTH + column, (row[:, None] < count) & (column < WIDTH)
    value = tl.load(x + place, inside, 0.0).to(tl.float32)
    if addend is not None:
        value += tl.load(addend + place, inside, 0.0).to(tl.float32)
    if bias is not None:
        value += tl.load(bias + column, column < WIDTH, 0.0).to(tl.float32)
    if RELU:
        value = tl.where(value < 0, 0.0, value)  # A NaN stays one, so that it is noticed.
    if keys is not None:
        key = load_key(keys + tl.minimum(row, count - 1).to(tl.int32) // keyed_count)
        bits = dropout_bits(mix(key, tl.load(nodes + row, row < count, 0))[:, None], column)
        value *= tl.where(bits >= tl.full((), THRESHOLD, tl.uint32), SCALE, 0.0)
    tl.store(out + place, value.to(out.dtype.element_ty), inside)


@kernel
def _gate(
    gradient,
    output,
    out,
    sums,
    count,
    SCALE: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    piece = tl.program_id(0).to(tl.int64)
    row, column = (piece * ROWS + tl.arange(0, ROWS))[:, None], tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    place, inside = row * WIDTH + column[None, :], (row < count) & (column[None, :] < WIDTH)
    passed = tl.load(output + place, inside, 0.0).to(tl.float32) > 0
    value = tl.load(gradient + place, inside, 0.0).to(tl.float32) * tl.where(passed, SCALE, 0.0)
    tl.store(out + place, value.to(out.dtype.element_ty), inside)
    tl.store(sums + piece * WIDTH + column, tl.sum(value, 0), column < WIDTH)

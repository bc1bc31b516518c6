"""Each kernel in plain PyTorch: what it is checked against, and what takes its place if it fails.

A function has the arguments and the results of the kernel of its name. Most wait for the device, so a step that uses
one is not captured. PyTorch cannot read pinned host memory from the GPU, so such rows go through the host.
"""

from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from graphmill.kernels.cpu.adam import BETA1, BETA2, EPSILON
from graphmill.kernels.gpu.numbering import number_keys
from graphmill.kernels.gpu.tables import Candidates, Matrix, PlacedTable, Sample

_PIECE_FLOATS = 1 << 24
_LOW = 0xFFFFFFFF
_NEVER = -1e30


def sample(
    offsets: Tensor,
    sources: Tensor,
    targets: Tensor,
    fanout: int,
    key: Tensor,
    hop: int,
    edge_type: int = 0,
    among: Candidates = Candidates(),  # noqa: B008
) -> Sample:
    nodes, real, lane = targets.long().clamp(min=0), targets >= 0, torch.arange(fanout, device=targets.device)
    first, stop = offsets[nodes] * real, offsets[nodes + 1] * real
    row_keys = _mix(_mix(_mix(key, hop), edge_type), nodes if among.names is None else among.names[nodes])
    if among.limits is not None and among.times is not None:
        row_keys, low = _mix(row_keys, among.limits) if among.names is None else row_keys, first
        while (searching := low < stop).any():
            is_earlier = _take(among.times, torch.where(searching, middle := (low + stop) // 2, -1)) < among.limits
            low, stop = torch.where(searching & is_earlier, middle + 1, low), torch.where(is_earlier, stop, middle)
    excluded = offsets[:0] if among.excluded is None else among.excluded
    skip, skip_stop = torch.searchsorted(excluded, first), torch.searchsorted(excluded, stop)
    size = stop - first - (skip_stop - skip)
    counts, top = size.clamp(max=fanout), size[:, None] - fanout + lane
    drawn = (_shifted(_mix(row_keys[:, None], lane), 11).double() * 2.0**-53 * (top + 1).clamp(min=1)).long()
    for draw in range(1, fanout):
        drawn[:, draw] = torch.where((drawn[:, :draw] == drawn[:, draw, None]).any(1), top[:, draw], drawn[:, draw])
    places = first[:, None] + torch.where(size[:, None] > fanout, top if among.recent else drawn, lane)
    for ahead in range(int((skip_stop - skip).max()) if len(targets) else 0):
        passed = _take(excluded, torch.where(skip + ahead < skip_stop, skip + ahead, -1))
        places += (skip + ahead < skip_stop)[:, None] & (passed[:, None] <= places)
    is_drawn = lane < counts[:, None]
    if among.order is not None:
        places = first[:, None] + _take(among.order, torch.where(is_drawn, places, -1))
    neighbors = torch.where(is_drawn, _take(sources, torch.where(is_drawn, places, -1)), -1)
    starts = torch.arange(len(targets), device=targets.device) * fanout
    return Sample(starts, starts + counts, neighbors.reshape(-1), counts if among.recent else size)


def relabel(
    targets: Tensor, neighbors: Tensor, slots: Tensor, room: int, overflowed: Tensor | None = None
) -> tuple[Tensor, Tensor, Tensor]:
    return number_keys(targets, neighbors, room, overflowed)


def entry_weights(
    drawn: Sample, targets: Tensor, offsets: Tensor, fanout: int, symmetric: bool
) -> tuple[Tensor, Tensor | None]:
    def degrees(nodes: Tensor) -> Tensor:
        return (_take(offsets[1:], nodes) - _take(offsets[:-1], nodes)).float()

    neighbors, counts = drawn.neighbors.to(targets.device), (drawn.stops - drawn.starts).clamp(min=1)
    rows = _rows_of(drawn.starts, 0, len(neighbors))
    if not symmetric:
        return (drawn.available / counts)[rows] * (neighbors >= 0), None
    own = (1 + degrees(targets)).rsqrt()
    return (own * degrees(targets) / counts)[rows] * (1 + degrees(neighbors)).rsqrt() * (neighbors >= 0), own * own


def gather(table: PlacedTable, rows: Tensor, dtype: torch.dtype = torch.float32) -> Tensor:
    return _take(table.rows, rows).to(dtype)  # The cache holds only copies.


def pool(matrix: Matrix, table: PlacedTable, own_rows: Tensor | None, beside: bool, dtype: torch.dtype) -> Tensor:
    out = matrix.starts.new_zeros((len(matrix.starts), table.rows.shape[1]), dtype=torch.float32)
    for rows, columns, weights in _entries(matrix, out.shape[1]):
        out.index_add_(0, rows, gather(table, columns) * weights)
    if beside or matrix.own_weights is not None:
        own = gather(table, torch.arange(len(out), device=out.device) if own_rows is None else own_rows)
        out = torch.cat([own, out], 1) if beside else out + own * matrix.own_weights[:, None]  # type: ignore[index]
    return out.to(dtype)


def pool_backward(matrix: Matrix, gradient: Tensor, beside: bool, count: int) -> Tensor:
    width = gradient.shape[1] // (1 + beside)
    out = gradient.new_zeros((count, width), dtype=torch.float32)
    for rows, columns, weights in _entries(matrix, width):
        out.index_add_(0, columns.clamp(min=0), gradient[rows, -width:] * weights)
    if beside or matrix.own_weights is not None:
        out[: len(gradient)] += gradient[:, :width] * (1 if matrix.own_weights is None else matrix.own_weights[:, None])
    return out.to(gradient.dtype)


def activate(
    x: Tensor,
    addend: Tensor | None,
    bias: Tensor | None,
    relu: bool,
    dropout: float,
    keys: Tensor | None,
    nodes: Tensor | None,
) -> Tensor:
    out = sum((term.float() for term in (addend, bias) if term is not None), x.float())
    out = out.relu() if relu else out
    if dropout and keys is not None and nodes is not None and len(x):
        row_keys = _mix(keys[torch.arange(len(x), device=x.device) // (len(x) // len(keys))], nodes.long())[:, None]
        bits = (row_keys + torch.arange(x.shape[1], device=x.device) * 0x9E3779B9) & _LOW
        bits = ((bits ^ bits >> 16) * 0x21F0AAAD & _LOW) ^ _shifted(row_keys, 32)
        out = out * (((bits ^ bits >> 15) * 0x735A2D97 & _LOW) >= int(dropout * 2.0**32)) / (1 - dropout)
    return out.to(x.dtype, copy=out is x)


def gate(gradient: Tensor, output: Tensor, scale: float) -> tuple[Tensor, Tensor]:
    out = gradient.float() * (output > 0) * scale
    return out.to(gradient.dtype), out.sum(0)


def adam_step(state: Tensor, gradient: Tensor, rates: Tensor, totals: Tensor, weight_decay: float) -> None:
    if gradient[-1].item() == 0:
        weights, means, squares = state.unbind()
        slopes = gradient[:-2] + weight_decay * weights
        means, squares = means.lerp(slopes, 1 - BETA1), squares.lerp(slopes * slopes, 1 - BETA2)
        weights = weights - rates[0].float() * means / (squares.sqrt() * rates[1].float() + EPSILON)
        state.copy_(torch.stack([weights, means, squares]))
        totals[:2] += torch.stack([gradient[-2], torch.ones_like(gradient[-2])])


def complex_product(a: Tensor, b: Tensor, inner: Tensor | None, conjugate: bool, outer: Tensor | None) -> Tensor:
    (a1, a2), (b1, b2) = a.chunk(2, 1), b.chunk(2, 1)
    b2 = b2 * (-1 if conjugate else 1) * (1 if inner is None else inner[:, None])
    return torch.cat([a1 * b1 - a2 * b2, (a1 * b2 + a2 * b1) * (1 if outer is None else outer[:, None])], 1)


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
    weight, power, complex_ = penalty
    different, places = torch.unique(ids[ids >= 0].long(), return_inverse=True)
    rows, weights = _take(table, different), uses.new_zeros(len(different)).index_add_(0, places, uses[ids >= 0])
    slopes, weights = torch.zeros_like(rows).index_add_(0, places, gradients[ids >= 0]), weight * weights[:, None]
    sizes = torch.hypot(*rows.chunk(2, 1)) if complex_ else rows.abs()
    slopes += power * weights * sizes.clamp(min=1e-20).pow(power - 2).repeat(1, 1 + complex_) * rows
    accumulated = accumulators[different] + slopes.square().mean(1)
    rows -= torch.where(accumulated != 0, lr[0] / (accumulated.sqrt() + 1e-10), 0)[:, None] * slopes
    loss[0] += (weights * sizes.pow(power)).sum()
    accumulators.index_copy_(0, different, accumulated)
    table.index_copy_(0, different.to(table.device), rows.to(table.device))


def distances(queries: Tensor, candidates: Tensor, moduli: bool) -> Tensor:
    return torch.cat([_sizes(apart, moduli).sum(3) for apart in _differences(queries, candidates)], 1)


def distance_gradient(own: Tensor, others: Tensor, slopes: Tensor, moduli: bool) -> Tensor:
    parts, done = [], 0
    for apart in _differences(own, others):
        units = apart / (_sizes(apart, True).square() + 1e-20).sqrt().repeat(1, 1, 1, 2) if moduli else apart.sign()
        parts.append((units * slopes[:, done : (done := done + apart.shape[1]), :, None]).sum(2))
    return torch.cat(parts, 1)


def loss_gradients(
    positives: Tensor,
    negatives: Tensor,
    answers: Tensor,
    candidates: Tensor,
    bonuses: Tensor,
    weights: Tensor,
    form: Any,
    loss: Tensor,
) -> tuple[Tensor, Tensor]:
    (chunks, size, _), cost = negatives.shape, F.relu if form.HINGE else F.softplus
    ids, weights = candidates.view(chunks, 1, -1), weights.view(chunks, size)
    with torch.enable_grad():
        leaves = positives.detach().requires_grad_(), negatives.detach().requires_grad_()
        own, competes = leaves[0].view(chunks, size), (ids >= 0) & (ids != answers.view(chunks, size, 1))
        scores = torch.where(competes, leaves[1] + bonuses.view(chunks, 1, -1), _NEVER)
        shares = (form.TEMPERATURE * (scores - scores.amax(2, True))).detach().exp() * (ids >= 0)
        shares /= shares.sum(2, True).clamp(min=1)
        if form.SOFTMAX:
            costs = torch.cat([scores - (own - form.MARGIN)[:, :, None], torch.zeros_like(scores[:, :, :1])], 2)
            costs = costs.logsumexp(2)
        elif form.PAIRWISE:
            costs = (shares * cost(scores + form.MARGIN - own[:, :, None])).sum(2)
        else:
            costs = (shares * cost(scores + form.MARGIN + form.GAMMA)).sum(2) + cost(form.MARGIN - form.GAMMA - own)
            costs = costs / 2
        for_positives, for_negatives = torch.autograd.grad(total := (weights * costs).sum(), leaves)
    loss[0] += total.detach()
    return for_positives, for_negatives


def count_ahead(scores: Tensor, marks: Tensor, counts: Tensor) -> None:
    width = scores.shape[1] - len(scores)
    own, others = scores[:, width:].diagonal()[:, None], scores[:, :width]
    others = torch.where((marks[:width] == marks[width:, None]) & (others > -torch.inf), own, others)
    is_finite = ((others < torch.inf) & own.isfinite()).all(1)
    counts += torch.where(is_finite, (others > own).sum(1) + (others >= own).sum(1), -(1 << 40))


def _take(values: Tensor, places: Tensor) -> Tensor:
    """values[places], and zeros for -1."""
    if not len(values):
        return places.new_zeros(places.shape + values.shape[1:], dtype=values.dtype)
    found = values[places.long().clamp(min=0).to(values.device)].to(places.device)
    return found.masked_fill((places < 0).view(places.shape + (1,) * (values.ndim - 1)), 0)


def _rows_of(starts: Tensor, first: int, last: int) -> Tensor:
    return torch.searchsorted(starts.contiguous(), torch.arange(first, last, device=starts.device), right=True) - 1


def _entries(matrix: Matrix, width: int) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
    """Rows, columns and [entries, 1] of weights, in pieces."""
    size, means = max(1, _PIECE_FLOATS // width), 1 / (matrix.stops - matrix.starts).clamp(min=1)
    for first in range(0, len(matrix.indices), size):
        columns = matrix.indices[first : first + size].to(means.device).long()
        rows = _rows_of(matrix.starts, first, first + len(columns))
        weights = means[rows] if matrix.weights is None else matrix.weights[first : first + size]
        yield rows, columns, torch.where(columns >= 0, weights, 0)[:, None]


def _differences(own: Tensor, others: Tensor) -> Iterator[Tensor]:
    """[groups, some of own, others, width]"""
    for some in own.split(max(1, _PIECE_FLOATS // max(1, others.numel())), 1):
        yield some[:, :, None] - others[:, None]


def _sizes(apart: Tensor, moduli: bool) -> Tensor:
    return torch.hypot(*apart.chunk(2, 3)) if moduli else apart.abs()


def _mix(key: Tensor, counter: Tensor | int) -> Tensor:
    """That of `kernels.cpu.random`, in int64, whose sums and products wrap as the unsigned ones do."""
    bits = key + (torch.zeros_like(key) + counter + 1) * (0x9E3779B97F4A7C15 - 2**64)
    bits = (bits ^ _shifted(bits, 30)) * (0xBF58476D1CE4E5B9 - 2**64)
    bits = (bits ^ _shifted(bits, 27)) * (0x94D049BB133111EB - 2**64)
    return bits ^ _shifted(bits, 31)


def _shifted(bits: Tensor, by: int) -> Tensor:
    return bits >> by & (1 << 64 - by) - 1

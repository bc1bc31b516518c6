"""Drawing neighbours and numbering them, with the results of `kernels.cpu.sampling` in arrays of a fixed shape."""

import torch
from torch import Tensor

from graphmill.kernels.gpu.jit import kernel, lanes, launch, pieces, rows_a_program, tl
from graphmill.kernels.gpu.random import below, load_key, mix

FREE = tl.constexpr(2**31 - 1)
_BLOCK = 512


def free_slots(count: int, device: torch.device) -> Tensor:
    """Room for each node's first place in a list. Whoever claims slots frees them again."""
    return torch.full((count,), FREE.value, dtype=torch.int32, device=device)


def sample(
    offsets: Tensor, sources: Tensor, targets: Tensor, fanout: int, key: Tensor, hop: int
) -> tuple[Tensor, Tensor, Tensor]:
    """(starts, stops, neighbors): target i reads `neighbors[starts[i]:stops[i]]`, and the rest of its `fanout` places
    are -1. `key` holds that of (seed, step)."""
    count, device, width = len(targets), targets.device, lanes(fanout)
    starts, stops = (torch.empty(count, dtype=torch.int64, device=device) for _ in range(2))
    neighbors = torch.empty(count * fanout, dtype=torch.int32, device=device)
    rows = rows_a_program(max(1, 256 // width))
    arguments = offsets, sources, targets, key, starts, stops, neighbors if fanout else targets, count
    launch(_sample, (pieces(count, rows),), device, *arguments, HOP=hop, FANOUT=fanout, LANES=width, ROWS=rows)
    return starts, stops, neighbors


def relabel(
    targets: Tensor, neighbors: Tensor, slots: Tensor, room: int, overflowed: Tensor | None = None
) -> tuple[Tensor, Tensor, Tensor]:
    """(sources, positions, found). `sources` is `targets`, then the other neighbours in order of first appearance, then
    -1 up to `room` of them. If `found`, their number, exceeds that, `overflowed` becomes 1 and the rest are dropped."""
    nodes, device = torch.cat([targets, neighbors]), targets.device
    firsts, is_new = torch.empty_like(nodes), torch.empty_like(nodes)
    sources, positions = nodes.new_full((len(targets) + room,), -1), torch.empty_like(nodes)
    grid, counts = (pieces(len(nodes), _BLOCK),), (len(nodes), len(targets))
    claim(nodes, slots)
    launch(_find_firsts, grid, device, nodes, slots, firsts, is_new, *counts, BLOCK=_BLOCK)
    numbers = is_new.cumsum(0, dtype=torch.int32)
    outputs = sources, positions, overflowed
    launch(_number, grid, device, nodes, slots, firsts, numbers, *outputs, *counts, len(sources), BLOCK=_BLOCK)
    return sources, positions[len(targets) :], numbers[-1:].sum() if not len(nodes) else numbers[-1]


def claim(nodes: Tensor, slots: Tensor) -> None:
    launch(_claim, (pieces(len(nodes), _BLOCK),), nodes.device, nodes, slots, len(nodes), BLOCK=_BLOCK)


@kernel
def _sample(
    offsets,
    sources,
    targets,
    key,
    starts,
    stops,
    neighbors,
    count,
    HOP: tl.constexpr,
    FANOUT: tl.constexpr,
    LANES: tl.constexpr,
    ROWS: tl.constexpr,
):
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    node = tl.load(targets + row, row < count, -1).to(tl.int64)
    first = tl.load(offsets + node, node >= 0, 0)
    degree = tl.load(offsets + node + 1, node >= 0, 0) - first
    hop_key = mix(mix(load_key(key), tl.full((), HOP, tl.int64)), tl.full((), 0, tl.int64))  # the first edge type's
    lane = tl.arange(0, LANES)[None, :]
    top = degree[:, None] - FANOUT + lane
    drawn = below(mix(mix(hop_key, node)[:, None], lane), tl.maximum(top + 1, 1))
    for draw in range(1, FANOUT):  # Floyd's method: a draw that repeats an earlier one takes its upper bound.
        own = tl.sum(tl.where(lane == draw, drawn, 0), 1)
        repeats = tl.max(((drawn == own[:, None]) & (lane < draw)).to(tl.int32), 1)
        drawn = tl.where((lane == draw) & (repeats[:, None] > 0), top, drawn)
    picks = first[:, None] + tl.where(degree[:, None] > FANOUT, drawn, lane)
    found = tl.load(sources + picks, (lane < FANOUT) & (lane < degree[:, None]), -1)
    tl.store(neighbors + row[:, None] * FANOUT + lane, found, (row[:, None] < count) & (lane < FANOUT))
    tl.store(starts + row, row * FANOUT, row < count)
    tl.store(stops + row, row * FANOUT + tl.minimum(degree, FANOUT), row < count)


@kernel
def _claim(nodes, slots, count, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    node = tl.load(nodes + at, at < count, -1)
    tl.atomic_min(slots + node, at, node >= 0, sem="relaxed")


@kernel
def _find_firsts(nodes, slots, firsts, is_new, count, target_count, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    node = tl.load(nodes + at, at < count, -1)
    first = tl.load(slots + node, node >= 0, -1)
    tl.store(firsts + at, first, at < count)
    tl.store(is_new + at, ((first == at) & (at >= target_count)).to(tl.int32), at < count)


@kernel
def _number(
    nodes,
    slots,
    firsts,
    numbers,
    sources,
    positions,
    overflowed,
    count,
    target_count,
    source_count,
    BLOCK: tl.constexpr,
):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    node, first = tl.load(nodes + at, at < count, -1), tl.load(firsts + at, at < count, -1)
    later = first >= target_count
    position = tl.where(later, target_count + tl.load(numbers + first, later, 0) - 1, first)
    fits = position < source_count
    tl.store(positions + at, tl.where(fits, position, -1), at < count)
    tl.store(sources + at, node, at < target_count)
    tl.store(sources + position, node, later & (first == at) & fits)
    tl.store(slots + node, FREE, first == at)
    if overflowed is not None:
        tl.store(overflowed + at * 0, 1.0, ~fits)

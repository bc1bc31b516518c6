"""Drawing neighbours and numbering them, with the results of `kernels.cpu.sampling` in arrays of a fixed shape."""

import torch
from torch import Tensor

from graphmill.kernels.gpu.checks import checked
from graphmill.kernels.gpu.jit import inline, kernel, lanes, launch, pieces, rows_a_program, tl
from graphmill.kernels.gpu.random import below, load_key, mix
from graphmill.kernels.gpu.tables import FREE_SLOT, Candidates, Sample

FREE = tl.constexpr(FREE_SLOT)
_BLOCK = 512


def free_slots(count: int, device: torch.device) -> Tensor:
    """Room for each node's first place in a list. Whoever claims slots frees them again."""
    return torch.full((count,), FREE_SLOT, dtype=torch.int32, device=device)


@checked("hop", "edge_type")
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
    """Each target has `fanout` places. `key` holds that of (seed, step), and `edge_type` is a number."""
    count, device, width = len(targets), targets.device, lanes(fanout)
    starts, stops, available = (torch.empty(count, dtype=torch.int64, device=device) for _ in range(3))
    neighbors = torch.empty(count * fanout, dtype=torch.int32, device=device)
    rows, excluded = rows_a_program(max(1, 256 // width)), 0 if among.excluded is None else len(among.excluded)
    arrays = offsets, sources, targets, key, *among[:-1], starts, stops, neighbors if fanout else targets, available
    sizes = {"RECENT": among.recent, "FANOUT": fanout, "LANES": width, "ROWS": rows}
    launch(_sample, (pieces(count, rows),), device, *arrays, count, excluded, hop, edge_type, **sizes)
    return Sample(starts, stops, neighbors, available)


@checked("room")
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


@inline
def _first_at_least(values, low, high, wanted):
    """For each row, within its own `low:high`."""
    longest = tl.max(high - low, 0)
    while longest > 0:
        middle, searching = (low + high) // 2, low < high
        is_below = tl.load(values + middle, searching, 0) < wanted
        low, high = tl.where(searching & is_below, middle + 1, low), tl.where(is_below, high, middle)
        longest = longest // 2
    return low


@kernel
def _sample(
    offsets,
    sources,
    targets,
    key,
    times,
    order,
    limits,
    excluded,
    names,
    starts,
    stops,
    neighbors,
    available,
    count,
    excluded_count,
    hop_number,
    type_number,
    RECENT: tl.constexpr,
    FANOUT: tl.constexpr,
    LANES: tl.constexpr,
    ROWS: tl.constexpr,
):
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    node = tl.load(targets + row, row < count, -1).to(tl.int64)
    first, stop = tl.load(offsets + node, node >= 0, 0), tl.load(offsets + node + 1, node >= 0, 0)
    hop_key = mix(mix(load_key(key), hop_number), type_number)
    if names is None:  # noqa: SIM108
        row_key = mix(hop_key, node)
    else:
        row_key = mix(hop_key, tl.load(names + node, node >= 0, 0))
    if limits is not None:
        limit = tl.load(limits + row, row < count, 0)
        stop = _first_at_least(times, first, stop, limit)
        if names is None:
            row_key = mix(row_key, limit)
    size = stop - first
    if excluded is not None:
        ends = tl.zeros_like(first) + excluded_count
        skip = _first_at_least(excluded, tl.zeros_like(first), ends, first)
        skipped = _first_at_least(excluded, skip, ends, stop) - skip
        size -= skipped
    lane = tl.arange(0, LANES)[None, :]
    top = size[:, None] - FANOUT + lane
    drawn = top
    if not RECENT:
        drawn = below(mix(row_key[:, None], lane), tl.maximum(top + 1, 1))
        for draw in range(1, FANOUT):  # Floyd's method: a draw that repeats an earlier one takes its upper bound.
            own = tl.sum(tl.where(lane == draw, drawn, 0), 1)
            repeats = tl.max(((drawn == own[:, None]) & (lane < draw)).to(tl.int32), 1)
            drawn = tl.where((lane == draw) & (repeats[:, None] > 0), top, drawn)
    places = first[:, None] + tl.where(size[:, None] > FANOUT, drawn, lane)
    if excluded is not None:  # From a number among the candidates to a place.
        most, ahead = tl.max(skipped, 0), tl.full((), 0, tl.int64)
        while ahead < most:
            passed = tl.load(excluded + skip + ahead, ahead < skipped, 0)
            places += ((ahead < skipped)[:, None] & (passed[:, None] <= places)).to(tl.int64)
            ahead += 1
    is_drawn, taken = (lane < FANOUT) & (lane < size[:, None]), tl.minimum(size, FANOUT)
    if order is not None:
        places = first[:, None] + tl.load(order + places, is_drawn, 0)
    found = tl.load(sources + places, is_drawn, -1)
    tl.store(neighbors + row[:, None] * FANOUT + lane, found, (row[:, None] < count) & (lane < FANOUT))
    tl.store(starts + row, row * FANOUT, row < count)
    tl.store(stops + row, row * FANOUT + taken, row < count)
    tl.store(available + row, taken if RECENT else size, row < count)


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

"""Drawing neighbours and numbering them within a batch."""

import threading

import numpy as np

from graphmill.kernels import buffers
from graphmill.kernels.cpu.jit import Array, frozen, kernel
from graphmill.kernels.cpu.random import below, mix
from graphmill.kernels.cpu.simd import prefetch
from graphmill.kernels.cpu.team import in_pieces, is_shared_out

ALL = -1

_GRAIN_ENTRIES, _GRAIN_ROWS = 1 << 13, 1 << 13
_WINDOW = 256  # Edge positions that are drawn and prefetched before the first of them is read.
_LOOK_AHEAD = 24
_FLOYD_MOST = 128  # Floyd's method compares each draw with those before it, so large fanouts scan instead.
_NO_KEY = np.uint64(0)
_this_thread = threading.local()


def sample_offsets(offsets: Array, entries: int, rows: Array, fanout: int) -> Array:
    """Where each row's sample starts: int64 [rows + 1]. IndexError if a row or its offsets are out of range."""
    out = buffers.empty((len(rows) + 1,), np.int64)
    most, counts, out[0] = np.iinfo(np.int64).max if fanout == ALL else fanout, out[1:], 0
    in_pieces(_count_samples, (frozen(offsets), entries, frozen(rows), most, counts), len(rows), _GRAIN_ROWS)
    if counts.min(initial=0) < 0:
        raise IndexError("a row, or its offsets, are out of range")
    np.cumsum(counts, out=counts)
    return out


def sample(
    offsets: Array, values: Array, rows: Array, out_offsets: Array, key: np.uint64 = _NO_KEY, names: Array | None = None
) -> Array:
    """For each row, as many of its values as `out_offsets` has room for, uniformly and without replacement.

    What a row draws depends on `key` and on its number alone, not on its place or on the other rows. Where the
    rows are a part of a graph, `names` gives the number that each has in the whole.
    """
    out = buffers.empty((int(out_offsets[-1]),), values.dtype)
    offsets, values, rows, out_offsets = frozen(offsets), frozen(values), frozen(rows), frozen(out_offsets)
    grain = max(1, _GRAIN_ENTRIES * len(rows) // max(1, len(out)))
    named = rows if names is None else frozen(names)
    in_pieces(_sample, (offsets, values, rows, named, out_offsets, key, out), len(rows), grain)
    return out


def relabel(targets: Array, neighbors: Array, num_nodes: int) -> tuple[Array, Array]:
    """(sources, positions) with `sources[positions] == neighbors`, for node numbers that the caller has checked.

    `sources` is `targets`, repeats included, then the other neighbours in order of first appearance.
    """
    # Zero between calls. Pages that no batch has touched are not resident.
    slots = _this_thread.__dict__.pop("slots", None)
    if slots is None or len(slots) < num_nodes or slots.dtype != neighbors.dtype:
        slots = np.zeros(num_nodes, neighbors.dtype)
    sources = buffers.empty((len(targets) + min(len(neighbors), num_nodes) + 1,), neighbors.dtype)
    positions = buffers.empty(neighbors.shape, neighbors.dtype)
    count = _relabel(frozen(targets), frozen(neighbors), slots, sources, positions)
    _this_thread.slots = slots
    return sources[:count], positions


def permutation(size: int, key: np.uint64) -> Array:
    """`range(size)` in a uniformly random order."""
    order = np.arange(size)
    _shuffle(order, key)
    return order


@kernel
def _count_samples(offsets: Array, entries: int, rows: Array, fanout: int, out: Array, start: int, stop: int) -> None:
    """-1 for a row that is out of range, or whose offsets are."""
    if is_shared_out(start, stop):
        return
    offsets_at = np.int64(offsets.ctypes.data)
    for at in range(start, stop):
        prefetch(offsets_at + 8 * rows[min(at + _LOOK_AHEAD, stop - 1)])
        row = rows[at]
        is_valid = 0 <= row < len(offsets) - 1 and 0 <= offsets[row] <= offsets[row + 1] <= entries
        out[at] = min(fanout, offsets[row + 1] - offsets[row]) if is_valid else -1


@kernel
def _sample(
    offsets: Array,
    values: Array,
    rows: Array,
    names: Array,
    out_offsets: Array,
    key: np.uint64,
    out: Array,
    start: int,
    stop: int,
) -> None:
    if is_shared_out(start, stop):
        return
    offsets_at, values_at = np.int64(offsets.ctypes.data), np.int64(values.ctypes.data)
    picks = np.empty(_WINDOW + _FLOYD_MOST, np.int64)
    pending = 0  # Picks that are on their way from memory; they belong just before the current row's place.
    for at in range(start, stop + 1):
        place = out_offsets[at]
        count = out_offsets[at + 1] - place if at < stop else 0
        if pending >= _WINDOW or count > _FLOYD_MOST or at == stop:
            for pick in range(pending):
                out[place - pending + pick] = values[picks[pick]]
            pending = 0
        if count == 0:
            continue
        prefetch(offsets_at + 8 * rows[min(at + 8, stop - 1)])
        first = offsets[rows[at]]
        degree, row_key = offsets[rows[at] + 1] - first, mix(key, names[at])
        if count > _FLOYD_MOST:
            for seen in range(degree):  # Each is taken with the chance (still wanted) / (still to come).
                if count == degree - seen or below(mix(row_key, seen), degree - seen) < count:
                    out[place] = values[first + seen]
                    place, count = place + 1, count - 1
            continue
        if count == degree:
            for pick in range(count):
                picks[pending + pick] = first + pick
        else:
            for draw in range(count):  # Floyd's method: a draw that repeats an earlier one takes its upper bound.
                top = degree - count + draw
                drawn, repeats = first + below(mix(row_key, draw), top + 1), False
                for earlier in range(pending, pending + draw):
                    repeats |= picks[np.uint64(earlier)] == drawn
                picks[pending + draw] = first + top if repeats else drawn
        for pick in range(pending, pending + count):
            prefetch(values_at + values.itemsize * picks[pick])
        pending += count


@kernel
def _relabel(targets: Array, neighbors: Array, slots: Array, sources: Array, positions: Array) -> int:
    slots_at, count = np.int64(slots.ctypes.data), len(targets)
    for at in range(count - 1, -1, -1):  # Backwards, so that a repeated target is known by its first row.
        sources[at], slots[targets[at]] = targets[at], at + 1
    for at in range(len(neighbors)):
        prefetch(slots_at + slots.itemsize * neighbors[min(at + _LOOK_AHEAD, len(neighbors) - 1)])
        node = np.uint64(neighbors[at])
        # Without a branch, since whether a node is new cannot be predicted.
        is_new = np.int64(slots[node] == 0)
        sources[np.uint64(count)] = node
        count += is_new  # type: ignore[assignment]
        slot = slots[node] + is_new * count
        slots[node], positions[at] = slot, slot - 1
    if count > len(slots) // 16:
        slots[:] = 0
    else:
        for at in range(count):
            slots[sources[at]] = 0
    return count


@kernel
def _shuffle(order: Array, key: np.uint64) -> None:
    for at in range(len(order) - 1, 0, -1):
        other = below(mix(key, at), at + 1)
        order[at], order[other] = order[other], order[at]

"""Drawing edges from each row's candidates. What a row draws depends on the key, its node and its time alone."""

from typing import Any, NamedTuple

import numpy as np

from graphmill.kernels import buffers
from graphmill.kernels.cpu.jit import Array, frozen, inline, kernel
from graphmill.kernels.cpu.neighbors.candidates import FIRST, SKIP, SKIP_STOP, STOP, Exclusions, edge_at, find_spans
from graphmill.kernels.cpu.neighbors.indexes import (
    NO_TIMES,
    AliasTables,
    TimeOrder,
    alias_keeps,
    alias_slot,
    first_at_least,
)
from graphmill.kernels.cpu.random import below, mix, unit
from graphmill.kernels.cpu.simd import CACHE_LINE, prefetch
from graphmill.support.threads import parallel_ranges

MAX_ENTRIES = 1 << 31
_GRAIN_ENTRIES = 1 << 15
_FLOYD_MOST = 128  # As in `sampling`, whose draws these must equal.
_LOOK_AHEAD = 32
_ROWS_AHEAD = 3
_NO_BOUND = (1 << 63) - 1


class SamplingRule(NamedTuple):
    replace: bool = False
    recent: bool = False
    labor: bool = False


class SampledEdges(NamedTuple):
    offsets: Array  # int64 [rows + 1]
    neighbors: Array  # [entries]
    edge_ids: Array  # int64 [entries]
    spans: Array  # int64 [rows, 4]: see `candidates`

    def candidates(self) -> Array:
        """How many edges each row drew from."""
        return self.spans[:, STOP] - self.spans[:, FIRST] - (self.spans[:, SKIP_STOP] - self.spans[:, SKIP])  # type: ignore[no-any-return]


def draw(
    offsets: Array,
    sources: Array,
    by_time: TimeOrder,
    tables: AliasTables,
    exclusions: Exclusions,
    rule: SamplingRule,
    rows: Array,
    limits: Array | None,
    fanout: int,
    key: np.uint64,
    names: Array | None = None,
    numbers: Array | None = None,
) -> SampledEdges:
    """With no times, weights, exclusions or rule, it draws what `sampling.sample` does.

    With `names`, an int64 for each row, a draw depends on that and on the row's candidates, and not on its number.
    Where the rows are a part of a graph, `numbers` gives the one that each has in the whole.
    IndexError if a row or its offsets are out of range, and OverflowError past `MAX_ENTRIES`.
    """
    offsets, sources, rows = frozen(offsets), frozen(sources), frozen(np.ascontiguousarray(rows, np.int64))
    limits = NO_TIMES.times if limits is None else frozen(limits)
    replace = rule.replace and fanout >= 0
    spans, starts = find_spans(offsets, len(sources), by_time, tables, exclusions, rows, limits, fanout, replace)
    entries = int(starts[-1])
    if entries > MAX_ENTRIES:
        raise OverflowError(f"{entries:,} edges, and the limit is {MAX_ENTRIES:,}")
    edge_ids, neighbors = buffers.empty((entries,), np.int64), buffers.empty((entries,), sources.dtype)
    numbers = rows if numbers is None else frozen(np.ascontiguousarray(numbers, np.int64))
    keyed = (numbers, limits) if names is None else (frozen(names), NO_TIMES.times)
    batch, order = (rows, limits, keyed, frozen(spans), frozen(starts)), by_time.order

    def piece(start: int, stop: int) -> None:
        if rule.labor and fanout >= 0 and not len(tables.weights):
            _by_labor(batch, sources, order, exclusions.places, key, edge_ids, start, stop)
        elif len(tables.weights):
            given = offsets, sources, order, exclusions.places, tables
            _by_weight(batch, *given, replace, rule.labor, key, edge_ids, start, stop)
        else:
            _uniformly(batch, order, exclusions.places, replace, rule.recent, key, edge_ids, start, stop)
        _read(sources, edge_ids, neighbors, starts[start], starts[stop])

    parallel_ranges(piece, len(rows), max(1, _GRAIN_ENTRIES * len(rows) // max(1, entries)))
    return SampledEdges(starts, neighbors, edge_ids, spans)


def take(values: Array, places: Array) -> Array:
    """values[places], for checked int64 places that are scattered over a large array."""
    out = buffers.empty(places.shape, values.dtype)
    parallel_ranges(lambda a, b: _read(frozen(values), places, out, a, b), len(places), _GRAIN_ENTRIES)
    return out


@inline
def _row_key(key: np.uint64, names: Array, salts: Array, at: int) -> np.uint64:
    return mix(mix(key, names[at]), salts[at]) if len(salts) else mix(key, names[at])


@inline
def _keep_smallest(tickets: Array, size: int, wanted: int) -> None:
    """Quickselect on distinct values: afterwards `tickets[:wanted]` are the smallest."""
    low, high = 0, size - 1
    while low < high and low < wanted <= high:
        middle = (low + high) >> 1
        pivot, tickets[middle] = tickets[middle], tickets[high]
        split = low
        for at in range(low, high):  # Without a branch, since no comparison can be predicted.
            value = tickets[np.uint64(at)]
            tickets[np.uint64(at)] = tickets[np.uint64(split)]
            tickets[np.uint64(split)] = value
            split += value < pivot
        tickets[high], tickets[split] = tickets[split], pivot
        low, high = (split + 1, high) if split < wanted else (low, split - 1)


@inline
def _widest(spans: Array, start: int, stop: int) -> int:
    most = 0
    for at in range(start, stop):
        most = max(most, spans[at, STOP] - spans[at, FIRST])
    return most


@kernel
def _read(sources: Array, edge_ids: Array, neighbors: Array, start: int, stop: int) -> None:
    sources_at = np.int64(sources.ctypes.data)
    for entry in range(start, stop):
        prefetch(sources_at + sources.itemsize * edge_ids[np.uint64(min(entry + _LOOK_AHEAD, stop - 1))])
        neighbors[np.uint64(entry)] = sources[np.uint64(edge_ids[np.uint64(entry)])]


@kernel
def _uniformly(
    batch: Any,
    order: Array,
    exclusions: Array,
    replace: bool,
    recent: bool,
    key: np.uint64,
    out: Array,
    start: int,
    stop: int,
) -> None:
    _, _, (names, salts), spans, starts = batch
    order_at = np.int64(order.ctypes.data)
    for at in range(start, stop):
        begin, count = starts[at], starts[at + 1] - starts[at]
        size = spans[at, STOP] - spans[at, FIRST] - (spans[at, SKIP_STOP] - spans[at, SKIP])
        row_key = _row_key(key, names, salts, at)
        if replace:
            for pick in range(count):
                out[begin + pick] = below(mix(row_key, pick), size)
        elif recent or count == size:
            for pick in range(count):
                out[begin + pick] = size - count + pick
        elif count > _FLOYD_MOST:
            taken = 0
            for seen in range(size):
                if count - taken == size - seen or below(mix(row_key, seen), size - seen) < count - taken:
                    out[begin + taken], taken = seen, taken + 1
        else:
            for pick in range(count):
                top = size - count + pick
                drawn, repeats = below(mix(row_key, pick), top + 1), False
                for earlier in range(begin, begin + pick):
                    repeats |= out[np.uint64(earlier)] == drawn
                out[begin + pick] = top if repeats else drawn
        for entry in range(begin, begin + count):  # From a number among the candidates to a place.
            place, skip = spans[at, FIRST] + out[np.uint64(entry)], spans[at, SKIP]
            while skip < spans[at, SKIP_STOP] and exclusions[skip] <= place:
                place, skip = place + 1, skip + 1
            out[np.uint64(entry)] = place
    if len(order):
        for at in range(start, stop):
            for entry in range(starts[at], starts[at + 1]):
                prefetch(order_at + 4 * out[np.uint64(min(entry + _LOOK_AHEAD, starts[stop] - 1))])
                out[np.uint64(entry)] = spans[at, FIRST] + order[np.uint64(out[np.uint64(entry)])]


@kernel
def _by_labor(
    batch: Any, sources: Array, order: Array, exclusions: Array, key: np.uint64, out: Array, start: int, stop: int
) -> None:
    """Each neighbour holds one ticket for the whole hop, and a row takes its neighbours with the lowest.

    A ticket is 31 random bits above the edge's number within its node. Only those under a bound, which a few more than
    the wanted ones are expected to meet, take part in the selection.
    """
    _, _, _, spans, starts = batch
    sources_at, tickets = np.int64(sources.ctypes.data), np.empty(_widest(spans, start, stop) + 1, np.int64)
    for at in range(start, stop):
        ahead = min(at + _ROWS_AHEAD, stop - 1)
        ahead_bytes = sources.itemsize * (spans[ahead, STOP] - spans[ahead, FIRST])
        for byte in range(0, min(ahead_bytes + CACHE_LINE, 8 * CACHE_LINE), CACHE_LINE):
            prefetch(sources_at + sources.itemsize * spans[ahead, FIRST] + byte)
        first, size, count = spans[at, FIRST], spans[at, STOP] - spans[at, FIRST], starts[at + 1] - starts[at]
        share = (count + 2 * np.sqrt(count) + 1) / max(1, size)
        bound, found = np.int64(share * 2.0**63) if share < 0.9 else _NO_BOUND, 0
        while found < count:
            found, skip = 0, spans[at, SKIP]
            if len(order) or skip < spans[at, SKIP_STOP]:
                for place in range(first, first + size):
                    if skip < spans[at, SKIP_STOP] and exclusions[skip] == place:
                        skip += 1
                        continue
                    edge = edge_at(order, first, place)
                    tickets[found] = np.int64(mix(key, sources[edge]) >> np.uint64(33)) << 32 | edge - first
                    found += tickets[found] <= bound
            else:
                for edge in range(size):
                    ticket = np.int64(mix(key, sources[np.uint64(first + edge)]) >> np.uint64(33)) << 32 | edge
                    tickets[np.uint64(found)] = ticket
                    found += ticket <= bound  # type: ignore[assignment]
            bound = _NO_BOUND
        _keep_smallest(tickets, found, count)
        for pick in range(count):
            out[starts[at] + pick] = first + (tickets[pick] & 0xFFFFFFFF)


@kernel
def _by_weight(
    batch: Any,
    offsets: Array,
    sources: Array,
    order: Array,
    exclusions: Array,
    tables: AliasTables,
    replace: bool,
    labor: bool,
    key: np.uint64,
    out: Array,
    start: int,
    stop: int,
) -> None:
    """Each draw is in proportion to the weights of the edges that are left.

    A row that sees all of its edges draws from its alias table, and tries again after a repeat. Other rows, and those
    that meet too many repeats, read all their candidates: the edges with the lowest exponential variate over their
    weight are distributed alike (Efraimidis and Spirakis, 2006).
    """
    (rows, limits, (names, salts), spans, starts), (weights, slots, _) = batch, tables
    slots_at, widest = np.int64(slots.ctypes.data), _widest(spans, start, stop)
    tickets, sums = np.empty(widest, np.int64), np.empty(widest, np.float64)
    for at in range(start, stop):
        ahead = min(at + _ROWS_AHEAD, stop - 1)
        if not labor:
            ahead_key, ahead_size = _row_key(key, names, salts, ahead), spans[ahead, STOP] - spans[ahead, FIRST]
            for attempt in range(min(starts[ahead + 1] - starts[ahead] + 2, _FLOYD_MOST)):
                prefetch(slots_at + 8 * (spans[ahead, FIRST] + alias_slot(mix(ahead_key, attempt), ahead_size)))
        first, size = spans[at, FIRST], spans[at, STOP] - spans[at, FIRST]
        begin, count, skip = starts[at], starts[at + 1] - starts[at], spans[at, SKIP]
        row_key, taken = _row_key(key, names, salts, at), 0
        # Under names, whether a row has later edges must not choose how it draws.
        has_later = len(limits) > 0 and (len(salts) == 0 or first + size < offsets[rows[at] + 1])
        sees_all = skip == spans[at, SKIP_STOP] and not has_later
        if count == size and sees_all and not replace:
            for pick in range(count):
                out[begin + pick] = first + pick
            continue
        if sees_all and not labor and (replace or count <= _FLOYD_MOST):
            for attempt in range(3 * count):
                bits = mix(row_key, attempt)
                slot = np.uint64(first + alias_slot(bits, size))
                edge = np.int64(slot) if alias_keeps(bits, slots[slot, 0]) else first + np.int64(slots[slot, 1])
                repeats = False
                for earlier in range(begin, begin if replace else begin + taken):
                    repeats |= out[np.uint64(earlier)] == edge
                out[np.uint64(begin + taken)] = edge
                taken += not repeats
                if taken == count:
                    break
        if taken == count:
            continue
        found, total, race_key = 0, 0.0, mix(row_key, -2)
        for place in range(first, first + size):
            if skip < spans[at, SKIP_STOP] and exclusions[skip] == place:
                skip += 1
                continue
            edge, repeats = edge_at(order, first, place), False
            for earlier in range(begin, begin + taken):
                repeats |= out[np.uint64(earlier)] == edge
            if repeats or not weights[edge] > 0:
                continue
            total += weights[edge]
            tickets[found], sums[found] = edge - first, total
            if not replace:
                variate = -np.log(1 - unit(mix(key, sources[edge]) if labor else mix(race_key, edge - first)))
                # The bits of a positive float ascend with it.
                tickets[found] |= np.int64(np.float32(abs(variate) / weights[edge]).view(np.int32)) << 32
            found += 1
        if not replace:
            _keep_smallest(tickets, found, count - taken)
        for pick in range(count - taken):
            chosen = first_at_least(sums, 0, found, total * unit(mix(race_key, pick))) if replace else pick  # type: ignore[arg-type]
            out[begin + taken + pick] = first + (tickets[min(chosen, found - 1)] & 0xFFFFFFFF)

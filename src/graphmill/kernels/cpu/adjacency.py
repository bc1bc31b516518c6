"""Edge lists to adjacency by target.

A counting sort straight into place misses the cache on every edge. So edges are first dealt into buckets of
neighbouring targets, and each bucket is then radix-sorted while it sits in the cache. Beside the result, that takes
two bytes an edge.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from graphmill.kernels.cpu.jit import Array, frozen, kernel
from graphmill.kernels.cpu.random import mix
from graphmill.support.threads import parallel_ranges

REPEAT, LOOP, UPWARD = 1, 2, 4  # The bits of `mark_edges`.

_PIECE_EDGES = 1 << 21
_BUCKET_EDGES = 1 << 16
_MAX_BUCKETS = 2048  # More output streams than this cost more in dealing than they save in sorting.
_DIGIT_BITS = 11
_LOCAL_BITS = 16  # A target's place within its bucket is a uint16.


class Adjacency(NamedTuple):
    offsets: Array  # int64 [targets + 1]
    sources: Array  # [edges], ascending within a target
    order: Array | None  # int64 [edges]: each edge's position in the input. Equal edges keep their order.


def build_adjacency(
    pieces: Sequence[tuple[Array, Array]], num_sources: int, num_targets: int, *, with_order: bool = False
) -> Adjacency:
    """Sort the edges of all `pieces`, each a pair (sources, targets) of int32 or int64 arrays, by target and source."""
    if any(len(src) != len(dst) for src, dst in pieces):
        raise ValueError("sources and targets differ in length")
    parts = [
        (src[start : start + _PIECE_EDGES], dst[start : start + _PIECE_EDGES])
        for src, dst in pieces
        for start in range(0, len(src), _PIECE_EDGES)
    ]
    firsts = np.cumsum([0, *(len(src) for src, _ in parts)])
    edges = int(firsts[-1])
    wanted = min(max(edges // _BUCKET_EDGES, 1), _MAX_BUCKETS)
    shift = min((num_targets // wanted).bit_length(), _LOCAL_BITS)
    buckets = (num_targets >> shift) + 1

    def part(index: int) -> tuple[Array, Array]:
        src, dst = parts[index]
        return frozen(np.ascontiguousarray(src)), frozen(np.ascontiguousarray(dst))

    counts = np.zeros((len(parts), buckets), np.int64)

    def count(index: int, _: int) -> None:
        if not _count_buckets(*part(index), num_sources, num_targets, shift, counts[index]):
            raise ValueError("an edge has an end that is not the number of a node")

    parallel_ranges(count, len(parts), 1)
    bounds = np.concatenate([[0], np.cumsum(counts.sum(axis=0))])
    cursors = bounds[:-1] + np.cumsum(counts, axis=0) - counts  # [parts, buckets]

    sources = np.empty(edges, np.int32 if num_sources < 2**31 else np.int64)
    local = np.empty(edges, np.uint16)
    order = np.empty(edges if with_order else 0, np.int64)
    offsets = np.full(num_targets + 1, edges, np.int64)
    parallel_ranges(lambda i, _: _scatter(*part(i), firsts[i], shift, cursors[i], sources, local, order), len(parts), 1)

    def sort(start: int, stop: int) -> None:
        largest = int(np.diff(bounds[start : stop + 1]).max())
        keys, places = np.empty((2, largest), np.uint64), np.empty((2, largest if with_order else 0), np.int64)
        slots = np.empty(1 << max(shift, _DIGIT_BITS), np.uint64)
        for bucket in range(start, stop):
            span = slice(bounds[bucket], bounds[bucket + 1])
            starts = offsets[bucket << shift : min((bucket + 1) << shift, num_targets)]
            bits = max(num_sources - 1, 1).bit_length()
            _sort_bucket(sources[span], local[span], order[span], bits, starts, keys, places, slots)
            starts += span.start

    parallel_ranges(sort, buckets, 8)
    return Adjacency(offsets, sources, order if with_order else None)


def mark_edges(offsets: Array, sources: Array, first_target: int) -> tuple[Array, int]:
    """Classify the sorted edges into the targets from `first_target` on.

    Returns uint8 [edges] of the bits REPEAT (equal to the edge before), LOOP and UPWARD (source below target), and
    a 64-bit sum in which each distinct edge cancels its reverse: over a whole graph, zero means symmetric.
    """
    marks = np.empty(len(sources), np.uint8)
    sums: list[int] = []

    def mark(start: int, stop: int) -> None:
        sums.append(int(_mark(frozen(offsets[start : stop + 1]), frozen(sources), first_target + start, marks)))

    parallel_ranges(mark, len(offsets) - 1, 1 << 13)
    return marks, sum(sums) % 2**64


@kernel
def _count_buckets(src: Array, dst: Array, num_sources: int, num_targets: int, shift: int, counts: Array) -> bool:
    for edge in range(len(src)):
        if not (0 <= src[edge] < num_sources and 0 <= dst[edge] < num_targets):
            return False
        counts[np.uint64(dst[edge] >> shift)] += 1
    return True


@kernel
def _scatter(
    src: Array, dst: Array, first: int, shift: int, cursors: Array, sources: Array, local: Array, order: Array
) -> None:
    for edge in range(len(src)):
        bucket = np.uint64(dst[edge] >> shift)
        place = np.uint64(cursors[bucket])
        cursors[bucket] += 1
        sources[place] = src[edge]
        local[place] = dst[edge] & ((1 << shift) - 1)
        if len(order):
            order[place] = first + edge


@kernel
def _sort_bucket(
    sources: Array,
    local: Array,
    order: Array,
    source_bits: int,
    starts: Array,
    keys: Array,
    places: Array,
    slots: Array,
) -> None:
    """Stable passes over the digits of the source, and a last one over the target, which also fills `starts`."""
    size, one, low = len(sources), np.uint64(1), np.uint64(_LOCAL_BITS)
    for edge in range(size):
        keys[0, edge] = np.uint64(sources[edge]) << low | np.uint64(local[edge])
    for edge in range(len(order)):
        places[0, edge] = order[edge]
    digits = (source_bits + _DIGIT_BITS - 1) // _DIGIT_BITS
    width = (source_bits + digits - 1) // digits
    for digit in range(digits + 1):
        last = digit == digits
        shift = np.uint64(0 if last else _LOCAL_BITS + digit * width)
        mask = np.uint64((1 << (_LOCAL_BITS if last else width)) - 1)
        values = len(starts) if last else 1 << width
        before, after = keys[digit & 1], keys[~digit & 1]
        for value in range(values):
            slots[value] = 0
        for edge in range(size):
            slots[before[edge] >> shift & mask] += one
        total = np.uint64(0)
        for value in range(values):
            slots[value], total = total, total + slots[value]
            if last:
                starts[value] = slots[value]
        moved = order if last else places[~digit & 1]
        for edge in range(size):
            key = before[edge]
            place = slots[key >> shift & mask]
            slots[key >> shift & mask] = place + one
            if last:
                sources[place] = key >> low
            else:
                after[place] = key
            if len(order):
                moved[place] = places[digit & 1, edge]


@kernel
def _mark(offsets: Array, sources: Array, first_target: int, marks: Array) -> np.uint64:
    balance = np.uint64(0)
    for row in range(len(offsets) - 1):
        target, previous = first_target + row, -1
        for edge in range(np.uint64(offsets[row]), np.uint64(offsets[row + 1])):
            source = int(np.int64(sources[edge]))
            marks[edge] = REPEAT * (source == previous) + LOOP * (source == target) + UPWARD * (source < target)
            sign = (np.int64(source < target) - np.int64(source > target)) * (source != previous)
            balance += np.uint64(sign) * mix(np.uint64(0), min(source, target) << 32 ^ max(source, target))
            previous = source
    return balance

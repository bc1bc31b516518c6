"""Which triples and which negatives a chunk holds. Nothing here is as large as the graph, or has state."""

import numpy as np

from graphmill.kernels.cpu.embedding.arithmetic import row_at
from graphmill.kernels.cpu.jit import Array, inline, kernel
from graphmill.kernels.cpu.random import below, mix
from graphmill.kernels.cpu.simd import prefetch


@inline
def _low_bits(bits: np.uint64, mask: int) -> int:
    return int(np.int64(bits) & mask)


@inline
def _shuffled(key: np.uint64, place: int, size: int) -> int:
    """What stands at `place` in a random order of `range(size)`: a Feistel network, repeated until it lands inside."""
    half = 1
    while 1 << 2 * half < size:
        half += 1
    mask = (1 << half) - 1
    while True:
        high, low = place >> half, place & mask
        for round_ in range(6):
            high, low = low, high ^ _low_bits(mix(key, 8 * low + round_), mask)
        place = high << half | low
        if place < size:
            return place


@kernel
def shuffled_range(key: np.uint64, start: int, stop: int, size: int) -> Array:
    """`permutation(size)[start:stop]`, without the rest of it."""
    out = np.empty(stop - start, np.int64)
    for place in range(start, stop):
        out[place - start] = _shuffled(key, place, size)
    return out


@kernel
def read_examples(
    heads: Array, relations: Array, tails: Array, examples: Array, reciprocal: bool, entities: Array, asks_head: Array
) -> Array:
    """Example 2i asks for the tail of triple i, and 2i + 1 for its head.

    `entities` gets the given ends and then the answers. Returns each example's relation row.
    """
    count = len(examples)
    rows = np.empty(count, np.int64)
    for at in range(count):
        prefetch(row_at(heads, examples[at] >> 1))
        prefetch(row_at(relations, examples[at] >> 1))
        prefetch(row_at(tails, examples[at] >> 1))
    for at in range(count):
        triple, side = examples[at] >> 1, examples[at] & 1
        entities[at + side * count], entities[at + (1 - side) * count] = heads[triple], tails[triple]
        rows[at] = 2 * relations[triple] + side if reciprocal else relations[triple]
        asks_head[at] = side == 1 and not reciprocal
    return rows


@kernel
def draw_uniform(key: np.uint64, bound: int, out: Array) -> None:
    for at in range(len(out)):
        out[at] = below(mix(key, at), bound)


@kernel
def distinct(values: Array, weights: Array) -> tuple[Array, Array, Array]:
    """The different values, as they first appear; the slot of each value among them; and each one's total weight."""
    size = 4
    while size < 2 * len(values):
        size *= 2
    cells, slots = np.empty(size, np.int64), np.empty(len(values), np.int64)
    found, uses = np.empty(len(values), np.int64), np.empty(len(values), np.float32)
    for cell in range(size):
        cells[cell] = -1
    count = 0
    for at in range(len(values)):
        cell = _low_bits(mix(np.uint64(0), values[at]), size - 1)
        while cells[cell] >= 0 and found[cells[cell]] != values[at]:
            cell = (cell + 1) & (size - 1)
        if cells[cell] < 0:
            cells[cell], found[count], uses[count] = count, values[at], 0
            count += 1
        slots[at] = cells[cell]
        uses[slots[at]] += weights[at]
    return found[:count], slots, uses[:count]

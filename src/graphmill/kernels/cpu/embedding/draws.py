"""Which triples and which negatives a chunk holds. Nothing here is as large as the graph, or has state."""

import numpy as np

from graphmill.kernels.cpu.arithmetic import row_at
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
def draw_uniform(key: np.uint64, bound: int, out: Array) -> None:
    for at in range(len(out)):
        out[at] = below(mix(key, at), bound)


@kernel
def _distinct(values: Array, weights: Array) -> tuple[Array, Array, Array]:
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


@kernel
def assemble(
    heads: Array,
    relations: Array,
    tails: Array,
    examples: Array,
    weights: Array,
    reciprocal: bool,
    given_ends: bool,
    answers: bool,
    chosen: Array,
    uniform: int,
    key: np.uint64,
    entities: int,
    penalize_negatives: bool,
) -> tuple[Array, Array, Array, Array, Array, Array, Array, Array]:
    """A chunk's first eight fields, in one call: each return to Python is a chance to wait for the GIL.

    Example 2i asks for the tail of triple i, and 2i + 1 for its head. The candidates are the chunk's `given_ends` and
    its `answers` if those are set, the `chosen` entities, and `uniform` random ones.
    """
    count = len(examples)
    first_chosen = (2 + given_ends + answers) * count
    drawn = np.empty(first_chosen + len(chosen) + uniform, np.int64)
    rows, asks_head, penalized = np.empty(count, np.int64), np.empty(count, np.bool_), np.empty(len(drawn), np.float32)
    for example in examples:
        prefetch(row_at(heads, example >> 1))
        prefetch(row_at(relations, example >> 1))
        prefetch(row_at(tails, example >> 1))
    for at in range(first_chosen, len(drawn)):
        place = at - first_chosen
        drawn[at] = chosen[place] if place < len(chosen) else below(mix(key, place), entities)
        penalized[at] = penalize_negatives
    for at in range(count):
        triple, side = examples[at] >> 1, examples[at] & 1
        drawn[at + side * count], drawn[at + (1 - side) * count] = heads[triple], tails[triple]
        penalized[at] = penalized[count + at] = weights[at]
        rows[at] = 2 * relations[triple] + side if reciprocal else relations[triple]
        asks_head[at] = side == 1 and not reciprocal
    for at in range(2 * count, first_chosen):
        drawn[at], penalized[at] = drawn[at - (2 if given_ends else 1) * count], 0
    different, places, entity_weights = _distinct(drawn, penalized)
    different_rows, slots, relation_weights = _distinct(rows, weights)
    return drawn, different, places, entity_weights, different_rows, slots, relation_weights, asks_head

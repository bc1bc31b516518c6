"""Which triples and which negatives a chunk holds. Nothing here is as large as the graph, or has state."""

from typing import NamedTuple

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


def shuffled_range(key: np.uint64, start: int, stop: int, size: int) -> Array:
    """`permutation(size)[start:stop]`, without the rest of it."""
    _fill_shuffled(key, start, size, out := np.empty(stop - start, np.int64))
    return out


@kernel
def _fill_shuffled(key: np.uint64, start: int, size: int, out: Array) -> None:
    for at in range(len(out)):
        out[at] = _shuffled(key, start + at, size)


@kernel
def draw_uniform(key: np.uint64, bound: int, out: Array) -> None:
    for at in range(len(out)):
        out[at] = below(mix(key, at), bound)


class Chunks(NamedTuple):
    """N chunks, one after another. Chunk n has C examples and K candidates, and E and R different rows."""

    starts: Array  # [N + 1, 3] where it starts in the arrays of C, of 2 C + K and of K
    sizes: Array  # [N + 1, 2] E and R, and then zeros
    keys: Array  # [N] of its draws
    weights: Array  # C
    asks_head: Array  # C
    slots: Array  # C places in `relations`
    relations: Array  # R of C: the different rows of the relations' tables
    relation_weights: Array  # R of C: how much each is penalised
    drawn: Array  # 2 C + K entity numbers: [anchors | answers | candidates]
    places: Array  # 2 C + K places in `entities`
    entities: Array  # E of 2 C + K: the different ones
    entity_weights: Array  # E of 2 C + K
    candidates: Array  # K
    bonuses: Array  # K: what the loss adds to a candidate's score, which is the logQ correction


@kernel
def distinct(values: Array, weights: Array, cells: Array, slots: Array, found: Array, uses: Array) -> int:
    """Write the different values as they first appear, each one's total weight, and the slot of each value among them.

    `values` may be `found`, and `weights` may be `uses`. `cells` has room for a table of four for each value.
    """
    size = 4
    while size < 2 * len(values):
        size *= 2
    for cell in range(size):
        cells[cell] = -1
    count = 0
    for at in range(len(values)):
        value, weight = values[at], weights[at]
        cell = _low_bits(mix(np.uint64(0), value), size - 1)
        while cells[cell] >= 0 and found[cells[cell]] != value:
            cell = (cell + 1) & (size - 1)
        if cells[cell] < 0:
            cells[cell], found[count], uses[count] = count, value, 0
            count += 1
        slots[at] = cells[cell]
        uses[slots[at]] += weight
    return count


@kernel
def assemble(
    triples: tuple[Array, Array, Array],
    examples: Array,
    options: tuple[bool, bool, bool, bool],
    chosen: Array,
    entities: int,
    key: np.uint64,
    first: int,
    per_step: int,
    cells: Array,
    out: Chunks,
) -> None:
    """Fill the chunks from number `first` of the run on, whose `starts` and `weights` are given, but for the bonuses.

    Example 2i asks for the tail of triple i, and 2i + 1 for its head. The candidates are the chunk's given ends and its
    answers if the options say so, the `chosen` entities, and uniformly random ones.
    """
    (heads, relations, tails), (reciprocal, given_ends, answers, penalize_negatives) = triples, options
    for number in range(len(out.keys)):
        start, stop = out.starts[number, 0], out.starts[number + 1, 0]
        own, ends = slice(start, stop), slice(out.starts[number, 1], out.starts[number + 1, 1])
        drawn, penalized, rows, count = out.drawn[ends], out.entity_weights[ends], out.relations[own], stop - start
        first_chosen, own_key = (2 + given_ends + answers) * count, mix(key, (first + number) // per_step)
        out.keys[number] = own_key = mix(own_key, (first + number) % per_step)
        for at in range(start, stop):
            prefetch(row_at(heads, examples[at] >> 1))
            prefetch(row_at(relations, examples[at] >> 1))
            prefetch(row_at(tails, examples[at] >> 1))
        for at in range(first_chosen, len(drawn)):
            place = at - first_chosen
            drawn[at] = chosen[place] if place < len(chosen) else below(mix(own_key, place), entities)
            penalized[at] = penalize_negatives
        for at in range(count):
            triple, side = examples[start + at] >> 1, examples[start + at] & 1
            drawn[at + side * count], drawn[at + (1 - side) * count] = heads[triple], tails[triple]
            penalized[at] = penalized[count + at] = out.weights[start + at]
            rows[at] = 2 * relations[triple] + side if reciprocal else relations[triple]
            out.asks_head[start + at] = side == 1 and not reciprocal
        for at in range(2 * count, len(drawn)):
            if at < first_chosen:
                drawn[at], penalized[at] = drawn[at - (2 if given_ends else 1) * count], 0
            out.candidates[out.starts[number, 2] + at - 2 * count] = drawn[at]
        out.sizes[number, 0] = distinct(drawn, penalized, cells, out.places[ends], out.entities[ends], penalized)
        out.sizes[number, 1] = distinct(rows, out.weights[own], cells, out.slots[own], rows, out.relation_weights[own])

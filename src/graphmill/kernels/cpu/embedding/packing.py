"""A step's chunks in one row of 32-bit words and of a fixed length, which is what a GPU is sent."""

from typing import Any, NamedTuple

import numpy as np

from graphmill.kernels.cpu.embedding.draws import assemble, shuffled_range
from graphmill.kernels.cpu.jit import Array, kernel
from graphmill.kernels.cpu.random import mix


class Layout(NamedTuple):
    """G chunks of C examples and K candidates, and where each field starts. Padding is the id -1, with weight 0."""

    chunks: int
    size: int
    candidates: int
    keys: int  # 64-bit [G], for dropout
    entities: int  # [given ends G C | answers G C | candidates G K]
    relations: int  # [G C]
    entity_uses: int  # From here on they are floats. How much each of `entities` is penalised.
    weights: int  # [G C]
    signs: int  # [G C]: -1 where the head is asked for, else 1
    bonuses: int  # [G K]
    rates: int  # a learning rate for each table
    words: int

    @classmethod
    def of(cls, chunks: int, size: int, candidates: int) -> "Layout":
        examples, drawn = chunks * size, chunks * (2 * size + candidates)
        lengths = np.array([2 * chunks, drawn, examples, drawn, examples, examples, chunks * candidates, 4])
        return cls(chunks, size, candidates, 0, *np.cumsum(-(-lengths // 4) * 4).tolist())


@kernel
def pack_chunk(layout: Layout, number: int, fields: Any, weights: Array, key: np.uint64, row: Array) -> None:
    """`fields` are those of `assemble`. `row` must be all padding at first."""
    drawn, _, places, entity_weights, relations, slots, _, asks_head = fields
    floats, count, examples = row.view(np.float32), len(slots), layout.chunks * layout.size
    row.view(np.uint64)[number] = key
    met = 0
    for at in range(len(drawn)):
        if at < 2 * count:
            place = at // count * examples + number * layout.size + at % count
        else:
            place = 2 * examples + number * layout.candidates + at - 2 * count
        row[layout.entities + place] = drawn[at]
        if places[at] == met:  # An entity's whole weight stands where it first appears.
            floats[layout.entity_uses + place] = entity_weights[met]
            met += 1
    for at in range(count):
        place = number * layout.size + at
        row[layout.relations + place] = relations[slots[at]]
        floats[layout.weights + place], floats[layout.signs + place] = weights[at], -1 if asks_head[at] else 1


@kernel
def pack_shuffled_steps(
    layout: Layout,
    triples: tuple[Array, Array, Array, Array],
    keys: tuple[np.uint64, np.uint64],
    first: tuple[int, int],
    batch_size: int,
    options: tuple[bool, bool, bool, bool],
    chosen: Array,
    uniform: int,
    entities: int,
    rows: Array,
) -> None:
    """Draw and pack steps whose examples are simply the next of the epoch's order. Python would take longer over it
    than the GPU over the steps. `keys` are those of the order and of the chunks; `first` is (step, batch)."""
    heads, relations, tails, triple_weights = triples
    reciprocal, given_ends, answers, penalize = options
    total = 2 * len(heads)
    for at in range(len(rows)):
        begin = (first[1] + at) * batch_size
        for number in range(layout.chunks):
            start = min(total, begin + number * batch_size // layout.chunks)
            stop = min(total, begin + (number + 1) * batch_size // layout.chunks)
            if start == stop:
                continue
            examples, weights = shuffled_range(keys[0], start, stop, total), np.ones(stop - start, np.float32)
            for example in range(len(examples) if len(triple_weights) else 0):
                weights[example] = triple_weights[examples[example] >> 1]
            key = mix(mix(keys[1], first[0] + at), number)
            given = heads, relations, tails, examples, weights, reciprocal, given_ends, answers
            fields = assemble(*given, chosen, uniform, key, entities, penalize)
            pack_chunk(layout, number, fields, weights, key, rows[at])

"""A step's chunks in one row of 32-bit words and of a fixed length, which is what a GPU is sent."""

from typing import NamedTuple

import numpy as np

from graphmill.kernels.cpu.embedding.draws import Chunks
from graphmill.kernels.cpu.jit import Array, kernel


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
def pack_chunks(layout: Layout, first: int, chunks: Chunks, rows: Array, floats: Array, keys: Array) -> None:
    """They begin with chunk `first`, counted through `rows`, which are all padding. The other two are views of it."""
    examples = layout.chunks * layout.size
    for at in range(len(chunks.keys)):
        step, number = divmod(first + at, layout.chunks)
        start, ends, offered = chunks.starts[at]
        count, met = chunks.starts[at + 1, 0] - start, 0
        keys[step, number] = chunks.keys[at]
        for end in range(chunks.starts[at + 1, 1] - ends):
            if end < 2 * count:
                place = end // count * examples + number * layout.size + end % count
            else:
                place = 2 * examples + number * layout.candidates + end - 2 * count
                floats[step, layout.bonuses + place - 2 * examples] = chunks.bonuses[offered + end - 2 * count]
            rows[step, layout.entities + place] = chunks.drawn[ends + end]
            if chunks.places[ends + end] == met:  # An entity's whole weight stands where it first appears.
                floats[step, layout.entity_uses + place] = chunks.entity_weights[ends + met]
                met += 1
        for example in range(start, start + count):
            place = number * layout.size + example - start
            rows[step, layout.relations + place] = chunks.relations[start + chunks.slots[example]]
            floats[step, layout.weights + place] = chunks.weights[example]
            floats[step, layout.signs + place] = -1 if chunks.asks_head[example] else 1

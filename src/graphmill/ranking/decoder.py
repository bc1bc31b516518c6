"""What ranking needs of a model: the scores of queries against candidates, both by number.

A query is a link's source, or the key of a triple's known end and relation. Higher scores are better.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from itertools import pairwise
from typing import Protocol, TypeAlias

import numpy as np

from graphmill.kernels.cpu.jit import Array
from graphmill.ranking.candidates import Candidates, Tile
from graphmill.ranking.scratch import Scratch
from graphmill.support.errors import NotFinite

BLOCK = 480  # Queries whose narrow vectors stay in the second-level cache.
SLAB_FLOATS = 1 << 22  # of rows that are fetched for queries at one time


class QueryBlock(Protocol):
    def scores(self, tile: Tile, out: Array, scratch: Scratch) -> None:
        """Write `out[:, :len(tile.ids)]`. A score must not depend on its place in the tile, or ties would not tie."""


BuildBlock: TypeAlias = Callable[[Scratch], QueryBlock]


class Decoder(Protocol):
    @property
    def candidates(self) -> Candidates: ...

    @property
    def bias(self) -> float:
        """A part of every score. It changes no order, so tiles leave it out."""

    @property
    def threaded(self) -> bool:
        """Whether several blocks may be scored at once."""

    def pair_scores(self, queries: Array, candidates: Array) -> Array:
        """float32, of queries[i] with candidates[i]."""

    def blocks(self, queries: Array) -> Iterable[tuple[slice, BuildBlock]]:
        """Fetch what these ascending queries need, and cut them into blocks, which their own threads then build."""


def even_blocks(start: int, stop: int) -> list[slice]:
    count = -(-(stop - start) // BLOCK)
    return [slice(*ends) for ends in pairwise(start + (stop - start) * at // max(1, count) for at in range(count + 1))]


def slabs(count: int, floats_each: int) -> list[slice]:
    size = max(1, SLAB_FLOATS // floats_each)
    return [slice(start, min(count, start + size)) for start in range(0, count, size)]


def not_finite() -> NotFinite:
    return NotFinite(
        "a score is not a finite number, so nothing can be ranked. "
        "The model has diverged: train again with --force and a lower --lr."
    )


def finite(scores: Array) -> Array:
    if not np.isfinite(scores).all():
        raise not_finite()
    return scores

"""Scoring blocks of queries against all candidates, a tile at a time, so that memory does not grow with either."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import TypeVar

from graphmill.kernels.cpu.embedding.rows import gather_rows
from graphmill.kernels.cpu.embedding.selection import mask_known
from graphmill.kernels.cpu.jit import Array
from graphmill.models.kge.scores import Asked
from graphmill.ranking.scratch import Scratch
from graphmill.runtime.embedding import EmbeddingTable
from graphmill.support.errors import InputError
from graphmill.support.threads import parallel_ranges, thread_count

TILE = 512  # candidates
SLAB_FLOATS = 1 << 22  # of entity rows that are fetched for queries at one time

Block = TypeVar("Block")
Result = TypeVar("Result")


class NotFinite(InputError):
    def __init__(self) -> None:
        super().__init__("a score is not a finite number, so nothing can be ranked. The model has diverged.")


@dataclass(frozen=True, eq=False)
class Candidates:
    """Entities in ascending order: a range of the table's rows, or of a list of them."""

    table: EmbeddingTable
    ids: Array | None
    places: Array | None
    span: range

    @classmethod
    def of(cls, table: EmbeddingTable, ids: Array | None = None) -> Candidates:
        """Those whose rows this process has."""
        if ids is None:
            return cls(table, None, None, range(len(table.rows)))
        own, places = table.places(ids)
        return cls(table, ids[own], places, range(len(own)))

    def split(self, parts: int) -> list[Candidates]:
        size = TILE * max(1, -(-len(self.span) // (parts * TILE)))
        spans = [self.span[start : start + size] for start in range(0, max(1, len(self.span)), size)]
        return [Candidates(self.table, self.ids, self.places, span) for span in spans]

    def scored(
        self, asked: Asked, known: tuple[Array, Array, Array], scratch: Scratch
    ) -> Iterator[tuple[Array, Array]]:
        """Each tile's scores, with the known answers at -inf, and its ids."""
        for start in self.span[::TILE]:
            stop = min(start + TILE, self.span.stop)
            rows = scratch.array("tile", stop - start, self.table.width)
            if self.ids is None or self.places is None:
                ids = self.table.ids_at(start, stop)
                rows[...] = self.table.rows[start:stop]
            else:
                ids = self.ids[start:stop]
                gather_rows(self.table.rows, self.places[start:stop], rows)
            scores = scratch.scores("scores", len(known[0]), len(ids))
            asked.scores(rows, scores, scratch)
            if not mask_known(scores, ids, *known):
                raise NotFinite
            yield scores, ids


def sweep(
    blocks: Sequence[Block],
    candidates: Candidates,
    work: Callable[[Block, Candidates, Scratch], Result],
    threaded: bool = True,
) -> list[list[Result]]:
    """For each block, what `work` returns for each part of the candidates. They are parted only if blocks are few."""
    parts = candidates.split(-(-4 * thread_count() // max(1, len(blocks))))
    results: dict[int, Result] = {}
    local = threading.local()

    def run(start: int, stop: int) -> None:
        scratch = vars(local).setdefault("scratch", Scratch())
        for at in range(start, stop):
            results[at] = work(blocks[at // len(parts)], parts[at % len(parts)], scratch)

    count = len(blocks) * len(parts)
    parallel_ranges(run, count, 1 if threaded else max(1, count))
    return [[results[at] for at in range(first, first + len(parts))] for first in range(0, count, len(parts))]

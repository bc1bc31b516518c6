"""Scores that decide as float32's do, at the cost of narrow ones: only those near a threshold are exact."""

from __future__ import annotations

import numpy as np

from graphmill.kernels.cpu.embedding import measures
from graphmill.kernels.cpu.embedding.screening import find_close, place_scores, score_pairs
from graphmill.kernels.cpu.jit import Array, frozen
from graphmill.kernels.cpu.simd import LANES
from graphmill.ranking.candidates import Tile
from graphmill.ranking.decoder import QueryBlock
from graphmill.ranking.scratch import Scratch
from graphmill.ranking.vectors import QueryVectors

LEAST_QUERIES, LEAST_WIDTH = 48, 64  # With fewer, quantising and checking cost more than they save.
LEAST_PRODUCTS = 1 << 33  # of a sweep. A smaller one is over before the kernels would have been compiled.
_PAIRS_FOR_ONE = {measures.DOT: 16, measures.EUCLIDEAN: 16, measures.L1: 8, measures.MODULUS: 4}
"""Scoring a pair by itself costs about as much as screening saves on so many."""


class Screen:
    """For one block's way through its tiles. Where too many scores are close, such as among ties or before a list of
    the best has filled, the tile is scored in float32, and so are ever more of the next ones."""

    def __init__(self, block: QueryVectors, scratch: Scratch) -> None:
        self._block, self._scratch = block, scratch
        self._addresses = np.empty((2, LANES), np.int64)
        self._pause = self._waiting = 0
        self._again = False

    @classmethod
    def of(cls, block: QueryBlock, scratch: Scratch) -> Screen | None:
        if not (isinstance(block, QueryVectors) and block.narrow):
            return None
        count, width = block.vectors.shape
        return cls(block, scratch) if count >= LEAST_QUERIES and width >= LEAST_WIDTH else None

    def exact(self, queries: Array, rows: Array, columns: Array) -> Array:
        """The scores of queries[i] with rows[columns[i]], as a tile in float32 has them."""
        if self._block.projection is not None:
            rows, columns = self._block.projected(rows[columns], self._scratch), np.arange(len(columns))
        return self._exact(frozen(rows), np.stack([queries, columns], 1))

    def scores(self, tile: Tile, out: Array, starts: Array, answer_scores: Array, floors: Array) -> bool:
        """Each is exact from its query's floor on, and compares with its answers' scores as the exact one does.

        Returns whether they were screened, and so are known to be finite.
        """
        self._waiting -= 1
        if self._waiting >= 0 or floors.min() == -np.inf:
            self._block.scores(tile, out, self._scratch)
            return False
        vectors, measure, count = self._block.vectors, self._block.measure, len(tile.ids)
        rows, work = self._block.projected(tile.rows, self._scratch), self._scratch.work(vectors, count)
        measure.narrow.forward(measure.code, vectors, rows, out, work, self._again)
        room = len(vectors) * count // _PAIRS_FOR_ONE[measure.code] + len(answer_scores)
        pairs = self._scratch.array("close pairs", room, 4).view(np.int64)
        found = find_close(measure.code, vectors, rows, out, work, starts, answer_scores, floors, pairs)
        self._pause = self._waiting = 4 * self._pause + 3 if found < 0 else 0
        self._again = found >= 0  # No later tile is larger, so `work` stays where it is.
        if found < 0:
            measure.exact(measure.code, vectors, rows, out, work, False)
        else:
            place_scores(self._exact(rows, pairs[:found]), pairs, out)
        return found >= 0

    def _exact(self, rows: Array, pairs: Array) -> Array:
        out = np.empty(len(pairs), np.float32)
        score_pairs(self._block.measure.code, self._block.vectors, rows, pairs, self._addresses, out)
        return out

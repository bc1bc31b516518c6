"""Queries that are vectors, which a measure compares with the candidates' rows."""

from dataclasses import dataclass

import numpy as np

from graphmill.kernels.cpu.embedding import examples
from graphmill.kernels.cpu.embedding.products import product
from graphmill.kernels.cpu.jit import Array, frozen
from graphmill.kernels.cpu.simd import NARROW_PAYS
from graphmill.ranking.candidates import Tile
from graphmill.ranking.measures import Measure
from graphmill.ranking.scratch import Scratch


@dataclass(frozen=True)
class QueryVectors:
    vectors: Array  # [Q, W]
    measure: Measure
    projection: Array | None = None  # [width, W], which candidates go through first
    narrow: bool = NARROW_PAYS  # Candidates may be screened in 16-bit integers, which changes no result.

    def scores(self, tile: Tile, out: Array, scratch: Scratch) -> None:
        rows, work = self.projected(tile.rows, scratch), scratch.work(self.vectors, len(tile.ids))
        self.measure.exact(self.measure.code, self.vectors, rows, out, work, False)

    def pair_scores(self, rows: Array, scratch: Scratch) -> Array:
        """Of query i against row i."""
        out = np.empty(len(rows), np.float32)
        examples.pair_scores(self.measure.code, self.vectors, self.projected(rows, scratch), out)
        return out

    def projected(self, rows: Array, scratch: Scratch) -> Array:
        return frozen(rows if self.projection is None else project(rows, self.projection, scratch))


def project(rows: Array, matrix: Array, scratch: Scratch) -> Array:
    out = scratch.array("projected", len(rows), matrix.shape[1])
    product(np.require(rows, requirements="W"), False, matrix, False, out)
    return out

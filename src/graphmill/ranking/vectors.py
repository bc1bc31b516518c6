"""Queries that are vectors, which a measure compares with the candidates' rows."""

from dataclasses import dataclass

import numpy as np

from graphmill.kernels.cpu.embedding import examples
from graphmill.kernels.cpu.embedding.products import product
from graphmill.kernels.cpu.jit import Array
from graphmill.ranking.candidates import Tile
from graphmill.ranking.measures import Measure, Operands
from graphmill.ranking.scratch import Scratch


@dataclass(frozen=True)
class QueryVectors:
    vectors: Array  # [Q, W]
    measure: Measure
    projection: Array | None = None  # [width, W], which candidates go through first

    def scores(self, tile: Tile, out: Array, scratch: Scratch) -> None:
        self.measure.forward(Operands(self.vectors, self._projected(tile.rows, scratch), out), scratch)

    def pair_scores(self, rows: Array, scratch: Scratch) -> Array:
        """Of query i against row i."""
        out = np.empty(len(rows), np.float32)
        examples.pair_scores(self.measure.code, self.vectors, self._projected(rows, scratch), out)
        return out

    def _projected(self, rows: Array, scratch: Scratch) -> Array:
        return rows if self.projection is None else project(rows, self.projection, scratch)


def project(rows: Array, matrix: Array, scratch: Scratch) -> Array:
    out = scratch.array("projected", len(rows), matrix.shape[1])
    product(rows, False, matrix, False, out)
    return out

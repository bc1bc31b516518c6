"""Exact nearest neighbours among the rows of a table."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

import numpy as np

from graphmill.kernels.cpu.embedding.products import square_norms
from graphmill.kernels.cpu.jit import Array, frozen
from graphmill.ranking.candidates import Candidates, Tile
from graphmill.ranking.decoder import BuildBlock, even_blocks, finite, slabs
from graphmill.ranking.lists import CandidateLists
from graphmill.ranking.measures import DOT, EUCLIDEAN, MANHATTAN
from graphmill.ranking.scratch import Scratch
from graphmill.ranking.sweep import top_k
from graphmill.ranking.top_k import TopK
from graphmill.ranking.vectors import QueryVectors
from graphmill.runtime.embedding import EmbeddingTable
from graphmill.settings.kge import SIMILARITIES
from graphmill.support.errors import InputError, suggest


class Similarity:
    """A decoder whose query is the number of a vector: by default, of one of the table's own rows."""

    bias, threaded = 0.0, True

    def __init__(self, table: EmbeddingTable, name: str, vectors: Array | None = None) -> None:
        if name not in SIMILARITIES:
            raise InputError(f"{name!r} is not a similarity. {suggest(name, SIMILARITIES)}")
        self.candidates, self._table, self._name = Candidates.of(table), table, name
        self._vectors: Callable[[Array], Array] = table.gather if vectors is None else vectors.__getitem__

    def pair_scores(self, queries: Array, candidates: Array) -> Array:
        out, scratch = np.empty(len(queries), np.float32), Scratch()
        for slab in slabs(len(queries), self._table.width):
            out[slab] = self._block(queries[slab], scratch).pair_scores(self._table.gather(candidates[slab]), scratch)
        return finite(out)

    def blocks(self, queries: Array) -> Iterator[tuple[slice, BuildBlock]]:
        return ((span, partial(self._block, queries[span])) for span in even_blocks(0, len(queries)))

    def _block(self, queries: Array, scratch: Scratch) -> QueryVectors | _Normalised:
        measure = EUCLIDEAN if self._name == "l2" else MANHATTAN if self._name == "l1" else DOT
        block = QueryVectors(self._vectors(queries), measure)
        return _Normalised(block, self._name == "cosine") if self._name in ("cosine", "jaccard") else block


def most_similar(
    table: EmbeddingTable, rows: Array, k: int, similarity: str, among: Array | None = None, itself: bool = False
) -> TopK:
    """The rows of the table that are most like each of `rows`. Only with `itself` may a row match itself."""
    decoder = Similarity(table, similarity)
    return top_k(decoder, rows, k, None if itself else CandidateLists.one_each(rows), among).rescored(decoder, rows)


def nearest(
    table: EmbeddingTable,
    vectors: Array,
    k: int,
    similarity: str,
    exclude: CandidateLists | None = None,
    among: Array | None = None,
) -> TopK:
    """The rows that are most like each of `vectors`."""
    decoder, queries = Similarity(table, similarity, vectors), np.arange(len(vectors))
    return top_k(decoder, queries, k, exclude, among).rescored(decoder, queries)


@dataclass(frozen=True)
class _Normalised:
    """x·y over ‖x‖‖y‖, or for the extended Jaccard index over x·x + y·y - x·y. With a row of zeros, 0."""

    dots: QueryVectors
    cosine: bool

    def scores(self, tile: Tile, out: Array, scratch: Scratch) -> None:
        self.dots.scores(tile, out, scratch)
        left, right = _square_norms(self.dots.vectors), _square_norms(tile.rows)
        self._divide(out[:, : len(tile.ids)], left[:, None], right)

    def pair_scores(self, rows: Array, scratch: Scratch) -> Array:
        out = self.dots.pair_scores(rows, scratch)
        self._divide(out, _square_norms(self.dots.vectors), _square_norms(rows))
        return out

    def _divide(self, dots: Array, left: Array, right: Array) -> None:
        with np.errstate(all="ignore"):
            dots /= np.maximum(np.sqrt(left) * np.sqrt(right) if self.cosine else left + right - dots, 1e-30)


def _square_norms(rows: Array) -> Array:
    square_norms(frozen(rows), out := np.empty(len(rows), np.float32))
    return out

"""Scoring every candidate for some sources, a tile at a time: the best few, and the ranks of known answers."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple, TypeAlias

import numpy as np

from graphmill.kernels.cpu import dense
from graphmill.kernels.cpu.embedding.selection import count_ahead, mask_known, update_top_k
from graphmill.kernels.cpu.jit import Array
from graphmill.kernels.cpu.simd import LANES
from graphmill.runtime.ranks import Ranks
from graphmill.store.arrays import gather_mapped
from graphmill.support.errors import NotFinite
from graphmill.support.threads import parallel_ranges

_QUERIES, _TILE = 192, 4096

Scorer: TypeAlias = Callable[[Array, Array], Array]
"""From sources and ascending candidates to float32 [sources, candidates rounded up to whole registers]."""


class Lists(NamedTuple):
    """For each query, some different candidates in ascending order."""

    offsets: Array  # int64 [queries + 1]
    members: Array  # int64

    @classmethod
    def of(cls, queries: Array, members: Array, count: int) -> Lists:
        keys = np.unique(queries.astype(np.int64) << 32 | members)
        return cls(np.searchsorted(keys >> 32, np.arange(count + 1)), keys & 0xFFFFFFFF)

    def part(self, queries: slice) -> Lists:
        offsets = self.offsets[queries.start : queries.stop + 1]
        return Lists(offsets - offsets[0], self.members[offsets[0] : offsets[-1]])

    @property
    def queries(self) -> Array:
        """Whose each member is."""
        return np.repeat(np.arange(len(self.offsets) - 1), np.diff(self.offsets))

    @property
    def keys(self) -> Array:
        return np.asarray(self.queries << 32 | self.members)


class Sweep(NamedTuple):
    best: Array  # int64 [queries, k], the best first, and -1 where the candidates ran out
    best_scores: Array
    ranks: Array  # float64 for each answer: from 1, and the mean rank among ties

    def joined(self, ranks: Ranks) -> Sweep:
        """Of ranks that have each swept their share of the queries."""
        return self if ranks.size == 1 else Sweep(*(np.concatenate(ranks.all_gather(rows)) for rows in self))


def with_room(width: int) -> int:
    return -(-width // LANES) * LANES


def dot_scorer(queries: Array, embeddings: Array) -> Scorer:
    """`queries` has a row for each node of the sources' type."""

    def score(sources: Array, candidates: Array) -> Array:
        rows = np.zeros((with_room(len(candidates)), embeddings.shape[1]), np.float32)
        rows[: len(candidates)] = gather_mapped(embeddings, candidates)
        return dense.linear(gather_mapped(queries, sources), rows.T)

    return score


def sweep(
    score: Scorer, sources: Array, candidates: Array, left_out: Lists, k: int, answers: Lists | None = None
) -> Sweep:
    """What is `left_out` neither appears nor competes, and a source's answers do not compete with each other."""
    candidates, k = candidates.astype(np.int64), max(1, min(k, len(candidates)))
    best, scores = np.full((len(sources), k), -1), np.full((len(sources), k), -np.inf, np.float32)
    answers = answers or Lists(np.zeros(len(sources) + 1, np.int64), np.empty(0, np.int64))
    twice_ahead, owners = np.zeros(len(answers.members), np.int64), answers.queries

    def some(start: int, stop: int) -> None:
        own, rows = slice(answers.offsets[start], answers.offsets[stop]), slice(start, stop)
        wanted, whose = answers.members[own], owners[own] - start
        own_scores = _scores_of(score, sources[rows], whose, wanted)
        for first in range(0, len(candidates), _TILE):
            ids = candidates[first : first + _TILE]
            tile = score(sources[rows], ids)
            if not mask_known(tile, ids, left_out.offsets[rows], left_out.offsets[1:][rows], left_out.members):
                raise NotFinite("a link's score is not a finite number. Train again with --force and a lower --lr.")
            update_top_k(tile, ids, scores[rows], best[rows])
            if len(wanted):
                mask_known(tile, ids, answers.offsets[rows], answers.offsets[1:][rows], answers.members)
                count_ahead(tile, ids, whose, wanted, own_scores, twice_ahead[own])

    def in_pieces(start: int, stop: int) -> None:
        for first in range(start, stop, _QUERIES):
            some(first, min(first + _QUERIES, stop))

    parallel_ranges(in_pieces, len(sources), _QUERIES)
    order = np.lexsort((best, -scores), axis=1)
    return Sweep(np.take_along_axis(best, order, 1), np.take_along_axis(scores, order, 1), 1 + twice_ahead / 2)


def _scores_of(score: Scorer, sources: Array, whose: Array, wanted: Array) -> Array:
    """By the scorer itself, so that ties are exact."""
    different, places = np.unique(wanted, return_inverse=True)
    out = np.empty(len(wanted), np.float32)
    for first in range(0, len(different), _TILE):
        inside = np.flatnonzero((places >= first) & (places < first + _TILE))
        out[inside] = score(sources, different[first : first + _TILE])[whose[inside], places[inside] - first]
    return out

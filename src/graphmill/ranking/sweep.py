"""One pass of queries over all candidates, which gives the top k and the ranks of right answers.

Blocks of queries meet tiles of candidates, so memory grows with neither. A rank is 1, plus the candidates that score
higher than the answer, plus half of those that tie with it: the mean over every order of the ties. The answer never
competes with itself.
"""

from __future__ import annotations

import threading
from collections.abc import Iterator
from itertools import pairwise

import numpy as np

from graphmill.kernels.cpu.embedding.selection import count_ahead, mask_known, update_top_k
from graphmill.kernels.cpu.jit import Array
from graphmill.ranking.candidates import TILE, Candidates, Tile
from graphmill.ranking.decoder import SLAB_FLOATS, BuildBlock, Decoder, QueryBlock, finite, not_finite
from graphmill.ranking.lists import CandidateLists
from graphmill.ranking.scratch import Scratch
from graphmill.ranking.top_k import TopK
from graphmill.runtime.ranks import Ranks
from graphmill.support.errors import NotFinite
from graphmill.support.progress import progress
from graphmill.support.threads import parallel_ranges, thread_count

_SLAB_PRODUCTS = 1 << 41  # Some seconds of work, after which the progress bar moves.
_LEAST_SLAB = 64


def top_k(
    decoder: Decoder, queries: Array, k: int, exclude: CandidateLists | None = None, among: Array | None = None
) -> TopK:
    return sweep(decoder, queries, k=max(1, k), exclude=exclude, among=among)[0]


def sweep(
    decoder: Decoder,
    queries: Array,
    *,
    k: int = 0,
    answers: CandidateLists | None = None,
    exclude: CandidateLists | None = None,
    among: Array | None = None,
    answers_compete: bool = True,
    shards: Ranks | None = None,
    show: bool = False,
) -> tuple[TopK, Array]:
    """The `k` best of each query, and the rank of each of `answers.pairs()`.

    Args:
        queries: In any order. Equal ones are scored once, so they must exclude the same.
        exclude: What neither appears nor competes.
        among: The candidates, ascending. None for all.
        answers_compete: Whether a query's other answers count against one of them.
        shards: Ranks that each hold some of the candidates' rows, and all call this for the answers' ranks.
    """
    total = decoder.candidates.table.count if among is None else len(among)
    work = _Sweep(decoder, queries, k and max(1, min(k, total)), answers, exclude, answers_compete)
    candidates, width = decoder.candidates.among(among), max(work.k, decoder.candidates.table.width)
    size = max(1 if work.k else _LEAST_SLAB, min(SLAB_FLOATS, _SLAB_PRODUCTS // max(1, total)) // width)
    with progress("ranking", len(work.answers) if show else 0) as advance:
        for slab in work.slabs(size):
            counts = work.twice_ahead[work.answers_of(slab)]
            try:
                work.run(slab, candidates)
            except NotFinite:
                if not shards:
                    raise
                counts[:] = -(1 << 48)  # So that every rank learns of it.
            if shards:
                shards.all_reduce(counts)
            if (counts < 0).any():
                raise not_finite()
            advance(len(counts))
    return work.results()


class _Sweep:
    """The different queries in ascending order, and their answers in the same."""

    def __init__(
        self,
        decoder: Decoder,
        queries: Array,
        k: int,
        answers: CandidateLists | None,
        exclude: CandidateLists | None,
        answers_compete: bool,
    ) -> None:
        self.decoder, self.k = decoder, k
        first: slice | Array = slice(None)
        self.queries, self._query_of = queries, np.arange(len(queries))
        if len(queries) > 1 and (queries[1:] <= queries[:-1]).any():
            self.queries, first, self._query_of = np.unique(queries, return_index=True, return_inverse=True)
        self.exclude = CandidateLists.empty(len(self.queries)) if exclude is None else exclude[first]
        self.not_competing = None if answers is None or answers_compete else answers[first]
        owners, ids = (self._query_of[:0],) * 2 if answers is None else answers.pairs()
        self._order = np.argsort(self._query_of[owners], kind="stable")
        self.owners, self.answers = self._query_of[owners[self._order]], ids[self._order]
        self.best, self.twice_ahead = TopK.empty(len(self.queries), k), np.zeros(len(ids), np.int64)
        self._local = threading.local()

    def answers_of(self, queries: slice) -> slice:
        return slice(*self.owners.searchsorted([queries.start, queries.stop]))

    def slabs(self, size: int) -> Iterator[slice]:
        """Of at most `size` queries, and about as many answers."""
        starts = {*range(0, len(self.queries), size), *self.owners[size::size].tolist()}
        return (slice(*ends) for ends in pairwise([*sorted(starts), len(self.queries)]))

    def run(self, slab: slice, candidates: Candidates) -> None:
        """Rows are fetched on this thread, since that may be a collective. The candidates are divided among threads
        only where the blocks are few."""
        blocks = [
            (slice(slab.start + span.start, slab.start + span.stop), build)
            for span, build in self.decoder.blocks(self.queries[slab])
        ]
        ids = self.answers[self.answers_of(slab)]
        answers = Tile(ids := np.unique(ids), candidates.gather(ids)) if len(ids) else Tile(ids, ids)
        parts = candidates.split(-(-4 * thread_count() // len(blocks)))
        found: dict[int, tuple[TopK, Array]] = {}

        def some(start: int, stop: int) -> None:
            scratch = vars(self._local).setdefault("scratch", Scratch())
            for at in range(start, stop):
                found[at] = self._block(*blocks[at // len(parts)], parts[at % len(parts)], answers, scratch)

        count = len(blocks) * len(parts)
        parallel_ranges(some, count, 1 if self.decoder.threaded else count)
        for number, (span, _) in enumerate(blocks):
            tops, counts = zip(*(found[number * len(parts) + part] for part in range(len(parts))), strict=True)
            if len(ids):
                self.twice_ahead[self.answers_of(span)] = sum(counts)
            if self.k:
                best = TopK.of(
                    np.hstack([top.numbers for top in tops]), np.hstack([top.scores for top in tops]), self.k
                )
                self.best.numbers[span], self.best.scores[span] = best.numbers, best.scores

    def results(self) -> tuple[TopK, Array]:
        best, ranks = self.best[self._query_of], np.empty(len(self.answers))
        ranks[self._order] = 1 + self.twice_ahead / 2
        return TopK(best.numbers, best.scores + np.float32(self.decoder.bias)), ranks

    def _block(
        self, span: slice, build: BuildBlock, part: Candidates, fetched: Tile, scratch: Scratch
    ) -> tuple[TopK, Array]:
        block, count, mine = build(scratch), span.stop - span.start, self.answers_of(span)
        owners, answers, exclude = self.owners[mine] - span.start, self.answers[mine], self.exclude[span]
        others = None if self.not_competing is None else self.not_competing[span]
        own = _answer_scores(block, count, owners, answers, fetched, scratch) if len(answers) else answers
        best = TopK.empty(count, self.k and max(1, min(self.k, len(part.span))))
        counts = np.zeros(len(answers), np.int64)
        for tile in part.tiles(scratch):
            scores = scratch.scores("scores", count, len(tile.ids))
            block.scores(tile, scores, scratch)
            if not mask_known(scores, tile.ids, exclude.starts, exclude.stops, exclude.ids):
                raise not_finite()
            if self.k:
                update_top_k(scores, tile.ids, best.scores, best.numbers)
            if len(answers):
                if others is not None:
                    mask_known(scores, tile.ids, others.starts, others.stops, others.ids)
                count_ahead(scores, tile.ids, owners, answers, own, counts)
        return best, counts


def _answer_scores(
    block: QueryBlock, queries: int, owners: Array, answers: Array, fetched: Tile, scratch: Scratch
) -> Array:
    """By the very kernel that scores the other candidates, so that ties tie."""
    ids, columns = np.unique(answers, return_inverse=True)
    out = np.empty(len(answers), np.float32)
    for start in range(0, len(ids), TILE):
        some, inside = ids[start : start + TILE], np.flatnonzero(columns // TILE == start // TILE)
        scores = scratch.scores("scores", queries, len(some))
        block.scores(Tile(some, fetched.rows[fetched.ids.searchsorted(some)]), scores, scratch)
        out[inside] = scores[owners[inside], columns[inside] - start]
    return finite(out)

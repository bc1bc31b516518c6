"""One pass of queries over all candidates, which gives the top k and the ranks of right answers.

Blocks of queries meet tiles of candidates, so memory grows with neither. A rank is 1, plus the candidates that score
higher than the answer, plus half of those that tie with it: the mean over every order of the ties. The answer never
competes with itself.
"""

from __future__ import annotations

import itertools
import threading
from typing import NamedTuple

import numpy as np

from graphmill.kernels.cpu.embedding.selection import count_ahead, mask_known, update_top_k
from graphmill.kernels.cpu.jit import Array
from graphmill.ranking.candidates import TILE, Candidates, Tile
from graphmill.ranking.decoder import SLAB_FLOATS, Decoder, QueryBlock, finite, not_finite
from graphmill.ranking.lists import CandidateLists
from graphmill.ranking.scratch import Scratch
from graphmill.ranking.screening import LEAST_PRODUCTS, Screen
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
    first: slice | Array = slice(None)
    distinct, places = queries, None
    if len(queries) > 1 and (queries[1:] <= queries[:-1]).any():
        distinct, first, places = np.unique(queries, return_index=True, return_inverse=True)
    candidates = decoder.candidates
    total = candidates.table.count if among is None else len(among)
    k = k and max(1, min(k, total))
    work = _Sweep(decoder, distinct, CandidateLists.empty(len(distinct)) if exclude is None else exclude[first], k)
    work.screens = len(distinct) * total * candidates.table.width >= LEAST_PRODUCTS
    size = min(SLAB_FLOATS, _SLAB_PRODUCTS // max(1, total)) // max(k, candidates.table.width)
    size, candidates = max(size, 1 if k else _LEAST_SLAB), candidates.among(among)
    if answers is None:
        for start in range(0, len(distinct), size):
            work.run(slice(start, start + size), candidates)
        ranks = np.empty(0)
    else:
        owners, ids = answers.pairs()
        owners = owners if places is None else places[owners]
        order, ranks = np.argsort(owners, kind="stable"), np.empty(len(ids))
        counted = _Answers(owners[order], ids[order], np.zeros(len(ids), np.int64))
        work.not_competing = None if answers_compete else answers[first]
        _count_in_slabs(work, candidates, counted, size, shards, show)
        ranks[order] = 1 + counted.twice_ahead / 2
    work.best.scores[...] += np.float32(decoder.bias)
    return work.best if places is None else work.best[places], ranks


class _Answers(NamedTuple):
    queries: Array  # ascending
    ids: Array
    twice_ahead: Array  # 2 for each candidate that scores higher, and 1 for each tie

    def of(self, queries: slice) -> _Answers:
        """With the queries numbered from the first of those. Their counts are a view."""
        own = slice(*self.queries.searchsorted([queries.start, queries.stop]))
        return _Answers(self.queries[own] - queries.start, self.ids[own], self.twice_ahead[own])


def _count_in_slabs(
    work: _Sweep, candidates: Candidates, answers: _Answers, size: int, shards: Ranks | None, show: bool
) -> None:
    """A slab has at most `size` queries, and about as many answers."""
    starts = sorted({*range(0, len(work.queries), size), *answers.queries[size::size].tolist()})
    with progress("ranking", len(answers.ids) if show else 0) as advance:
        for slab in itertools.starmap(slice, itertools.pairwise([*starts, len(work.queries)])):
            own = answers.of(slab)
            try:
                work.run(slab, candidates, own)
            except NotFinite:
                if not shards:
                    raise
                own.twice_ahead[:] = -(1 << 48)  # So that every rank learns of it.
            if shards:
                shards.all_reduce(own.twice_ahead)
            if (own.twice_ahead < 0).any():
                raise not_finite()
            advance(len(own.ids))


class _Sweep:
    """Of different queries in ascending order."""

    not_competing: CandidateLists | None = None
    screens = False

    def __init__(self, decoder: Decoder, queries: Array, exclude: CandidateLists, k: int) -> None:
        self.decoder, self.queries, self.exclude, self.k = decoder, queries, exclude, k
        self.best, self._local = TopK.empty(len(queries), k), threading.local()

    def run(self, slab: slice, candidates: Candidates, answers: _Answers | None = None) -> None:
        """Rows are fetched on this thread, since that may be a collective. The candidates are divided among threads
        only where the blocks are few."""
        blocks, threads = list(self.decoder.blocks(self.queries[slab])), thread_count()
        answer_rows = answers and Tile(ids := np.unique(answers.ids), candidates.gather(ids))
        parts = candidates.split(-(-4 * threads // len(blocks)) if threads > 1 else 1)
        found: dict[int, tuple[TopK, Array | None]] = {}

        def some(start: int, stop: int) -> None:
            scratch = vars(self._local).setdefault("scratch", Scratch())
            for at in range(start, stop):
                span, build = blocks[at // len(parts)]
                queries, own = slice(slab.start + span.start, slab.start + span.stop), answers and answers.of(span)
                found[at] = self._block(build(scratch), queries, parts[at % len(parts)], own, answer_rows, scratch)

        count = len(blocks) * len(parts)
        parallel_ranges(some, count, 1 if self.decoder.threaded else count)
        for number, (span, _) in enumerate(blocks):
            tops, counts = zip(*(found[number * len(parts) + part] for part in range(len(parts))), strict=True)
            if answers:
                answers.of(span).twice_ahead[:] = sum(counts)
            if self.k:
                numbers, scores = [top.numbers for top in tops], [top.scores for top in tops]
                best = TopK.of(np.concatenate(numbers, 1), np.concatenate(scores, 1), self.k)
                self.best.numbers[slab][span], self.best.scores[slab][span] = best.numbers, best.scores

    def _block(
        self,
        block: QueryBlock,
        queries: slice,
        part: Candidates,
        answers: _Answers | None,
        answer_rows: Tile | None,
        scratch: Scratch,
    ) -> tuple[TopK, Array | None]:
        count, exclude, counts = queries.stop - queries.start, self.exclude[queries], None
        best = TopK.empty(count, self.k and max(1, min(self.k, len(part.span))))
        screen = Screen.of(block, scratch) if self.screens else None
        starts, own = np.zeros(count + 1, np.int64), np.empty(0, np.float32)
        floors = best.scores[:, 0] if self.k else np.full(count, np.inf, np.float32)  # the worst of each one's best
        if answers and answer_rows:
            starts, counts = answers.queries.searchsorted(np.arange(count + 1)), np.zeros_like(answers.twice_ahead)
            own = _answer_scores(block, screen, count, answers, answer_rows, scratch)
            others = None if self.not_competing is None else self.not_competing[queries]
        for tile in part.tiles(scratch):
            scores, screened = scratch.scores("scores", count, len(tile.ids)), False
            if screen:
                screened = screen.scores(tile, scores, starts, own, np.ascontiguousarray(floors))
            else:
                block.scores(tile, scores, scratch)
            if not mask_known(scores, tile.ids, exclude.starts, exclude.stops, exclude.ids, not screened):
                raise not_finite()
            if self.k:
                update_top_k(scores, tile.ids, best.scores, best.numbers)
            if answers and counts is not None:
                if others is not None:
                    mask_known(scores, tile.ids, others.starts, others.stops, others.ids, False)
                count_ahead(scores, tile.ids, answers.queries, answers.ids, own, counts)
        return best, counts


def _answer_scores(
    block: QueryBlock, screen: Screen | None, queries: int, answers: _Answers, fetched: Tile, scratch: Scratch
) -> Array:
    """With the very rounding of the other candidates' scores, so that ties tie."""
    if screen:
        return finite(screen.exact(answers.queries, fetched.rows, fetched.ids.searchsorted(answers.ids)))
    ids, columns = np.unique(answers.ids, return_inverse=True)
    out = np.empty(len(columns), np.float32)
    for start in range(0, len(ids), TILE):
        some, inside = ids[start : start + TILE], np.flatnonzero(columns // TILE == start // TILE)
        scores = scratch.scores("scores", queries, len(some))
        block.scores(Tile(some, fetched.rows[fetched.ids.searchsorted(some)]), scores, scratch)
        out[inside] = scores[answers.queries[inside], columns[inside] - start]
    return finite(out)

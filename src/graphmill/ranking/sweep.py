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

from graphmill.kernels.cpu.embedding.selection import Selection
from graphmill.kernels.cpu.jit import Array
from graphmill.ranking.candidates import TILE, Candidates, Tile
from graphmill.ranking.decoder import SLAB_FLOATS, Decoder, QueryBlock, finite, not_finite
from graphmill.ranking.lists import CandidateLists, different
from graphmill.ranking.reranking import RETRIEVED, Reranked, ranks_among
from graphmill.ranking.scratch import Scratch
from graphmill.ranking.screening import LEAST_PRODUCTS, can_screen, exact_scores, screen
from graphmill.ranking.selection import as_lists, new_selection, take_tile
from graphmill.ranking.top_k import TopK
from graphmill.runtime.ranks import Ranks
from graphmill.support.errors import NotFinite
from graphmill.support.progress import progress
from graphmill.support.threads import parallel_ranges, thread_count

_SLAB_PRODUCTS = 1 << 41  # Some seconds of work, after which the progress bar moves.
_LEAST_SLAB = 64
_THREADS_A_SLAB = 16  # More get a larger one, or its pieces would be small.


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
        shards: Ranks that each hold some of the candidates' rows, and all call this alike.
    """
    if isinstance(decoder, Reranked):
        how = {
            "answers": answers,
            "exclude": exclude,
            "among": among,
            "answers_compete": answers_compete,
            "shards": shards,
        }
        best, ranks = sweep(decoder.retriever, queries, k=max(k, RETRIEVED), show=show, **how)  # type: ignore[arg-type]
        best = best.rescored(decoder, queries)
        return best.first(k), ranks if answers is None else ranks_among(best, answers, ranks, answers_compete)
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
    if not shards or shards.size == 1:  # Ranks must agree on their slabs, and may differ in their threads.
        size *= -(-thread_count() // _THREADS_A_SLAB)
    size, candidates = max(size, 1 if k else _LEAST_SLAB), candidates.among(among)
    if answers is None:
        for start in range(0, len(distinct), size):
            work.run(slice(start, start + size), candidates, _Answers(*np.empty((3, 0), np.int64)))
        ranks = np.empty(0)
    else:
        owners, ids = answers.pairs()
        owners = owners if places is None else places[owners]
        order, ranks = np.argsort(owners, kind="stable"), np.empty(len(ids))
        counted = _Answers(owners[order], ids[order], np.zeros(len(ids), np.int64))
        if not answers_compete:
            work.not_competing = answers[first]
        _count_in_slabs(work, candidates, counted, size, shards, show)
        ranks[order] = 1 + counted.twice_ahead / 2
    if shards and shards.size > 1 and k:
        work.best = work.best.merged(shards)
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
    starts = [0]
    while (start := starts[-1]) < len(work.queries):
        beyond = answers.queries[answers.queries.searchsorted(start) + size :][:1].tolist()
        starts.append(max(start + 1, min(start + size, len(work.queries), *beyond)))
    with progress("ranking", len(answers.ids) if show else 0) as advance:
        for slab in itertools.starmap(slice, itertools.pairwise(starts)):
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

    screens = False

    def __init__(self, decoder: Decoder, queries: Array, exclude: CandidateLists, k: int) -> None:
        self.decoder, self.queries, self.exclude, self.k = decoder, queries, exclude, k
        self.not_competing = CandidateLists.empty(len(queries))
        self.best, self._local = TopK.empty(len(queries), k), threading.local()

    def run(self, slab: slice, candidates: Candidates, answers: _Answers) -> None:
        """Rows are fetched on this thread, since that may be a collective. A piece of work is a block of queries and
        a part of the candidates."""
        blocks, threads = list(self.decoder.blocks(self.queries[slab])), thread_count()
        ids = different(answers.ids)
        answer_rows = Tile(ids, candidates.gather(ids) if len(ids) else ids)
        # Small pieces shorten the wait for the last. But each begins a list of the best anew, and takes the GIL.
        pieces = max(2 * threads, min((4 if self.k else 16) * threads, 128))
        parts = candidates.split(-(-pieces // len(blocks)) if threads > 1 else 1)
        both = as_lists(self.exclude[slab]), as_lists(self.not_competing[slab])
        found: dict[tuple[int, int], Selection] = {}
        scored: dict[int, Array] = {}  # A block's answers, for its later parts.

        def some(start: int, stop: int) -> None:
            scratch = vars(self._local).setdefault("scratch", Scratch())
            for at, number in (divmod(piece, len(blocks)) for piece in range(start, stop)):
                (span, build), part = blocks[number], parts[at]
                own, lists = answers.of(span), [(starts[span], stops[span], ids) for starts, stops, ids in both]
                block = build(scratch)
                if number not in scored:
                    scored[number] = self._answer_scores(block, span.stop - span.start, own, answer_rows, scratch)
                k = self.k and max(1, min(self.k, len(part.span)))
                selection = new_selection(lists[0], lists[1], k, own.queries, own.ids, scored[number])
                if self.screens and can_screen(block):
                    screen(block, part, selection, scratch)
                else:
                    for tile in part.tiles(scratch):
                        take_tile(block, tile, selection, scratch)
                found[number, at] = selection

        count = len(blocks) * len(parts)
        parallel_ranges(some, count, 1 if self.decoder.threaded else count)
        for number, (span, _) in enumerate(blocks):
            own = [found[number, at] for at in range(len(parts))]
            answers.of(span).twice_ahead[:] = sum(one.twice_ahead for one in own)
            if self.k:
                numbers, scores = [one.best_ids for one in own], [one.best_scores for one in own]
                best = TopK.of(np.concatenate(numbers, 1), np.concatenate(scores, 1), self.k)
                filled = span, slice(best.numbers.shape[1])  # A shard may have fewer candidates than k.
                self.best.numbers[slab][filled], self.best.scores[slab][filled] = best.numbers, best.scores

    def _answer_scores(
        self, block: QueryBlock, queries: int, answers: _Answers, fetched: Tile, scratch: Scratch
    ) -> Array:
        """With the very rounding of the other candidates' scores, so that ties tie."""
        if not len(answers.ids):
            return np.empty(0, np.float32)
        if self.screens and can_screen(block):
            return finite(
                exact_scores(block, answers.queries, fetched.rows, fetched.ids.searchsorted(answers.ids), scratch)
            )
        ids, columns = np.unique(answers.ids, return_inverse=True)
        out = np.empty(len(columns), np.float32)
        for start in range(0, len(ids), TILE):
            some, inside = ids[start : start + TILE], np.flatnonzero(columns // TILE == start // TILE)
            scores = scratch.scores("scores", queries, len(some))
            block.scores(Tile(some, fetched.rows[fetched.ids.searchsorted(some)]), scores, scratch)
            out[inside] = scores[answers.queries[inside], columns[inside] - start]
        return finite(out)

"""The known answers of a knowledge graph's queries, which filtered ranking and prediction leave out."""

from __future__ import annotations

from collections.abc import Iterable
from functools import partial

import numpy as np

from graphmill.kernels.cpu.jit import Array
from graphmill.ranking.lists import CandidateLists, different
from graphmill.runtime.ranks import Ranks
from graphmill.sources.triples import Triples, query_keys
from graphmill.support.threads import parallel_ranges

_GRAIN = 1 << 13


def known_answers(
    queries: Array, splits: Iterable[Triples], entities: int, holders: Ranks | None = None
) -> CandidateLists:
    """For the queries with these keys, in one pass over the triples. With `holders`, each rank has some of those."""
    wanted = different(queries)
    is_anchor = np.zeros(entities, bool)
    is_anchor[wanted % entities] = True
    found = [np.empty(0, np.int64)]  # A query's place among the wanted ones, and in the low 32 bits its answer.

    def search(piece: Triples, start: int, stop: int) -> None:
        heads, relations, tails = (column[start:stop] for column in (piece.heads, piece.relations, piece.tails))
        for asks_head, anchors, others in (False, heads, tails), (True, tails, heads):
            near = np.flatnonzero(is_anchor.take(anchors))
            keys = query_keys(anchors.take(near), relations.take(near), asks_head, entities)
            places = wanted.searchsorted(keys)
            hits = np.flatnonzero(wanted.take(places, mode="clip") == keys)
            found.append(places.take(hits) << 32 | others.take(near.take(hits)))

    for piece in (piece for split in splits for piece in split.pieces()):
        parallel_ranges(partial(search, piece), len(piece), _GRAIN)
    pairs = np.concatenate(found)
    pairs = different(np.concatenate(holders.all_gather(pairs)) if holders else pairs)  # A triple may stand twice.
    offsets, places = pairs.searchsorted(np.arange(len(wanted) + 1) << 32), wanted.searchsorted(queries)
    return CandidateLists(offsets[places], offsets[places + 1], pairs & 0xFFFFFFFF)


def true_answers(
    triples: Triples, splits: Iterable[Triples], entities: int, holders: Ranks | None = None
) -> CandidateLists:
    """Of each triple's two queries in turn. With times, only those that hold at the triple's own time."""
    if triples.times is None:
        return known_answers(triples.queries(entities)[0].ravel(), splits, entities, holders)
    times = np.unique(triples.times)

    def timed_relations(some: Triples) -> Array:
        assert some.times is not None
        places = times.searchsorted(some.times)
        return np.where(times.take(places, mode="clip") == some.times, places << 32 | some.relations, -1)

    wanted = different(timed_relations(triples))

    def renumbered(some: Triples) -> Triples:
        """A relation at one time is a relation of its own."""
        places = wanted.searchsorted(own := timed_relations(some))
        return Triples(some.heads, places, some.tails)[np.flatnonzero(wanted.take(places, mode="clip") == own)]

    pieces = (renumbered(piece) for split in splits for piece in split.pieces())
    return known_answers(renumbered(triples).queries(entities)[0].ravel(), pieces, entities, holders)

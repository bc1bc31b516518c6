"""The known answers of a knowledge graph's queries, which filtered ranking and prediction leave out."""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np

from graphmill.kernels.cpu.jit import Array
from graphmill.ranking.lists import CandidateLists
from graphmill.runtime.ranks import Ranks
from graphmill.sources.triples import Triples, query_keys


def known_answers(
    queries: Array, splits: Iterable[Triples], entities: int, holders: Ranks | None = None
) -> CandidateLists:
    """For the queries with these keys, in one pass over the triples. With `holders`, each rank has some of those."""
    wanted = np.unique(queries)
    is_anchor = np.zeros(entities, bool)
    is_anchor[wanted % entities] = True
    keys, answers = [np.empty(0, np.int64)], [np.empty(0, np.int64)]
    for piece in (piece for split in splits for piece in split.pieces()):
        for asks_head, anchors, others in (False, piece.heads, piece.tails), (True, piece.tails, piece.heads):
            near = np.flatnonzero(is_anchor[anchors])
            found = query_keys(anchors[near], piece.relations[near], asks_head, entities)
            hits = wanted[np.minimum(wanted.searchsorted(found), len(wanted) - 1)] == found
            keys.append(found[hits])
            answers.append(others[near[hits]])
    key, answer = np.concatenate(keys), np.concatenate(answers)
    if holders:
        key, answer = np.concatenate(holders.all_gather(key)), np.concatenate(holders.all_gather(answer))
    order = np.lexsort([answer, key])
    key = key[order]
    return CandidateLists(key.searchsorted(queries), key.searchsorted(queries, "right"), answer[order])
